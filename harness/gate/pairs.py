"""What each side said of one architecture, and the two verdicts on the same planned case."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from harness.core.case import Case, differences, flatten
from harness.core.outcomes import Verdict
from harness.core.results import ArchitectureReport, Finding

Question = tuple[Case, str]
"""A case and a property."""


class Side:
    def __init__(self, report: ArchitectureReport) -> None:
        self.report = report
        self.findings = {finding.identity(): finding for result in report.results for finding in result.present()}
        self._answers = {(c.model_dump_json(), r.property): verdict for r in report.results for c, verdict in r.planned}

    def answer(self, case: Case, name: str) -> Verdict | None:
        return self._answers.get((case.model_dump_json(), name))

    def verdict_on(self, finding: Finding) -> Verdict:
        return self._answers[finding.case.model_dump_json(), finding.property]

    def unanswered(self, questions: Iterable[Question]) -> list[Question]:
        unique = {(case.model_dump_json(), name): (case, name) for case, name in questions}
        return [question for key, question in unique.items() if key not in self._answers]

    def learn(self, questions: list[Question], verdicts: list[Verdict]) -> None:
        for (case, name), verdict in zip(questions, verdicts, strict=True):
            self._answers[case.model_dump_json(), name] = verdict


@dataclass(frozen=True)
class Pair:
    property: str
    case: Case
    simplest: Case  # The architecture's, which findings are described against.
    before: Verdict
    after: Verdict | None  # None if the head did not run the case.


def planned_pairs(base: Side, head: Side) -> list[Pair]:
    return [
        Pair(result.property, case, result.planned[0][0], verdict, head.answer(case, result.property))
        for result in base.report.results
        for case, verdict in result.planned
    ]


def finding_on(case: Case, simplest: Case, **fields: Any) -> Finding:
    """A new finding on a case as it was planned, without shrinking."""
    return Finding(
        architecture=case.architecture,
        config=_moved(case, simplest),
        settings=differences(case.settings(), simplest.settings()),
        case=case,
        change="new",
        **fields,
    )


def may_show_in(finding: Finding, case: Case, simplest: Case) -> bool:
    """Whether the case moves every config field that the finding needs, to whatever value."""
    return finding.config.keys() <= _moved(case, simplest).keys()


def _moved(case: Case, simplest: Case) -> dict[str, Any]:
    return differences(flatten(case.config), flatten(simplest.config))
