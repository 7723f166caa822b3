"""Past releases, each installed alone in a folder that can go on the path. They are downloaded on first use."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent.parent / ".releases"


def release(version: str) -> Path:
    """Of TransformerLens."""
    return _installed(FOLDER / version, f"transformer-lens=={version}")


def locked_transformers() -> Path:
    """The version in TransformerLens 4.5.0's lock file, with the two libraries whose versions it caps."""
    return _installed(FOLDER / "transformers-5.13", "transformers==5.13.0", "huggingface_hub<2", "tokenizers==0.22.2")


def _installed(target: Path, *requirements: str) -> Path:
    if not any(target.glob("*.dist-info")):
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target)]
        subprocess.run([*install, *requirements], check=True)
    return target
