"""What a pass leaves out, in words: the cases that were set aside, and the hooks that were not compared."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from harness.core.outcomes import WAYS_OUT, Kind
from harness.core.results import Coverage, Report, Result
from harness.reports.wording import counted


def _counts(cases: Mapping[Kind, int]) -> str:
    return ", ".join(f"{cases[kind]} {kind.value.replace('_', ' ')}" for kind in WAYS_OUT if cases.get(kind))


def set_aside(result: Result) -> str:
    """Such as `2 refused, 1 excused`."""
    return _counts(result.set_aside_cases)


def evidence(result: Result) -> str:
    """What a cell's status rests on."""
    parts = [
        f"Compared on {counted(result.examples, 'model')}" if result.examples else "",
        f"Cases set aside: {set_aside(result)}" if result.examples and set_aside(result) else "",
        result.reason[0].upper() + result.reason[1:].rstrip(".\n") if result.reason else "",
    ]
    return " ".join(f"{part}." for part in parts if part)


def reasons(result: Result) -> list[str]:
    """Why the cases were set aside."""
    return [f"{_counts({aside.kind: aside.cases})}: {aside.reason}" for aside in result.set_aside]


def _partly_passed(report: Report) -> list[Result]:
    return [result for result in report.results if result.status == "passed" and set_aside(result)]


def partly_passed(report: Report) -> list[str]:
    """One line for each architecture with passed cells that left cases out."""
    cells: dict[str, list[str]] = defaultdict(list)
    for result in _partly_passed(report):
        cells[result.architecture].append(f"{result.property} ({set_aside(result)})")
    return [f"{key}: {', '.join(names)}" for key, names in cells.items()]


def set_aside_total(report: Report) -> str:
    results = _partly_passed(report)
    totals: Counter[Kind] = Counter()
    for result in results:
        totals.update(result.set_aside_cases)
    return f"{counted(len(results), 'check')} passed with cases set aside ({_counts(totals)})" if results else ""


def hook_lists(coverage: Coverage) -> dict[str, list[str]]:
    """A heading that names the property, and the reason if there is one -> hooks."""
    lists: dict[str, list[str]] = defaultdict(list)
    for name, hooks in coverage.hooks.items():
        for hook in hooks.compared:
            lists[f"{name} compared"].append(hook)
        for hook, why in hooks.not_compared.items():
            lists[f"{name} did not compare: {why}"].append(hook)
    return lists


def hooks(report: Report) -> list[str]:
    """One line for each architecture and property."""
    lines = []
    for coverage in report.coverage:
        for name, listed in coverage.hooks.items():
            left: dict[str, list[str]] = defaultdict(list)
            for hook, why in listed.not_compared.items():
                left[why].append(hook)
            total = len(listed.compared) + len(listed.not_compared)
            parts = [f"{coverage.architecture} {name}: {len(listed.compared)} of {counted(total, 'hook')} compared"]
            lines.append("; not ".join(parts + [f"{', '.join(names)} ({why})" for why, names in left.items()]))
    return lines


def hook_total(report: Report) -> str:
    compared: Counter[str] = Counter()
    offered: Counter[str] = Counter()
    for name, listed in (item for coverage in report.coverage for item in coverage.hooks.items()):
        compared[name] += len(listed.compared)
        offered[name] += len(listed.compared) + len(listed.not_compared)
    shares = [f"{compared[name]} of {offered[name]} by {name}" for name in sorted(offered)]
    return f"Hooks compared: {', '.join(shares)}" if shares else ""
