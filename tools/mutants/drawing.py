"""Drawing mutants that are silent: each changes a public result, and nothing raises."""

import contextlib
import io
import random
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import coverage
import torch
import transformer_lens

from harness.core.case import Case
from harness.core.options import Options
from harness.engine.tasks import session_for
from harness.models.origins import ModelOrigin
from harness.space.plan import plan
from tools.mutants.mutating import Mutant, applied, mutants_of
from tools.mutants.public_results import SECTIONS, Record, changed, raises_anew, record

PACKAGE = Path(transformer_lens.__file__).parent
AREAS = {  # A file belongs to the first area that names it.
    "adapters": ("supported_architectures/",),
    "components": ("generalized_components/",),
    "weight processing": ("weight_processing.py", "conversion_utils/"),
    "cache": ("ActivationCache.py", "slice.py"),
    "analysis tools": ("tools/analysis/", "patching.py", "FactoredMatrix.py", "SVDInterpreter.py"),
    "bridge": ("",),
}
_RAW_ONLY = ("patches", "generation")
_SECONDS = 60  # A mutant may loop for ever.


@dataclass(frozen=True)
class Trial:
    """One section of the record, on one bridge."""

    case: Case
    is_compat: bool
    section: str

    def bridge(self) -> Any:
        origin = session_for(Options()).architectures.origin(self.case.architecture)
        assert isinstance(origin, ModelOrigin)
        bridge = origin.wrap(origin.build(self.case), self.case)
        if self.is_compat:
            bridge.enable_compatibility_mode()
        return bridge

    def run(self, bridges: dict[bool, Any] | None = None) -> Record:
        """Trials of one case can share their `bridges`, one for each mode."""
        bridges = {} if bridges is None else bridges
        with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):  # Sweeps draw progress bars.
            if self.is_compat not in bridges:
                bridges[self.is_compat] = self.bridge()
            return record(bridges[self.is_compat], self.section)


@dataclass(frozen=True)
class Baseline:
    trial: Trial
    results: Record
    executed: dict[Path, set[int]]


@dataclass(frozen=True)
class Silent:
    mutant: Mutant
    case: Case  # On which it changed a result,
    result: str  # and the first such result.


def baselines(key: str, seed: int) -> list[Baseline]:
    """On a drawn config that TL can wrap and process, and that no run with `seed` has in its plan."""
    space = session_for(Options()).architectures.origin(key).space(-1 - seed)
    for row in [*plan(space, "smoke", -1 - seed)["all"][1:], {}]:
        case = space.case(row).plainly_loaded().model_copy(update={"loader": "boot"})
        with contextlib.suppress(Exception):  # A known bug, or a refusal. Another config will do.
            trials = [Trial(case, is_compat, section) for is_compat in (False, True) for section in SECTIONS]
            return [_baseline(trial) for trial in trials if not (trial.is_compat and trial.section in _RAW_ONLY)]
    raise RuntimeError(f"TransformerLens runs no drawn config of {key}")


def _baseline(trial: Trial) -> Baseline:
    meter = coverage.Coverage(data_file=None, config_file=False, include=f"{PACKAGE}/*")
    with meter.collect():
        results = trial.run()
    data = meter.get_data()
    return Baseline(trial, results, {Path(file): set(data.lines(file) or ()) for file in data.measured_files()})


def area_of(file: Path) -> str:
    return next(area for area, parts in AREAS.items() if any(part in file.as_posix() for part in parts))


def candidates(area: str, known: list[Baseline], seed: int) -> Iterator[tuple[Mutant, list[int]]]:
    """In random order, each with the baselines of one family that execute its line."""
    source = random.Random(f"{seed} {area}")
    files = sorted({file for baseline in known for file in baseline.executed if area_of(file) == area})
    executed = {file: set().union(*(baseline.executed.get(file, ()) for baseline in known)) for file in files}
    mutants = [mutant for file in files for mutant in mutants_of(file, executed[file])]
    for mutant in source.sample(mutants, len(mutants)):
        reaching = [n for n, baseline in enumerate(known) if mutant.line in baseline.executed.get(mutant.file, ())]
        case = known[source.choice(reaching)].trial.case
        yield mutant, [n for n in reaching if known[n].trial.case == case]


class _TooSlow(BaseException):
    """No `except Exception` may take it for a result."""


def _give_up(*_: object) -> None:
    raise _TooSlow


def if_silent(mutant: Mutant, reaching: list[Baseline]) -> Silent | None:
    try:
        mutant.code()
    except SyntaxError:  # Such as a `nonlocal` whose variable is gone.
        return None
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(_SECONDS)
    differences = []
    bridges: dict[bool, Any] = {}
    with applied(mutant), contextlib.ExitStack() as timer:
        timer.callback(signal.alarm, 0)
        try:
            for baseline in reaching:
                results = baseline.trial.run(bridges)
                if raises_anew(baseline.results, results):
                    return None
                place = baseline.trial.section + " (compatibility mode)" * baseline.trial.is_compat
                differences += [f"{place}: {name}" for name in changed(baseline.results, results)]
        except (Exception, _TooSlow):  # It is not silent.
            return None
    return Silent(mutant, reaching[0].trial.case, differences[0]) if differences else None
