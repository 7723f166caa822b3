"""Reading what TL said while it entered compatibility mode."""

import re
from collections.abc import Callable

from harness.core.outcomes import without_layers

_PLACE = re.compile(r"\b\w*blocks\.(?:N|\d+)(?:\.\w+)*")
_OTHER_WORDS = {"fold_ln": r"|does not fold \w*blocks\."}


def announcement(heard: list[str], flag: str, place: str, adapter_supports_it: Callable[[], bool]) -> str | None:
    """An excuse, if a notice names this flag. One that names places speaks only for those, and one that puts the
    blame on the adapter must be true of it."""
    for notice in heard:
        if f"does not support {flag}" in notice and adapter_supports_it():
            continue
        named = _PLACE.findall(notice)
        covers = any(f"{spelling}.".startswith(f"{n}.") for n in named for spelling in (place, without_layers(place)))
        if re.search(flag + _OTHER_WORDS.get(flag, ""), notice) and (covers or not named):
            return f"TL says that it skips {flag}" + (" in some layers" if named else "")
    return None
