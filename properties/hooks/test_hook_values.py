from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import hf_alone
from harness.checking.hook_values import best_reading, what_it_holds
from harness.checking.hooks import hooked_tensors
from harness.checking.meanings import meanings
from harness.models.specimen import Specimen


def attentions_are_hfs(bridge: Any, eager_hf: Any, x: Tensor, kw: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Asked for its attention patterns, the wrapped model gives HF's, one for each layer."""
    ours, theirs = (model(x, **kw, output_attentions=True) for model in (bridge.original_model, eager_hf))
    names = [name for name in theirs if name.endswith("attentions")]
    patterns = ([p.flatten() for name in names for p in result[name] if p is not None] for result in (ours, theirs))
    return tuple(torch.cat([torch.zeros(1), *found]) for found in patterns)  # type: ignore[return-value]


@claim()
def test_hook_values(specimen: Specimen, check: Check) -> None:
    """Each hook and alias holds the tensor of HF's that its name promises, in the documented shape."""
    if specimen.mode == "compat" and specimen.case.processing.get("refactor_factored_attn_matrices"):
        check.skip("refactoring changes the basis of every head, which weight_processing judges")
    hooked = hooked_tensors(specimen, check)
    for name in hooked:
        if name not in meanings(specimen):
            check.account_for(name, "no rule finds its tensor in HF's pass")
            continue
        hint = partial(what_it_holds, specimen, hooked, name)
        reading, holds = best_reading(specimen, hooked, name)
        check(reading.probe, where=name, hint=hint, **reading.arguments)
        if not holds:  # A wrong shape must not hide wrong values.
            reading, _ = best_reading(specimen, hooked, name, any_layout=True)
            check(reading.probe, where=name, hint=hint, **reading.arguments)
        check.account_for(name)
    if specimen.mode == "raw" and specimen.case.loader == "boot":  # That loader asks HF to keep the patterns.
        hf_has_patterns = hf_alone(
            lambda: specimen.eager_hf(specimen.x, **specimen.kw, output_attentions=True), "HF returns no patterns"
        )
        check(attentions_are_hfs, where="output_attentions", unless=hf_has_patterns)
