"""The behaviour diff: how what a user can see differs between the base and the head, on the same cases."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.core.case import Case
from harness.core.outcomes import TOLERANCE, Mode, without_layers
from harness.core.results import Difference, Finding, How, Result, Standing
from harness.gate.pairs import finding_on, may_show_in

BEHAVIOUR = "behaviour"
WRAPPING = "output:wrapping"
_CLAIM = "Nothing that a user can see vanishes, and nothing changes unless a finding or a fix explains it."
_SMALLEST_SIZE = 0.1  # Weights and activations are drawn near 1, so what cancels to zero still has their rounding.
_MASKED = 1e30


@dataclass(frozen=True)
class Raises:
    exception: str


@dataclass(frozen=True)
class Idle:
    """A hook that exists, but does nothing."""

    how: str


Value = NDArray[np.float64] | str | Raises | Idle
Snapshot = dict[str, Value]
"""Keyed by subject, such as `hook:blocks.0.attn.hook_z` or `cfg:eps`."""


@dataclass(frozen=True)
class Observation:
    case: Case
    snapshots: dict[Mode, Snapshot]  # Empty if HF cannot build the case.

    def saw_a_bridge(self) -> bool:
        return any(len(snapshot) > 1 for snapshot in self.snapshots.values())


@dataclass(frozen=True)
class Change:
    """One subject in one mode of one case."""

    case: Case
    mode: Mode
    subject: str
    how: How
    detail: str
    could_be_rounding: bool


def changes(before: Observation, after: Observation) -> Iterator[Change]:
    for mode, new in after.snapshots.items():
        if old := before.snapshots.get(mode):
            wrapped = not any(isinstance(side[WRAPPING], Raises) for side in (old, new))
            for subject in old | new if wrapped else [WRAPPING]:
                found = _difference(old.get(subject), new.get(subject))
                # An edit is there only where its hook fires, and that is reported for the hook.
                if found and (not subject.startswith("edit:") or (subject in old and subject in new)):
                    yield Change(after.case, mode, subject, *found, _are_alike(old.get(subject), new.get(subject)))


def is_rounding(change: Change, before: Observation, after: Observation) -> bool:
    """Given the same case in float64 with its ties broken: whether the two sides agree there."""
    old, new = (side.snapshots.get(change.mode, {}).get(change.subject) for side in (before, after))
    return change.could_be_rounding and _are_alike(old, new) and _difference(old, new) is None


def _are_alike(old: Value | None, new: Value | None) -> bool:
    return isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.shape == new.shape


def _difference(old: Value | None, new: Value | None) -> tuple[How, str] | None:
    if old is None:
        return None if new is None or isinstance(new, Raises) else ("appeared", "")
    if new is None:
        return None if isinstance(old, Raises) else ("vanished", "")
    if isinstance(old, Raises | Idle):
        return None if isinstance(new, Raises | Idle) else ("appeared", "it works now")
    if isinstance(new, Idle):
        return "vanished", f"it {new.how} now"
    if isinstance(new, Raises):
        return "raises", new.exception
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return _numeric_difference(old, new)
    return None if _shown(old) == _shown(new) else ("changed", f"{_shown(old)[:80]} became {_shown(new)[:80]}")


def _shown(value: Value) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, np.ndarray) else str(value)


def _numeric_difference(old: NDArray[np.float64], new: NDArray[np.float64]) -> tuple[How, str] | None:
    if old.shape != new.shape:
        return "reshaped", f"{list(old.shape)} became {list(new.shape)}"
    ordinary = np.abs(old) < _MASKED
    if not np.array_equal(ordinary, np.abs(new) < _MASKED) or not np.array_equal(np.isnan(old), np.isnan(new)):
        return "changed", "other entries are masked or not finite"
    size = np.abs(old[ordinary]).max(initial=_SMALLEST_SIZE)
    error = np.abs(old[ordinary] - new[ordinary]).max(initial=0.0) / size
    return ("changed", f"by {error:.2g} of its size") if error > TOLERANCE else None


def standing_of(change: Change, simplest: Case, explanations: list[Finding], all_properties_ran: bool) -> Standing:
    """`explanations` are the fixes and the new findings. Some properties alone cannot vouch for every fix."""
    if change.how == "appeared":
        return "noted"
    if change.how == "vanished":
        return "blocking"
    place = without_layers(change.subject.removeprefix("hook:").replace(":", "."))
    if any(f.signature()[2] == place or may_show_in(f, change.case, simplest) for f in explanations):
        return "explained"
    return "blocking" if all_properties_ran else "noted"


def summed_up(judged: list[tuple[Change, Standing]]) -> list[tuple[Change, Difference]]:
    """One difference for all layers, modes and cases, told by its first change. A blocking one goes first."""
    first: dict[tuple[str, How], tuple[Change, Standing]] = {}
    for change, standing in sorted(judged, key=lambda pair: pair[1] != "blocking"):
        first.setdefault((subject_of(change), change.how), (change, standing))
    summary = []
    for (subject, how), (change, standing) in first.items():
        key, mode, detail = change.case.architecture, change.mode, change.detail
        found = Difference(architecture=key, subject=subject, how=how, mode=mode, detail=detail, standing=standing)
        summary.append((change, found))
    return summary


def subject_of(change: Change) -> str:
    return without_layers(change.subject)


def failed_result(differences: list[tuple[Change, Difference]], simplest: Case, examples: int) -> Result | None:
    """The blocking differences as one finding for each way of differing, so that every report format shows them."""
    by_how: dict[How, list[Change]] = {}
    for change, difference in differences:
        if difference.standing == "blocking":
            by_how.setdefault(change.how, []).append(change)
    findings = []
    for how, (first, *others) in by_how.items():
        listed = ", ".join(subject_of(change) for change in others[:8]) + ", ..." * (len(others) > 8)
        detail = f"{first.subject} {how}" + f" ({first.detail})" * bool(first.detail)
        findings.append(
            finding_on(
                first.case,
                simplest,
                property=BEHAVIOUR,
                symptom=f"{BEHAVIOUR}: {how}",
                mode=first.mode,
                where=first.subject.partition(":")[2],
                claim=_CLAIM,
                detail=detail + f"; and {len(others)} more: {listed}" * bool(others),
            )
        )
    result = Result(architecture=simplest.architecture, property=BEHAVIOUR, status="failed", examples=examples)
    return result.model_copy(update={"findings": findings}) if findings else None
