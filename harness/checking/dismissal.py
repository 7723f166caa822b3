"""The three ways in which HF's own behaviour can explain a failure. Nothing else dismisses one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.checking import blame
from harness.checking.evaluate import Evaluation, Evaluator
from harness.core.case import Case
from harness.core.outcomes import TOLERANCE, Failure, Kind, Outcome, Verdict
from harness.models.specimen import Specimen
from harness.models.standalone import output
from harness.models.tolerance import agree, agree_easily, relative_error

_NUDGE = 1e-3
_ROUNDINGS: list[dict[str, Any]] = [{"nudge": 1e-7}, {"dtype": "float64"}, {"nudge": 0.9e-7}, {"nudge": 1.1e-7}]
"""Each is one sample of HF's rounding, and one or two samples are too often small by chance."""
_NO_ROUNDING = 0.1  # No relative error of this size is put down to rounding.
_ROUNDING_FACTOR = 10
"""TL may round this many times as badly as HF does, since it orders its operations differently."""


def evaluate(evaluator: Evaluator, case: Case, names: Sequence[str], scrutinise: bool) -> dict[str, Verdict]:
    """To `scrutinise` is to ask, at the cost of a few more models, whether a tie or rounding explains a failure."""
    if scrutinise and len(names) > 1:  # A tie that one property meets must not excuse another.
        return {name: evaluate(evaluator, case, [name], scrutinise)[name] for name in names}
    watcher = _TieWatcher()
    with watcher if scrutinise else contextlib.nullcontext():
        first = evaluator(case, names, keep_answers=scrutinise)
    verdicts = first.verdicts
    failing = [name for name in names if verdicts[name].failures]
    if not failing or evaluator.fatal or first.specimen is None or not evaluator.origin.has_model:
        return verdicts
    with torch.no_grad():
        contradiction = _hf_contradicts_itself(first.specimen)
    if contradiction:
        reason, is_one_of_hfs_answers = contradiction
        plain = evaluate(evaluator, case.plainly_loaded(), failing, scrutinise)
        for name, verdict in plain.items():
            gone = [failure for failure in verdicts[name].failures if not verdict.recurrence(failure)]
            if is_one_of_hfs_answers or verdict.failures:
                dismissed = (Outcome(Kind.DISMISSED, reason),) if gone else ()
                verdicts[name] = replace(verdict, outcomes=verdict.outcomes + dismissed)
    elif scrutinise:
        verdicts |= {name: _Scrutiny(evaluator, case, name, first, watcher.saw_tie).verdict() for name in failing}
    return verdicts


def _hf_contradicts_itself(specimen: Specimen) -> tuple[str, bool] | None:
    """How HF has two answers, if it has, and whether the bridge gives one of them."""
    case = specimen.case
    if case.loader != "boot" and case.attention != "sdpa":
        return None
    reason = (
        "HF's model changes in its own save and load" if case.loader == "boot" else "HF's attention kernels disagree"
    )
    try:
        other = specimen.reloaded_hf() if case.loader == "boot" else specimen.eager_hf
        answer = output(other, specimen.x, specimen.kw)
    except Exception as error:
        if blame.is_our_fault(error):
            raise
        return f"{reason} ({type(error).__name__})", True
    weights = specimen.hf.state_dict()
    same_weights = all(name in weights and torch.equal(w, weights[name]) for name, w in other.state_dict().items())
    if same_weights and agree_easily(answer, specimen.hf_logits):
        return None
    ours = specimen.raw_logits
    # HF fills the weights that it fails to load with random values, so there is no second answer to match.
    return reason, not same_weights or (ours is not None and (agree(ours, answer) or agree(ours, specimen.hf_logits)))


