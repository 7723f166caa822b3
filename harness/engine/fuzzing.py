"""Sharing the time of an open-ended search: short turns, each with a fresh seed."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

_SHORTEST_TURN, _LONGEST_TURN = 3.0, 60.0


@dataclass(frozen=True)
class Turn:
    """One slice of fuzzing."""

    seed: int
    seconds: float
    unexecuted: dict[str, list[int]] | None = None  # The adapter's lines that earlier turns did not run.


class Schedule:
    """Hands out turns round-robin until the time is up."""

    def __init__(self, keys: list[str], workers: int, seconds: float, seed: int) -> None:
        self._deadline = time.monotonic() + seconds
        self._keys = list(keys)
        self._order = itertools.cycle(keys)
        self._seeds = itertools.count(seed)
        self._share = seconds * workers / max(len(keys), workers)

    def drop(self, key: str) -> None:
        """Nothing can be learnt about it here."""
        self._keys = [other for other in self._keys if other != key]

    def take(self, count: int) -> Iterator[tuple[str, Turn]]:
        for _ in range(count):
            left = self._deadline - time.monotonic()
            if left > 0 and self._keys:
                key = next(key for key in self._order if key in self._keys)
                seconds = min(left, max(_SHORTEST_TURN, min(self._share, _LONGEST_TURN)))
                yield key, Turn(seed=next(self._seeds), seconds=seconds)
