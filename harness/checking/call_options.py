"""Drawing a call's options, and shrinking a failure to the options that it needs.

Options are given as name -> values, the simplest first. A *row* is one value for each.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.excuses import Excuse
from harness.checking.reproducer import Probe
from harness.core.case import Case
from harness.core.outcomes import TOLERANCE, Kind, Outcome
from harness.models.specimen import Specimen

Options = Mapping[str, Sequence[Any]]
Row = dict[str, Any]

_DETOURS = 3


def is_plain(case: Case) -> bool:
    """Whether the settings are the simplest ones. A call that no model or setting can affect is checked only then."""
    settings = {"batch", "length", "loader", "final_norm", "processing", "hook_flags", "edit", "padding", "position"}
    settings -= {"batch", "length"} if case.prompt else set()
    return not case.model_dump(include=settings, exclude_defaults=True)


def drawn_rows(options: Options, source: random.Random) -> list[Row]:
    """As few rows as hold every value. Which values meet differs with the seed and the architecture."""
    count = max(map(len, options.values()))
    columns = {}
    for name, values in options.items():
        columns[name] = [*values, *source.choices(values, k=count - len(values))]
        source.shuffle(columns[name])
    return [{name: column[n] for name, column in columns.items()} for n in range(count)]


def every_row(options: Options) -> list[Row]:
    return [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]


def trial(specimen: Specimen, probe: Probe, unless: Excuse | None = None, **arguments: Any) -> Outcome:
    """A comparison that is not recorded. A refusal ends it as a crash does."""
    return Check(specimen, "trial", refusals=())(probe, unless=unless, **arguments)


def ending(outcome: Outcome) -> tuple[Kind, str]:
    """Equal for two trials that end alike, so that shrinking does not slip from one fault to another."""
    return outcome.kind, outcome.failure.symptom if outcome.failure and outcome.failure.exception else ""


def check_options(
    specimen: Specimen,
    check: Check,
    probe: Probe,
    options: Options,
    *,
    unless: Callable[[Row], Excuse] | None = None,
    exhaustive: bool = False,
    **fixed: Any,
) -> bool:
    """Check `probe` on drawn rows, or on all if they are few and cheap. Say whether it held on the simplest one.

    The place of a failure is its needed options, such as `mask=gap per_token=True`. A row that fails, is refused or is
    excused runs again without one of them, so that its other values are still compared.
    """
    simplest = {name: values[0] for name, values in options.items()}

    def attempt(row: Row) -> Outcome:
        return trial(specimen, probe, unless(row) if unless else None, **fixed, **row)

    triggers: list[Row] = []
    tried: list[Row] = []
    for row in every_row(options) if exhaustive else drawn_rows(options, specimen.random(probe.__name__)):
        for _ in range(1 + _DETOURS):
            row = _without(triggers, row, simplest)
            if row in tried:
                break
            tried.append(row)
            if outcome := attempt(row):
                check.record(outcome)
                break
            least = row
            for name, value in simplest.items():
                if least[name] != value and ending(attempt(least | {name: value})) == ending(outcome):
                    least = least | {name: value}
            triggers.append({name: value for name, value in least.items() if value != simplest[name]})
            place = " ".join(f"{name}={value}" for name, value in triggers[-1].items())
            check(probe, where=place or None, unless=unless(least) if unless else None, **fixed, **least)
            if not place:
                return False
    return True


def _without(triggers: list[Row], row: Row, simplest: Row) -> Row:
    for trigger in triggers:
        if trigger.items() <= row.items():
            last = list(trigger)[-1]
            row = row | {last: simplest[last]}
    return row


def differ(ours: Tensor, theirs: Tensor) -> bool:
    size = theirs.abs().max() if theirs.numel() else 0
    return ours.shape != theirs.shape or not ((ours - theirs).abs() <= TOLERANCE * size).all()


def first_difference(actual: dict[str, Any], expected: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """For a probe with several named results: the first pair that differs, or else the last. A missing one is empty."""
    for name in expected | actual:
        ours, theirs = (torch.as_tensor(side.get(name, [])).double() for side in (actual, expected))
        # Masked attention scores are infinite or huge, and would dwarf the rest.
        ours, theirs = (values.masked_fill(values < -1e8, -1) for values in (ours, theirs))
        if differ(ours, theirs):
            break
    return ours, theirs
