"""The `check` that a property is given: it runs probes, and records one outcome for each.

A probe is a small function of fixtures (attributes of the specimen) and literal arguments. It returns
`(actual, expected)`, or `(actual, expected, terms)` for a sum. It uses only torch, transformers, TL and
other such functions, because its source becomes the reproducer.
"""

from __future__ import annotations

import hashlib
import inspect
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from harness.checking import blame
from harness.checking.excuses import Excuse, excuse_for_crash
from harness.checking.mismatch import mismatch
from harness.checking.reproducer import Probe, script_for
from harness.core.errors import one_line
from harness.core.outcomes import Failure, Kind, Outcome, Signature, Verdict, add_accounts, condensed, without_layers
from harness.core.refusals import Refusal
from harness.models.specimen import Specimen
from harness.models.standalone import comparable
from harness.models.tolerance import relative_error, size_of, tolerance
from harness.models.traits import adapter_traits

Text = str | Callable[[], str | None] | None
"""Words, or a function that is asked for them only after a failure."""

Answers = dict[str, list[tuple[Tensor, ...]]]
"""Probe -> what it expected each time, with the terms that give its size."""


class Hint(NamedTuple):
    words: str
    holds: str | None = None


Hinting = Hint | str | Callable[[], Hint | str | None] | None


class Stop(Exception):
    """Ends one property on one specimen; an outcome already says why."""


