"""What a pool worker can be asked to do. Importing this module imports no torch; running a task does."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from harness.core.case import Case
from harness.core.options import Options
from harness.core.outcomes import Verdict
from harness.core.results import ArchitectureReport, Survey
from harness.engine.checkout import require_usable
from harness.engine.fuzzing import Turn

if TYPE_CHECKING:
    from harness.engine.session import Session


@cache
def session_for(options: Options) -> "Session":
    require_usable()
    from harness.engine.session import Session

    return Session(options)


def survey(options: Options) -> Iterator[Survey]:
    yield session_for(options).survey()


def match_architectures(patterns: tuple[str, ...], keys: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    from harness.models import catalog

    yield catalog.select(patterns, keys)


def check_architecture(options: Options, key: str, turn: Turn | None = None) -> Iterator[ArchitectureReport]:
    """Yield the results so far after each new finding, and the finished ones last."""
    yield from session_for(options).check(key, turn=turn)


def run_cases(options: Options, cases: list[tuple[Case, str]]) -> Iterator[list[Verdict]]:
    """One verdict for each (case, property)."""
    yield session_for(options).run_cases(cases)
