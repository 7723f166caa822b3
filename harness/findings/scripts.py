"""A finding's script as it goes into a bug report: a comment on top, and ordinary formatting."""

import re
import subprocess
import textwrap

from harness.core.results import Environment, Finding
from harness.findings import symptoms

_COMMENT_WIDTH, _CODE_WIDTH = 100, 120


def presentable(finding: Finding, environment: Environment, trigger: str | None = None) -> str:
    """`trigger` is for a case that was not shrunk."""
    if not finding.script:
        return ""
    return f"{_comment(finding, environment, trigger)}\n\n{_formatted(finding.script)}"


def _comment(finding: Finding, environment: Environment, trigger: str | None) -> str:
    versions = environment.versions
    packages = [name for name in ("transformer-lens", "transformers", "torch", "python") if name in versions]
    facts = {
        "claim": finding.claim,
        "trigger": trigger or symptoms.circumstances(finding),
        **symptoms.numbers(finding),
        "versions": ", ".join(f"{name} {versions[name]}" for name in packages),
    }
    lines = [*textwrap.wrap(f"{finding.architecture}: {symptoms.sentence(finding)}.", _COMMENT_WIDTH), ""]
    for label, text in facts.items():
        lines += textwrap.wrap(
            text, _COMMENT_WIDTH, initial_indent=f"{label.title()}:".ljust(10), subsequent_indent=" " * 10
        )
    lines += ["", "This script fails while the bug is there, and ends quietly once it is fixed."]
    return "\n".join(f"# {_inert(line)}".rstrip() for line in lines)


def _inert(line: str) -> str:
    """An error message must not end the comment, or pass for a declaration of the file's encoding."""
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    return re.sub(r"coding(?=[:=])", "coding ", printable)


def _formatted(source: str) -> str:
    """Layout is a courtesy: if the formatter cannot run, the script is kept as it is."""
    try:
        from ruff.__main__ import find_ruff_bin

        style = [f"--line-length={_CODE_WIDTH}", "--config=format.skip-magic-trailing-comma=true"]
        command = [find_ruff_bin(), "format", "--isolated", "--no-cache", *style, "-"]
        return subprocess.run(command, input=source, capture_output=True, encoding="utf-8", check=True).stdout
    except (ImportError, OSError, UnicodeError, subprocess.CalledProcessError):
        return source
