"""Which rows a profile runs: the simplest, then a design that covers the knobs, then random draws."""

import zlib
from collections.abc import Iterator

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from harness.space.fields import HIDDEN_SIZE
from harness.space.knobs import Space
from harness.space.rules import Draw
from harness.space.scope import Row

_RANDOM_ROWS = {"smoke": 0, "ci": 3, "deep": 60}
SMALLER_PROFILE = {"smoke": "smoke", "ci": "smoke", "deep": "ci"}
_ROWS_FOR_RARE_VALUES = 18


def plan(space: Space, profile: str, run_seed: int) -> list[Row]:
    knobs = {name: knob for name, knob in space.knobs.items() if name not in space.pinned}
    own_seed = zlib.crc32(f"{run_seed} {space.key}".encode())
    generator = np.random.default_rng(own_seed)
    if profile == "smoke":
        designed = _spread(knobs, generator)
    else:
        designed = [*_unmasked(space, knobs), *covering_rows(knobs, generator, all_values=profile == "deep")]
    drawn = random_rows(knobs, _RANDOM_ROWS[profile], own_seed)
    return [{name: index for name, index in row.items() if index} | space.pinned for row in [{}, *designed, *drawn]]


def _unmasked(space: Space, knobs: dict[str, Draw]) -> list[Row]:
    """In a covering row one choice can switch off the part that another breaks. These two move one kind only:
    every size that can equal the hidden size, and then every flag and multiplier."""
    fields = {name: knob for name, knob in knobs.items() if not space.is_setting(name)}
    sizes = {name: space.values(name) for name, knob in fields.items() if knob.is_size}
    square = {name: values.index(HIDDEN_SIZE) for name, values in sizes.items() if HIDDEN_SIZE in values}
    return [square, {name: 1 for name in fields if name not in sizes}]


def _spread(knobs: dict[str, Draw], generator: np.random.Generator) -> list[Row]:
    """Three rows. Each knob leaves its simplest value in two of them, or in one if the others are rare."""
    rows: list[Row] = [{}, {}, {}]
    for name, knob in knobs.items():
        first, second, _ = generator.permutation(3)
        rows[first][name] = 1 if knob.common > 1 else int(generator.integers(1, len(knob.values)))
        rows[second][name] = knob.common - 1
    return rows


def covering_rows(knobs: dict[str, Draw], generator: np.random.Generator, all_values: bool) -> Iterator[Row]:
    """A greedy covering array: every pair of common values, and every rare value twice."""
    names = list(knobs)
    widths = [len(knob.values) if all_values else knob.common for knob in knobs.values()]
    starts = np.cumsum([0, *widths])
    owner = np.repeat(np.arange(len(names)), widths)
    has_choice = np.repeat(widths, widths) > 1
    missing = (owner[:, None] != owner[None, :]) & (has_choice[:, None] | has_choice[None, :])
    schedule: list[Row] = [{} for _ in range(0 if all_values else _ROWS_FOR_RARE_VALUES)]
    for name, width in zip(names, widths, strict=True):
        rare = list(range(width, len(knobs[name].values))) * 2
        schedule += [{} for _ in range(len(rare) - len(schedule))]
        for slot, value in zip(generator.permutation(len(schedule)), rare, strict=False):
            schedule[slot][name] = value
    while schedule or missing.any():
        row = schedule.pop() if schedule else {}
        # Share of each value in the row: 1 once chosen, spread evenly while its knob is still open.
        share = np.where([names[knob] in row for knob in owner], 0.0, 1.0 / np.repeat(widths, widths))
        for knob in generator.permutation(len(names)):
            if names[knob] not in row:
                span = slice(starts[knob], starts[knob + 1])
                gain = missing[span] @ share + generator.random(widths[knob]) * 1e-3
                row[names[knob]] = int(gain.argmax())
                share[span] = np.arange(widths[knob]) == row[names[knob]]
        missing[np.ix_(share == 1, share == 1)] = False
        yield row


@st.composite
def rows(draw: st.DrawFn, knobs: dict[str, Draw]) -> Row:
    """Built from booleans alone: Hypothesis mixes constants from loaded modules into integer draws."""
    row = {}
    for name, knob in knobs.items():
        weighted = [*range(knob.common)] * max(2, len(knob.values) - knob.common) + [*range(len(knob.values))]
        bits = sum(draw(st.booleans()) << place for place in range(len(weighted).bit_length() + 1))
        row[name] = weighted[bits % len(weighted)]
    return row


def random_rows(knobs: dict[str, Draw], count: int, own_seed: int) -> list[Row]:
    drawn: list[Row] = []
    if count:

        @seed(own_seed)
        @settings(
            max_examples=count + 1,
            phases=[Phase.generate],
            database=None,
            deadline=None,
            derandomize=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(rows(knobs))
        def collect(row: Row) -> None:
            drawn.append(row)

        collect()
    return drawn[1:]  # Hypothesis always starts with the simplest row.
