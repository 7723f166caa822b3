"""The known-findings ledger: one entry for each root cause in TL."""

import json
import math
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from harness.core import conditions
from harness.core.case import Case, Frozen
from harness.core.conditions import Clause, Conditional, matches_any
from harness.core.files import parse_toml, read_model
from harness.core.options import Options
from harness.core.outcomes import ABOUT_OUTPUT, NEAR_MISS, TOLERANCE, Failure, without_layers
from harness.core.refusals import Refusal, packaged_refusals

PACKAGED = Path(__file__).parent.with_name("known_findings.toml")

BugKind = Literal["wrong_numbers", "crash", "missing_warning", "hf_quirk"]
MEASURES = ("ratio", "actual", "expected", "error")


def fingerprint_file() -> Path:
    """A wrong answer passes through HF's code too, so each version of transformers has its own."""
    major, minor = conditions.versions()["versions.transformers"]
    return Path(__file__).with_name("fingerprints") / f"transformers-{major}.{minor}.json"


@cache
def _measured() -> dict[str, dict[str, float]]:
    """Entry id -> trial -> fingerprint: the wrong answers of the packaged entries."""
    file = fingerprint_file()
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


class Entry(Conditional):
    part_of: str | None = None  # The entry for the same root cause, which this one shows under other conditions.
    title: str
    kind: BugKind | None = None
    by_default: bool | None = None  # Whether a family's default config triggers it.
    properties: list[str] = Field(min_length=1)
    symptoms: list[str] = Field(min_length=1)  # Globs, as are the places.
    where: list[str] = ["*"]
    holds: list[str] = ["*"]  # Globs for the role of the HF tensor that the hook holds.
    wrong_by: list[Clause] = []  # What the wrong numbers must be. All must hold.
    fingerprints: dict[str, float] = {}  # Trial -> the wrong answer on it.
    cause: str
    pinned: Case

    @field_validator("pinned", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value  # TOML cannot spell null.

    @property
    def bug(self) -> str:
        """The id that reports show."""
        return self.part_of or self.id

    def resembles(self, case: Case, failure: Failure) -> bool:
        """The symptom, the place and the conditions are this bug's, whatever the numbers."""
        return (
            failure.property in self.properties
            and matches_any(failure.symptom, self.symptoms)
            and matches_any(without_layers(failure.where or ""), self.where)
            and matches_any(failure.holds or "", self.holds)
            and self.expects(case, failure.mode, failure.adapter)
        )

    def covers(self, case: Case, failure: Failure) -> bool:
        if not self.resembles(case, failure):
            return self._leaves_trace(case, failure)
        return self._has_the_size(case, failure) and self._has_the_answer(failure)

    def _leaves_trace(self, case: Case, failure: Failure) -> bool:
        """A bug in the forward pass blocks every other property on its cases. Now and then it moves the output by just
        under the tolerance, and a gradient or an inner tensor by just over it. Or it moves the output by just over
        it, which may first show at any later hook. And with one token, wrong attention scores never reach the
        output."""
        is_unweighted = case.length == 1 and (failure.where or "").endswith("hook_attn_scores")
        outputs = ABOUT_OUTPUT[failure.mode]
        if failure.error is None:
            return False
        if failure.property in outputs:
            is_faint = failure.property in self.properties and failure.error < 3 * TOLERANCE
        else:
            is_faint = failure.error < NEAR_MISS or is_unweighted
        return (
            bool(outputs & {*self.properties} and (self.when or self.unless))
            and any(symptom.endswith("wrong values") for symptom in self.symptoms)
            and is_faint
            and self.expects(case, failure.mode, failure.adapter)
        )

    def _has_the_size(self, case: Case, failure: Failure) -> bool:
        if not self.wrong_by or failure.error is None or case.is_half:  # Its witness in float32 is measured.
            return True
        worst = (failure.ratio, *failure.actual[:1], *failure.expected[:1], failure.error)
        facts = conditions.facts_of(case, failure.mode, failure.adapter) | dict(zip(MEASURES, worst, strict=False))
        return all(conditions.holds(clause, facts) for clause in self.wrong_by)

    def _has_the_answer(self, failure: Failure) -> bool:
        recorded = (_measured().get(self.bug, {}) | self.fingerprints).get(failure.trial or "")
        if recorded is None or failure.fingerprint is None:
            return True
        return math.isclose(failure.fingerprint, recorded, rel_tol=10 * TOLERANCE, abs_tol=TOLERANCE)


class Ledger(Frozen):
    version: Literal[1] = 1
    finding: list[Entry] = []
    refusal: list[Refusal] = []  # In addition to the packaged list.

    @model_validator(mode="after")
    def _ids_are_sound(self) -> "Ledger":
        ids = [entry.id for entry in self.finding]
        if repeated := sorted({name for name in ids if ids.count(name) > 1}):
            raise ValueError(f"the id {repeated[0]!r} is used twice")
        wholes = {entry.id for entry in self.finding if entry.part_of is None}
        for entry in (entry for entry in self.finding if entry.bug not in wholes):
            raise ValueError(f"{entry.id} is part of {entry.part_of!r}, which is absent or is itself a part")
        return self

    def refusals(self) -> list[Refusal]:
        return packaged_refusals() + self.refusal

    def entry_for(self, case: Case, failure: Failure) -> str | None:
        entry = self.lookalike(case, failure)
        return entry.bug if entry and entry.covers(case, failure) else None

    def lookalike(self, case: Case, failure: Failure) -> Entry | None:
        """The entry that covers the failure, or else one that would but for the numbers."""
        alike = [entry for entry in self.finding if entry.resembles(case, failure)]
        return next((entry for entry in alike or self.finding if entry.covers(case, failure)), next(iter(alike), None))


def read_ledger(path: Path) -> Ledger:
    return read_model(path, Ledger, "ledger", parse_toml)


def ledger_for(options: Options) -> Ledger:
    return Ledger() if options.no_known else read_ledger(Path(options.known or PACKAGED))
