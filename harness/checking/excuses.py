"""Excuses for `check(unless=...)`. Each is asked only after a failure, and asks HF alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness.checking.blame import is_our_fault

Excuse = Callable[[], str | None]


@dataclass(frozen=True)
class _HfAlone:
    call: Callable[[], Any]
    reason: str
    excuses_values: bool

    def __call__(self) -> str | None:
        return self.ask(only_if_it_raises=False) if self.excuses_values else None

    def ask(self, only_if_it_raises: bool) -> str | None:
        try:
            result = self.call()
            return None if only_if_it_raises or result else self.reason
        except Exception as error:
            if is_our_fault(error):
                raise
            return f"{self.reason} ({type(error).__name__})"


def hf_alone(satisfies_claim: Callable[[], Any], reason: str) -> Excuse:
    """HF, run without TL, does not satisfy the claim either."""
    return _HfAlone(satisfies_claim, reason, excuses_values=True)


def hf_raises(call: Callable[[], Any], reason: str) -> Excuse:
    """HF cannot make the call either. That excuses a crash, but a probe that does return must be right."""
    return _HfAlone(call, reason, excuses_values=False)


def excuse_for_crash(unless: Excuse | None) -> str | None:
    """That HF gives other numbers is no reason for TL to raise. Only HF raising too is."""
    return unless.ask(only_if_it_raises=True) if isinstance(unless, _HfAlone) else None
