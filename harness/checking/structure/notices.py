"""What TL says, in warnings and in its log, while it enters compatibility mode."""

from __future__ import annotations

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from logging.handlers import BufferingHandler

from harness.core.outcomes import without_layers
from harness.models.specimen import Specimen, once

_PLACE = re.compile(r"\b\w*blocks\.(?:N|\d+)(?:\.\w+)*")
_OTHER_WORDS = {"fold_ln": r"|does not fold \w*blocks\."}


@once(per_mode=True)
def notices(specimen: Specimen) -> list[str]:
    """A sandbox silences both channels, so this listens to a second bridge. Ask only after a step proves skipped."""
    with _listening() as heard:
        specimen.new_bridge()
    return heard


def announcement(heard: list[str], flag: str, place: str) -> str | None:
    """An excuse, if a notice names this flag. One that names places speaks only for those."""
    for notice in heard:
        named = _PLACE.findall(notice)
        covers = any(f"{spelling}.".startswith(f"{n}.") for n in named for spelling in (place, without_layers(place)))
        if re.search(flag + _OTHER_WORDS.get(flag, ""), notice) and (covers or not named):
            return f"TL says that it skips {flag}" + (" in some layers" if named else "")
    return None


@contextlib.contextmanager
def _listening() -> Iterator[list[str]]:
    heard: list[str] = []
    root, log = logging.getLogger(), BufferingHandler(capacity=10_000)
    log.setLevel(logging.WARNING)
    silenced, handlers, root.handlers = root.manager.disable, root.handlers, [log]
    logging.disable(logging.NOTSET)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            yield heard
    finally:
        root.handlers = handlers
        logging.disable(silenced)
    heard += [str(warning.message) for warning in warned] + [record.getMessage() for record in log.buffer]
