"""A summary for a PR comment or GITHUB_STEP_SUMMARY."""

import re

from harness.core.results import Finding, Report
from harness.reports import wording

_BUDGET = 60_000  # GitHub refuses a comment of more than 65,536 characters.


def text(raw: str) -> str:
    """Plain text on one line: nothing in it is markup, a link or a mention."""
    return re.sub(r"[&<>|`*\[\]\\~#@$!]|(?<!\w)_|_(?!\w)|:(?=//)", lambda m: f"&#{ord(m[0])};", " ".join(raw.split()))


def code_block(source: str, language: str = "python") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", source)), default=0))
    return f"{fence}{language}\n{source.rstrip()}\n{fence}"


def folded(summary: str, body: str) -> str:
    return f"<details><summary>{text(summary)}</summary>\n\n{body}\n\n</details>"


def _finding(finding: Finding, blocked: list[str]) -> str:
    facts = wording.facts(finding, blocked)
    lines = [f"- **{label}:** {text(value)}" for label, value in facts.items() if label not in ("script", "case")]
    script = [folded("Script", code_block(finding.script))] if finding.script else []
    return "\n\n".join([f"### {text(wording.title(finding))}", "\n".join(lines), *script])


def render(report: Report) -> str:
    findings = report.findings()
    context = [f"base: {report.gate.base}", f"head: {report.gate.head}"] if report.gate else []
    context += [wording.header(report.environment), wording.tally(report)] if report.results else []
    parts = [
        f"## lenscheck: {text(wording.verdict(report))}",
        "\n".join(f"- {text(line)}" for line in context),
    ]
    lists = {
        "Harness errors": wording.errors(report),
        "Fixed": wording.changed(report, "fixed"),
        "Already there": wording.changed(report, "already_there"),
        "Known findings": sorted({finding.known for finding, _ in findings if finding.known}),
        "Why these architectures": wording.selection(report.gate) if report.gate else [],
        "Not checked": [f"{names}: {why} ({', '.join(keys)})" for names, why, keys in wording.unchecked(report)],
        "Remarks": wording.remarks(report),
    }
    folds = []
    for name, lines in lists.items():
        shown = [f"- {text(line[:300])}" for line in lines[:20]] + ["- and more, in the JSON report"] * (
            len(lines) > 20
        )
        folds += [folded(f"{name} ({len(lines)})", "\n".join(shown))] if lines else []
    room = _BUDGET - sum(map(len, parts + folds))
    new = [_finding(finding, blocked) for finding, blocked in findings if finding.is_new()]
    while new and len(new[0]) + 2 < room:
        room -= len(new[0]) + 2
        parts.append(new.pop(0))
    parts += [f"{len(new)} more new findings are in the JSON and HTML reports."] if new else []
    return "\n\n".join(parts + folds) + "\n"
