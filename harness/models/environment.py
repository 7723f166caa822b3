"""Which versions are under test."""

import platform
from importlib import metadata
from pathlib import Path

import transformer_lens

from harness.core.results import Environment


def environment() -> Environment:
    folder = Path(transformer_lens.__file__).parent
    # A checkout on PYTHONPATH must not borrow the version of an installed copy.
    beside = metadata.distributions(name="transformer-lens", path=[str(folder.parent)])
    versions = {"transformer-lens": next((found.version for found in beside), "source checkout")}
    versions |= {name: metadata.version(name) for name in ("transformers", "torch", "hypothesis")}
    return Environment(versions=versions | {"python": platform.python_version()}, transformer_lens_folder=str(folder))
