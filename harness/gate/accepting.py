"""Accept lines: how a PR says that a change is deliberate, in a file that its reviewers see."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from harness.core.errors import UsageError
from harness.core.results import ACCEPT_FILE, Finding
from harness.gate.losses import LOST_COVERAGE

KINDS = ("hook", "edit", "cfg", "weight", "flag", "output", "analysis", "component", "coverage", "finding")


@dataclass(frozen=True)
class AcceptLine:
    """`ARCHITECTURES SUBJECTS REASON`. The first two are globs, separated by commas."""

    text: str

    def covers(self, architecture: str, subject: str) -> bool:
        architectures, subjects = (word.split(",") for word in self.text.split()[:2])
        return any(fnmatchcase(architecture, glob) for glob in architectures) and any(
            fnmatchcase(subject, glob) for glob in subjects
        )


def added_lines(on_base: bytes | None, on_head: bytes | None) -> list[AcceptLine]:
    """A line counts only in the PR that adds it, so a merged one cannot excuse a later change."""
    old = {text for _, text in _lines(on_base)}
    added = {text: number for number, text in _lines(on_head) if text not in old}
    for text, number in added.items():
        if fault := _fault(text):
            raise UsageError(f"{ACCEPT_FILE}, line {number}: {fault}")
    return [AcceptLine(text) for text in added]


def _lines(content: bytes | None) -> Iterator[tuple[int, str]]:
    try:
        lines = (content or b"").decode("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise UsageError(f"{ACCEPT_FILE} is not UTF-8 text; save it as UTF-8") from error
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.lstrip().startswith("#"):
            yield number, " ".join(line.split())


def _fault(text: str) -> str | None:
    words = text.split(maxsplit=2)
    if len(words) < 3 or words[2] == "REASON":
        return "expected architectures, subjects and a reason, such as `PhiForCausalLM cfg:eps It was HF's default`"
    for subject in words[1].split(","):
        kind, _, name = subject.partition(":")
        if kind not in KINDS or not name:
            return f"{subject!r} is not KIND:NAME, where KIND is one of {', '.join(KINDS)}"
    return None


def subject_of(finding: Finding) -> str:
    return f"{'coverage' if finding.symptom == LOST_COVERAGE else 'finding'}:{finding.property}"


def described(finding: Finding) -> str:
    return f"{finding.property}: {finding.symptom} ({finding.detail})"
