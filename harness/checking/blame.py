"""Whose code raised an exception, and what it means. Code is told apart by its module, never by its path."""

import errno
import importlib.util
import linecache
import re
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from types import FrameType
from typing import Any

from harness.checking.claims import PROPERTIES
from harness.core.conditions import matches_any
from harness.core.refusals import Refusal
from harness.models.pristine import LIBRARIES

_VISION_EXTRA = ("torchvision", "timm", "PIL")
_MACHINE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Owner(Enum):
    LIBRARY = "a library"
    HF = "HF"
    HARNESS = "lenscheck"
    UNDER_TEST = "TL or the adapter"


@dataclass(frozen=True)
class Site:
    owner: Owner
    module: str
    function: str
    file: str
    line: int


def owner_of(frame: FrameType) -> Owner:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in LIBRARIES:
        return Owner.LIBRARY
    if package in ("transformers", "transformers_modules"):
        return Owner.HF
    ours = package == "harness" or frame.f_code.co_filename.startswith(f"{PROPERTIES}/")
    return Owner.HARNESS if ours else Owner.UNDER_TEST


def _sites(error: BaseException) -> list[Site]:
    """Innermost first."""
    return [
        Site(
            owner_of(frame), str(frame.f_globals.get("__name__")), frame.f_code.co_name, frame.f_code.co_filename, line
        )
        for frame, line in traceback.walk_tb(error.__traceback__)
    ][::-1]


def crash_site(error: BaseException) -> Site | None:
    """The innermost frame of TL or the adapter."""
    return next((site for site in _sites(error) if site.owner is Owner.UNDER_TEST), None)


def is_our_fault(error: BaseException) -> bool:
    """For an exception from code that runs HF alone: whether it arose in lenscheck rather than in the model."""
    innermost = next(site for site in _sites(error) if site.owner is not Owner.LIBRARY)
    lacks_argument = isinstance(error, TypeError) and arose_in(error, _is_custom_model)
    # A backward pass has no frames of the model, whose forward pass is what overwrote the tensor.
    spoilt_graph = isinstance(error, RuntimeError) and "modified by an inplace operation" in str(error)
    return (innermost.owner is Owner.HARNESS and not (lacks_argument or spoilt_graph)) or is_machine_fault(error)


def _is_custom_model(model: object) -> bool:
    return type(model).__module__.startswith("transformers_modules")


def arose_in(error: BaseException, is_wanted: Callable[[object], bool]) -> bool:
    """Whether it was raised while a method of such an object ran."""
    return any(is_wanted(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))


def is_machine_fault(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _MACHINE_FAULTS


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` in TL or the adapter is where it began."""
    site = _sites(error)[0]
    statement = linecache.getline(site.file, site.line).lstrip()
    return site.owner is Owner.UNDER_TEST and (isinstance(error, AssertionError) or statement.startswith("raise"))


def declines(error: BaseException) -> bool:
    """Whether it has the form of a refusal, listed or not."""
    return isinstance(error, NotImplementedError | ValueError) and is_deliberate(error)


def listed_refusal(
    error: BaseException, refusals: Iterable[Refusal], applies: Callable[[Refusal], bool]
) -> Refusal | None:
    site, message = _sites(error)[0], " ".join(str(error.args[0] if error.args else "").split())
    alike = (
        refusal
        for refusal in refusals
        if refusal.exception == type(error).__name__
        and matches_any(f"{site.module}:{site.function}", refusal.raised_in)
        and matches_any(message, refusal.messages)
    )
    return next(filter(applies, alike), None)


def wants_real_config(error: BaseException) -> bool:
    """Whether an adapter that was built without a model missed a field, or turned down the stand-in config."""
    missed: Any = error.obj if isinstance(error, AttributeError) else None
    return is_deliberate(error) or "Config" in type(missed).__name__


def missing_library(error: BaseException) -> str | None:
    """What to say if a dependency is absent: that is the environment's lack, not TL's fault.

    Any other import that fails in TL or the adapter is a crash like the rest, since HF ran without it.
    """
    if not isinstance(error, ImportError):
        return None
    cause = " ".join(str(error).split()).partition(". ")[0]
    if any(re.search(name, cause, re.IGNORECASE) and not importlib.util.find_spec(name) for name in _VISION_EXTRA):
        return f"{cause}; install lenscheck's vision extra: pip install '.[vision]' in its clone"
    importer = next(site for site in _sites(error) if site.owner is not Owner.LIBRARY)
    return cause if importer.owner is Owner.HF else None
