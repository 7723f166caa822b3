"""Lost coverage: what passed on the base and is not compared on the head."""

from harness.core.outcomes import ABOUT_OUTPUT, WAYS_OUT, Kind, Signature, Verdict
from harness.core.results import Finding
from harness.gate.pairs import Pair, finding_on

LOST_COVERAGE = "lost coverage"
_CLAIM = "What passed on the base can still be checked on the head."


def refusals_in(verdict: Verdict) -> list[str]:
    """What TL declined, whether or not that is on the list of refusals."""
    return verdict.reasons(Kind.REFUSED) + [failure.detail for failure in verdict.failures if failure.declined]


def lost_coverage(pairs: list[Pair], remedies: set[Signature]) -> dict[str, Finding]:
    """Each property's first loss. Losses for one reason share a finding.

    `remedies` are the head's unlisted refusals that replace a bug somewhere, and so are no findings of their own.
    """
    wrong = {
        (pair.case.model_dump_json(), failure.mode)
        for pair in pairs
        for failure in pair.before.failures
        if failure.property in ABOUT_OUTPUT[failure.mode]
    }
    by_reason: dict[str, Finding] = {}
    losses: dict[str, Finding] = {}
    for pair in pairs:
        before, after = pair.before, pair.after
        if pair.property in losses or after is None or not before.has(Kind.HELD):
            continue
        reason = None if _has_own_finding(before, after, remedies) else _why_less_is_compared(before, after)
        # Refusing a model whose output was wrong loses nothing, whatever else held on it.
        modes = ("raw", "compat") if after.has(Kind.HELD) else ("raw",)
        if reason in refusals_in(after) and any((pair.case.model_dump_json(), mode) in wrong for mode in modes):
            continue
        if reason:
            loss = finding_on(
                pair.case, pair.simplest, property=pair.property, symptom=LOST_COVERAGE, claim=_CLAIM, detail=reason
            )
            losses[pair.property] = by_reason.setdefault(reason, loss)
    return losses


def _has_own_finding(before: Verdict, after: Verdict, remedies: set[Signature]) -> bool:
    """A new failure or a harness error says more than the coverage that it costs."""
    old = {failure.signature() for failure in before.failures}
    return after.has(Kind.ERROR) or any(failure.signature() not in old | remedies for failure in after.failures)


def _why_less_is_compared(before: Verdict, after: Verdict) -> str | None:
    # An old refusal's words hold a line number, which any edit may move.
    old = {*_reasons(before), *(failure.detail for failure in after.failures if before.recurrence(failure))}
    added = [reason for reason in _reasons(after) if reason not in old]
    if not after.has(Kind.HELD):
        return next(iter(added + after.reasons(*WAYS_OUT)), "nothing is compared any more")
    for hook, why in after.hooks.items():
        if why and before.hooks.get(hook, "") is None:
            return f"{hook} is no longer compared: {why}"
    # Once a failure or a refusal has gone, the property gets further and may meet ways out that it never reached.
    return added[0] if added and _obstacles(before) <= _obstacles(after) else None


def _obstacles(verdict: Verdict) -> set[object]:
    return {
        *verdict.reasons(Kind.REFUSED, Kind.UNAVAILABLE, Kind.NOT_APPLICABLE),
        *(failure.signature() for failure in verdict.failures),
    }


def _reasons(verdict: Verdict) -> list[str]:
    return refusals_in(verdict) + verdict.reasons(Kind.UNAVAILABLE, Kind.REJECTED, Kind.NOT_APPLICABLE)
