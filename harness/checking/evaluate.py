"""Run some properties on one case. One model serves them all: every raw step, then every compatibility step."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness.checking.checks import Check, Stop
from harness.checking.claims import Claim
from harness.checking.refusals import missing_library
from harness.checking.reproducer import script_for
from harness.core.case import Case
from harness.core.errors import one_line
from harness.core.results import Failure, Mode, Verdict
from harness.models.origins import Origin
from harness.models.specimen import Specimen

Step = tuple[str, Mode]
BUILDING_HF: Step = ("", "raw")


def steps_before(claims: dict[str, Claim], name: str, mode: Mode) -> list[Step]:
    """The steps that must hold first, most basic first."""
    steps: list[Step] = []
    for need in claims[name].needs:
        steps += steps_before(claims, need, mode)
        steps += [(need, m) for m in claims[need].modes if m in ("raw", mode)]
    if name == "builds" and mode == "compat":
        steps.append(("builds", "raw"))
    return sorted(dict.fromkeys(steps), key=lambda step: step[1] == "compat")


def evaluate(
    origin: Origin,
    claims: dict[str, Claim],
    case: Case,
    names: Sequence[str],
    fatal: dict[Step, str],
    announce: Callable[[Step], None],
) -> dict[str, Verdict]:
    """`fatal` holds the steps that killed an earlier attempt, and how; they are not run again."""
    announce(BUILDING_HF)
    with torch.no_grad():
        try:
            specimen = Specimen(origin, case)
        except Exception as error:  # Only HF has run so far, or an adapter that has no real config.
            lack = missing_library(error)
            return dict.fromkeys(names, Verdict(unavailable=lack) if lack else Verdict(rejected=one_line(error)))
        done = _run_steps(specimen, claims, names, fatal, announce)
        verdicts = {name: _merged([done[name, mode] for mode in _modes(origin, claims[name])]) for name in names}
        failing = [name for name in names if verdicts[name].failures]
        if failing and not fatal and specimen.hf_contradicts_itself():
            verdicts |= evaluate(origin, claims, case.plainly_loaded(), failing, fatal, announce)
    return verdicts


def _modes(origin: Origin, claim: Claim) -> tuple[Mode, ...]:
    return claim.modes if origin.has_model else ("raw",)


def _run_steps(
    specimen: Specimen,
    claims: dict[str, Claim],
    names: Sequence[str],
    fatal: dict[Step, str],
    announce: Callable[[Step], None],
) -> dict[Step, Verdict]:
    def before(step: Step) -> list[Step]:
        return steps_before(claims, *step) if specimen.origin.has_model else []

    wanted = [(name, mode) for name in names for mode in _modes(specimen.origin, claims[name])]
    steps = dict.fromkeys(step for goal in wanted for step in [*before(goal), goal])
    done: dict[Step, Verdict] = {}
    for step in sorted(steps, key=lambda step: step[1] == "compat"):
        name, mode = step
        if mode != specimen.mode:
            specimen.enter_compatibility_mode()
        obstacle = next((done[s] for s in before(step) if _blocks(s, done[s])), None)
        if obstacle is not None:
            done[step] = obstacle.model_copy(update={"compared": False, "error": 0.0})
        elif step in fatal:
            done[step] = Verdict(failures=[_death(specimen, step, fatal[step])], compared=True)
        else:
            announce(step)
            done[step] = _run(specimen, claims[name])
    return done


def _blocks(step: Step, verdict: Verdict) -> bool:
    refused = step[0] == "builds" and not verdict.compared
    return bool(verdict.failures or verdict.unavailable or verdict.harness_error or refused)


def _run(specimen: Specimen, claim: Claim) -> Verdict:
    check = Check(specimen, claim.name)
    try:
        with specimen.restoring_flags():
            claim.body(specimen, check)
    except Stop:
        pass
    except Exception:  # Calls into TL go through probes, so what escapes is our own fault.
        check.verdict.harness_error = traceback.format_exc(limit=-4)
    return check.verdict


def survives(bridge: Any, x: Any, kw: dict[str, Any]) -> None:
    """The process survives wrapping and running the model."""
    bridge(x, **kw)
    bridge.run_with_cache(x, **kw)


def _death(specimen: Specimen, step: Step, how: str) -> Failure:
    return Failure(
        property=step[0],
        mode=step[1],
        symptom=f"survives: {how}",
        claim=str(survives.__doc__),
        detail=f"the process {how} while checking {step[0]}",
        fatal=True,
        script=script_for(specimen, survives, {}, None) if specimen.origin.has_model else "",
    )


def _merged(verdicts: list[Verdict]) -> Verdict:
    failures = {failure.signature(): failure for verdict in reversed(verdicts) for failure in verdict.failures}
    return Verdict(
        failures=list(failures.values()),
        refusals=[reason for verdict in verdicts for reason in verdict.refusals],
        compared=any(verdict.compared for verdict in verdicts),
        error=max(verdict.error for verdict in verdicts),
        **{
            field: next(filter(None, (getattr(verdict, field) for verdict in verdicts)), None)
            for field in ("skipped", "unavailable", "harness_error")
        },
    )
