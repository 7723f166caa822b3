"""The space of cases for one architecture: its knobs, and the case that a row of choices stands for."""

from __future__ import annotations

import copy
import functools
import json
import zlib
from typing import Any

from harness.core.case import ATTENTION, Case, differences, flatten
from harness.space.rows import SIMPLEST, Choice, Row, chosen
from harness.space.rules import Draw, Hold, choice, draw
from harness.space.scope import Schema, Scope
from harness.space.spans import Span, between

INPUT_SHAPE, WEIGHTS, DTYPE = "input_shape", "weights", "dtype_of_run"

# Each value is a set of changes to the simplest case.
_SETTINGS: dict[str, Draw] = {
    "loader": draw({}, {"loader": "boot"}, {ATTENTION: "sdpa"}),
    INPUT_SHAPE: draw(
        {},
        {"batch": 4, "length": 4},
        between(6, 12, usual=8, make=lambda length: {"batch": 1, "length": length}),
        rare=[{"batch": 3, "length": 1}],
        extreme={"long": between(6, 100, unit="tokens", make=lambda length: {"length": length})},
    ),
    "position": draw({}, rare=[{"position": 0}, {"position": -2}]),
    "padding": draw({}, {"padding": "left"}),
    "final_norm": draw({}, {"final_norm": "identity"}),
    "edit": draw({}, {"edit": "in_place"}),
    "hook_flags": draw(
        {},
        {"hook_flags": ["use_hook_mlp_in", "use_attn_result", "use_attn_in"]},
        {"hook_flags": ["use_hook_mlp_in", "use_split_qkv_input"]},
    ),
    "processing": draw(
        {},
        rare=[
            {"processing": {"fold_ln": False}},
            {"processing": {"center_writing_weights": False, "center_unembed": False}},
            {"processing": {"fold_value_biases": False}},
            {"processing": {"refactor_factored_attn_matrices": True}},
            {"processing": {"no_processing": True}},
        ],
    ),
}

HOOK_KNOBS = {"edit", "hook_flags"}
_WEIGHT_SEEDS = 8


class Space:
    def __init__(
        self,
        key: str,
        schema: Schema,
        *,
        seed: int = 0,
        base: dict[str, Any] | None = None,
        impossible: frozenset[Any] = frozenset(),
        needs_media: bool = False,
        inputs: dict[str, Draw] | None = None,
    ) -> None:
        """`base` overrides the simplest case; `impossible` holds setting names and values to leave out.
        `inputs` replaces the rules for some settings."""
        self.key, self.schema, self._base, self._needs_media = key, schema, base or {}, needs_media
        self.pinned: Row = {}  # Choices that every planned row makes.
        # The simplest case has the same weights on every seed, so the ledger can know its wrong answers.
        first_seed = 1 + 2 * (zlib.crc32(f"{seed} {key}".encode()) % 10_000)
        settings = _SETTINGS | {WEIGHTS: draw({}, rare=[{"weight_seed": first_seed + n} for n in range(_WEIGHT_SEEDS)])}
        settings |= inputs or {}
        if "media" in schema.rules and not needs_media:
            settings["with_media"] = choice({}, {"media": True})
        self._settings = {name: _without(rule, impossible) for name, rule in settings.items() if name not in impossible}

    def pin_dtype(self, dtype: str) -> None:
        """Shrinking still shows whether a failure needs it."""
        self._settings[DTYPE], self.pinned[DTYPE] = draw({}, {"dtype": dtype}), Choice(1)

    def without_settings(self) -> Space:
        self._settings = {}
        return self

    @property
    def knobs(self) -> dict[str, Draw]:
        rules = {part.prefix + name: rule for part in self.schema.walk() for name, rule in part.rules.items()}
        return {
            name: rule
            for name, rule in (rules | self._settings).items()
            if isinstance(rule, Draw) and len(rule.values) > 1
        }

    def is_setting(self, name: str) -> bool:
        """Whether the knob is about inputs, loading or the bridge rather than HF's config."""
        return name in self._settings

    def held(self) -> dict[str, str]:
        """Field -> why it is not drawn."""
        return {
            part.prefix + name: rule.reason if isinstance(rule, Hold) else "one tiny size; other sizes follow it"
            for part in self.schema.walk()
            for name, rule in part.rules.items()
            if isinstance(rule, Hold) or (rule.is_field and len(rule.values) == 1)
        }

    def undrawn(self) -> list[str]:
        return [name for part in self.schema.walk() for name in part.undrawn]

    def case(self, row: Row) -> Case:
        settings = dict(self._base)
        for name, rule in self._settings.items():
            settings |= chosen(rule, row.get(name, SIMPLEST))
        scope = Scope(self.schema, row, settings.get("length", 0))
        config = copy.deepcopy(scope.config()) | {ATTENTION: settings.pop(ATTENTION, "eager")}
        wants_media = settings.pop("media", self._needs_media) and "media" in self.schema.rules
        case = Case(architecture=self.key, config=config, **settings)
        return case.model_copy(update={"media": scope.media(case.batch)}) if wants_media else case

    def describe(self, case: Case) -> tuple[dict[str, Any], dict[str, Any]]:
        """How the config and the settings differ from the simplest case's."""
        simplest = self.case({})
        return (
            differences(flatten(case.config), flatten(simplest.config)),
            differences(case.settings(), simplest.settings()),
        )

    def value(self, name: str, choice: Choice) -> Any:
        """With every other knob at its simplest."""
        if name in self._settings:
            return chosen(self._settings[name], choice) or "default"
        return functools.reduce(getattr, name.split("."), Scope(self.schema, {name: choice}))

    def class_in_words(self, name: str, kind: int) -> str:
        span = self.knobs[name].values[kind]
        numbers = span.numbers if isinstance(span, Span) else (0,)
        ends = dict.fromkeys(numbers.index(end(numbers)) for end in (min, max))
        return " to ".join(json.dumps(self.value(name, Choice(kind, step))) for step in ends)

    def boundary(self, name: str, choice: Choice) -> str:
        """In words, that a range fails from this choice on."""
        span: Span = self.knobs[name].values[choice.kind]
        number = span.numbers[choice.step]
        words = f"{number} {span.unit}" if span.unit else f"{name}={self.value(name, choice)}"
        return f"from {words}" + " down" * (span.numbers[-1] < span.numbers[1])


def _without(rule: Draw, impossible: frozenset[Any]) -> Draw:
    changes = {kind: value for kind, value in enumerate(rule.values) if isinstance(value, dict)}
    return rule.without([kind for kind, value in changes.items() if impossible & set(map(str, value.values()))])
