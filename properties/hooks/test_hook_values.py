from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import hf_alone
from harness.checking.hook_values import best_reading, is_part_of_a_foldable_norm, what_it_holds
from harness.checking.hooks import hooked_tensors
from harness.checking.meanings import meanings
from harness.checking.structure.promises import gated_hooks
from harness.models.specimen import Specimen


def opened_hook_fires(hooked: dict[str, Tensor], hook: str) -> tuple[float, float]:
    """Once its flag is on, run_with_cache returns a gated hook."""
    return float(hook in hooked), 1.0


def returned_patterns(model: Any, x: Tensor, kw: dict[str, Any]) -> list[Tensor]:
    result = model(x, **kw, output_attentions=True)
    return [
        pattern for name in result if name.endswith("attentions") for pattern in result[name] if pattern is not None
    ]


def attentions_are_as_many(bridge: Any, eager_hf: Any, x: Tensor, kw: dict[str, Any]) -> tuple[float, float]:
    """With output_attentions=True, the wrapped model returns one pattern for each attention, as HF does."""
    return float(len(returned_patterns(bridge.original_model, x, kw))), float(len(returned_patterns(eager_hf, x, kw)))


def attentions_are_hfs(bridge: Any, eager_hf: Any, x: Tensor, kw: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """With output_attentions=True, the wrapped model returns HF's patterns."""
    ours, theirs = (returned_patterns(model, x, kw) for model in (bridge.original_model, eager_hf))
    return torch.cat([pattern.flatten() for pattern in ours]), torch.cat([pattern.flatten() for pattern in theirs])


@claim(cases="some")
def test_hook_values(specimen: Specimen, check: Check) -> None:
    """Each hook and alias holds the tensor of HF's that its name promises, in the documented shape."""
    if specimen.mode == "compat" and specimen.case.processing.get("refactor_factored_attn_matrices"):
        check.skip("refactoring changes the basis of every head, which weight_processing judges")
    hooked = hooked_tensors(specimen, check)
    for flag, hook in gated_hooks(specimen) if specimen.flags else ():
        if flag in specimen.flags and hook not in hooked and hook in specimen.bridge.hook_dict:
            check(opened_hook_fires, hook=hook, where=hook, exact=True)
    for name in hooked:
        if name not in meanings(specimen):
            check.account_for(name, "no rule finds its tensor in HF's pass")
            continue
        hint = partial(what_it_holds, specimen, hooked, name)
        reading, holds = best_reading(specimen, hooked, name)
        if not holds and is_part_of_a_foldable_norm(specimen, name):
            check.note("a hook holds part of a folded norm's output, so it is compared on the raw bridge only")
            continue
        check(reading.probe, where=name, hint=hint, **reading.arguments)
        if not holds:  # A wrong shape must not hide wrong values.
            reading, _ = best_reading(specimen, hooked, name, any_layout=True)
            check(reading.probe, where=name, hint=hint, **reading.arguments)
        check.account_for(name)
    if specimen.mode == "raw" and specimen.case.loader == "boot":  # That loader asks HF to keep the patterns.
        if hf_alone(lambda: returned_patterns(specimen.eager_hf, specimen.x, specimen.kw), "none")():
            check.skip("HF itself returns no attention patterns")
        if check(attentions_are_as_many, where="output_attentions"):
            check(attentions_are_hfs, where="output_attentions")
