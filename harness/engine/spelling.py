"""A misspelt field in a ledger's `unless` would widen its entry in silence, so every name is checked."""

import difflib
from collections.abc import Iterable, Iterator
from typing import get_args

from harness.core.case import Case, ProcessingFlag
from harness.core.conditions import Conditional, facts_of, matches_any, names_in
from harness.core.errors import UnavailableError, UsageError
from harness.findings.ledger import MEASURES, Entry
from harness.models import catalog
from harness.models.architectures import Architectures
from harness.models.origins import ModelOrigin
from harness.models.traits import TRAITS
from harness.space.knobs import Space
from harness.space.rows import Choice


def names_of(entry: Conditional) -> set[str]:
    measured = names_in(entry.wrong_by) - set(MEASURES) if isinstance(entry, Entry) else set()
    return names_in(entry.when + entry.unless) | measured


def require_known_names(entries: Iterable[Conditional], architectures: Architectures, trusted: set[str]) -> None:
    """`trusted` names are not looked up: this transformers may lack the model that has them."""
    for entry in entries:
        unknown, seen = names_of(entry) - trusted, set()
        for names in _vocabularies(entry, architectures) if unknown else ():
            seen |= names | {name.removeprefix("text_config.") for name in names}
            if not (unknown := unknown - seen):
                break
        for name in sorted(unknown):
            nearest = ", ".join(difflib.get_close_matches(name, seen, n=3, cutoff=0))
            raise UsageError(
                f"the ledger entry {entry.id} names {name}, which none of its architectures has; nearest: {nearest}"
            )


def _vocabularies(entry: Conditional, architectures: Architectures) -> Iterator[set[str]]:
    """The cheapest first."""
    case = entry.pinned if isinstance(entry, Entry) else Case(architecture="", config={})
    flags = {f"processing.{flag}" for flag in get_args(ProcessingFlag)}
    yield flags | set(facts_of(case, "raw", dict.fromkeys(TRAITS)))
    named = [key for key in entry.architectures if key in catalog.shipped()]
    for key in dict.fromkeys(named + [k for k in architectures.adapters if matches_any(k, entry.architectures)]):
        try:
            origin = architectures.origin(key)
        except UnavailableError:
            continue
        yield _fields(origin.space(0)) | (set(vars(origin.config_class)) if isinstance(origin, ModelOrigin) else set())


def _fields(space: Space) -> set[str]:
    declared = {part.prefix + name for part in space.schema.walk() for name in part.defaults}
    rows = [{name: Choice(kind)} for name, knob in space.knobs.items() for kind in range(len(knob.values))]
    return declared.union(*(space.case(row).facts() for row in [{}, *rows]))
