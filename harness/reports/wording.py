"""The phrases that every report format shares."""

import json
from collections import Counter, defaultdict
from typing import Any, get_args

from harness.core.bugs import CauseKind, KnownBug
from harness.core.outcomes import Kind, Status, without_layers
from harness.core.results import Environment, Finding, Gate, Report, Result
from harness.findings import symptoms
from harness.findings.causes import Cause, causes_of
from harness.findings.known_bugs import is_shared
from harness.findings.symptoms import listed

PATHS = ("script", "case")  # The labels of facts that are files on the machine that made the run.
_HARM: dict[CauseKind, str] = {
    "wrong_numbers": "silent wrong numbers",
    "crash": "crash",
    "changed_behaviour": "changed behaviour",
    "lost_coverage": "lost coverage",
    "hf_quirk": "quirk of HF",
    "missing_warning": "missing warning",
}


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def versions(environment: Environment) -> str:
    return ", ".join(f"{name} {version}" for name, version in environment.versions.items())


def header(environment: Environment) -> str:
    versions = dict(environment.versions)
    subject = f"transformer-lens {versions.pop('transformer-lens', '?')} ({environment.transformer_lens_folder})"
    return ", ".join([subject, *(f"{name} {version}" for name, version in versions.items())])


def _assignments(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={json.dumps(value)}" for name, value in values.items())


def trigger(finding: Finding) -> str:
    return _assignments(finding.config | finding.settings) or "the simplest case"


def title(finding: Finding) -> str:
    return f"{finding.architecture} {finding.property}: {trigger(finding)}"


def in_a_line(finding: Finding) -> str:
    return f"{title(finding)}. {symptoms.sentence(finding)}"


def files(finding: Finding) -> dict[str, str]:
    return _present(dict(zip(PATHS, (finding.reproducer, finding.saved_case), strict=True)))


def _present(rows: dict[str, Any]) -> dict[str, str]:
    return {label: text for label, text in rows.items() if text}


def facts(finding: Finding, blocked: list[str]) -> dict[str, str]:
    """Label -> text, for one finding."""
    rows = {
        "problem": symptoms.sentence(finding),
        "when": symptoms.circumstances(finding),
        "claim": finding.claim,
        "where": finding.where,
        **symptoms.numbers(finding),
        "blocks": ", ".join(blocked),
        "known as": finding.known,
    }
    return _present(rows) | files(finding)


def harm(kind: CauseKind | None, by_default: bool | None = None) -> str:
    return (_HARM[kind] if kind else "not classified") + (", on an ordinary config" if by_default else "")


def reach(bug: KnownBug, most: int) -> str:
    return "any architecture that meets the condition" if is_shared(bug) else listed(bug.architectures, most)


def _sightings(cause: Cause, most: int) -> str:
    places: dict[str, dict[str, None]] = {name: {} for name in cause.properties}
    for finding in cause.findings:
        places[finding.property] |= {without_layers(finding.where): None} if finding.where else {}
    return "; ".join(f"{name} ({listed(list(at), most)})" if at else name for name, at in places.items())


def cause_facts(cause: Cause, most: int = 6) -> dict[str, str]:
    """Label -> text, for one cause. Lists are cut to `most` names."""
    example = cause.example
    measured = symptoms.numbers(example)
    rows = {
        "id": cause.id,
        "harm": harm(cause.kind, cause.by_default),
        "when": cause.trigger,
        "affects": listed(cause.architectures, most),
        "cause": cause.known and cause.known.cause,
        "breaks": _sightings(cause, most),
        "blocks": ", ".join(cause.blocked),
        "claim": example.claim,
        "example": (cause.known or len(cause.architectures) > 1) and measured and title(example),
        **measured,
    }
    return _present(rows)


def cause_in_a_line(cause: Cause) -> str:
    return f"{cause.sentence} ({cause.trigger}; {listed(cause.architectures, 3)}) [{cause.id}]"


def tally(report: Report) -> str:
    counts = Counter(result.status for result in report.results)
    architectures = {result.architecture for result in report.results}
    checked = {result.architecture for result in report.results if result.examples}
    statuses = ", ".join(f"{counts[s]} {s.replace('_', ' ')}" for s in get_args(Status) if counts[s])
    return f"{len(checked)} of {len(architectures)} architectures checked on real models: {statuses or 'no results'}"


def gap(result: Result) -> str | None:
    """Why nothing was compared, in a form that architectures share."""
    if result.examples or not result.reason or result.status == "error":
        return None
    return next((aside.reason for aside in result.set_aside if aside.kind is Kind.UNAVAILABLE), result.reason)


def unchecked(report: Report) -> list[tuple[str, str, list[str]]]:
    """(properties, reason, architectures) for all that was never compared, the largest gap first."""
    by_reason: dict[tuple[str, str], list[str]] = defaultdict(list)
    everything = {result.property for result in report.results}
    for result in report.results:
        if reason := gap(result):
            by_reason[result.architecture, reason].append(result.property)
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (architecture, reason), names in by_reason.items():
        groups["all properties" if set(names) == everything and len(names) > 1 else ", ".join(names), reason].append(
            architecture
        )
    gaps = [(names, reason, architectures) for (names, reason), architectures in sorted(groups.items())]
    return sorted(gaps, key=lambda gap: -len(gap[2]) * len(by_reason[gap[2][0], gap[1]]))


def selection(gate: Gate) -> list[str]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for key, reason in gate.selection.items():
        by_reason[reason].append(key)
    return [f"selected because {reason}: {', '.join(keys)}" for reason, keys in by_reason.items()]


def errors(report: Report) -> list[str]:
    return [f"{r.architecture} {r.property}: {r.reason}" for r in report.results if r.status == "error"]


def remarks(report: Report) -> list[str]:
    """Things worth knowing that do not fail the run."""
    lines = []
    for coverage in report.coverage:
        key = coverage.architecture
        lines += [f"ledger entry {entry} no longer reproduces on {key}" for entry in coverage.stale_entries]
        if coverage.unbootable:
            lines.append(
                f"{key}: boot_transformers cannot find an adapter that is registered only by entry point. It was"
                " checked with the adapter added to SUPPORTED_ARCHITECTURES; its users must do the same"
            )
        if coverage.undrawn_fields:
            lines.append(f"{key}: no rule draws {', '.join(coverage.undrawn_fields)}")
        if coverage.rejected and coverage.rejected >= 0.05 * coverage.drawn:
            lines.append(f"{key}: HF rejected {coverage.rejected} of {coverage.drawn} configs ({coverage.rejection})")
    lacks = ((r, aside) for r in report.results for aside in r.set_aside if aside.kind is Kind.UNAVAILABLE)
    partly = {(result.architecture, aside.reason) for result, aside in lacks if result.examples}
    return lines + [f"{key}: partly unavailable: {reason}" for key, reason in sorted(partly)]


def verdict(report: Report) -> str:
    if obstacles := report.obstacles():
        return f"The check could not be completed: {'; '.join(obstacles)}."
    if report.gate and not report.gate.selection:
        return "The change affects no architecture, so there is nothing to check."
    new = [cause for cause in causes_of(report) if cause.state == "new"]
    findings = sum(len(cause.findings) for cause in new)
    return f"{counted(len(new), 'new cause')} ({counted(findings, 'finding')})." if new else "Nothing new."
