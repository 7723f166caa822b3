"""Drawing a call's options, and shrinking a failure to the options that it needs.

Options are given as name -> values, the simplest first. A *row* is one value for each.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from harness.checking.checks import Check, Excuse
from harness.checking.reproducer import Probe
from harness.models.specimen import Specimen

Options = Mapping[str, Sequence[Any]]
Row = dict[str, Any]

_DETOURS = 3


def chance(specimen: Specimen, label: str) -> random.Random:
    """Only the weight seed decides, so that a case keeps its draws while its config is shrunk."""
    return random.Random(f"{specimen.case.weight_seed} {label}")


def drawn_rows(options: Options, source: random.Random, at_least: int = 1) -> list[Row]:
    """As few rows as hold every value. Which values meet differs with the seed and the architecture."""
    count = max(at_least, *map(len, options.values()))
    columns = {}
    for name, values in options.items():
        columns[name] = [*values, *source.choices(values, k=count - len(values))]
        source.shuffle(columns[name])
    return [{name: column[n] for name, column in columns.items()} for n in range(count)]


def symptom_of(specimen: Specimen, probe: Probe, unless: Excuse | None = None, **arguments: Any) -> str | None:
    """How the probe fails, if it does. Nothing is recorded."""
    trial = Check(specimen, "trial")
    trial(probe, unless=unless, **arguments)
    return next((failure.symptom for failure in trial.verdict.failures), None)


def check_options(
    specimen: Specimen,
    check: Check,
    probe: Probe,
    options: Options,
    *,
    unless: Callable[[Row], Excuse] | None = None,
    at_least: int = 1,
    **fixed: Any,
) -> bool:
    """Check `probe` on drawn rows, and say whether none failed.

    The place of a failure is its needed options, such as `mask=gap per_token=True`. A row that fails, is refused or is
    excused runs again without one of them, so that its other values are still compared.
    """
    simplest = {name: values[0] for name, values in options.items()}

    def excuse(row: Row) -> Excuse | None:
        return unless(row) if unless else None

    def ending(row: Row) -> tuple[bool, str | None]:
        trial = Check(specimen, "trial")
        held = bool(trial(probe, unless=excuse(row), **fixed, **row))
        return held, next((failure.symptom for failure in trial.verdict.failures), None)

    triggers: list[Row] = []
    sound = True
    for row in drawn_rows(options, chance(specimen, probe.__name__), at_least):
        for _ in range(1 + _DETOURS):
            if {} in triggers:
                return sound
            for trigger in triggers:
                if trigger.items() <= row.items():
                    last = list(trigger)[-1]
                    row = row | {last: simplest[last]}
            if check.holds(probe, **fixed, **row):
                break
            smallest, how = row, ending(row)
            for name in options:
                if smallest[name] != simplest[name] and ending(simpler := smallest | {name: simplest[name]}) == how:
                    smallest = simpler
            triggers.append({name: value for name, value in smallest.items() if value != simplest[name]})
            place = " ".join(f"{name}={value}" for name, value in triggers[-1].items())
            check(probe, where=place or None, unless=excuse(smallest), **fixed, **smallest)
            sound &= how[1] is None
    return sound


def first_difference(actual: dict[str, Any], expected: dict[str, Any]) -> tuple[Any, Any]:
    """For a probe with several named results: the first pair that differs, or else the last. A missing one is empty."""
    for name in {**expected, **actual}:
        ours, theirs = (torch.as_tensor(side.get(name, [])).double().clamp(-1e4, 1e4) for side in (actual, expected))
        # Tighter than the tolerance would end the search at a pair that then passes.
        if ours.shape != theirs.shape or not ((ours - theirs).abs() <= 1e-4 * largest(theirs)).all():
            break
    return ours, theirs


def largest(values: Any) -> Any:
    return values.abs().max() if values.numel() else 0
