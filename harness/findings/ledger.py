"""The known-findings ledger: one entry for each root cause in TL."""

import fnmatch
import json
import tomllib
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from harness.core import conditions
from harness.core.case import Case, Frozen
from harness.core.files import read_model
from harness.core.options import Options
from harness.core.results import Failure, Mode, without_layers

PACKAGED = Path(__file__).parent.with_name("known_findings.toml")


class Entry(Frozen):
    id: str
    title: str
    architectures: list[str] = Field(min_length=1)  # Globs, as are the symptoms and places.
    properties: list[str] = Field(min_length=1)
    when: list[str] = []  # All must hold.
    unless: list[str] = []  # None may hold.
    symptoms: list[str] = Field(min_length=1)
    where: list[str] = ["*"]
    cause: str
    pinned: Case

    @field_validator("pinned", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value  # TOML cannot spell null.

    @field_validator("when", "unless")
    @classmethod
    def _parses(cls, clauses: list[str]) -> list[str]:
        for clause in clauses:
            conditions.validate(clause)
        return clauses

    def expects(self, case: Case, mode: Mode) -> bool:
        if not _matches(case.architecture, self.architectures):
            return False
        facts = case.facts() | {"mode": mode}
        holds = partial(conditions.holds, facts=facts)
        return all(map(holds, self.when)) and not any(map(holds, self.unless))

    def covers(self, case: Case, failure: Failure) -> bool:
        return (
            failure.property in self.properties
            and _matches(failure.symptom, self.symptoms)
            and _matches(without_layers(failure.where or ""), self.where)
            and self.expects(case, failure.mode)
        )


def _matches(text: str, globs: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(text.lower(), glob.lower()) for glob in globs)


class Ledger(Frozen):
    version: Literal[1] = 1
    finding: list[Entry] = []

    @model_validator(mode="after")
    def _ids_differ(self) -> "Ledger":
        ids = [entry.id for entry in self.finding]
        if repeated := sorted({name for name in ids if ids.count(name) > 1}):
            raise ValueError(f"the id {repeated[0]!r} is used twice")
        return self

    def entry_for(self, case: Case, failure: Failure) -> str | None:
        return next((entry.id for entry in self.finding if entry.covers(case, failure)), None)


def read_ledger(path: Path) -> Ledger:
    return read_model(path, Ledger, "ledger", tomllib.loads)


def ledger_for(options: Options) -> Ledger:
    return Ledger() if options.no_known else read_ledger(Path(options.known or PACKAGED))
