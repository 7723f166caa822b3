"""Run some properties on one case. One model serves them all: every raw stage, then every compatibility stage."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.checking import blame
from harness.checking.checks import Answers, Check, Stop
from harness.checking.claims import Claim
from harness.checking.reproducer import script_for
from harness.checking.structure.layout import measuring_input
from harness.core.case import Case
from harness.core.errors import RejectedError, one_line
from harness.core.outcomes import Failure, Kind, Mode, Outcome, Verdict, add_accounts, condensed
from harness.core.refusals import Refusal
from harness.models.origins import Origin
from harness.models.specimen import Specimen
from harness.models.standalone import output
from harness.models.tolerance import with_rounding_of_hf

Stage = tuple[str, Mode]
"""One property in one mode."""

BUILDING_HF: Stage = ("", "raw")
_WRAPPING: Stage = ("builds", "raw")


def stages_before(claims: dict[str, Claim], name: str, mode: Mode) -> list[Stage]:
    """The stages that must hold first, most basic first."""
    stages: list[Stage] = []
    for need in claims[name].needs:
        stages += stages_before(claims, need, mode)
        stages += [(need, m) for m in claims[need].modes if m in ("raw", mode)]
    if name == "builds" and mode == "compat":
        stages.append(_WRAPPING)
    return sorted(dict.fromkeys(stages), key=lambda stage: stage[1] == "compat")


@dataclass
class Evaluation:
    verdicts: dict[str, Verdict]
    specimen: Specimen | None = None
    hf_answers: Answers = field(default_factory=dict)  # If they were asked for.


@dataclass
class Evaluator:
    origin: Origin
    claims: dict[str, Claim]
    refusals: Sequence[Refusal]
    fatal: dict[Stage, str] = field(default_factory=dict)  # Stages that killed an earlier attempt, and how.
    announce: Callable[[Stage], None] = lambda stage: None
    patched_hf: bool = False  # Set once TL has patched an HF class. The process then must not serve another case.

    def __call__(self, case: Case, names: Sequence[str], keep_answers: bool = False) -> Evaluation:
        self.announce(BUILDING_HF)
        with torch.no_grad():
            try:
                specimen = Specimen(self.origin, case)
                if not self.origin.has_model:
                    _require_adapter_takes_config(specimen)
                rounding = specimen.rounding_of_hf()
            except Exception as error:
                return Evaluation(dict.fromkeys(names, _unbuilt(error)))
            evaluation = Evaluation({}, specimen)
            with with_rounding_of_hf(rounding):
                done = self._run_stages(specimen, names, evaluation.hf_answers if keep_answers else None)
        specimen.notice_patches()
        self.patched_hf |= specimen.was_patched
        if self.origin.has_model and (hfs_own := _error_of_hf_alone(specimen, done)):
            return Evaluation(dict.fromkeys(names, _unbuilt(hfs_own)))
        for name in names:
            evaluation.verdicts[name] = _merged([done[name, mode] for mode in self._modes(name)], done.get(_WRAPPING))
        return evaluation

    def _modes(self, name: str) -> tuple[Mode, ...]:
        return self.claims[name].modes if self.origin.has_model else ("raw",)

    def _run_stages(self, specimen: Specimen, names: Sequence[str], answers: Answers | None) -> dict[Stage, Verdict]:
        def before(stage: Stage) -> list[Stage]:
            return stages_before(self.claims, *stage) if self.origin.has_model else []

        wanted = [(name, mode) for name in names for mode in self._modes(name)]
        stages = dict.fromkeys(stage for goal in wanted for stage in [*before(goal), goal])
        done: dict[Stage, Verdict] = {}
        for stage in sorted(stages, key=lambda stage: stage[1] == "compat"):
            name, mode = stage
            if mode != specimen.mode:
                specimen.enter_compatibility_mode()
            obstacle = next((done[earlier] for earlier in before(stage) if _blocks(earlier, done[earlier])), None)
            if obstacle is not None:
                done[stage] = _blocked_by(obstacle)
            elif stage in self.fatal:
                done[stage] = Verdict((Outcome(Kind.FAILED, failure=_death(specimen, stage, self.fatal[stage])),))
            else:
                self.announce(stage)
                done[stage] = self._run(specimen, self.claims[name], done.get((name, "raw"), Verdict()), answers)
                if name == "builds":
                    specimen.notice_patches()
        return done

    def _run(self, specimen: Specimen, claim: Claim, raw: Verdict, answers: Answers | None) -> Verdict:
        check = Check(specimen, claim.name, self.refusals, raw.failures)
        check.hf_answers = answers
        try:
            with contextlib.suppress(Stop):
                claim.body(specimen, check)
            specimen.shut_gates()
            specimen.reset_cache()
        except Exception:  # Calls into TL go through probes, so what escapes is our own fault.
            check.record(Outcome(Kind.ERROR, traceback.format_exc(limit=-4)))
        return check.verdict()


def _require_adapter_takes_config(specimen: Specimen) -> None:
    """Any other crash comes again inside the probe that asks for the adapter, and is a finding there."""
    try:
        specimen.adapter  # noqa: B018
    except Exception as error:
        if blame.wants_real_config(error):
            raise RejectedError(one_line(error)) from error


def _error_of_hf_alone(specimen: Specimen, done: dict[Stage, Verdict]) -> Exception | None:
    """Some of HF's models keep a state with which they cannot run again, and the bridge's first pass is a second one.

    That explains a crash of the bridge only on the case's own input. Measuring the model takes a longer one too.
    """
    erred = any(verdict.has(Kind.ERROR) for verdict in done.values())
    if not (erred or done.get(_WRAPPING, Verdict()).failures):
        return None
    ran_once = False
    try:
        with torch.no_grad():
            hf = specimen.new_hf()
            for _ in range(2):
                output(hf, specimen.x, specimen.kw)
                ran_once = True
                if erred:
                    output(specimen.exact_hf, *measuring_input(specimen))
    except Exception as error:
        return error if ran_once else None  # A first pass ran before TL came, so TL must have broken this one.
    return None


def _unbuilt(error: Exception) -> Verdict:
    """For an error in which TL has no part."""
    if isinstance(error, RejectedError):
        return Verdict.of(Kind.REJECTED, str(error))
    if lack := blame.missing_library(error):
        return Verdict.of(Kind.UNAVAILABLE, lack)
    if blame.is_our_fault(error):
        return Verdict.of(Kind.ERROR, traceback.format_exc(limit=-4))
    return Verdict.of(Kind.REJECTED, one_line(error))


def _blocks(stage: Stage, verdict: Verdict) -> bool:
    return bool(verdict.failures) or not verdict.ran or (stage[0] == "builds" and not verdict.compared)


def _blocked_by(obstacle: Verdict) -> Verdict:
    causes = [outcome for outcome in obstacle.outcomes if outcome.kind is not Kind.HELD]
    blocking = [outcome.as_obstacle() for outcome in causes if outcome.failure]
    return Verdict(tuple(blocking or causes))


def survives(bridge: Any, x: Any, kw: dict[str, Any]) -> None:
    """The process survives wrapping and running the model."""
    bridge(x, **kw)
    bridge.run_with_cache(x, **kw)


def _death(specimen: Specimen, stage: Stage, how: str) -> Failure:
    return Failure(
        property=stage[0],
        mode=stage[1],
        symptom=f"survives: {how}",
        probe=survives.__name__,
        claim=str(survives.__doc__),
        detail=f"the process {how} while checking {stage[0]}",
        fatal=True,
        script=script_for(specimen, survives, {}, None) if specimen.origin.has_model else "",
    )


def _merged(by_mode: list[Verdict], wrapping: Verdict | None) -> Verdict:
    hooks: dict[str, str | None] = {}
    for verdict in by_mode:
        add_accounts(hooks, verdict.hooks)
    declined = [] if wrapping is None else wrapping.reasons(Kind.REFUSED)
    declined += [] if wrapping is None else [failure.detail for failure in wrapping.failures if failure.declined]
    outcomes = condensed(outcome for verdict in by_mode for outcome in verdict.outcomes)
    return Verdict(outcomes, hooks, unwrapped=next(iter(declined), None))
