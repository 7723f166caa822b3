"""`lenscheck accept`."""

import argparse
import glob
import json
from pathlib import Path
from typing import Any

import tomlkit

from harness.core.files import locked, write_text
from harness.core.results import Finding
from harness.findings import saved
from harness.findings.ledger import PACKAGED, read_ledger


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
    return {
        "id": finding.name(),
        "title": f"{finding.architecture}: {finding.symptom}",
        "architectures": [glob.escape(finding.architecture)],
        "properties": [finding.property],
        "when": [f"{name} == {json.dumps(value)}" for name, value in trigger.items()],
        "symptoms": [glob.escape(finding.symptom)],
        "where": [glob.escape(finding.signature()[2])],
        "cause": cause,
        "pinned": finding.case.model_dump_json(exclude_defaults=True),
    }


def execute(arguments: argparse.Namespace) -> int:
    finding, path = saved.read_case(arguments.file), arguments.known
    with locked(path.parent):
        source = path if path.exists() else PACKAGED
        if known := read_ledger(source).entry_for(finding.case, finding):
            print(f"already covered by the entry {known} in {source}")
            return 0
        document = tomlkit.parse(source.read_text(encoding="utf-8-sig"))
        document.setdefault("finding", tomlkit.aot()).append(entry_for(finding, arguments.cause))
        write_text(path, tomlkit.dumps(document))
    print(f"added {finding.name()} to {path}; use it with --known")
    return 0
