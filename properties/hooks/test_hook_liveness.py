import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import hf_alone
from harness.checking.hooks import by_kind, doubtful_hooks, offered_hooks
from harness.models.anatomy import hf_responds
from harness.models.specimen import Specimen
from harness.models.standalone import wave


def edited(value: Tensor) -> Tensor:
    if value.is_floating_point():
        return value + 3 * wave(value.shape).to(value)
    return torch.cat([value[..., :-1], (value[..., -1:] == 0).to(value)], -1)  # Still a valid index.


def edit_reaches_output(
    bridge: Any, x: Tensor, kw: dict[str, Any], logits: Tensor, name: str, in_place: bool
) -> tuple[float, float]:
    """An edit at the hook changes the output or TL warns (1); it is not silently dropped (0)."""
    undo = []

    def edit(value: Tensor, hook: Any) -> Tensor | None:
        if not in_place or 0 in value.stride():  # torch itself refuses to edit an expanded tensor.
            return edited(value)
        undo.append((value, value.clone()))
        value.copy_(edited(value))
        return None

    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            result = bridge.run_with_hooks(x, fwd_hooks=[(name, edit)], **kw).clone()
    finally:
        for value, before in reversed(undo):  # The edit may have landed in an input or a buffer.
            value.copy_(before)
    told = any(word in str(w.message) for w in warned or [] for word in (name, "no effect", "not affect"))
    return float(told or not (result - logits).abs().max() <= 1e-5 * logits.abs().max()), 1.0


def _gently_edited(value: Tensor) -> Tensor:
    return value + (edited(value) - value) / 100 if value.is_floating_point() else edited(value)


def _hf_heeds(specimen: Specimen, name: str, value: Tensor | None) -> bool:
    """Whether one edit flips a top-k choice is luck, in HF as in TL. So a small and a large one must both matter."""
    return all(hf_responds(specimen, name, value, edit) for edit in (_gently_edited, edited))


@claim()
def test_hook_liveness(specimen: Specimen, check: Check) -> None:
    """An edit at a hook that TL offers, returned or made in place, reaches the output or TL warns,
    unless HF itself ignores that value."""
    if specimen.case.length < 2:
        check.skip("with one position, attention ignores queries and keys")
    in_place = specimen.case.edit == "in_place"
    doubtful = doubtful_hooks(specimen, offered_hooks(specimen, check), in_place)
    check.passed()
    for names in by_kind(list(doubtful)).values():
        for name in names:
            excuse = hf_alone(partial(_hf_heeds, specimen, name, doubtful[name]), "HF ignores the value")
            if check(edit_reaches_output, name=name, in_place=in_place, where=name, unless=excuse).failure:
                break  # The other layers would give the same finding.
