"""Putting results together: the turns of a fuzz run, or the reports of shards."""

from collections.abc import Callable, Iterable
from functools import reduce

from harness.core.errors import UsageError
from harness.core.outcomes import WORST_FIRST, Kind
from harness.core.results import ArchitectureReport, Finding, Gate, HookCoverage, Report, Result, SetAside
from harness.findings.causes import with_causes


def merged_results(results: Iterable[Result], count: Callable[[list[int]], int]) -> list[Result]:
    """`count` joins the numbers of examples: `sum` if the models are known to differ, else `max`."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.architecture, result.property), []).append(result)
    return [_merged(groups[key], count) for key in sorted(groups)]


def _merged(group: list[Result], count: Callable[[list[int]], int]) -> Result:
    if len(group) == 1:
        return group[0]
    aside: dict[tuple[Kind, str], list[int]] = {}
    for entry in (entry for result in group for entry in result.set_aside):
        aside.setdefault((entry.kind, entry.reason), []).append(entry.cases)
    return min(group, key=lambda result: WORST_FIRST.index(result.status)).model_copy(
        update={
            "examples": count([result.examples for result in group]),
            "max_error": max((r.max_error for r in group if r.max_error is not None), default=None),
            "set_aside": [SetAside(kind=kind, reason=why, cases=count(cases)) for (kind, why), cases in aside.items()],
            "set_aside_cases": {kind: count([r.set_aside_cases.get(kind, 0) for r in group]) for kind, _ in aside},
            "findings": _distinct(finding for result in group for finding in result.findings),
            "blocked_by": _distinct(finding for result in group for finding in result.blocked_by),
            "planned": [],
        }
    )


def _distinct(findings: Iterable[Finding]) -> list[Finding]:
    first: dict[object, Finding] = {}
    for finding in findings:
        first.setdefault((finding.signature(), *sorted(finding.config | finding.settings), finding.known), finding)
    return list(first.values())


def _merged_hooks(*turns: HookCoverage | None) -> HookCoverage:
    compared = {hook for turn in turns if turn for hook in turn.compared}
    left = {hook: why for turn in turns if turn for hook, why in turn.not_compared.items() if hook not in compared}
    return HookCoverage(compared=sorted(compared), not_compared=left)


def _in_both(old: dict[str, list[int]] | None, new: dict[str, list[int]] | None) -> dict[str, list[int]] | None:
    return {file: sorted({*lines} & {*new[file]}) for file, lines in old.items()} if old and new else old or new


def merged_turns(earlier: ArchitectureReport | None, later: ArchitectureReport) -> ArchitectureReport:
    if earlier is None:
        return later
    old, new = earlier.coverage, later.coverage
    moved = {*old.moved_knobs, *new.moved_knobs}
    coverage = new.model_copy(
        update={
            "drawn": old.drawn + new.drawn,
            "rejected": old.rejected + new.rejected,
            "rejection": old.rejection or new.rejection,
            "seconds": old.seconds + new.seconds,
            "refusals": sorted({*old.refusals, *new.refusals}),
            "never_wrapped": new.never_wrapped if old.never_wrapped or not old.drawn else None,
            "hooks": {name: _merged_hooks(old.hooks.get(name), new.hooks.get(name)) for name in old.hooks | new.hooks},
            "unexecuted": _in_both(old.unexecuted, new.unexecuted),
            "moved_knobs": sorted(moved),
            "unmoved_knobs": sorted({*old.unmoved_knobs, *new.unmoved_knobs} - moved),
        }
    )
    results = merged_results([*earlier.results, *later.results], sum)
    return ArchitectureReport(results=results, coverage=coverage, finished=later.finished)


def merged_reports(reports: list[Report]) -> Report:
    first = reports[0]
    versions = {report.environment.versions.get("transformer-lens") for report in reports} - {None}
    if len(versions) > 1:
        raise UsageError(
            f"these reports are of different TransformerLens versions: {', '.join(sorted(map(str, versions)))}"
        )
    gate = first.gate and reduce(Gate.joined, [report.gate for report in reports if report.gate])
    merged = first.model_copy(
        update={
            "shard": None,
            "gate": gate,
            "partial": any(report.partial for report in reports),
            "problems": list(dict.fromkeys(p for report in reports for p in report.problems)) + _missing(reports),
            "results": merged_results((result for report in reports for result in report.results), max),
            "coverage": list({c.architecture: c for report in reports for c in report.coverage}.values()),
            "properties": {name: about for report in reports for name, about in report.properties.items()},
            "known_bugs": list({bug.id: bug for report in reports for bug in report.known_bugs}.values()),
        }
    )
    return with_causes(merged)


def _missing(reports: list[Report]) -> list[str]:
    runs: dict[tuple[int, str, int], set[int]] = {}
    for report in reports:
        if report.shard:
            runs.setdefault((report.shard.count, report.profile, report.seed), set()).add(report.shard.index)
    return [
        f"shard {index}/{count} (profile {profile}, seed {seed}) is missing"
        for (count, profile, seed), present in runs.items()
        for index in range(1, count + 1)
        if index not in present
    ]
