"""Past TransformerLens releases, each installed alone in a folder that can go on the path."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent.parent / ".releases"


def release(version: str) -> Path:
    """Downloads it on first use."""
    target = FOLDER / version
    if not (target / "transformer_lens").is_dir():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target)]
        subprocess.run([*install, f"transformer-lens=={version}"], check=True)
    return target
