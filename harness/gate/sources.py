"""Turning `--base` and `--head` into folders that hold `transformer_lens/`. Git is only ever read."""

import io
import os
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import UsageError

PACKAGE = "transformer_lens"


@dataclass(frozen=True)
class Source:
    folder: Path
    label: str


def _git(*arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return done.stdout if done.returncode == 0 else None


def _git_text(*arguments: str) -> str | None:
    answer = _git(*arguments)
    return None if answer is None else os.fsdecode(answer).strip()


def _commit(ref: str) -> str | None:
    return _git_text("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")


def _holds_package(folder: Path) -> bool:
    return (folder / PACKAGE / "__init__.py").is_file()


def _checkout() -> Path | None:
    top = _git_text("rev-parse", "--show-toplevel")
    return Path(top) if top else None


def resolve(option: str, given: str, scratch: Path) -> Source:
    folder = Path(given).expanduser().resolve()
    for candidate in (folder, folder.parent) if folder.name == PACKAGE else (folder,):
        if _holds_package(candidate):
            return Source(candidate, str(candidate))
    commit = _commit(given)
    if commit is None:
        here = "a git ref of this checkout" if _checkout() else "a git ref, as this is no git checkout"
        raise UsageError(f"{option} {given} is neither a folder that holds {PACKAGE}/ nor {here}")
    return _export(commit, f"{given} ({commit[:10]})", scratch)


def _export(commit: str, label: str, scratch: Path) -> Source:
    archive = _git("-C", str(_checkout()), "archive", "--format=zip", "-0", commit, PACKAGE)
    if archive is None:
        raise UsageError(f"{label} has no {PACKAGE}/ folder; run the gate inside a TransformerLens checkout")
    zipfile.ZipFile(io.BytesIO(archive)).extractall(scratch / commit)
    return Source(scratch / commit, label)


def working_tree() -> Source:
    top = _checkout()
    if top is None or not _holds_package(top):
        raise UsageError("this is no TransformerLens checkout; give both --base and --head")
    return Source(top, f"the working tree ({top})")


def merge_base(head: str | None, scratch: Path) -> Source:
    """Where the head left the PR's target: `GITHUB_BASE_REF`, else the nearer of `dev` and `main`."""
    working_tree()
    tip = (head and _commit(head)) or "HEAD"
    targets = [target] if (target := os.environ.get("GITHUB_BASE_REF")) else ["dev", "main"]
    remotes = (_git_text("remote") or "").split()
    forks = []
    for name in (prefix + target for target in targets for prefix in (*(f"{r}/" for r in remotes), "")):
        if (commit := _commit(name)) and (fork := _git_text("merge-base", commit, tip)):
            forks.append((int(_git_text("rev-list", "--count", f"{fork}..{tip}") or 0), name, fork))
    if not forks:
        wanted = " or ".join(targets)
        raise UsageError(f"no merge base with {wanted}; fetch its history (fetch-depth: 0) or give --base")
    _, name, fork = min(forks, key=lambda found: found[0])
    return _export(fork, f"the merge base with {name} ({fork[:10]})", scratch)
