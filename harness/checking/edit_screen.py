"""Screening hundreds of hooks in one backward pass, so that only the doubtful ones are edited one by one."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.checking.edit_probes import Spec, compared_gradients, seen_by_backward_hooks
from harness.checking.hook_values import best_reading
from harness.checking.hooks import by_kind, canonical_names, guilty_families, guilty_groups
from harness.checking.meanings.place import Form, Place, arranged
from harness.core.outcomes import NEAR_MISS
from harness.models.specimen import Specimen, once
from harness.models.standalone import wave, weighted_sum
from harness.models.tolerance import relative_error, tolerance
from harness.models.trace import Node

Gradients = dict[str, Tensor]

_LAYERS_IN_DOUBT = 2


@dataclass(frozen=True)
class Target:
    """A hook that holds its place, with the edit to make there."""

    name: str
    place: Place
    spec: Spec


def target_at(specimen: Specimen, name: str, value: Tensor) -> Target | None:
    """None if the hook holds another tensor."""
    reading, holds = best_reading(specimen, {name: value}, name, any_layout=True)
    if not holds:
        return None
    place, theirs = reading.place, reading.place.node.value
    dims = list(value.shape)
    if place.form is Form.PER_HEAD_COPY:
        del dims[2]
    elif place.form is Form.PLAIN and theirs.numel() < value.numel():
        dims[0] = 1
    usual = 1.0 if place.form is Form.SCORES else float(theirs.float().abs().mean())
    spec = {"step": place.node.name, "dims": dims, "size": float(f"{0.3 * (usual or 1):.1g}")}
    spec |= {"order": place.order} if place.order else {}
    spec |= {"repeats": place.repeats} if place.repeats else {}
    spec |= {} if place.stream is None else {"stream": place.stream}
    spec |= {"summed": True} if place.form is Form.PER_HEAD_PARTS else {}
    if place.form is Form.PER_HEAD_PARTS and place.factor and place.node.operation == "projection":
        spec |= {"divisor": place.factor}  # The hook shows a multiplier that HF applies only later.
    spec |= {"centred": True} if specimen.mode == "compat" and dims[-1] > 1 else {}
    if place.folded_from is not None:
        spec |= {"step": place.folded_from.name, "gain": f"{place.node.path}:gain"}
    return Target(name, place, spec)


@once(per_mode=True)
def edit_gradients(specimen: Specimen) -> Gradients:
    """Every hook adds zeros, in the case's way. The gradient at them is the first-order effect of an edit there."""
    return _without_meddlers(specimen, lambda names: _gradients_at_zeros(specimen, names))


def backward_gradients(specimen: Specimen) -> Gradients:
    return _without_meddlers(
        specimen, lambda names: seen_by_backward_hooks(specimen.bridge, specimen.x, specimen.kw, names)
    )


@once(per_mode=False)
def _meddlers(specimen: Specimen) -> dict[tuple[str, ...], set[str]]:
    """Those found so far, for each set of open gates."""
    return {}


def _without_meddlers(specimen: Specimen, run: Callable[[list[str]], tuple[Tensor, Gradients]]) -> Gradients:
    """Hooks that crash the pass or change its output are left out, and so stay doubtful."""
    canonical = canonical_names(specimen)
    found: Gradients = {}

    def holds(names: list[str]) -> bool:
        try:
            result, gradients = run(names)
        except Exception:  # The edits one by one will name the culprit.
            return False
        neutral = relative_error(result, specimen.logits) < 10 * tolerance()  # Only a screen: the gradients decide.
        found.update(gradients if neutral else {})
        return neutral

    meddlers = _meddlers(specimen).setdefault(tuple(specimen.flags), set())
    fired = dict.fromkeys(canonical[name] for name in specimen.hooked if name in canonical)
    for family in guilty_families([name for name in fired if name not in meddlers], holds):
        # A family such as `hook_out` is large, and every hook that is left out costs several passes.
        meddlers.update(*guilty_groups([*by_kind([name for name in family if name not in found]).values()], holds))
    return {name: found[first] for name, first in canonical.items() if first in found}


