"""A report's findings as root causes, worst first."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from harness.core.bugs import CauseKind, CauseState, CauseSummary, KnownBug
from harness.core.results import Finding, Report
from harness.findings import symptoms
from harness.findings.grouping import grouped, trigger_of


@dataclass(frozen=True)
class Cause:
    findings: list[Finding]  # The first is the example, whose numbers and script are shown.
    blocked: list[str]  # Other properties that it kept from being checked.
    known: KnownBug | None

    @property
    def example(self) -> Finding:
        return self.findings[0]

    @cached_property
    def id(self) -> str:
        """The ledger's id, or else a name that the same findings have in any run."""
        example = self.example
        if example.known:
            return example.known
        fields = sorted(trigger_of(example))
        hook = (example.where or "").rpartition(".")[2]
        label = re.sub(r"[^a-z0-9]+", "-", (fields[0] if fields else f"{example.property} {hook}").lower())
        digest = hashlib.sha256(f"{example.name()} {self.state}".encode()).hexdigest()
        return f"{label[:40].strip('-') or 'cause'}-{digest[:6]}"

    @property
    def state(self) -> CauseState:
        return "known" if self.example.known else self.example.change or "new"

    @property
    def kind(self) -> CauseKind:
        return self.known.kind if self.known and self.known.kind else symptoms.kind_of(self.example)

    @property
    def by_default(self) -> bool:
        """Whether it needs no special config."""
        if self.known and self.known.by_default is not None:
            return self.known.by_default
        return any(not finding.config for finding in self.findings)

    @property
    def sentence(self) -> str:
        return self.known.title if self.known else symptoms.sentence(self.example, self.findings)

    @property
    def trigger(self) -> str:
        if self.known:
            return self.known.condition
        # What fails on the raw bridge needs no compatibility mode, even if another symptom shows only there.
        raw = any(finding.mode == "raw" for finding in self.findings)
        findings = [f.model_copy(update={"mode": "raw"}) if raw else f for f in self.findings]
        fewest = min(len(f.config | f.settings) for f in findings)
        ways = dict.fromkeys(symptoms.circumstances(f) for f in findings if len(f.config | f.settings) == fewest)
        return "; or ".join([*ways][:3] + ["other values of these"] * (len(ways) > 3))

    @property
    def architectures(self) -> list[str]:
        return sorted({finding.architecture for finding in self.findings})

    @property
    def properties(self) -> list[str]:
        return list(dict.fromkeys(finding.property for finding in self.findings))

    def summary(self) -> CauseSummary:
        return CauseSummary(**{name: getattr(self, name) for name in CauseSummary.model_fields})


def harm(kind: CauseKind | None, by_default: bool | None) -> tuple[int, bool]:
    """Sorts silent wrong numbers under a default config first, and a missing warning last."""
    return get_args(CauseKind).index(kind or "wrong_numbers"), not by_default


def _rank(cause: Cause) -> tuple[object, ...]:
    cells = {(finding.architecture, finding.property) for finding in cause.findings}
    reach = -len(cells), -len(cause.properties), -len(cause.findings)
    return get_args(CauseState).index(cause.state), harm(cause.kind, cause.by_default), reach, cause.id


def causes_of(report: Report) -> list[Cause]:
    """New causes come first, and within each state the most harmful."""
    findings = report.findings()
    blocked = {id(finding): names for finding, names in findings}
    ledger = {bug.id: bug for bug in report.known_bugs}
    causes = []
    for group in grouped(finding for finding, _ in findings):
        names = {name for finding in group for name in blocked[id(finding)]} - {f.property for f in group}
        causes.append(Cause(group, sorted(names), ledger.get(group[0].known or "")))
    return sorted(causes, key=_rank)


def by_finding(causes: list[Cause]) -> dict[object, Cause]:
    """Keyed by `Finding.identity`."""
    return {finding.identity(): cause for cause in causes for finding in cause.findings}


def with_causes(report: Report) -> Report:
    """Sets every finding's `cause`, and returns the report with its ranked list of causes."""
    causes = causes_of(report)
    cause_of = by_finding(causes)
    for result in report.results:
        for finding in result.present() + result.fixed:
            finding.cause = cause_of[finding.identity()].id
    return report.model_copy(update={"causes": [cause.summary() for cause in causes]})