class _Scrutiny:
    def __init__(self, evaluator: Evaluator, case: Case, name: str, first: Evaluation, saw_tie: bool) -> None:
        self._evaluator, self._case, self._name = evaluator, case, name
        self._first, self._saw_tie = first, saw_tie
        self._reruns: dict[str, Evaluation] = {}
        self._roundings: dict[str, float] = {}

    def verdict(self) -> Verdict:
        verdict, outcomes = self._first.verdicts[self._name], []
        for outcome in verdict.outcomes:
            reason = outcome.failure and self._explanation(outcome.failure)
            outcomes.append(Outcome(Kind.DISMISSED, reason) if reason else outcome)
        return replace(verdict, outcomes=tuple(outcomes))

    def _explanation(self, failure: Failure) -> str | None:
        if failure.error is None:
            return None
        if self._saw_tie and self._is_gone(failure, self._rerun(nudge=_NUDGE)):
            return "a top-k choice or a ReLU in HF is too close to call, and the failure goes when the weights move"
        if self._case.is_half and failure.error <= _ROUNDING_FACTOR * self._rounding(failure.probe, dtype="float32"):
            return "HF's own result moves about as far in float32"
        if TOLERANCE < failure.error < _NO_ROUNDING and any(
            failure.error <= _ROUNDING_FACTOR * self._rounding(failure.probe, **change) for change in _ROUNDINGS
        ):
            return "HF's own result moves about as far in float64, or when the last bit of its weights changes"
        return None

    def _is_gone(self, failure: Failure, rerun: Evaluation) -> bool:
        """A rerun that crashes, or never gets as far as the comparison, says nothing against the failure."""
        verdict = rerun.verdicts[self._name]
        before = {earlier.signature() for earlier in self._first.verdicts[self._name].failures}
        return (
            verdict.ran
            and verdict.compared
            and not verdict.recurrence(failure)
            and all(other.signature() in before for other in verdict.failures)
        )

    def _rounding(self, probe: str, **change: Any) -> float:
        if (key := f"{probe} {change}") not in self._roundings:
            self._roundings[key] = _hf_rounding(self._first, self._rerun(**change), probe)
        return self._roundings[key]

    def _rerun(self, **change: Any) -> Evaluation:
        if (key := repr(change)) not in self._reruns:
            self._reruns[key] = self._evaluator(self._case.model_copy(update=change), [self._name], keep_answers=True)
        return self._reruns[key]


def _hf_rounding(first: Evaluation, second: Evaluation, probe: str) -> float:
    """How far HF is from itself: in its output, in what the probe asked of it, and in its gradients if they count."""
    if first.specimen is None or second.specimen is None:
        return 0.0
    pairs: list[tuple[Tensor, ...]] = [(first.specimen.hf_logits, second.specimen.hf_logits)]
    answers = zip(first.hf_answers.get(probe, []), second.hf_answers.get(probe, []), strict=False)
    pairs += [(one[0], *other) for one, other in answers]  # An answer that cancels to nothing is judged by its terms.
    if first.specimen.is_traced and second.specimen.is_traced:
        pairs += zip(first.specimen.trace.stream_gradients(), second.specimen.trace.stream_gradients(), strict=False)
    errors = (relative_error(*(tensor.double() for tensor in pair)) for pair in pairs)
    return max((error for error in errors if error < _NO_ROUNDING), default=0.0)


class _TieWatcher(TorchFunctionMode):
    """Notices when HF's code takes a branch that rounding could flip."""

    saw_tie = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not self.saw_tie and name in ("topk", "argmax", "relu") and _called_by_hf():
            values = args[0] if args else kwargs["input"]
            if values.is_floating_point() and values.numel():
                self.saw_tie = _is_close_call(name, values.detach(), args[1:], kwargs)
        return func(*args, **kwargs)


def _called_by_hf() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and blame.owner_of(frame) is blame.Owner.LIBRARY:
        frame = frame.f_back
    return blame.owner_of(frame) is blame.Owner.HF or isinstance(sys._getframe(3).f_locals.get("self"), torch.nn.ReLU)


def _is_close_call(name: str, values: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "relu":
        return bool(((values != 0) & (values.abs() < TOLERANCE / 10 * values.abs().max())).any())
    given = dict(zip(("k", "dim") if name == "topk" else ("dim",), args, strict=False)) | kwargs
    ranked = values.sort(given.get("dim", -1), descending=given.get("largest", True)).values
    ranked, k = ranked.movedim(given.get("dim", -1), -1), given.get("k", 1)
    if k >= ranked.shape[-1]:
        return False
    last_in, first_out = ranked[..., k - 1], ranked[..., k]
    return bool((((last_in - first_out).abs() <= TOLERANCE * last_in.abs()) & (last_in.abs() < 1e30)).any())
