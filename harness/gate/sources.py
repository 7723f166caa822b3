"""Turning `--base` and `--head` into folders that hold `transformer_lens/`. Git is only ever read."""

import io
import os
import re
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import UsageError
from harness.engine.checkout import PACKAGE, enclosing_checkout, holds_package

_TARGETS = re.compile(r"main|dev(-v?\d.*)?")  # Such as dev-4.x, but not someone's dev-my-idea.


@dataclass(frozen=True)
class Source:
    folder: Path
    label: str
    commit: str | None = None  # None for a plain folder.
    is_exported: bool = False  # If so, the folder holds only the package.

    def read(self, name: str) -> bytes | None:
        """A file at the top of the repository."""
        if self.is_exported:
            return _git("cat-file", "blob", f"{self.commit}:{name}")
        return (self.folder / name).read_bytes() if (self.folder / name).is_file() else None


def _git(*arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return done.stdout if done.returncode == 0 else None


def _git_text(*arguments: str) -> str | None:
    answer = _git(*arguments)
    return None if answer is None else os.fsdecode(answer).strip()


def _commit(ref: str) -> str | None:
    return _git_text("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")


def _repository() -> str | None:
    return _git_text("rev-parse", "--show-toplevel")


def both_sides(base: str | None, head: str | None, scratch: Path) -> tuple[Source, Source]:
    """Refs are exported into `scratch`."""
    after = _resolve("--head", head, scratch) if head else _working_tree()
    return _resolve("--base", base, scratch) if base else _merge_base(after, scratch), after


def _resolve(option: str, given: str, scratch: Path) -> Source:
    folder = Path(given).expanduser().resolve()
    for candidate in (folder, folder.parent) if folder.name == PACKAGE else (folder,):
        if holds_package(candidate):
            return Source(candidate, str(candidate))
    commit = _commit(given)
    if commit is None:
        here = "a git ref of this checkout" if _repository() else "a git ref, as this is no git checkout"
        raise UsageError(f"{option} {given} is neither a folder that holds {PACKAGE}/ nor {here}")
    return _export(commit, f"{given} ({commit[:10]})", scratch)


def _export(commit: str, label: str, scratch: Path) -> Source:
    archive = _git("-C", str(_repository()), "archive", "--format=zip", "-0", commit, PACKAGE)
    if archive is None:
        raise UsageError(f"{label} has no {PACKAGE}/ folder; run the gate inside a TransformerLens checkout")
    zipfile.ZipFile(io.BytesIO(archive)).extractall(scratch / commit)
    return Source(scratch / commit, label, commit, is_exported=True)


def _working_tree() -> Source:
    top = enclosing_checkout()
    if top is None:
        raise UsageError("this is no TransformerLens checkout; give both --base and --head")
    return Source(top, f"the working tree ({top})", _commit("HEAD"))


def _merge_base(head: Source, scratch: Path) -> Source:
    """Where the head left the nearest of the branches that a PR may target."""
    _working_tree()
    tip = head.commit or "HEAD"
    wanted = os.environ.get("GITHUB_BASE_REF")
    forks = []
    for name, ref in _target_branches(wanted).items():
        if fork := _git_text("merge-base", ref, tip):
            forks.append((int(_git_text("rev-list", "--count", f"{fork}..{tip}") or 0), name, fork))
    if not forks:
        raise UsageError(
            f"no merge base with {wanted or 'dev or main'}; fetch its history (fetch-depth: 0) or give --base"
        )
    _, name, fork = min(forks)
    return _export(fork, f"the merge base with {name} ({fork[:10]})", scratch)


def _target_branches(wanted: str | None) -> dict[str, str]:
    """Short name -> ref. A local branch or a fork's may hold the PR's own commits, so those are the last resort."""
    remotes = (_git_text("remote") or "").split()
    for prefixes in (["refs/remotes/upstream/"], [f"refs/remotes/{remote}/" for remote in remotes], ["refs/heads/"]):
        found = {
            ref.split("/", 2)[2]: ref
            for prefix in prefixes
            for ref in (_git_text("for-each-ref", "--format=%(refname)", prefix) or "").split()
            if (ref == prefix + wanted if wanted else _TARGETS.fullmatch(ref.removeprefix(prefix)))
        }
        if found:
            return found
    return {}


def are_one(base: Source, head: Source) -> bool:
    """Whether both sides are the same folder, or the same commit with nothing uncommitted on top."""
    if base.folder == head.folder:
        return True
    return base.commit is not None and base.commit == head.commit and not _git_text("status", "--porcelain", "-unormal")


def remarks(base: Source, head: Source) -> list[str]:
    """What a reader might wrongly assume was compared."""
    if are_one(base, head):
        return ["The base and the head are the same, so no change was checked."]
    found = []
    if base.commit is not None and base.commit == head.commit:
        found.append("The base is the head's own commit, so only uncommitted changes were checked.")
    if base.read("uv.lock") != head.read("uv.lock"):
        found.append(
            "uv.lock differs, but both sides ran on the installed libraries. `lenscheck run` checks an upgrade."
        )
    return found
