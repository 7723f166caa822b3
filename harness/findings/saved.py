"""Saved cases: reading them, and deciding whether one still fails."""

from pathlib import Path

from harness.core.errors import UsageError
from harness.core.files import read_model
from harness.core.options import Options
from harness.core.outcomes import Kind, Verdict
from harness.core.results import Finding, SavedCase


def read_case(path: Path) -> Finding:
    """A finding's script stands for the case saved beside it."""
    return read_model(path.with_suffix(".json") if path.suffix == ".py" else path, SavedCase, "saved case").finding


def missing_options(finding: Finding, options: Options) -> dict[str, str]:
    """A saved case is data: it names the code and weights that it ran with, but never loads them itself."""
    given = {
        "--adapter": options.adapter,
        "--remote-code": options.remote_code,
        "--checkpoint": options.checkpoint,
    }
    return {flag: value for flag, value in finding.requires.items() if not given.get(flag)}


def require_ran(verdict: Verdict) -> None:
    for obstacle in verdict.reasons(Kind.ERROR, Kind.UNAVAILABLE, Kind.REJECTED):
        raise UsageError(f"the case cannot be run here: {obstacle}")
