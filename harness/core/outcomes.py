"""How a comparison can end, and the one rule that turns those endings into a status."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from pydantic import BaseModel

TOLERANCE = 1e-4
"""Largest accepted error, relative to the size of the compared terms. One rule for everything."""

NEAR_MISS = 1e-2
"""An error below this may be rounding, or the faint trace of another fault."""

Status = Literal["passed", "failed", "known", "not_applicable", "unavailable", "error"]
WORST_FIRST: tuple[Status, ...] = ("error", "failed", "known", "passed", "not_applicable", "unavailable")
Mode = Literal["raw", "compat"]
Signature = tuple[str, str, str]

ABOUT_OUTPUT: dict[Mode, set[str]] = {"raw": {"hf_parity"}, "compat": {"hf_parity", "compat_invariance"}}
"""In each mode, the properties that say whether the forward pass is right."""


class Kind(str, Enum):
    HELD = "held"
    FAILED = "failed"  # The claim was put to the test, and is false.
    CRASHED = "crashed"  # TL raised before there was anything to compare.
    BLOCKED = "blocked"  # A property that this one needs has failed.
    REFUSED = "refused"  # TL declined in a way that is on the reviewed list.
    EXCUSED = "excused"  # HF alone does not meet the claim either.
    DISMISSED = "dismissed"  # It failed, and HF's own rounding, tie or kernel explains why.
    NOT_APPLICABLE = "not_applicable"  # The model lacks what the claim is about.
    REJECTED = "rejected"  # HF itself cannot build or run the case.
    UNAVAILABLE = "unavailable"  # This environment lacks something.
    ERROR = "error"  # lenscheck's own fault.


WAYS_OUT = (Kind.REFUSED, Kind.EXCUSED, Kind.DISMISSED, Kind.NOT_APPLICABLE, Kind.REJECTED, Kind.UNAVAILABLE)
"""Endings that neither pass nor fail. Every report counts them."""


class Failure(BaseModel):
    """One broken claim on one case."""

    property: str  # The property at fault. Under any other property this failure is what blocks it.
    symptom: str  # Stable across cases: no sizes, values or layer numbers.
    mode: Mode = "raw"
    where: str | None = None  # The first hook at which TL and HF part, or the hook or accessor at fault.
    claim: str = ""
    detail: str = ""
    hint: str | None = None  # What the numbers turn out to be, such as "`hook_q` holds HF's keys".
    holds: str | None = None  # The role of the HF tensor that the hook at fault holds.
    probe: str = ""  # The name of the function that compared or crashed.
    exception: str | None = None  # The type of what TL raised.
    declined: bool = False  # TL raised it on purpose, but it is not on the list of refusals.
    fatal: bool = False  # The process died, hung or ran out of memory.
    error: float | None = None  # None unless two finite tensors were compared.
    expected: list[float | str] = []  # A few values around the worst element.
    actual: list[float | str] = []
    ratio: float | None = None  # actual / expected, when that is constant.
    trial: str | None = None  # Equal for two failures of the same probe and place, on the same model and input.
    fingerprint: float | None = None  # Equal for two such failures if TL gave the same wrong numbers.
    adapter: dict[str, Any] = {}  # Facts about the adapter, for ledger conditions.
    script: str = ""

    def signature(self) -> Signature:
        """Equal for two failures that look like the same fault."""
        return self.property, self.symptom, without_layers(self.where or "")


@dataclass(frozen=True)
class Outcome:
    """How one comparison ended. It is true if the claim held."""

    kind: Kind
    reason: str = ""  # For a way out or an error.
    error: float = 0.0  # For a claim that held.
    failure: Failure | None = None
    refusal: str | None = None  # The id on the list of refusals.

    def __bool__(self) -> bool:
        return self.kind is Kind.HELD

    def as_obstacle(self) -> Outcome:
        """This failure, for a property that it blocks. That one sees too few of the wrong numbers to judge them."""
        assert self.failure is not None
        return Outcome(Kind.BLOCKED, failure=self.failure.model_copy(update={"fingerprint": None}))


@dataclass(frozen=True)
class Verdict:
    """The outcomes of one property on one case."""

    outcomes: tuple[Outcome, ...] = ()
    hooks: Mapping[str, str | None] = field(default_factory=dict)  # Hook -> why it was not compared, or None.
    unwrapped: str | None = None  # Why TL declined to wrap the model at all.

    @classmethod
    def of(cls, kind: Kind, reason: str) -> Verdict:
        return cls((Outcome(kind, reason),))

    @property
    def failures(self) -> list[Failure]:
        return [outcome.failure for outcome in self.outcomes if outcome.failure]

    @property
    def compared(self) -> bool:
        return self.has(Kind.HELD, Kind.FAILED)

    @property
    def error(self) -> float:
        """The largest error among the comparisons that held."""
        return max((outcome.error for outcome in self.outcomes), default=0.0)

    @property
    def ran(self) -> bool:
        return not self.has(Kind.REJECTED, Kind.UNAVAILABLE, Kind.ERROR)

    def has(self, *kinds: Kind) -> bool:
        return any(outcome.kind in kinds for outcome in self.outcomes)

    def reasons(self, *kinds: Kind) -> list[str]:
        """In the order of `kinds`."""
        return [outcome.reason for kind in kinds for outcome in self.outcomes if outcome.kind is kind]

    def recurrence(self, failure: Failure) -> Failure | None:
        return next((again for again in self.failures if again.signature() == failure.signature()), None)


def condensed(outcomes: Iterable[Outcome]) -> tuple[Outcome, ...]:
    """One outcome for all that held, one for each reason, and the first failure of each signature."""
    kept: dict[object, Outcome] = {}
    for outcome in outcomes:
        key = outcome.failure.signature() if outcome.failure else (outcome.kind, outcome.reason)
        first = kept.setdefault(key, outcome)
        if outcome.error > first.error:
            kept[key] = outcome
        elif first.failure and outcome.failure and outcome.kind is Kind.FAILED and first is not outcome:
            # The later layers and the other mode count too, or a second bug could hide in them.
            total = (first.failure.fingerprint or 0.0) + (outcome.failure.fingerprint or 0.0)
            kept[key] = Outcome(first.kind, failure=first.failure.model_copy(update={"fingerprint": total}))
    return tuple(kept.values())


def add_accounts(hooks: dict[str, str | None], more: Mapping[str, str | None]) -> None:
    """Both map a hook to why it was not compared. One that was compared anywhere (None) stays so."""
    hooks |= {hook: why for hook, why in more.items() if hook not in hooks or hooks[hook] is not None}


def status_of(cases: Mapping[Kind, int], new_findings: int, known_findings: int) -> Status:
    """`cases` counts the cases that had an outcome of each kind."""
    ladder: list[tuple[int, Status]] = [
        (cases.get(Kind.ERROR, 0), "error"),
        (new_findings, "failed"),
        (known_findings, "known"),
        (cases.get(Kind.HELD, 0), "passed"),
        (cases.get(Kind.UNAVAILABLE, 0), "unavailable"),
        *((cases.get(kind, 0), "not_applicable") for kind in WAYS_OUT[:4]),
        (cases.get(Kind.REJECTED, 0), "unavailable"),
    ]
    # A property that neither compared anything nor said why not is at fault itself.
    return next((status for count, status in ladder if count), "error")


def without_layers(hook: str) -> str:
    """`blocks.1.attn.hook_z` -> `blocks.N.attn.hook_z`."""
    return ".".join("N" if part.isdigit() else part for part in hook.split("."))
