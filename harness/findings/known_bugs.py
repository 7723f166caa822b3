"""Ledger entries in words, for reports and for `lenscheck explain`."""

from collections.abc import Collection

from harness.core.bugs import KnownBug
from harness.core.conditions import matches_any
from harness.findings.ledger import Entry, Ledger


def condition(entry: Entry) -> str:
    """All of `when` and `unless`, on one line."""
    when, unless = ([" ".join(clause.split()) for clause in clauses] for clauses in (entry.when, entry.unless))
    required = " and ".join(f"({clause})" if len(when) > 1 and " or " in clause else clause for clause in when)
    return "; unless ".join([required or "always", *unless])


def described(ledger: Ledger) -> list[KnownBug]:
    """One for each root cause, with its parts."""
    parts: dict[str, list[Entry]] = {entry.id: [entry] for entry in ledger.finding if entry.part_of is None}
    for entry in (entry for entry in ledger.finding if entry.part_of):
        parts[entry.bug].append(entry)
    return [
        KnownBug(
            id=whole.id,
            title=whole.title,
            cause=" ".join(" ".join(dict.fromkeys(entry.cause.strip() for entry in (whole, *rest))).split()),
            kind=whole.kind,
            by_default=whole.by_default,
            condition="; or else ".join(dict.fromkeys(map(condition, (whole, *rest)))),
            architectures=list(dict.fromkeys(key for entry in (whole, *rest) for key in entry.architectures)),
            properties=list(dict.fromkeys(name for entry in (whole, *rest) for name in entry.properties)),
        )
        for whole, *rest in parts.values()
    ]


def touches(bug: KnownBug, architecture: str) -> bool:
    return matches_any(architecture, bug.architectures)


def is_shared(bug: KnownBug) -> bool:
    """It is in code that any adapter may use."""
    return "*" in bug.architectures


def known_bugs(ledger: Ledger, architectures: Collection[str]) -> list[KnownBug]:
    """The entries that can apply to any of these architectures."""
    return [bug for bug in described(ledger) if any(touches(bug, key) for key in architectures)]
