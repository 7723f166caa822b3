"""The options that pytest and every command share, declared once."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from harness.core.case import HALF_PRECISIONS, Precision
from harness.core.errors import UsageError
from harness.core.files import read_text

PROFILES = ("smoke", "ci", "deep")
Share = Literal["all", "some", "few"]
"""How many of a profile's cases a property takes."""


@dataclass(frozen=True)
class Options:
    arch: tuple[str, ...] = ()
    property: tuple[str, ...] = ()
    profile: str = "ci"
    seed: int = 0
    known: str | None = None
    no_known: bool = False
    json: str | None = None
    out: str = ".lenscheck"
    shard: tuple[int, int] | None = None
    adapter: str | None = None
    remote_code: tuple[str, ...] = ()
    config: str | None = None
    checkpoint: str | None = None
    prompt: tuple[str, ...] = ()
    prompt_file: str | None = None
    dtype: Precision = "float32"
    plugin: tuple[str, ...] = ()
    case_timeout: float = 30.0

    @classmethod
    def parsed(cls, namespace: argparse.Namespace) -> "Options":
        given = {field.name: getattr(namespace, _dest(field.name), None) for field in fields(cls)}
        chosen: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in given.items()
            if value is not None
        }
        if chosen.keys() & {"prompt", "prompt_file"} and "checkpoint" not in chosen:
            raise UsageError("a prompt needs a tokenizer; give --checkpoint too")
        if "checkpoint" in chosen:  # Real weights are too dear for more than a few cases.
            chosen["profile"] = "smoke"
        return cls(**chosen)

    def input_files(self) -> list[Path]:
        """What the run reads, and so must never write."""
        adapter_file = (self.adapter or "").rpartition(":")[0]
        models = [self.config, self.checkpoint, *(text.partition("=")[2] for text in self.remote_code)]
        paths = [
            Path(name).expanduser()
            for name in (self.known, self.prompt_file, adapter_file, *self.plugin, *models)
            if name
        ]
        return [file for path in paths for file in (path, path / "config.json")]

    def prompts(self) -> list[str]:
        """A file has one on each line that is not blank."""
        lines = read_text(Path(self.prompt_file).expanduser(), "prompt file").split("\n") if self.prompt_file else []
        from_file = [line for line in lines if line.strip()]
        if self.prompt_file and not from_file:
            raise UsageError(f"the prompt file {self.prompt_file} is empty")
        return list(dict.fromkeys([*self.prompt, *from_file]))

    def output_folder(self) -> Path:
        return Path(self.out)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with 1 <= I <= N, such as 2/4")
    return int(match[1]), int(match[2])


def seconds(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def _workers(text: str) -> int:
    if text in ("auto", "logical"):
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of workers nor 'auto'")
    return max(1, int(text))


_REPEATED = {"action": "append"}
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "arch": ("architecture: a registry key, a model type or a glob (repeatable)", _REPEATED),
    "property": ("property or group of properties to check (repeatable; default: all)", _REPEATED),
    "profile": ("how hard to search (default: ci)", {"choices": PROFILES, "type": str.lower}),
    "seed": ("seed for every draw (default: 0)", {"type": int, "metavar": "N"}),
    "known": ("known-findings ledger to use instead of the packaged one", {"metavar": "FILE"}),
    "no_known": ("use no ledger: every finding is new", {"action": "store_true"}),
    "json": ("write the JSON report here", {"metavar": "FILE"}),
    "out": ("folder for scripts and saved cases (default: .lenscheck)", {"metavar": "FOLDER"}),
    "shard": ("check only shard I of N", {"type": _shard, "metavar": "I/N"}),
    "adapter": ("check this adapter class for --arch", {"metavar": "FILE.py:Class"}),
    "remote_code": (
        "run this model code to build the architecture (repeatable)",
        _REPEATED | {"metavar": "KEY=FOLDER_OR_REPO[@REVISION]"},
    ),
    "config": ("keep this config's flags and shrink its sizes", {"metavar": "FOLDER_OR_FILE_OR_HUB_ID"}),
    "checkpoint": ("check these real weights", {"metavar": "FOLDER_OR_HUB_ID"}),
    "prompt": ("run --checkpoint on this text (repeatable)", _REPEATED | {"metavar": "TEXT"}),
    "prompt_file": ("the same, for each line of this file", {"metavar": "FILE"}),
    "dtype": (
        "run the properties in this precision (default: float32)",
        {"choices": ("float32", *HALF_PRECISIONS), "type": str.lower},
    ),
    "plugin": (
        "Python file that adds properties or recipes (repeatable)",
        _REPEATED | {"metavar": "FILE.py"},
    ),
    "case_timeout": (
        "seconds after which one property on one model counts as hung (default: 30)",
        {"type": seconds, "metavar": "SECONDS"},
    ),
}


def _dest(name: str) -> str:
    return f"lenscheck_{name}"


def add_options(add: Callable[..., object], *names: str) -> None:
    """Declare the named options (default: all) through argparse's or pytest's `add`."""
    for name in names or _OPTIONS:
        description, extra = _OPTIONS[name]
        shown = {} if "choices" in extra or name == "no_known" else {"metavar": name.upper()}
        add(f"--{name.replace('_', '-')}", dest=_dest(name), help=description, **(shown | extra))


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n", dest="workers", type=_workers, default="auto", help="worker processes (default: one a core)"
    )
