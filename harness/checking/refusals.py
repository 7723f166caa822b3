"""Telling TL's deliberate, explained refusals from its crashes."""

import re
import traceback
from pathlib import Path

# What TL runs on. Any other code, wherever it is installed, is TL or an adapter.
_LIBRARIES = re.compile(
    r"/(torch|torchvision|timm|transformers|tokenizers|safetensors|huggingface_hub|accelerate|einops|numpy)/"
    r"|/lib/python[\d.]+/(?!(site|dist)-packages/)|^<"
)
_HARNESS = (str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "properties"))
_VISION_EXTRA = "torchvision|timm|PIL"
_EXPLAINS = re.compile(
    r"not (yet )?(support|implement|defined|available)|unsupported|only (support|defined|works)|supports? only"
    r"|requires|needs|cannot (attribute|be mapped|refactor|split)|; use |can't refactor|incompatible|exposes no"
    r"|no such parameter|does not know how|would not be the model's|is undefined|shouldn't refactor",
    re.IGNORECASE,
)


def refusal(error: BaseException, anticipated: bool) -> str | None:
    """The explanation, if `error` comes from a `raise` in TL or the adapter that declines on purpose.

    In a forward pass only NotImplementedError counts. Set-up and analysis calls are `anticipated`
    to decline, so there other types count too if the message says what is not supported.
    """
    message = " ".join(str(error.args[0] if error.args else "").split())
    if not _is_deliberate(error) or len(message.split()) < 3:
        return None
    if isinstance(error, NotImplementedError) or (anticipated and _EXPLAINS.search(message)):
        return message
    return None


def wants_real_config(error: BaseException) -> bool:
    """Whether an adapter that was built without a model missed a field, or turned down the stand-in config."""
    return _is_deliberate(error) or (isinstance(error, AttributeError) and "Config" in type(error.obj).__name__)


def _is_deliberate(error: BaseException) -> bool:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return _is_under_test(frame) and (isinstance(error, AssertionError) or (frame.line or "").startswith("raise"))


def _is_under_test(frame: traceback.FrameSummary) -> bool:
    if "/transformer_lens/" in frame.filename:  # It has a `transformers` folder of its own.
        return True
    return not _LIBRARIES.search(frame.filename) and not frame.filename.startswith(_HARNESS)


def crash_site(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost frame of TL or the adapter."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_under_test(frame)]
    return frames[-1] if frames else None


def missing_library(error: BaseException) -> str | None:
    """What to say if a dependency is absent: that is the environment's lack, not TL's fault.

    An import that simply fails in TL or the adapter is a crash like any other, since HF ran without it.
    """
    if not isinstance(error, ImportError):
        return None
    frames = traceback.extract_tb(error.__traceback__)
    importer = next(frame for frame in reversed(frames) if "importlib" not in frame.filename)
    if _is_under_test(importer) and not _is_deliberate(error) and not re.fullmatch(_VISION_EXTRA, error.name or ""):
        return None
    cause = " ".join(str(error).split()).partition(". ")[0]
    in_extra = re.search(_VISION_EXTRA, cause)
    return f"{cause}; install lenscheck's vision extra: pip install '.[vision]' in its clone" if in_extra else cause
