"""What a report says about bugs, as opposed to the single findings that show them."""

from typing import Literal

from pydantic import BaseModel

CauseKind = Literal["wrong_numbers", "crash", "changed_behaviour", "lost_coverage", "hf_quirk", "missing_warning"]
CauseState = Literal["new", "fixed", "already_there", "known"]


class KnownBug(BaseModel):
    """A ledger entry as a reader needs it, so that a report explains itself without the ledger."""

    id: str
    title: str
    cause: str
    kind: CauseKind | None = None
    by_default: bool | None = None  # Whether the family's default config triggers it.
    condition: str
    architectures: list[str]  # Globs.
    properties: list[str]


class CauseSummary(BaseModel):
    """One root cause. Its findings are those whose `cause` is this `id`."""

    id: str
    state: CauseState
    kind: CauseKind
    sentence: str
    trigger: str
    architectures: list[str]
    properties: list[str]
