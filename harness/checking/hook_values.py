"""Comparing what one hook holds with its place in HF's pass."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Hint
from harness.checking.meanings import meanings
from harness.checking.meanings.place import Form, Place, arranged, up_to
from harness.core.outcomes import NEAR_MISS, TOLERANCE
from harness.models.sites import is_linear_step
from harness.models.specimen import Specimen
from harness.models.tolerance import agree, constant_ratio, relative_error, tolerance
from harness.models.trace import Node

Compared = tuple[Tensor, Tensor, Tensor]
Tensors = dict[str, Tensor]


def holds_hfs_tensor(hooked: Tensors, hf_tensors: Tensors, name: str, place: Any, slack: str | None) -> Compared:
    """The hook holds the tensor that its name promises, in the documented shape."""
    expected = arranged(hf_tensors[place["step"]], place, hooked[name])
    if not expected.is_floating_point():
        return hooked[name].float(), expected.float(), expected.float()
    return up_to(hooked[name], slack), up_to(expected, slack), expected


def holds_hfs_scores(hooked: Tensors, hf_tensors: Tensors, name: str, place: Any) -> tuple[Tensor, Tensor]:
    """The hook holds HF's scores as the softmax reads them. Any very negative number will do for the mask."""
    expected = arranged(hf_tensors[place["step"]], place, hooked[name])
    floor = expected[expected > -5e3].min() - 1
    return hooked[name].where(hooked[name] > -5e3, floor), expected.where(expected > -5e3, floor)


def holds_a_copy_for_each_head(
    hooked: Tensors, hf_tensors: Tensors, name: str, place: Any, projected: str, slack: str | None
) -> Compared:
    """The hook holds the attention's input, before its norm, once for each head."""
    batch, length, heads, _ = hf_tensors[projected].reshape(place["shape"]).shape
    expected = hf_tensors[place["step"]].reshape(batch, length, 1, -1).expand(-1, -1, heads, -1)
    return up_to(hooked[name], slack), up_to(expected, slack), expected


def holds_each_heads_result(
    hooked: Tensors, hf_tensors: Tensors, eager_hf: Any, name: str, place: Any, z: str, slack: str | None
) -> Compared:
    """The hook holds what HF's output projection makes of each head alone, without its bias."""
    projection, heads = eager_hf.get_submodule(z.partition(":")[0]), hf_tensors[z].reshape(place["shape"])
    alone = (heads[:, :, None] * torch.eye(heads.shape[2]).to(heads)[:, :, None]).flatten(3)
    expected = (projection(alone) - projection(alone * 0)) * place.get("factor", 1)
    return up_to(hooked[name], slack), up_to(expected, slack), expected


def holds_each_experts_weight(
    hooked: Tensors, hf_tensors: Tensors, name: str, place: Any, chosen: str
) -> tuple[Tensor, Tensor]:
    """The hook holds HF's weight for each chosen expert, and zero for the others."""
    weights = hf_tensors[place["step"]]
    expected = weights.new_zeros(place["shape"]).scatter(-1, hf_tensors[chosen], weights)
    return hooked[name].flatten(0, -2), expected


@dataclass(frozen=True)
class Reading:
    """One hook, one place, and the probe that compares them."""

    place: Place
    probe: Callable[..., Any]
    arguments: dict[str, Any]


def _reading(specimen: Specimen, name: str, place: Place) -> Reading:
    slack = _slack(specimen, place) if specimen.mode == "compat" else None
    other = place.other and place.other.name
    probes: dict[Form, tuple[Callable[..., Any], dict[str, Any]]] = {
        Form.PLAIN: (holds_hfs_tensor, {"slack": slack}),
        Form.SCORES: (holds_hfs_scores, {}),
        Form.PER_HEAD_COPY: (holds_a_copy_for_each_head, {"projected": other, "slack": slack}),
        Form.PER_HEAD_PARTS: (holds_each_heads_result, {"z": other, "slack": slack}),
        Form.BY_EXPERT: (holds_each_experts_weight, {"chosen": other}),
    }
    probe, more = probes[place.form]
    return Reading(place, probe, {"name": name, "place": place.literal(), **more})


def _slack(specimen: Specimen, place: Place) -> str | None:
    """Centring the weights that write to the stream shifts all that is in it or on its way to it."""
    if place.slack or not place.node.value.is_floating_point() or not place.node.is_live:
        return place.slack
    return "mean" if place.node in specimen.trace.shiftable else None


