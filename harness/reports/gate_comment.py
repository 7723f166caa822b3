"""What a reviewer needs to know of a gate run, as plain lines that each format lays out in its own way."""

from collections import defaultdict

from harness.core.results import ACCEPT_FILE, Difference, Gate, Report
from harness.findings.symptoms import listed
from harness.reports.wording import counted

_STANDINGS = {
    "blocking": "fails the gate",
    "accepted": "accepted",
    "explained": "goes with a fix or a finding",
    "noted": "does not fail the gate",
}


def lead(report: Report) -> list[str]:
    """What comes straight after the verdict: the fixes, the scope, and whatever limits or excuses the check."""
    gate = report.gate
    if gate is None:
        return []
    lines = [f"Fixed on {listed(keys, 6)}: {bug}" for bug, keys in list(gate.fixes.items())[:10]]
    lines += [f"{len(gate.fixes) - 10} more bugs are fixed."] if len(gate.fixes) > 10 else []
    lines += _scope(report, gate) + _behaviour(gate)
    for line, covered in gate.accepted.items():
        effect = f"It covers {listed(covered, 4)}." if covered else "It matches nothing that fails the gate."
        lines.append(f'Accept line "{line}". {effect}')
    if stale := sorted({entry for coverage in report.coverage for entry in coverage.stale_entries}):
        lines.append(f"Ledger entries that this change makes stale: {', '.join(stale)}.")
    return lines + gate.remarks


def outlook(gate: Gate) -> list[str]:
    """For a dry run: what it would do besides checking the selection."""
    lines = [] if gate.selection else ["No architecture is selected."]
    lines += [f"Since {gate.doubt}, one case would be compared on every other architecture."] if gate.doubt else []
    return lines + _narrowing(gate) + gate.remarks


def sections(report: Report) -> dict[str, list[str]]:
    """Longer lists, by heading."""
    return {"Behaviour diff": _differences(report.gate.differences)} if report.gate else {}


def accept_lines(report: Report) -> list[str]:
    """What to add if the failures are deliberate, ready to paste. The first line is a comment in that file."""
    by_subjects: dict[str, list[str]] = defaultdict(list)
    for key, subjects in sorted(report.gate.unaccepted.items()) if report.gate else ():
        if deliberate := [subject for subject in subjects if not subject.startswith("finding:")]:
            by_subjects[",".join(_shortened(deliberate))].append(key)
    lines = [f"{','.join(keys)} {subjects} REASON" for subjects, keys in by_subjects.items()]
    return [f"# If this is deliberate, add to {ACCEPT_FILE} with your reason:", *lines[:20]] if lines else []


def _shortened(subjects: list[str]) -> list[str]:
    by_kind: dict[str, list[str]] = defaultdict(list)
    for subject in subjects:
        by_kind[subject.partition(":")[0]].append(subject)
    return [subject for kind, alike in by_kind.items() for subject in (alike if len(alike) <= 6 else [f"{kind}:*"])]


def _scope(report: Report, gate: Gate) -> list[str]:
    modelled = {result.architecture for result in report.results if result.examples}
    checked, unchecked = ([key for key in gate.selection if (key in modelled) is wanted] for wanted in (True, False))
    lines = [f"Checked {_architectures(checked)}: {listed(checked, 6)}."] if checked else []
    if unchecked and report.results:
        lines.append(f"Selected, but not checked on a real model: {listed(unchecked, 6)}.")
    if gate.glanced:
        lines.append(f"Since {gate.doubt}, one case was compared on {len(gate.glanced)} more, and nothing changed.")
    return lines + _narrowing(gate)


def _narrowing(gate: Gate) -> list[str]:
    lines = []
    if gate.left_out:
        lines.append(
            f"--arch left out {_architectures(gate.left_out)} that the change can affect: {listed(gate.left_out, 6)}."
        )
    if gate.only_properties:
        lines.append(f"--property narrowed the check to {', '.join(gate.only_properties)}.")
    return lines


def _behaviour(gate: Gate) -> list[str]:
    changed = sorted({difference.architecture for difference in gate.differences})
    same = [key for key in gate.compared if key not in changed]
    lines = [f"No behaviour changed on {_architectures(same)}."] if same else []
    if changed:
        lines.append(f"Behaviour changed on {listed(changed, 6)}: {'; '.join(_ways(gate.differences))}.")
    if gate.dismissed:
        lines.append(f"Put down to rounding, and gone in float64: {counted(gate.dismissed, 'difference')}.")
    return lines


def _ways(differences: list[Difference]) -> list[str]:
    subjects: dict[str, list[str]] = defaultdict(list)
    for how, subject in dict.fromkeys((found.how, found.subject) for found in differences):
        subjects[how].append(subject)
    return [f"{listed(names, 3)} {how}" for how, names in subjects.items()]


def _differences(differences: list[Difference]) -> list[str]:
    """One line for each kind of difference, shared by the architectures that have just the same ones."""
    groups: dict[tuple[str, ...], list[Difference]] = defaultdict(list)
    for found in sorted(differences, key=lambda found: list(_STANDINGS).index(found.standing)):
        groups[found.architecture, found.subject.partition(":")[0], found.how, found.standing].append(found)
    shared: dict[tuple[str, ...], list[list[Difference]]] = defaultdict(list)
    for (_, *manner), group in groups.items():
        shared[(*manner, *(found.subject for found in group))].append(group)
    lines = []
    for (kind, how, standing, *_), alike in shared.items():
        names = [_named(found, with_detail=place == 0 or kind == "cfg") for place, found in enumerate(alike[0])]
        keys = sorted(group[0].architecture for group in alike)
        lines.append(f"{listed(keys, 3)}: {kind} {how} ({_STANDINGS[standing]}): {listed(names, 5)}")
    return lines


def _named(found: Difference, with_detail: bool) -> str:
    notes = [found.detail if with_detail else "", "in compatibility mode" if found.mode == "compat" else ""]
    return found.subject.partition(":")[2] + (f" ({', '.join(filter(None, notes))})" if any(notes) else "")


def _architectures(keys: list[str]) -> str:
    return counted(len(keys), "architecture")
