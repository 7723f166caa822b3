"""Reading what TL said while it entered compatibility mode."""

import re
from typing import Any

from harness.core.outcomes import without_layers

_PLACE = re.compile(r"\b\w*blocks\.(?:N|\d+)(?:\.\w+)*")
_OPTIONAL = ("fold_ln", "center_writing_weights", "fold_value_biases")  # An adapter can switch these off.
_OTHER_WORDS = {"fold_ln": r"|does not fold \w*blocks\."}


def announcement(heard: list[str], flag: str, place: str, adapter: Any = None) -> str | None:
    """An excuse, if a notice names this flag. One that names places speaks only for those, and one that puts the
    blame on the adapter must be true of it."""
    for notice in heard:
        if flag in _OPTIONAL and f"does not support {flag}" in notice and getattr(adapter, f"supports_{flag}", True):
            continue
        named = _PLACE.findall(notice)
        covers = any(f"{spelling}.".startswith(f"{n}.") for n in named for spelling in (place, without_layers(place)))
        if re.search(flag + _OTHER_WORDS.get(flag, ""), notice) and (covers or not named):
            return f"TL says that it skips {flag}" + (" in some layers" if named else "")
    return None
