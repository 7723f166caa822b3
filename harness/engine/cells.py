"""From a property's counts and findings to its cell of the report."""

from collections.abc import Sequence

from harness.core.case import Case
from harness.core.outcomes import WAYS_OUT, Kind, Status, Verdict, status_of
from harness.core.results import ArchitectureReport, Coverage, Finding, Result, SetAside
from harness.engine.tally import Tally
from harness.models.origins import AdapterOnly, Origin


def unchecked(key: str, names: Sequence[str], status: Status, reason: str) -> ArchitectureReport:
    results = [Result(architecture=key, property=name, status=status, reason=reason) for name in names]
    return ArchitectureReport(results=results, coverage=Coverage(architecture=key))


def cell(
    origin: Origin, name: str, tally: Tally, findings: list[Finding], planned: list[tuple[Case, Verdict]]
) -> Result:
    examples = len(tally.models) if origin.has_model else 0
    examples = examples if origin.has_drawn_weights else min(examples, 1)
    own = [finding for finding in findings if finding.property == name]
    blockers = [finding for finding in findings if finding.property != name]
    # Wrong numbers upstream make this claim false too. A crash upstream only leaves less to compare.
    inherited = [f for f in blockers if not examples or (f.is_new() and f.property != "builds")]
    deciding = own if any(finding.is_new() for finding in own) else own + inherited
    cases, set_aside = dict(tally.cases), tally.set_aside()
    if isinstance(origin, AdapterOnly):  # What holds without a model is no pass.
        cases |= {Kind.HELD: 0, Kind.UNAVAILABLE: 1}
        set_aside.insert(0, SetAside(kind=Kind.UNAVAILABLE, reason=origin.reason, cases=1))
    new = sum(finding.is_new() for finding in deciding)
    status = status_of(cases, new, len(deciding) - new)
    return Result(
        architecture=origin.key,
        property=name,
        status=status,
        reason=_reason(origin, status, tally, blockers),
        examples=examples,
        max_error=tally.worst_error if examples else None,
        set_aside=set_aside,
        set_aside_cases={kind: cases[kind] for kind in WAYS_OUT if cases.get(kind)},
        findings=deciding,
        blocked_by=[finding for finding in blockers if finding not in deciding],
        planned=planned,
    )


def _reason(origin: Origin, status: Status, tally: Tally, blockers: list[Finding]) -> str | None:
    lack, rejection = tally.first_reason(Kind.UNAVAILABLE), tally.first_reason(Kind.REJECTED)
    if status == "error":
        return tally.first_reason(Kind.ERROR) or "the property neither compared anything nor said why not"
    if status == "not_applicable":
        refusal = tally.first_reason(Kind.REFUSED)
        return f"TL refuses: {refusal}" if refusal else tally.first_reason(*WAYS_OUT)
    if status == "unavailable" and isinstance(origin, AdapterOnly):
        if tally.models:
            return f"{origin.reason}; the adapter-only half held on {len(tally.models)} configs"
        return origin.reason + (f"; the adapter-only half needs a real config ({rejection})" if rejection else "")
    if status == "unavailable":
        return lack or f"HF ran none of the drawn configs ({rejection}); add a recipe"
    if status == "passed" and lack:
        return f"partly unavailable: {lack}"
    names = ", ".join(sorted({finding.property for finding in blockers}))
    return f"{'partly ' if tally.models else ''}blocked by {names}" if blockers else None
