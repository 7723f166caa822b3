"""The closing summary as plain text."""

import re
import textwrap
from collections import Counter

from harness.core.results import Finding, Report
from harness.findings.causes import Cause, causes_of
from harness.findings.symptoms import listed
from harness.reports import checkpoint, gaps, gate_comment, wording

_WIDTH = 118
_IN_FULL = 15  # More new causes than this get one line each.
_MORE = (
    "To see more, give `lenscheck run` or `report` --verbose or --html FILE. For a known bug: `lenscheck explain ID`."
)


def printable(text: str) -> str:
    """An adapter's error message must not steer the terminal, or break XML."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]", lambda match: repr(match[0])[1:-1], text)


def block(title: str, facts: dict[str, str]) -> str:
    """A title with labelled lines under it. Paths stay whole, so that they can be copied."""
    lines = [title]
    for label, text in facts.items():
        lead = f"  {label:<9}"
        lines += [lead + text] if label in wording.PATHS else _wrapped(text, lead)
    return printable("\n".join(lines))


def _wrapped(text: str, lead: str) -> list[str]:
    indent = " " * len(lead)
    return textwrap.wrap(
        text, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def finding_text(finding: Finding, blocked: list[str]) -> str:
    return block(wording.title(finding), wording.facts(finding, blocked))


def cause_text(cause: Cause, lead: str = "") -> str:
    return block(lead + cause.sentence, wording.cause_facts(cause) | wording.files(cause.example))


def _first(lines: list[str], most: int) -> list[str]:
    """At most this many lines, none of which wraps."""
    shown = lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1} more"]
    return [f"  {textwrap.shorten(line, _WIDTH - 2, placeholder=' ...')}" for line in shown]


def _brief(report: Report, known: list[Cause]) -> list[str]:
    """What does not fail the run, in at most 20 lines."""
    lines = []
    if known and not report.checkpoint:  # Its own section lists them all.
        kinds = Counter(wording.harm(cause.kind) for cause in known)
        lines.append(f"Known bugs, worst first: {', '.join(f'{kind} {count}' for kind, count in kinds.items())}")
        lines += _first([f"{cause.id}: {cause.sentence}" for cause in known], 5)
    if not report.checkpoint and (unchecked := wording.unchecked(report)):
        lines.append("Not checked:")
        lines += _first([f"{listed(keys, 2)}: {why} ({names})" for names, why, keys in unchecked], 3)
    if partly := gaps.partly_passed(report):
        lines += [f"{gaps.set_aside_total(report)}:", *_first(partly, 3)]
    if remarks := wording.remarks(report):
        lines += ["Remarks:", *_first(remarks, 3)]
    return lines + list(filter(None, [gaps.hook_total(report)]))


def _in_full(report: Report, known: list[Cause]) -> dict[str, list[str]]:
    return {
        "Not checked": [
            "\n".join([f"{names}: {reason}", *_wrapped(", ".join(keys), "    ")])
            for names, reason, keys in wording.unchecked(report)
        ],
        "Passed, with cases set aside": gaps.partly_passed(report),
        "Hooks": gaps.hooks(report),
        "Remarks": wording.remarks(report),
        "Known bugs, worst first": [cause_text(cause) + "\n" for cause in known],
    }


def summary(report: Report, verbose: bool = False) -> str:
    causes = causes_of(report)
    known, new = ([cause for cause in causes if cause.state == state] for state in ("known", "new"))
    sections = _in_full(report, known) if verbose else {}
    for name, state in (("Already there", "already_there"), ("Fixed", "fixed")):
        lines = [wording.cause_in_a_line(cause) for cause in causes if cause.state == state]
        sections[name] = lines if verbose or state == "fixed" else _first(lines, 4)
    sections["Harness errors"] = wording.errors(report)
    sections["New bugs, worst first"] = [
        cause_text(cause, f"{rank}. ") + "\n"
        if verbose or rank <= _IN_FULL
        else f"{rank}. {wording.cause_in_a_line(cause)}"
        for rank, cause in enumerate(new, 1)
    ]
    sections |= gate_comment.sections(report)
    sections["This change"] = gate_comment.lead(report) + gate_comment.accept_lines(report)
    sections = checkpoint.trust(report) | sections
    blocks = ["\n".join(checkpoint.subject(report)), *([] if verbose else ["\n".join(_brief(report, known))])]
    blocks += [f"== {name} ==\n" + "\n".join(lines).rstrip() for name, lines in sections.items() if lines]
    closing = [*[_MORE] * (not verbose), wording.tally(report)] if report.results else []
    return printable("\n\n".join(filter(None, [*blocks, "\n".join([*closing, wording.verdict(report)])])))
