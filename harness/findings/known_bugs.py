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


def described(entry: Entry) -> KnownBug:
    return KnownBug(
        id=entry.id,
        title=entry.title,
        cause=" ".join(entry.cause.split()),
        kind=entry.kind,
        by_default=entry.by_default,
        condition=condition(entry),
        architectures=entry.architectures,
        properties=entry.properties,
    )


def touches(bug: KnownBug | Entry, architecture: str) -> bool:
    return matches_any(architecture, bug.architectures)


def is_shared(bug: KnownBug) -> bool:
    """It is in code that any adapter may use."""
    return "*" in bug.architectures


def known_bugs(ledger: Ledger, architectures: Collection[str]) -> list[KnownBug]:
    """The entries that can apply to any of these architectures."""
    return [described(entry) for entry in ledger.finding if any(touches(entry, key) for key in architectures)]
