"""Ranges of numbers, from which Hypothesis draws a knob's value."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Span:
    numbers: tuple[float, ...]  # The simplest first. A failure shrinks towards it.
    unit: str = ""  # What the numbers count, such as "layers".
    make: Callable[[Any], Any] = lambda number: number  # Turns a number into the knob's value.

    def at(self, step: int) -> Any:
        return self.make(self.numbers[step])


def between(
    first: float, last: float, *, usual: float | None = None, unit: str = "", make: Callable[[Any], Any] | None = None
) -> Span:
    """Every whole number from `first` to `last`, or for floats every number of three digits. Either may be larger.

    The simplest is `usual`, or else `first`.
    """
    low, high = sorted((first, last))
    numbers: list[float]
    if isinstance(low, int) and isinstance(high, int):
        numbers = list(range(low, high + 1))
    elif low <= 0:
        raise ValueError(f"a range of floats must be positive, not from {first} to {last}")
    else:
        powers = range(math.floor(math.log10(low)) - 2, math.floor(math.log10(high)) - 1)
        rounded = (float(f"{digits}e{power}") for power in powers for digits in range(100, 1000))
        numbers = [float(low), *(number for number in rounded if low < number < high), float(high)]
    numbers = numbers if first < last else numbers[::-1]
    return Span(tuple(dict.fromkeys(numbers if usual is None else [usual, *numbers])), unit, make or Span.make)
