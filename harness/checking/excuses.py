"""Excuses for `check(unless=...)`. Each is asked only after a failure, and asks HF alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness.checking.blame import is_our_fault

Excuse = Callable[[], str | None]


@dataclass(frozen=True)
class _HfAlone:
    satisfies_claim: Callable[[], Any]
    reason: str

    def __call__(self, only_if_it_raises: bool = False) -> str | None:
        try:
            return None if self.satisfies_claim() or only_if_it_raises else self.reason
        except Exception as error:
            if is_our_fault(error):
                raise
            return f"{self.reason} ({type(error).__name__})"


def hf_alone(satisfies_claim: Callable[[], Any], reason: str) -> Excuse:
    """HF, run without TL, does not satisfy the claim either."""
    return _HfAlone(satisfies_claim, reason)


def excuse_for_crash(unless: Excuse | None) -> str | None:
    """That HF gives other numbers is no reason for TL to raise. Only HF raising too is."""
    return unless(only_if_it_raises=True) if isinstance(unless, _HfAlone) else None
