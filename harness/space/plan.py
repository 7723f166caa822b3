"""Which rows a profile runs. A design chooses each knob's class, and Hypothesis draws the value in that class."""

import re
import zlib
from typing import get_args

import numpy as np
from hypothesis import strategies as st

from harness.core.options import Share
from harness.space.covering import Classes, covering, rare_values, spread
from harness.space.fields import HIDDEN_SIZE
from harness.space.knobs import INPUT_SHAPE, WEIGHTS, Space
from harness.space.rows import SIMPLEST, Choice, Row, steps_in
from harness.space.rules import Draw, Theme
from harness.space.strategies import coin_flips_below, examples, in_class, rows

REFERENCE_FAMILIES = ("LlamaForCausalLM", "GPT2LMHeadModel")
"""A property about TL's shared code takes the extreme cases, and a second plain one, of these alone."""

_FEW, _SOME = 3, 10
_RANDOM_ROWS = 60
_ROWS_AT_ONCE = 20  # Hypothesis limits the size of one example.
_EXTREMES_AT_ONCE = 5  # Multipliers multiply.
_FOR_LONG_PROMPTS = re.compile(r"(.*\.)?(layer_types|attention_types|use_sliding_window|rope_type)")


def plan(space: Space, profile: str, run_seed: int) -> dict[Share, list[Row]]:
    """The rows that a property runs on, by the share of cases that it asks for. Each share holds the smaller ones."""
    planner = _Planner(space, zlib.crc32(f"{run_seed} {space.key}".encode()))
    smoke = planner.smoke_classes()
    if profile == "smoke":
        first = planner.with_values(smoke)
        return {"few": first[:_FEW], "some": first, "all": first}
    designed = planner.pair_classes(smoke)
    pairs, extremes = planner.with_values(designed), planner.extreme_rows()
    # Calls that no model can affect are checked on plain cases, with options that the weights' seed draws.
    plain = [planner.finished({}, number) for number in range(1, 4)]
    # A detour keeps a row's gated hooks, so a fault behind a gate could hide one that only an edit in place shows.
    in_place = [planner.finished({"edit": Choice(1)}, 0)] if "edit" in space.knobs else []
    if profile == "ci":
        is_reference = space.key in REFERENCE_FAMILIES
        last = plain[:is_reference] + extremes
        return {
            "few": pairs[:_FEW] + last * is_reference,
            "some": pairs[:_SOME] + in_place + last,
            "all": pairs + in_place + last,
        }
    some = pairs + in_place + extremes + plain
    more = planner.with_values(planner.all_pair_classes(designed), len(pairs)) + planner.random_rows()
    return {"few": pairs[:_SOME] + extremes + plain, "some": some, "all": some + more}


def checkpoint_plan(space: Space) -> dict[Share, list[Row]]:
    """Real weights are dear. Each input runs as a user would run it, and the first also as loaded from disk, with
    gated hooks, edits in place and left padding."""
    inputs = space.knobs.get(INPUT_SHAPE)
    plain: list[Row] = [{}, *({INPUT_SHAPE: Choice(kind)} for kind in range(1, inputs.ordinary if inputs else 0))]
    moved: Row = {name: Choice(1) for name in ("loader", "hook_flags", "edit", "padding") if name in space.knobs}
    rows = [row | space.pinned for row in [plain[0], moved, *plain[1:]]]
    return {"few": rows[:1], "some": rows, "all": rows}


class _Planner:
    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._seed, self._generator = space, seed, np.random.default_rng(seed)
        self._weights = space.knobs.get(WEIGHTS)
        self._knobs = {name: knob for name, knob in space.knobs.items() if name not in (*space.pinned, WEIGHTS)}

    def smoke_classes(self) -> list[Classes]:
        return [{}, *spread(self._knobs, self._generator)]

    def pair_classes(self, smoke: list[Classes]) -> list[Classes]:
        """Every pair of common classes, and every rare class twice. The first `_SOME` rows hold each class."""
        square, flags = self._unmasked()
        early = rare_values(self._knobs, _SOME - len(smoke) - 1, self._generator)
        late = rare_values(self._knobs, 0, self._generator)
        widths = {name: knob.common for name, knob in self._knobs.items()}
        return [*smoke, square, *covering(widths, self._generator, [*smoke, square, flags], early + late), flags]

    def all_pair_classes(self, done: list[Classes]) -> list[Classes]:
        return list(covering({name: knob.ordinary for name, knob in self._knobs.items()}, self._generator, done))

    def _unmasked(self) -> tuple[Classes, Classes]:
        """In a covering row one choice can switch off the part that another breaks. These two move one kind only:
        every size that can equal the hidden size, and then every flag and multiplier."""
        space = self._space
        fields = {name: knob for name, knob in self._knobs.items() if not space.is_setting(name)}
        sizes = {
            name: [space.value(name, Choice(kind)) for kind in range(knob.ordinary)]
            for name, knob in fields.items()
            if knob.is_size
        }
        square = {name: values.index(HIDDEN_SIZE) for name, values in sizes.items() if HIDDEN_SIZE in values}
        return square, {name: 1 for name, knob in fields.items() if name not in sizes and knob.ordinary > 1}

    def with_values(self, designed: list[Classes], first_number: int = 0) -> list[Row]:
        def values(classes: Classes) -> st.SearchStrategy[Row]:
            moved = {
                name: in_class(self._knobs[name], kind, coin_flips_below) for name, kind in classes.items() if kind
            }
            return st.tuples(*moved.values()).map(lambda choices: dict(zip(moved, choices, strict=True)))

        drawn: list[Row] = []
        for start in range(0, len(designed), _ROWS_AT_ONCE):
            together = st.tuples(*map(values, designed[start : start + _ROWS_AT_ONCE]))
            drawn += examples(together, 1, self._seed + first_number + start)[0]
        return [self.finished(row, number) for number, row in enumerate(drawn, first_number)]

    def extreme_rows(self) -> list[Row]:
        """Each extreme class at its far end. The other knobs stay simple, so that nothing else blocks these rows."""
        found: list[Row] = []
        for theme in get_args(Theme):
            ends = [(name, _far_end(knob, theme)) for name, knob in self._knobs.items() if theme in knob.themes]
            if theme == "long":
                found += [self._crossed_by_long_prompts() | dict(ends)] if ends else []
            else:
                found += [dict(ends[n : n + _EXTREMES_AT_ONCE]) for n in range(0, len(ends), _EXTREMES_AT_ONCE)]
        return [self.finished(row, number) for number, row in enumerate(found, 1)]

    def _crossed_by_long_prompts(self) -> Row:
        return {
            name: Choice(int(self._generator.integers(1, knob.ordinary)))
            for name, knob in self._knobs.items()
            if _FOR_LONG_PROMPTS.fullmatch(name) and knob.ordinary > 1
        }

    def random_rows(self) -> list[Row]:
        drawn = examples(rows(self._knobs, coin_flips_below), _RANDOM_ROWS, self._seed)
        return [self.finished(row, number) for number, row in enumerate(drawn, 1)]

    def finished(self, row: Row, number: int) -> Row:
        """Every row but the first gets weights that depend on the run's seed."""
        weights = {WEIGHTS: Choice(1 + (number - 1) % (self._weights.ordinary - 1))} if number and self._weights else {}
        return {name: choice for name, choice in row.items() if choice != SIMPLEST} | weights | self._space.pinned


def _far_end(knob: Draw, theme: Theme) -> Choice:
    kind = knob.ordinary + knob.themes.index(theme)
    return Choice(kind, steps_in(knob, kind) - 1)
