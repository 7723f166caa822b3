"""One architecture through the gate: the properties on both sides, the behaviour diff, then the accept lines."""

from dataclasses import dataclass, field

from harness.core.case import Case
from harness.core.options import Options
from harness.core.results import ArchitectureReport, Finding, Gate, Standing
from harness.engine import tasks
from harness.gate import accepting, behaviour
from harness.gate import tasks as gate_tasks
from harness.gate.accepting import AcceptLine
from harness.gate.behaviour import Change
from harness.gate.comparison import compare, open_questions, with_findings
from harness.gate.jobs import BASE, HEAD, Job, Steps, on_both
from harness.gate.losses import LOST_COVERAGE
from harness.gate.pairs import Side
from harness.reports import wording

_TIES_BROKEN = {"dtype": "float64", "nudge": 1e-3}


@dataclass
class Examiner:
    options: Options  # For either side.
    gate: Gate  # What is learnt about the change as a whole is added to it.
    new_keys: set[str] = field(default_factory=set)  # Those that the base does not have.
    accept_lines: list[AcceptLine] = field(default_factory=list)
    titles: dict[str, str] = field(default_factory=dict)  # Of the ledger's entries.

    def glance(self, key: str) -> Steps[tuple[str, bool]]:
        """One cheap case of an architecture that was not selected: did its behaviour change?"""
        (cases,) = yield [Job(HEAD, gate_tasks.behaviour_cases, (self.options, key))]
        compared, changes = yield from self._changes(key, cases[1:2])  # It moves most knobs.
        if not (compared or changes):
            compared, changes = yield from self._changes(key, cases[:1])
        self.gate.glanced += [key] if compared and not changes else []
        return key, bool(changes)

    def examine(self, key: str) -> Steps[ArchitectureReport]:
        sides = [Side(report) for report in (yield on_both(tasks.check_architecture, self.options, key))]
        questions = open_questions(*sides)
        jobs = [Job(side, tasks.run_cases, (self.options, questions[side])) for side in (BASE, HEAD)]
        *answers, cases = yield [*jobs, Job(HEAD, gate_tasks.behaviour_cases, (self.options, key))]
        for side in (BASE, HEAD):
            sides[side].learn(questions[side], answers[side])
        report = compare(sides[BASE], sides[HEAD], is_new_adapter=key in self.new_keys)
        self._note_fixes(report, sides[BASE])
        explanations = [f for result in report.results for f in result.findings if _explains_changes(f)]
        explanations += [finding for result in report.results for finding in result.fixed]
        report.results = [with_findings(result, self._unaccepted(result.findings)) for result in report.results]

        compared, changes = yield from self._changes(key, cases)
        judged = [(change, self._standing(change, cases[0], explanations)) for change in changes]
        differences = behaviour.summed_up(judged)
        self.gate.compared += [key] if compared else []
        self.gate.differences += [difference for _, difference in differences]
        if differences and (result := behaviour.failed_result(differences, cases[0], compared)):
            report.results.append(result)
        return report

    def _changes(self, key: str, cases: list[Case]) -> Steps[tuple[int, list[Change]]]:
        """How many of the cases were compared, and what changed in them by more than rounding."""
        if not cases or key in self.new_keys:
            return 0, []
        before, after = yield on_both(gate_tasks.observe, self.options, cases)
        changes = []
        for old, new in zip(before, after, strict=True):
            found = list(behaviour.changes(old, new))
            if any(change.could_be_rounding for change in found):
                precise = yield on_both(gate_tasks.observe, self.options, [new.case.model_copy(update=_TIES_BROKEN)])
                rounding = [change for change in found if behaviour.is_rounding(change, *precise[BASE], *precise[HEAD])]
                self.gate.dismissed += len(rounding)
                found = [change for change in found if change not in rounding]
            changes += found
        return sum(old.saw_a_bridge() and new.saw_a_bridge() for old, new in zip(before, after, strict=True)), changes

    def _standing(self, change: Change, simplest: Case, explanations: list[Finding]) -> Standing:
        standing = behaviour.standing_of(change, simplest, explanations, all_properties_ran=not self.options.property)
        subject = behaviour.subject_of(change)
        if standing == "blocking" and self._accepts(simplest.architecture, subject, f"{subject} {change.how}"):
            return "accepted"
        return standing

    def _unaccepted(self, findings: list[Finding]) -> list[Finding]:
        return [
            finding
            for finding in findings
            if not (
                finding.is_new()
                and self._accepts(finding.architecture, accepting.subject_of(finding), accepting.described(finding))
            )
        ]

    def _accepts(self, key: str, subject: str, description: str) -> bool:
        """Notes what a line was used for, or else what a line would have to name."""
        for line in self.accept_lines:
            if line.covers(key, subject):
                _add(self.gate.accepted, line.text, f"{key} {description}")
                return True
        _add(self.gate.unaccepted, key, subject)
        return False

    def _note_fixes(self, report: ArchitectureReport, base: Side) -> None:
        for fix in (finding for result in report.results for finding in result.fixed):
            entry = next(
                old.known for old in base.findings.values() if (old.name(), old.case) == (fix.name(), fix.case)
            )
            bug = f"{self.titles[entry]} [{entry}]" if entry else f"{fix.symptom}, on {wording.trigger(fix)}"
            _add(self.gate.fixes, f"{bug}. {fix.hint}" if fix.hint else bug, fix.architecture)


def _explains_changes(finding: Finding) -> bool:
    return finding.is_new() and finding.symptom != LOST_COVERAGE


def _add(table: dict[str, list[str]], name: str, value: str) -> None:
    if value not in table.setdefault(name, []):
        table[name].append(value)
