"""What the gate asks of a worker, beyond what a run does. Importing this module imports no torch."""

import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from harness.checking.claims import claim
from harness.core.case import Case
from harness.core.errors import UnavailableError, UsageError
from harness.core.options import Options
from harness.core.outcomes import Kind
from harness.engine.tasks import session_for
from harness.gate.behaviour import WRAPPING, Observation, Raises

if TYPE_CHECKING:
    from harness.checking.checks import Check
    from harness.engine.session import Session
    from harness.models.specimen import Specimen


def behaviour_cases(options: Options, key: str) -> Iterator[list[Case]]:
    yield few_cases(session_for(options), key)


def observe(options: Options, cases: list[Case]) -> Iterator[list[Observation]]:
    yield observations(session_for(options), cases)


def few_cases(session: "Session", key: str) -> list[Case]:
    """The smoke plan: the simplest case, and three that between them move every knob."""
    from harness.models.limits import TooLargeError, require_small
    from harness.space.plan import plan

    seed = session.options.seed
    try:
        with session.architectures.opened(key) as origin:
            space = session.architectures.space(origin, seed)
            require_small(origin, space.case(space.pinned))
            return [space.case(row) for row in plan(space, "smoke", seed)["all"]]
    except (UnavailableError, TooLargeError):  # The properties' results say so.
        return []


def observations(session: "Session", cases: list[Case]) -> list[Observation]:
    """The cases are of one architecture."""
    from harness.engine.sandbox import Sandbox
    from harness.gate.observing import snapshot

    @claim(needs=(), needs_model=False)
    def test_behaviour(specimen: "Specimen", check: "Check") -> None:
        """Only verdicts come back from the sandbox, so the snapshot goes through a file."""
        Path(folder, specimen.mode).write_bytes(pickle.dumps(snapshot(specimen)))

    name, seen = test_behaviour.name, []
    with (
        tempfile.TemporaryDirectory() as folder,
        session.architectures.opened(cases[0].architecture) as origin,
        Sandbox(origin, {name: test_behaviour}, [], session.options.case_timeout) as sandbox,
    ):
        for case in cases:
            verdict = sandbox(case, [name])[name]
            if verdict.has(Kind.ERROR):
                raise UsageError(f"harness error while observing {origin.key}\n{verdict.reasons(Kind.ERROR)[0]}")
            seen.append(Observation(case, {death.mode: {WRAPPING: Raises(death.detail)} for death in verdict.failures}))
            for mode in test_behaviour.modes:
                if (file := Path(folder, mode)).exists():
                    seen[-1].snapshots[mode] = pickle.loads(file.read_bytes())
                    file.unlink()
    return seen
