"""The closing summary as plain text."""

import re
import textwrap
from collections import Counter

from harness.core.results import Finding, Report
from harness.reports import wording


def finding_text(finding: Finding, blocked: list[str]) -> str:
    rows = [f"  {label:<9}{text}" for label, text in wording.facts(finding, blocked).items()]
    return printable("\n".join([wording.title(finding), *rows]))


def printable(text: str) -> str:
    """An adapter's error message must not steer the terminal, or break XML."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]", lambda match: repr(match[0])[1:-1], text)


def summary(report: Report) -> str:
    findings = report.findings()
    known = Counter(finding.known for finding, _ in findings if finding.known)
    unchecked = [
        f"{names}: {reason}\n{textwrap.fill(', '.join(keys), 110, initial_indent='    ', subsequent_indent='    ')}"
        for names, reason, keys in wording.unchecked(report)
    ]
    sections = {
        "Not checked": unchecked,
        "Known findings": [textwrap.fill(", ".join(sorted(known)), 110, break_on_hyphens=False)] if known else [],
        "Remarks": wording.remarks(report),
        "Already there": wording.changed(report, "already_there"),
        "Fixed": wording.changed(report, "fixed"),
        "Harness errors": wording.errors(report),
        "New findings": [finding_text(finding, blocked) + "\n" for finding, blocked in findings if finding.is_new()],
    }
    blocks = [f"== {name} ==\n" + "\n".join(lines).rstrip() for name, lines in sections.items() if lines]
    return printable("\n\n".join([*blocks, *[wording.tally(report)] * bool(report.results), wording.verdict(report)]))
