"""`lenscheck explain`. It reads the ledger and nothing else, so it needs neither torch nor a model."""

import argparse
import difflib
import fnmatch
import re

from harness.core.bugs import KnownBug
from harness.core.errors import UsageError
from harness.core.options import Options, add_options
from harness.engine.shards import measured_keys
from harness.findings.causes import harm
from harness.findings.known_bugs import described, is_shared, touches
from harness.findings.ledger import ledger_for
from harness.findings.symptoms import listed
from harness.reports import terminal, wording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a known bug's id, or an architecture such as gpt2 or 'Gemma 2' (default: list every known bug)",
    )
    add_options(parser.add_argument, "arch", "known")


def execute(arguments: argparse.Namespace) -> int:
    options = Options.parsed(arguments)
    bugs = sorted(described(ledger_for(options)), key=lambda bug: harm(bug.kind, bug.by_default))
    by_id = {bug.id.lower(): bug for bug in bugs}
    parts = [
        _explained(by_id[name.lower()]) if name.lower() in by_id else _of_architecture(name, bugs)
        for name in arguments.names
    ]
    parts += [_of_architecture(name, bugs) for name in options.arch]
    print(terminal.printable("\n\n".join(parts) or _index(bugs) or "The ledger is empty."))
    return 0


def _explained(bug: KnownBug, most: int = 200) -> str:
    facts = {
        "id": bug.id,
        "harm": wording.harm(bug.kind, bug.by_default),
        "when": bug.condition,
        "affects": wording.reach(bug, most),
        "breaks": ", ".join(bug.properties),
        "cause": bug.cause,
    }
    return terminal.block(bug.title, facts)


def _index(bugs: list[KnownBug]) -> str:
    lines: dict[str, list[str]] = {}
    for bug in bugs:
        lines.setdefault(wording.harm(bug.kind, bug.by_default), []).append(f"  {bug.id}: {bug.title}")
    return "\n\n".join("\n".join([f"== {kind} ==", *members]) for kind, members in lines.items())


def _of_architecture(name: str, bugs: list[KnownBug]) -> str:
    keys = _architectures(name, bugs)
    own = [bug for bug in bugs if not is_shared(bug) and any(touches(bug, key) for key in keys)]
    shared = [bug for bug in bugs if is_shared(bug)]
    parts = [f"== {listed(keys, 6)}: {wording.counted(len(own), 'known bug')} by name, worst first =="]
    parts += [_explained(bug, most=4) for bug in own]
    if shared:
        parts.append(f"== And {len(shared)} in shared code, on any architecture that meets the condition ==")
        parts += [_explained(bug) for bug in shared]
    return "\n\n".join(parts)


def _plain(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.lower())


def _architectures(name: str, bugs: list[KnownBug]) -> list[str]:
    """A key, a glob, or a family: `gemma` is GemmaForCausalLM, and not Gemma2ForCausalLM as well."""
    named = {key for bug in bugs for key in bug.architectures if not re.search(r"[*?\[]", key)}
    keys = sorted({*named, *measured_keys()})  # The registry, without importing TL.
    wanted = _plain(name)
    family = re.compile(rf"{re.escape(wanted)}(for.*|(with)?lmheadmodel|model)")
    matches = [key for key in keys if fnmatch.fnmatchcase(_plain(key), wanted) or family.fullmatch(_plain(key))]
    matches = matches or [key for key in keys if wanted and wanted in _plain(key)]
    if not matches:
        candidates = {known.lower(): known for known in [*keys, *(bug.id for bug in bugs)]}
        nearest = ", ".join(candidates[n] for n in difflib.get_close_matches(name.lower(), candidates, cutoff=0))
        raise UsageError(f"{name!r} is neither a known bug's id nor an architecture; nearest: {nearest}")
    return matches
