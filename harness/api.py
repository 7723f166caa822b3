"""The Python API: run the properties from your own tests, and add properties and recipes."""

from collections.abc import Sequence

from hypothesis.strategies import SearchStrategy

from harness.checking.checks import Check
from harness.checking.claims import Claim, claim
from harness.core.case import Case
from harness.core.options import PROFILES, Options
from harness.core.results import Report
from harness.engine.recorder import Recorder
from harness.engine.session import Session
from harness.models.architectures import Architectures
from harness.models.specimen import Specimen
from harness.reports import terminal
from harness.space.recipes import add_recipe
from harness.space.rules import choice, draw, follow, hold, layers, size
from harness.space.spans import between
from harness.space.strategies import rows

__all__ = [
    "Check",
    "Report",
    "Specimen",
    "add_recipe",
    "assert_consistent",
    "between",
    "cases",
    "check_architecture",
    "choice",
    "claim",
    "draw",
    "follow",
    "hold",
    "layers",
    "size",
]


def check_architecture(
    architecture: str,
    *,
    adapter: type | None = None,
    properties: Sequence[str] = (),
    extra_properties: Sequence[Claim] = (),
    profile: str = "ci",
    seed: int = 0,
    known: str | bool = True,
    remote_code: str | None = None,
    out: str = Options.out,
) -> Report:
    """Check one architecture, through `adapter` if TL does not ship one.

    `known` is a ledger's path, True for the packaged ledger, or False for none.
    """
    if profile not in PROFILES:
        raise ValueError(f"profile must be one of {', '.join(PROFILES)}, not {profile!r}")
    options = Options(
        arch=(architecture,),
        property=(properties,) if isinstance(properties, str) else tuple(properties),
        profile=profile,
        seed=seed,
        known=None if isinstance(known, bool) else str(known),
        no_known=known is False,
        remote_code=(f"{architecture}={remote_code}",) if remote_code else (),
        out=str(out),
    )
    session, recorder = Session(options, adapter=adapter, extra_claims=extra_properties), Recorder(options)
    recorder.begin(session.survey())
    for key in session.architectures.selected:
        for so_far in session.check(key):
            recorder.add(so_far)
    return recorder.report()


def cases(architecture: str) -> SearchStrategy[Case]:
    """A Hypothesis strategy for the architecture's cases. It shrinks to the simplest one."""
    architectures = Architectures(Options(arch=(architecture,)))
    space = architectures.origin(architectures.selected[0]).space(0)
    return rows(space.knobs).map(space.case)


def assert_consistent(report: Report) -> None:
    """Fail with the full summary if there is a new finding, or if nothing could be checked."""
    __tracebackhide__ = True
    if report.exit_status():
        raise AssertionError(terminal.summary(report))