def _gradients_at_zeros(specimen: Specimen, names: list[str]) -> tuple[Tensor, Gradients]:
    model = specimen.bridge.original_model
    stored = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers())}
    zeros: dict[str, Tensor] = {}

    def add_zeros(name: str, value: Any) -> Any:
        if not torch.is_tensor(value) or not value.is_floating_point() or value.shape != specimen.hooked[name].shape:
            return None
        zero = zeros.setdefault(name, torch.zeros(value.shape, dtype=value.dtype, requires_grad=True))
        if specimen.case.edit == "returned":
            return value + zero
        if value.untyped_storage().data_ptr() not in stored:
            with contextlib.suppress(RuntimeError):  # Autograd forbids it on some views; those stay doubtful.
                # TL may look for a changed value to notice an edit in place, so the last two bits change too.
                value.add_(zero + value.detach().where(value.abs() < 1e4, 0) * wave(value.shape).sign() * 2**-22)
        return None

    edits = [(name, lambda value, hook, name=name: add_zeros(name, value)) for name in names]
    # With these hooks autograd skips its check that saved tensors were not edited in place.
    unchecked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with warnings.catch_warnings(), torch.enable_grad(), unchecked:
        x, kw = specimen.x.clone(), {name: value.clone() for name, value in specimen.kw.items()}
        result = specimen.bridge.run_with_hooks(x, fwd_hooks=edits, **kw)
        found = torch.autograd.grad(weighted_sum(result), [*zeros.values()], materialize_grads=True) if zeros else ()
    return result.detach(), dict(zip(zeros, found, strict=True))


def screened(
    specimen: Specimen, targets: list[Target], gradients: Gradients, in_place: bool = False
) -> list[tuple[Target, float]]:
    """Each target with the error of its gradient.

    Where HF is ill-conditioned, most hooks miss by a little at once. The worst of those stands for them all.
    Likewise, a hook that misses in many layers is kept only where it misses most.
    """
    errors = [(target, _gradient_error(specimen, target, gradients.get(target.name), in_place)) for target in targets]
    worst = max((error for _, error in errors if error < NEAR_MISS), default=0.0)
    misses = [target.name for target, error in sorted(errors, key=lambda pair: -pair[1]) if error >= worst]
    kept = {name for names in by_kind(misses).values() for name in names[:_LAYERS_IN_DOUBT]}
    return [(target, error) for target, error in errors if error <= tolerance() or target.name in kept]


def _gradient_error(specimen: Specimen, target: Target, ours: Tensor | None, in_place: bool = False) -> float:
    """Against HF's gradient at the target. An edit in place to a module's input may reach later readers too."""
    if ours is None or ours.shape[1:] != tuple(target.spec["dims"][1:]):
        return float("inf")
    trace, spec = specimen.trace, target.spec
    candidates = [trace.gradient(spec["step"]), *(_with_later_readers(specimen, trace.named[spec["step"]]) * in_place)]
    errors = []
    for theirs in candidates:
        theirs = theirs * trace.tensors[spec["gain"]].reshape(theirs.shape) if "gain" in spec else theirs
        if "summed" in spec:
            theirs = theirs.reshape(*ours.shape[:2], 1, -1).expand_as(ours)
        theirs = arranged(theirs, spec | {"shape": spec["dims"]}, ours)
        errors.append(relative_error(*compared_gradients(ours, theirs, spec, specimen.hf_logits)))
    return min(errors)


def _with_later_readers(specimen: Specimen, node: Node) -> list[Tensor]:
    gradient = specimen.trace.gradient
    sums = [gradient(node.name)]
    while node.operation == "in" and node.parents:
        source = node.parents[0]
        earlier = [child for child in source.children if child.operation == "in" and child.index <= node.index]
        sums.append(sums[-1] + gradient(source.name) - sum(gradient(child.name) for child in earlier))
        node = source
    return sums[1:]
