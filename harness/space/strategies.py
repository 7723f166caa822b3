"""Hypothesis strategies for rows."""

from collections.abc import Callable
from typing import TypeVar

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from harness.space.rows import SIMPLEST, Choice, Row, steps_in
from harness.space.rules import Draw

T = TypeVar("T")
Below = Callable[[int], st.SearchStrategy[int]]
"""A strategy for the whole numbers below a count, which shrinks to zero."""

_EXTREME_ODDS = 24  # Large models are dear.


def integers_below(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


@st.composite
def coin_flips_below(draw: st.DrawFn, count: int) -> int:
    """For plans. Hypothesis mixes constants from loaded modules into its integers, so the two sides of a gate, or two
    workers, would draw different cases from one seed. It leaves booleans alone."""
    places = (count - 1).bit_length() + 2 * (count & (count - 1) > 0)
    return sum(draw(st.booleans()) << place for place in range(places)) % count


@st.composite
def in_class(draw: st.DrawFn, knob: Draw, kind: int, below: Below) -> Choice:
    steps = steps_in(knob, kind)
    return Choice(kind, draw(below(steps)) if steps > 1 else 0)


@st.composite
def choices(draw: st.DrawFn, knob: Draw, below: Below) -> Choice:
    """Common classes come more often than rare ones, and extreme ones seldom."""
    odds = [max(3, knob.ordinary - knob.common)] * knob.common + [1] * (knob.ordinary - knob.common)
    kinds = [kind for kind, count in enumerate(odds) for _ in range(count)]
    if knob.themes:
        kinds = sorted(kinds * -(-_EXTREME_ODDS // len(kinds))) + list(range(knob.ordinary, len(knob.values)))
    return draw(in_class(knob, kinds[draw(below(len(kinds)))], below))


def rows(knobs: dict[str, Draw], below: Below = integers_below) -> st.SearchStrategy[Row]:
    """Any row. It shrinks to the simplest."""
    every = st.fixed_dictionaries({name: choices(knob, below) for name, knob in knobs.items()})
    return every.map(lambda row: {name: row[name] for name in knobs if row[name] != SIMPLEST})


def examples(strategy: st.SearchStrategy[T], count: int, own_seed: int) -> list[T]:
    """At most `count` of them, which depend on the seed alone."""
    drawn: list[T] = []

    @seed(own_seed)
    @settings(
        max_examples=count + 1,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect(example: T) -> None:
        drawn.append(example)

    collect()
    return drawn[1:] or drawn  # Hypothesis always starts with the simplest.
