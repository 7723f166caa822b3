"""Sorting one architecture's findings into new, fixed and already there."""

from collections.abc import Iterator

from harness.core.outcomes import TOLERANCE, Failure, Kind, Signature, Status, Verdict
from harness.core.results import ArchitectureReport, Finding, Result
from harness.gate.losses import lost_coverage, refusals_in
from harness.gate.pairs import Pair, Question, Side, finding_on, may_show_in, planned_pairs

_OTHER_NUMBERS = "The base has a bug that looks the same, but it gives other numbers on this case."


def open_questions(base: Side, head: Side) -> tuple[list[Question], list[Question]]:
    """What the base and the head must still be asked before they can be compared."""
    disputes = [(finding.case, finding.property) for finding in _disputed(base, head) + _disputed(head, base)]
    skipped = [(pair.case, pair.property) for pair in planned_pairs(base, head) if pair.before.has(Kind.HELD)]
    if any(finding.fatal for finding in head.findings.values()):  # Each might cost a whole timeout.
        skipped = []
    return base.unanswered(disputes), head.unanswered(disputes + skipped)


def compare(base: Side, head: Side, is_new_adapter: bool = False) -> ArchitectureReport:
    """A new adapter has no base. The ledger stands in, so that it is not blamed for bugs in shared code."""
    fixes = [old for old in _disputed(base, head) if _is_fixed(old, base.verdict_on(old), head.verdict_on(old))]
    # A PR's own refusal is on no list yet, so the head's search calls it a finding. In place of a bug, it is none.
    remedies = {new.signature() for fix in fixes for new in head.verdict_on(fix).failures if new.declined}
    remedies -= {old.signature() for old in base.findings.values()}
    pairs = planned_pairs(base, head)
    losses = lost_coverage(pairs, remedies)
    too_wide = {loss.detail for loss in losses.values()}
    fixes = [fix for fix in fixes if not too_wide & set(refusals_in(head.verdict_on(fix)))]
    fixed = {fix.identity(): _as_fixed(fix, base, head) for fix in fixes}
    new = [finding for finding in _disputed(head, base) if not _was_there(finding, base.verdict_on(finding))]
    blamed = {finding.identity() for finding in new if not (is_new_adapter and finding.known)}
    worsened = list(_worsened(pairs, {finding.signature() for finding in new}, fixes))

    earlier, results = {result.property: result for result in base.report.results}, []
    for result in head.report.results:
        old = earlier[result.property]
        findings = [_judged(f, f.identity() in blamed) for f in result.present() if f.signature() not in remedies]
        findings += [finding for name, finding in worsened if name == result.property]
        findings += [losses[result.property]] if result.property in losses else []
        mended = [fixed[finding.identity()] for finding in old.present() if finding.identity() in fixed]
        result = result.model_copy(update={"blocked_by": [], "fixed": mended})
        if old.status == "error":
            result.status, result.reason = "error", old.reason
        results.append(with_findings(result, findings))
    coverage = head.report.coverage
    stale = [entry for entry in coverage.stale_entries if entry not in base.report.coverage.stale_entries]
    return ArchitectureReport(results=results, coverage=coverage.model_copy(update={"stale_entries": stale}))


def with_findings(result: Result, findings: list[Finding]) -> Result:
    """The result with these findings in place of its own, and the status that follows."""
    status: Status = result.status
    if status != "error" and any(finding.is_new() for finding in findings):
        status = "failed"
    elif status == "failed":
        status = "known" if findings else "passed" if result.examples else "not_applicable"
    return result.model_copy(update={"findings": findings, "status": status})


def _judged(finding: Finding, is_new: bool) -> Finding:
    """An entry in the ledger is no excuse for bringing its bug to where it was not."""
    return finding.model_copy(update={"change": "new", "known": None} if is_new else {"change": "already_there"})


def _as_fixed(finding: Finding, base: Side, head: Side) -> Finding:
    refusals = [
        why for why in refusals_in(head.verdict_on(finding)) if why not in refusals_in(base.verdict_on(finding))
    ]
    how = f"It is now refused: {refusals[0]}" if refusals else None
    return finding.model_copy(update={"change": "fixed", "known": None, "hint": how})


def _disputed(side: Side, other: Side) -> list[Finding]:
    """The findings of `side` on which the other's search did not end too."""
    return [
        finding
        for key, finding in side.findings.items()
        if not ((twin := other.findings.get(key)) and twin.case == finding.case and _same_numbers(twin, finding))
    ]


def _kind(failure: Failure) -> Signature:
    """The signature without the crashing function's name, which a refactoring may change."""
    name, symptom, where = failure.signature()
    return name, f"{failure.probe} {failure.exception}" if failure.exception else symptom, where


def _same_numbers(old: Failure, new: Failure) -> bool:
    """Whether TL is wrong in just the same way, up to rounding."""
    allowed = TOLERANCE * max(1.0, old.error or 0.0)
    figures = ((old.error, new.error), (old.fingerprint, new.fingerprint))
    return all(abs(before - after) <= allowed for before, after in figures if before is not None and after is not None)


def _was_there(failure: Failure, on_base: Verdict) -> bool:
    """A case that fails on both sides but with other numbers has a second fault, unless it is far closer now."""
    return any(
        _same_numbers(old, failure) or (failure.error or 0.0) < (old.error or 0.0) / 10
        for old in on_base.failures
        if _kind(old) == _kind(failure)
    )


def _is_fixed(finding: Finding, on_base: Verdict, on_head: Verdict) -> bool:
    """It holds now, or TL declines on purpose. Being blocked, skipped or wrong in another way is neither."""
    beside_it = {_kind(old) for old in on_base.failures}
    for new in on_head.failures:
        in_its_place = new.property != finding.property or new.probe == finding.probe
        if _kind(new) == _kind(finding) or (in_its_place and not new.declined and _kind(new) not in beside_it):
            return False
    return on_head.ran and bool(on_head.compared or refusals_in(on_head))


def _worsened(pairs: list[Pair], reported: set[Signature], fixes: list[Finding]) -> Iterator[tuple[str, Finding]]:
    """A new bug that looks like an old one shrinks to the old trigger. Only the planned cases tell them apart."""
    first: dict[Signature, Finding] = {}
    seen: set[tuple[str, Signature]] = set()
    for pair in pairs:
        failed_before = {old.property for old in pair.before.failures}
        partly_fixed = any(f.property in failed_before and may_show_in(f, pair.case, pair.simplest) for f in fixes)
        for failure in pair.after.failures if pair.after and not partly_fixed else ():
            signature = failure.signature()
            if signature in reported or (pair.property, signature) in seen or _was_there(failure, pair.before):
                continue
            seen.add((pair.property, signature))
            finding = finding_on(pair.case, pair.simplest, **dict(failure) | {"hint": _OTHER_NUMBERS})
            yield pair.property, first.setdefault(signature, finding)
