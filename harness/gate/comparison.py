"""Sorting one architecture's findings into new, fixed and already there."""

from dataclasses import dataclass, field

from harness.core.case import Case, differences, flatten
from harness.core.outcomes import WAYS_OUT, Failure, Kind, Status, Verdict
from harness.core.results import ArchitectureReport, Finding, Result
from harness.findings.ledger import Ledger


@dataclass
class Side:
    outcome: ArchitectureReport
    replayed: dict[str, Verdict] = field(default_factory=dict)  # This side's verdict on each finding of the other.

    def findings(self) -> dict[str, Finding]:
        return {finding.name(): finding for result in self.outcome.results for finding in result.present()}


def _kind(failure: Failure) -> tuple[str, str, str]:
    """The signature without the crashing function's name, which a refactoring may change."""
    name, symptom, where = failure.signature()
    return name, f"{failure.probe}: {failure.exception}" if failure.exception else symptom, where


def _was_there(finding: Finding, on_base: Verdict) -> bool:
    """A case that fails on both sides but with other numbers has a second fault, unless it is far closer now."""
    for old in on_base.failures:
        if _kind(old) == _kind(finding):
            if old.error is None or finding.error is None:
                return True
            return abs(finding.error - old.error) <= 0.01 * old.error or finding.error < old.error / 10
    return False


def _is_fixed(finding: Finding, on_head: Verdict) -> bool:
    """It holds now, or TL declines on purpose; being blocked by an earlier failure is neither."""
    if not on_head.ran:
        return False
    return all(new.property == finding.property and _kind(new)[:2] != _kind(finding)[:2] for new in on_head.failures)


def _judged(finding: Finding, base: Side, ledger: Ledger) -> Finding:
    known = ledger.entry_for(finding.case, finding)
    old = known or _was_there(finding, base.replayed[finding.name()])
    return finding.model_copy(update={"known": known, "change": "already_there" if old else "new"})


def compare(base: Side, head: Side, ledger: Ledger) -> ArchitectureReport:
    """`ledger` stands in for the base of a new adapter, which should not be blamed for bugs in shared code."""
    fixed = {name for name, finding in base.findings().items() if _is_fixed(finding, head.replayed[name])}
    # A refusal that replaces a wrong answer is the fix, wherever else it now applies.
    remedies = {reason for name in fixed for reason in head.replayed[name].reasons(Kind.REFUSED)}
    earlier = {result.property: result for result in base.outcome.results}
    losses: dict[str, Finding] = {}
    results = []
    for result in head.outcome.results:
        old = earlier[result.property]
        findings = [_judged(finding, base, ledger) for finding in result.present()]
        if loss := _lost_coverage(old, result, remedies):
            findings.append(losses.setdefault(loss.detail, loss))
        status: Status = "known" if result.status == "failed" else result.status
        if "error" in (old.status, result.status):
            status, result.reason = "error", (old if old.status == "error" else result).reason
        elif any(finding.is_new() for finding in findings):
            status = "failed"
        mended = [f.model_copy(update={"change": "fixed"}) for f in old.present() if f.name() in fixed]
        results.append(
            result.model_copy(update={"status": status, "findings": findings, "blocked_by": [], "fixed": mended})
        )
    return ArchitectureReport(results=results, coverage=head.outcome.coverage)


def _lost_coverage(old: Result, new: Result, remedies: set[str]) -> Finding | None:
    """The first planned case that passed on the base and is refused or gone on the head."""
    now = {case.model_dump_json(): verdict for case, verdict in new.planned}
    for case, before in old.planned:
        if before.failures or not before.compared:
            continue
        after = now.get(case.model_dump_json())
        if after is None:
            reason = new.reason if new.status == "unavailable" and old.examples else None
        elif after.failures or remedies & set(after.reasons(Kind.REFUSED)):
            reason = None
        elif not after.compared:
            reason = next(iter(after.reasons(*WAYS_OUT)), None)
        else:
            reason = next((why for why in after.reasons(Kind.REFUSED) if why not in before.reasons(Kind.REFUSED)), None)
        if reason:
            return _loss(new, case, old.planned[0][0], reason)
    return None


def _loss(result: Result, case: Case, simplest: Case, reason: str) -> Finding:
    return Finding(
        architecture=result.architecture,
        property=result.property,
        symptom="lost coverage",
        claim="What passed on the base can still be checked on the head.",
        detail=reason,
        config=differences(flatten(case.config), flatten(simplest.config)),
        settings=differences(case.settings(), simplest.settings()),
        case=case,
        change="new",
    )
