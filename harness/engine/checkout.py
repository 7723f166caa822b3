"""Which TransformerLens is under test: the checkout that we are in, or else the one that Python imports."""

import os
import sys
import traceback
from pathlib import Path

from harness.core.errors import UsageError, one_line

PACKAGE = "transformer_lens"


def holds_package(folder: Path) -> bool:
    return (folder / PACKAGE / "__init__.py").is_file()


def enclosing_checkout() -> Path | None:
    """The TL source tree around the working directory, with or without git."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if holds_package(folder) and any((folder / mark).exists() for mark in ("pyproject.toml", ".git")):
            return folder
    return None


def prefer_checkout() -> None:
    """Import the enclosing checkout rather than an installed copy. A TL on PYTHONPATH was asked for, and wins."""
    asked_for = any(holds_package(Path(entry)) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry)
    if not asked_for and (checkout := enclosing_checkout()):
        import_from(checkout)


def import_from(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # It may be the user's checkout.


def require_usable() -> None:
    """A checkout's version is 0.0.0, so pip cannot vet it. What counts is whether it has all that we import."""
    try:
        import harness.models.registry  # First, since TL 4.0's modules import only in this order.
        import harness.models.specimen  # noqa: F401
    except Exception as error:  # The tree under test may be broken in any way.
        raise UsageError(why_unusable(error)) from error


def why_unusable(error: Exception) -> str:
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    if isinstance(error, ImportError) and Path(raised_in).is_relative_to(Path(__file__).parents[1]):
        if error.name == PACKAGE:
            return "TransformerLens is not installed; install it, or run lenscheck inside a checkout of it"
        if (error.name or "").startswith(f"{PACKAGE}."):
            return f"this TransformerLens is not 4.0 or later, or has dropped what lenscheck uses: {one_line(error)}"
    return f"TransformerLens does not import: {one_line(error)} (in {getattr(error, 'filename', None) or raised_in})"
