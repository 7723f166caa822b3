"""Excuses for `check(unless=...)`. Each is asked only after a failure, and asks HF alone."""

from collections.abc import Callable
from typing import Any

from harness.checking.blame import is_our_fault

Excuse = Callable[[], str | None]


def hf_alone(satisfies_claim: Callable[[], Any], reason: str) -> Excuse:
    """HF, run without TL, does not satisfy the claim either."""

    def excuse() -> str | None:
        try:
            return None if satisfies_claim() else reason
        except Exception as error:
            if is_our_fault(error):
                raise
            return f"{reason} ({type(error).__name__})"

    return excuse
