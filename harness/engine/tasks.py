"""What a pool worker can be asked to do. Importing this module imports no torch; running a task does."""

import traceback
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from harness.core.case import Case
from harness.core.errors import UsageError, one_line
from harness.core.options import Options
from harness.core.outcomes import Verdict
from harness.core.results import ArchitectureReport, Survey
from harness.engine.fuzzing import Turn

if TYPE_CHECKING:
    from harness.engine.session import Session


@cache
def _session(options: Options) -> "Session":
    try:
        import harness.models.registry  # noqa: F401
    except Exception as error:  # The tree under test may be broken in any way.
        place = getattr(error, "filename", None) or traceback.extract_tb(error.__traceback__)[-1].filename
        raise UsageError(f"TransformerLens does not import: {one_line(error)} (in {place})") from error
    from harness.engine.session import Session

    return Session(options)


def survey(options: Options) -> Iterator[Survey]:
    yield _session(options).survey()


def match_architectures(patterns: tuple[str, ...], keys: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    from harness.models import catalog

    yield catalog.select(patterns, keys)


def check_architecture(options: Options, key: str, turn: Turn | None = None) -> Iterator[ArchitectureReport]:
    """Yield the results so far after each new finding, and the finished ones last."""
    yield from _session(options).check(key, turn=turn)


def run_cases(options: Options, cases: list[tuple[Case, str]]) -> Iterator[list[Verdict]]:
    """One verdict for each (case, property)."""
    yield _session(options).run_cases(cases)
