"""The phrases that every report format shares."""

import json
from collections import Counter, defaultdict
from typing import Any, get_args

from harness.core.outcomes import Kind, Status
from harness.core.results import Environment, Finding, Gate, Report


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
    return f"{title(finding)} ({finding.symptom}{f' at {finding.where}' if finding.where else ''})"


def facts(finding: Finding, blocked: list[str]) -> dict[str, str]:
    """Label -> text, for the labels that apply."""
    mode = "compatibility mode" if finding.mode == "compat" else "raw bridge"
    rows = {
        "claim": finding.claim,
        "symptom": f"{finding.symptom} ({mode})",
        "where": finding.where,
        "detail": finding.detail,
        "hint": finding.hint,
        "expected": ", ".join(map(str, finding.expected)),
        "actual": ", ".join(map(str, finding.actual)),
        "ratio": finding.ratio and f"actual / expected = {finding.ratio:.5g} throughout",
        "blocks": ", ".join(blocked),
        "known as": finding.known,
        "script": finding.reproducer,
        "case": finding.saved_case,
    }
    return {label: text for label, text in rows.items() if text}


def tally(report: Report) -> str:
    counts = Counter(result.status for result in report.results)
    architectures = {result.architecture for result in report.results}
    checked = {result.architecture for result in report.results if result.examples}
    statuses = ", ".join(f"{counts[s]} {s.replace('_', ' ')}" for s in get_args(Status) if counts[s])
    return f"{len(checked)} of {len(architectures)} architectures checked on real models: {statuses or 'no results'}"


def unchecked(report: Report) -> list[tuple[str, str, list[str]]]:
    """(properties, reason, architectures) for all that was never compared."""
    by_reason: dict[tuple[str, str], list[str]] = defaultdict(list)
    everything = {result.property for result in report.results}
    for result in report.results:
        if not result.examples and result.reason and result.status != "error":
            reason = next((aside.reason for aside in result.set_aside if aside.kind is Kind.UNAVAILABLE), result.reason)
            by_reason[result.architecture, reason].append(result.property)
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (architecture, reason), names in by_reason.items():
        groups["all properties" if set(names) == everything and len(names) > 1 else ", ".join(names), reason].append(
            architecture
        )
    return [(names, reason, architectures) for (names, reason), architectures in sorted(groups.items())]


def selection(gate: Gate) -> list[str]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for key, reason in gate.selection.items():
        by_reason[reason].append(key)
    return [f"selected because {reason}: {', '.join(keys)}" for reason, keys in by_reason.items()]


def changed(report: Report, change: str) -> list[str]:
    return [in_a_line(finding) for finding, _ in report.findings() if finding.change == change]


def errors(report: Report) -> list[str]:
    return [f"{r.architecture} {r.property}: {r.reason}" for r in report.results if r.status == "error"]


def remarks(report: Report) -> list[str]:
    """Things worth knowing that do not fail the run."""
    lines = []
    for coverage in report.coverage:
        key = coverage.architecture
        lines += [f"ledger entry {entry} no longer reproduces on {key}" for entry in coverage.stale_entries]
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
    new = sum(finding.is_new() for finding, _ in report.findings())
    return f"{new} new finding{'s' * (new != 1)}." if new else "Nothing new."
