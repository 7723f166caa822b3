"""`lenscheck accept`."""

import argparse
import glob
import json
from pathlib import Path
from typing import Any

import tomlkit

from harness.core.errors import UsageError, one_line
from harness.core.files import locked, parse_toml, write_text
from harness.core.results import Finding
from harness.findings import saved
from harness.findings.ledger import PACKAGED, Ledger, read_ledger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a saved case")
    parser.add_argument(
        "--known",
        type=Path,
        required=True,
        metavar="FILE",
        help="the ledger; a new one starts from the packaged one",
    )
    parser.add_argument("--cause", required=True, help="what in TL's source is at fault")


def entry_for(finding: Finding, cause: str) -> dict[str, Any]:
    """As narrow as the finding: its architecture, its symptom, its place and its exact trigger."""
    trigger = finding.config | finding.settings
    trigger.pop("weight_seed", None)
    measured = {finding.trial: finding.fingerprint} if finding.trial and finding.fingerprint is not None else {}
    return {
        "id": finding.name(),
        "title": f"{finding.architecture}: {finding.symptom}",
        "kind": "crash" if finding.exception or finding.fatal else "wrong_numbers",
        "architectures": [glob.escape(finding.architecture)],
        "properties": [finding.property],
        "when": [f"{name} == {json.dumps(value)}" for name, value in trigger.items()],
        "symptoms": [glob.escape(finding.symptom)],
        "where": [glob.escape(finding.signature()[2])],
        "fingerprints": measured,
        "cause": cause,
        "pinned": finding.case.model_dump_json(exclude_defaults=True),
    }


def _with_entry(ledger: str, entry: dict[str, Any], path: Path) -> str:
    """Every byte that was there stays, and the new lines end as the old ones do."""
    addition = "\n" * (1 if ledger.endswith("\n") else 2) + tomlkit.dumps({"finding": [entry]})
    longer = ledger + addition.replace("\n", "\r\n" if "\r\n" in ledger else "\n")
    try:
        Ledger.model_validate(parse_toml(longer.removeprefix("\ufeff")))
    except ValueError as error:
        raise UsageError(f"cannot add a [[finding]] table to {path}, which is unchanged: {one_line(error)}") from error
    return longer


def execute(arguments: argparse.Namespace) -> int:
    finding, path = saved.read_case(arguments.file), arguments.known
    with locked(path.parent):
        source = path if path.exists() else PACKAGED
        if known := read_ledger(source).entry_for(finding.case, finding):
            print(f"already covered by the entry {known} in {source}")
            return 0
        taken = {entry.id for entry in read_ledger(source).finding}
        entry = entry_for(finding, arguments.cause)
        while entry["id"] in taken:  # The same place and trigger, with another wrong answer.
            entry["id"] += "-again"
        write_text(path, _with_entry(source.read_bytes().decode(), entry, path))
    print(f"added {entry['id']} to {path}; use it with --known")
    return 0
