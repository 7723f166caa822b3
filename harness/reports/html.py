"""One self-contained page, for two readers: one wants the worst bug and its script, the other one model's state."""

import math
import zlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jinja2

from harness.core.outcomes import WORST_FIRST
from harness.core.results import Coverage, Report, Result
from harness.findings.causes import Cause, by_finding, causes_of, harm
from harness.findings.known_bugs import is_shared, touches
from harness.findings.symptoms import is_yes_or_no, listed
from harness.reports import checkpoint, gaps, wording

_LOOKS = {
    "failed": ("✗", "new bug"),
    "known": ("!", "known bug"),
    "blocked": ("↳", "blocked by another property's bug"),
    "passed": ("✓", "passed"),
    "not_applicable": ("-", "does not apply"),
    "unavailable": ("∅", "cannot be built here"),
    "error": ("?", "error in lenscheck"),
}
_LOWEST, _HIGHEST = -9, 2  # The plot's axis, in powers of ten.


def _across(error: float) -> float:
    """Where an error lies on the plot's log axis, in percent. Exact agreement sits at the left edge."""
    exponent = math.log10(max(error, 10.0**_LOWEST))
    return round(100 * min(1.0, (exponent - _LOWEST) / (_HIGHEST - _LOWEST)), 1)


def _cell(result: Result, cause_of: dict[object, Cause]) -> dict[str, Any]:
    own = [finding for finding in result.present() if finding.property == result.property]
    others = [finding for finding in result.present() if finding.property != result.property]
    deciding = [finding for finding in own if finding.is_new() or result.status != "failed"]
    look = "blocked" if result.status in ("failed", "known") and others and not deciding else result.status
    errors = [(result.max_error, "passed")]
    errors += [(f.error, "failed" if f.is_new() else "known") for f in own if not is_yes_or_no(f)]
    return {
        "status": result.status,
        "look": look,
        "label": {"failed": "new bug", "known": "known bug"}.get(look, look.replace("_", " ")),
        "partly": look == "passed" and bool(gaps.set_aside(result) or others),
        "note": gaps.evidence(result),
        "reasons": gaps.reasons(result) if result.examples else [],
        "gap": wording.gap(result),
        "causes": list(dict.fromkeys(cause_of[finding.identity()].id for finding in own)),
        "blockers": list(dict.fromkeys(cause_of[f.identity()].id for f in others)) if look == "blocked" else [],
        "errors": [(_across(e), status, f"{e:.1e}") for e, status in dict.fromkeys(errors) if e is not None],
    }


def _summary(results: list[Result], cells: dict[str, dict[str, Any]]) -> str:
    counts = Counter(cell["label"] for cell in cells.values())
    tally = ", ".join(f"{count} {'with a ' * label.endswith('bug')}{label}" for label, count in counts.most_common())
    most = max(result.examples for result in results)
    if not most:
        return f"No model of this architecture was compared, so nothing here is known to be safe. Properties: {tally}."
    basis = f"at most {most} tiny random models" if most > 1 else "a single model"
    return (
        f"Properties: {tally}. A pass rests on {basis}, so it is evidence and not proof."
        " A bug matters to you only if your model and your use meet its condition."
    )


def _model(report: Report, results: list[Result], coverage: Coverage, cause_of: dict[object, Cause]) -> dict[str, Any]:
    key = coverage.architecture
    cells = {result.property: _cell(result, cause_of) for result in results}
    hit = {finding.known for result in results for finding in result.present()}
    unseen = [bug for bug in report.known_bugs if bug.id not in hit and touches(bug, key)]
    unseen.sort(key=lambda bug: harm(bug.kind, bug.by_default))
    return {
        "cells": cells,
        "summary": _summary(results, cells),
        "unseen": [bug.id for bug in unseen if not is_shared(bug)],
        "unseenShared": [bug.id for bug in unseen if is_shared(bug)],
        "hooks": list(gaps.hook_lists(coverage).items()),
        "remarks": wording.remarks(Report(results=results, coverage=[coverage])),
        "height": 15 + zlib.crc32(key.encode(errors="replace")) % 70,  # Spreads the plot's dots out.
    }


def _data(report: Report, causes: list[Cause], groups: dict[str, dict[str, str]]) -> dict[str, Any]:
    """What the page's script needs to filter, and to draw one architecture's section."""
    cause_of = by_finding(causes)
    coverage = {entry.architecture: entry for entry in report.coverage}
    rows: dict[str, list[Result]] = defaultdict(list)
    for result in report.results:
        rows[result.architecture].append(result)
    return {
        "groups": [(group, list(members.items())) for group, members in groups.items()],
        "causes": [c.summary().model_dump() | {"properties": c.properties + c.blocked} for c in causes],
        "ledger": [bug.model_dump() | {"harm": wording.harm(bug.kind, bug.by_default)} for bug in report.known_bugs],
        "models": {
            key: _model(report, rows[key], coverage.get(key, Coverage(architecture=key)), cause_of)
            for key in sorted(rows, key=str.lower)
        },
    }


def _groups(report: Report) -> dict[str, dict[str, str]]:
    """Group -> property -> claim. A report from 0.2 has neither groups nor claims."""
    names = {result.property for result in report.results}
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name, about in report.properties.items():
        if name in names:
            groups[about.group][name] = about.claim
    for name in sorted(names - report.properties.keys()):
        groups["properties"][name] = ""
    return dict(sorted(groups.items(), key=lambda item: item[0] != "outputs"))  # The others build on the outputs.


def render(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    causes, groups = causes_of(report), _groups(report)
    return templates.get_template("report.html.j2").render(
        report=report,
        wording=wording,
        listed=listed,
        causes=causes,
        groups=groups,
        change={"Why these architectures": wording.selection(report.gate)} if report.gate else {},
        subject=checkpoint.subject(report),
        trust=checkpoint.trust(report),
        looks=_LOOKS,
        statuses=WORST_FIRST,
        data=_data(report, causes, groups),
        ticks=[(_across(10.0**exponent), f"1e{exponent}" if exponent else "1") for exponent in range(-8, 1, 2)],
        tolerance_at=_across(report.tolerance),
    )
