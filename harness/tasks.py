"""What a pool worker can be asked to do. Importing this module imports no torch; running a task does."""

from collections.abc import Iterator

from pydantic import BaseModel

from harness.case import Case
from harness.options import Options
from harness.results import Environment, Outcome, Verdict


class Survey(BaseModel):
    """What the imported TransformerLens offers, and what the options select of it."""

    environment: Environment
    selected: list[str]  # Dearest first.
    named: list[str]  # Asked for by exact name, so they must be available.
    properties: list[str]
    adapters: dict[str, list[str]]  # Every registry key -> "module:Class" of its adapter and the bases.


def survey(options: Options) -> Iterator[Survey]:
    from harness.session import open_session

    yield open_session(options).survey()


def check_architecture(options: Options, key: str) -> Iterator[Outcome]:
    """Yield the results so far after each new finding, and the finished ones last."""
    from harness.session import open_session

    yield from open_session(options).check(key)


def run_cases(options: Options, cases: list[tuple[Case, str]]) -> Iterator[list[Verdict]]:
    """One verdict for each (case, property)."""
    from harness.session import open_session

    yield open_session(options).run_cases(cases)