def caching_keeps_output(bridge: Any, cached_logits: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """run_with_cache returns the output of a plain forward pass."""
    return comparable(bridge, cached_logits), comparable(bridge, logits)


@cache
def _parameters(probe: Probe) -> tuple[str, ...]:
    return tuple(inspect.signature(probe).parameters)


@dataclass(frozen=True)
class _Call:
    probe: Probe
    arguments: dict[str, Any]
    where: Text = None
    unless: Excuse | None = None
    hint: Hinting = None


class Check:
    def __init__(
        self, specimen: Specimen, name: str, refusals: Sequence[Refusal], earlier: Sequence[Failure] = ()
    ) -> None:
        """`earlier` holds the same property's failures on the raw bridge."""
        self._blamed = {(failure.probe, failure.signature()[2]) for failure in earlier}
        self._specimen, self._name, self._refusals = specimen, name, refusals
        self._outcomes: list[Outcome] = []
        self._hooks: dict[str, str | None] = {}
        self._described: set[Signature] = set()
        self._caching_is_neutral = False
        self.hf_answers: Answers | None = None  # Set it to keep what each probe expected.

    def verdict(self) -> Verdict:
        return Verdict(condensed(self._outcomes), self._hooks)

    def __call__(
        self,
        probe: Probe,
        *,
        where: Text = None,
        unless: Excuse | None = None,
        hint: Hinting = None,
        exact: bool = False,
        **arguments: Any,
    ) -> Outcome:
        """Compare, record the outcome and return it. The property goes on either way.

        `where` names the place at fault, and `hint` says what the wrong numbers are. `unless` is asked
        only after a failure, and returns a reason if HF itself does not satisfy the claim here.
        """
        call = _Call(probe, arguments, where, unless, hint)
        try:
            actual, expected, *terms = self._run(call)
            actual, expected = torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach()
            error = relative_error(actual, expected, *terms)
        except Stop:
            raise
        except Exception as crash:
            return self.record(self._crashed(call, crash))
        if self.hf_answers is not None and any("hf" in name.split("_") for name in _parameters(probe)):
            self.hf_answers.setdefault(probe.__name__, []).append((expected, *(term.detach() for term in terms)))
        allowed = 0.0 if exact else tolerance()
        if error <= allowed:
            return self.record(Outcome(Kind.HELD, error=error))
        if reason := unless and unless():
            return self.record(Outcome(Kind.EXCUSED, reason))
        size = size_of(expected.nan_to_num(0, 0, 0), *terms)
        kind, figures = mismatch(actual, expected, error, size)
        return self.record(Outcome(Kind.FAILED, failure=self._failure(call, allowed * size, kind, figures)))

    def on(self, variant: Specimen, probe: Probe, control: Probe | None = None, **arguments: Any) -> Outcome:
        """Compare on a variant of the model. It is not at fault if `control` fails alike on the case's own model."""
        outcome = Check(variant, self._name, self._refusals)(probe, **arguments)
        if outcome.failure and control:
            shared = {name: value for name, value in arguments.items() if name in _parameters(control)}
            usual = Check(self._specimen, self._name, self._refusals)(control, **shared).failure
            if usual and usual.exception == outcome.failure.exception:
                outcome = Outcome(Kind.NOT_APPLICABLE, f"a call fails in {self._specimen.case.dtype} too")
        return self.record(outcome)

    def run(self, probe: Probe, **arguments: Any) -> Any:
        """Return what `probe` returns. A crash or a refusal ends the property."""
        call = _Call(probe, arguments)
        try:
            return self._run(call)
        except Stop:
            raise
        except Exception as crash:
            self.record(self._crashed(call, crash))
            raise Stop from crash

    def holds(self, probe: Probe, **arguments: Any) -> bool:
        """A trial comparison for narrowing a search. Only its success is recorded."""
        try:
            error = relative_error(*self._run(_Call(probe, arguments)))
        except Stop:
            raise
        except Exception:  # The caller repeats the narrowed call through `check(...)`, which records it.
            return False
        return error <= tolerance() and bool(self.record(Outcome(Kind.HELD, error=error)))

    def has_blamed(self, probe: Probe, where: str) -> bool:
        """Whether the probe has failed at that place in any layer or mode, so that a dear repeat would add nothing."""
        return (probe.__name__, without_layers(where)) in self._blamed

    def has_excused(self, reason: str) -> bool:
        return any(outcome.kind is Kind.EXCUSED and outcome.reason == reason for outcome in self._outcomes)

    def passed(self, error: float = 0.0) -> Outcome:
        """Count a claim that held without a probe of its own, such as "it runs"."""
        return self.record(Outcome(Kind.HELD, error=error))

    def note(self, reason: str) -> None:
        """Part of the claim does not apply."""
        self.record(Outcome(Kind.NOT_APPLICABLE, reason))

    def skip(self, reason: str) -> NoReturn:
        """The model structurally lacks what the claim is about."""
        self.note(reason)
        raise Stop

    def account_for(self, hook: str, not_compared_because: str | None = None) -> None:
        """For the report's list of hooks. A hook counts as compared if it was in any layer."""
        add_accounts(self._hooks, {without_layers(hook): not_compared_because})

    def require_cache(self) -> None:
        """A cache is only evidence if caching is neutral; if not, the fault is `hook_neutrality`'s."""
        if not self._caching_is_neutral:
            outcome = Check(self._specimen, "hook_neutrality", self._refusals)(caching_keeps_output)
            if not outcome:
                blocked = outcome.failure and self._name != "hook_neutrality"
                self.record(outcome.as_obstacle() if blocked else outcome)
                raise Stop
            self._caching_is_neutral = True

    def record(self, outcome: Outcome) -> Outcome:
        self._outcomes.append(outcome)
        if outcome.failure:
            self._blamed.add((outcome.failure.probe, outcome.failure.signature()[2]))
        return outcome

    def _run(self, call: _Call) -> Any:
        fixtures = [name for name in _parameters(call.probe) if name not in call.arguments]
        if "cache" in fixtures:
            self.require_cache()
        return call.probe(**{name: getattr(self._specimen, name) for name in fixtures}, **call.arguments)

    def _crashed(self, call: _Call, crash: Exception) -> Outcome:
        specimen = self._specimen
        if blame.is_machine_fault(crash):
            raise crash
        if lack := blame.missing_library(crash):
            return Outcome(Kind.UNAVAILABLE, lack)
        if refusal := blame.listed_refusal(
            crash, self._refusals, lambda listed: listed.expects(specimen.case, specimen.mode, adapter_traits(specimen))
        ):
            return Outcome(Kind.REFUSED, refusal.reason, refusal=refusal.id)
        if reason := excuse_for_crash(call.unless):
            return Outcome(Kind.EXCUSED, reason)
        if specimen.origin.is_custom_code and blame.arose_in(crash, specimen.is_oracle):
            return Outcome(Kind.EXCUSED, f"the model's own code cannot make this call ({type(crash).__name__})")
        site, exception, declined = blame.crash_site(crash), type(crash).__name__, blame.declines(crash)
        detail = _without_folders(one_line(crash)) + (f" ({Path(site.file).name}:{site.line})" if site else "")
        figures = {"detail": detail, "exception": exception, "declined": declined}
        # Looking for the place or the hint would only crash again.
        call = replace(call, where=call.where if isinstance(call.where, str) else None, hint=None)
        failure = self._failure(call, None, exception + (f" in {site.function}" if site else ""), figures)
        return Outcome(Kind.FAILED if self._name == "builds" and not declined else Kind.CRASHED, failure=failure)

    def _failure(self, call: _Call, allowed: float | None, kind: str, figures: dict[str, Any]) -> Failure:
        specimen, probe = self._specimen, call.probe
        failure = Failure(
            property=self._name,
            symptom=f"{probe.__name__}: {kind}",
            probe=probe.__name__,
            mode=specimen.mode,
            where=call.where() if callable(call.where) else call.where,
            claim=" ".join((inspect.getdoc(probe) or "").split()),
            **figures,
        )
        if failure.signature() not in self._described:  # Only the first of each signature is kept.
            self._described.add(failure.signature())
            hint = call.hint() if callable(call.hint) else call.hint
            failure.hint, failure.holds = hint if isinstance(hint, Hint) else (hint, None)
            failure.adapter = adapter_traits(specimen)
            failure.trial = _trial(specimen, failure.signature())
            failure.script = script_for(specimen, probe, call.arguments, allowed)
        return failure


def _trial(specimen: Specimen, signature: Signature) -> str:
    """Another transformers may build another model from the same case, so HF's output is part of the name."""
    output = f"{float(specimen.hf_logits.abs().mean()):.2e}" if specimen.origin.has_model else ""
    name = f"{specimen.case.model_dump_json(exclude_defaults=True)} {signature} {output}"
    return hashlib.sha256(name.encode()).hexdigest()[:10]


def _without_folders(message: str) -> str:
    """TL names a booted model by its temporary folder, which differs from run to run."""
    return re.sub(rf"{re.escape(tempfile.gettempdir())}/tmp\w+", "the checkpoint", message)