def _source(place: Place) -> Node:
    return place.node.line(lambda node: not is_linear_step(node))[-1]


def is_part_of_a_foldable_norm(specimen: Specimen, name: str) -> bool:
    """Such as the first token, which a classifier reads. HF has no such part of the tensor before the gain."""
    place = meanings(specimen)[name][0]
    source = _source(place)
    return specimen.mode == "compat" and source.operation == "norm" and place.node.value.numel() < source.value.numel()


def _unfolded(specimen: Specimen, place: Place) -> list[Place]:
    """Where a norm's gain has been folded into the next weights, its readers see the tensor before the gain."""
    source = _source(place)
    normalized = specimen.trace.named.get(f"{source.path}:normalized")
    if specimen.mode == "raw" or source.operation != "norm" or normalized is None:
        return []
    factor = constant_ratio(place.node.value.flatten(), source.value.flatten())
    scaled = None if factor is None or abs(factor - 1) < TOLERANCE else factor
    return [replace(place, node=normalized, folded_from=place.node, factor=scaled)] if factor else []


def best_reading(specimen: Specimen, hooked: Tensors, name: str, any_layout: bool = False) -> tuple[Reading, bool]:
    """The first of the hook's places that it holds, and True. Or else one that it nearly holds, which may be for
    rounding, or failing that its first place, and False."""
    promised = meanings(specimen)[name]
    places = [*(other for place in promised for other in _unfolded(specimen, place)), *promised]
    is_free = [place.form is Form.PLAIN and (any_layout or place.shape is None) for place in places]
    layouts = [place.in_any_layout() if free else [place] for place, free in zip(places, is_free, strict=True)]
    near_misses = []
    for place in itertools.chain(*layouts):
        reading = _reading(specimen, name, place)
        models = {"eager_hf": specimen.eager_hf} if place.form is Form.PER_HEAD_PARTS else {}
        error = relative_error(*reading.probe(hooked, specimen.hf_tensors, **models, **reading.arguments))
        if error <= tolerance():
            return reading, True
        if error < NEAR_MISS:
            near_misses.append(reading)
    return near_misses[0] if near_misses else _reading(specimen, name, layouts[-len(promised)][0]), False


def what_it_holds(specimen: Specimen, hooked: Tensors, name: str) -> Hint:
    """For a hook that does not hold what it should."""
    value, wanted = hooked[name].flatten().float(), meanings(specimen)[name][0]
    places = [place for found in meanings(specimen).values() for place in found]
    # No layout changes the sum of squares, which rules out nearly every place at little cost.
    squares = float(value.square().sum())
    alike = [p for p in places if p.form in (Form.PLAIN, Form.SCORES) and p.node.value.numel() == value.numel()]
    alike = [place for place in alike if math.isclose(place.node.sum_of_squares, squares, rel_tol=1e-3)]
    for place in sorted(
        alike,
        key=lambda place: (place.role != wanted.role, place.shape is None, abs(place.node.index - wanted.node.index)),
    ):
        for layout in place.in_any_layout():
            theirs = layout.node.value.permute(layout.order or tuple(range(layout.node.value.ndim))).float()
            if agree(value, theirs.flatten()):
                if place.role == wanted.role:
                    return Hint(f"`{name}` holds HF's {place.role} in another layout.", "its own in another layout")
                return Hint(f"`{name}` holds HF's {place.role}, not the {wanted.role}.", place.role)
            if theirs.ndim > 1 and agree(value, theirs.mT.flatten()):
                return Hint(f"`{name}` holds HF's {place.role}, transposed.", f"{place.role}, transposed")
    return Hint(f"`{name}` should hold HF's {wanted.role}.")


def first_wrong_step(specimen: Specimen, component: str | None) -> str | None:
    """Within the component at which the output first goes wrong, the first hook that does."""
    try:
        hooked = specimen.hooked
    except Exception:  # hook_neutrality reports that once the output is right.
        return None
    block = ".".join((component or "").split(".")[:2])
    for name in (name for name in hooked if name.startswith(block) and name in meanings(specimen)):
        if not best_reading(specimen, hooked, name, any_layout=True)[1]:
            hint = what_it_holds(specimen, hooked, name)
            if hint.holds != "attention pattern":  # Scores that are the pattern are a wrong hook, not a wrong step.
                return f"The first wrong step: {hint.words}"
    return None
