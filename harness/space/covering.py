"""Designs that say which class of values each knob takes in each row."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.space.rules import Draw

Classes = dict[str, int]
"""Knob -> the index of its class. A knob that is left out has its simplest value."""


def spread(knobs: dict[str, Draw], generator: np.random.Generator) -> list[Classes]:
    """Three rows. The first moves every knob with a second common value, and two of them hold every common value."""
    rows: list[Classes] = [{}, {}, {}]
    for name, knob in knobs.items():
        other = int(generator.integers(1, 3))
        if knob.common > 2:
            rows[0][name], rows[1][name] = other, 3 - other
        elif knob.common == 2:
            rows[0][name] = rows[other][name] = 1
        elif knob.ordinary > 1:
            rows[other][name] = int(generator.integers(1, knob.ordinary))
    return rows


def rare_values(knobs: dict[str, Draw], count: int, generator: np.random.Generator) -> list[Classes]:
    """`count` rows, or more if they must be, that hold each rare class once and leave the other knobs open."""
    rows: list[Classes] = [{} for _ in range(max([count, *(knob.ordinary - knob.common for knob in knobs.values())]))]
    for name, knob in knobs.items():
        for slot, kind in zip(generator.permutation(len(rows)), range(knob.common, knob.ordinary), strict=False):
            rows[slot][name] = kind
    return rows


def covering(
    widths: dict[str, int], generator: np.random.Generator, done: Sequence[Classes] = (), begun: Sequence[Classes] = ()
) -> Iterator[Classes]:
    """A greedy covering array, for every pair of each knob's first `widths` classes that the rows `done` lack.

    Its first rows complete those that are `begun`.
    """
    names, sizes = list(widths), list(widths.values())
    starts = np.cumsum([0, *sizes])
    owner = np.repeat(np.arange(len(names)), sizes)
    kind = np.arange(len(owner)) - starts[owner]
    has_choice = np.repeat(sizes, sizes) > 1
    missing = (owner[:, None] != owner[None, :]) & (has_choice[:, None] | has_choice[None, :])

    def held_by(row: Classes) -> np.ndarray:
        return kind == np.array([row.get(name, 0) for name in names], dtype=int)[owner]

    for row in done:
        missing[np.ix_(held_by(row), held_by(row))] = False
    waiting = list(begun)
    while waiting or missing.any():
        row = dict(waiting.pop(0)) if waiting else {}
        # Share of each class in the row: 1 once chosen, spread evenly while its knob is still open.
        share = np.where([names[knob] in row for knob in owner], held_by(row), 1.0 / np.repeat(sizes, sizes))
        for knob in generator.permutation(len(names)):
            if names[knob] not in row:
                span = slice(starts[knob], starts[knob + 1])
                gain = missing[span] @ share + generator.random(sizes[knob]) * 1e-3
                row[names[knob]] = int(gain.argmax())
                share[span] = kind[span] == row[names[knob]]
        missing[np.ix_(held_by(row), held_by(row))] = False
        yield row
