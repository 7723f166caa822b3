"""A summary for a PR comment or GITHUB_STEP_SUMMARY."""

import re

from harness.core.results import Report
from harness.findings.causes import Cause, causes_of
from harness.reports import checkpoint, gaps, gate_comment, wording

_BUDGET = 60_000  # GitHub refuses a comment of more than 65,536 characters.


def text(raw: str) -> str:
    """Plain text on one line: nothing in it is markup, a link or a mention."""
    return re.sub(r"[&<>|`*\[\]\\~#@$!]|(?<!\w)_|_(?!\w)|:(?=//)", lambda m: f"&#{ord(m[0])};", " ".join(raw.split()))


def code_block(source: str, language: str = "python") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", source)), default=0))
    return f"{fence}{language}\n{source.rstrip()}\n{fence}"


def folded(summary: str, body: str) -> str:
    return f"<details><summary>{text(summary)}</summary>\n\n{body}\n\n</details>"


def bullets(facts: dict[str, str]) -> str:
    return "\n".join(f"- **{label}:** {text(value)}" for label, value in facts.items())


def _new(rank: int, cause: Cause) -> str:
    script = [folded("Script", code_block(cause.example.script))] if cause.example.script else []
    return "\n\n".join([f"### {rank}. {text(cause.sentence)}", bullets(wording.cause_facts(cause)), *script])


def _known(cause: Cause) -> str:
    facts = wording.cause_facts(cause)
    shown = {label: value for label, value in facts.items() if label in ("id", "harm", "when", "affects", "cause")}
    return f"**{text(cause.sentence)}**\n\n{bullets(shown)}"


def _fitting(sections: list[str], room: int, what: str) -> list[str]:
    """The first sections that fit, and a line about the rest."""
    shown: list[str] = []
    for section in sections:
        room -= len(section) + 2
        if room < 0:
            return [*shown, f"{len(sections) - len(shown)} more {what} are in the JSON and HTML reports."]
        shown.append(section)
    return shown


def _list(name: str, lines: list[str]) -> str:
    more = [f"- and {len(lines) - 20} more, in the JSON and HTML reports"] if len(lines) > 20 else []
    shown = [f"- {text(line if len(line) <= 300 else f'{line[:300]}...')}" for line in lines[:20]]
    return folded(f"{name} ({len(lines)})", "\n".join(shown + more))


def render(report: Report) -> str:
    causes = causes_of(report)
    context = gate_comment.lead(report) + checkpoint.subject(report)
    context += [f"base: {report.gate.base}", f"head: {report.gate.head}"] if report.gate else []
    context += [wording.header(report.environment), wording.tally(report)] if report.results else []
    context += filter(None, [gaps.set_aside_total(report), gaps.hook_total(report)])
    parts = [
        f"## lenscheck: {text(wording.verdict(report))}",
        "\n".join(f"- {text(line)}" for line in context),
    ]
    parts += [code_block("\n".join(lines), "text")] if (lines := gate_comment.accept_lines(report)) else []
    lists = gate_comment.sections(report) | checkpoint.trust(report)
    lists |= {
        "Harness errors": wording.errors(report),
        "Fixed": [wording.cause_in_a_line(cause) for cause in causes if cause.state == "fixed"],
        "Already there": [wording.cause_in_a_line(cause) for cause in causes if cause.state == "already_there"],
        "Why these architectures": wording.selection(report.gate) if report.gate else [],
        "Not checked": [f"{names}: {why} ({', '.join(keys)})" for names, why, keys in wording.unchecked(report)],
        "Passed, with cases set aside": gaps.partly_passed(report),
        "Hooks": gaps.hooks(report),
        "Remarks": wording.remarks(report),
    }
    folds = [_list(name, lines) for name, lines in lists.items() if lines]
    new = [_new(rank, cause) for rank, cause in enumerate(causes, 1) if cause.state == "new"]
    parts += _fitting(new, _BUDGET - sum(map(len, parts + folds)), "new causes")
    if known := [_known(cause) for cause in causes if cause.state == "known"]:
        shown = _fitting(known, _BUDGET - sum(map(len, parts + folds)), "known bugs")
        parts.append(folded(f"Known bugs, worst first ({len(known)})", "\n\n".join(shown)))
    return "\n\n".join(parts + folds) + "\n"
