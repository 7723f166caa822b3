from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.models.specimen import Specimen
from harness.models.standalone import centred, comparable
from harness.models.tolerance import constant_ratio


def transform_is_stated_scale(adapter: Any) -> tuple[Tensor, Tensor]:
    """apply_output_logits_transform(x) is softcap(x * output_logits_scale())."""
    x, cap = torch.linspace(-4, 4, 16)[None, None], adapter.cfg.output_logits_soft_cap or -1
    scaled = x * getattr(adapter, "output_logits_scale", lambda: 1.0)()
    return adapter.apply_output_logits_transform(x), cap * torch.tanh(scaled / cap) if cap > 0 else scaled


def unembedded(bridge: Any, final_norm: str, hf_resid: Tensor) -> Tensor:
    return bridge.original_model.get_submodule(final_norm)(hf_resid) @ bridge.W_U + bridge.b_U


def transform_gives_hfs_logits(
    bridge: Any, final_norm: str, hf_resid: Tensor, hf_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """The transform turns the unembedded final-norm output into HF's logits."""
    logits = bridge.adapter.apply_output_logits_transform(unembedded(bridge, final_norm, hf_resid))
    return comparable(bridge, logits), comparable(bridge, hf_logits)


@claim(needs=["builds"], needs_model=False)
def test_logit_scale(specimen: Specimen, check: Check) -> None:
    """apply_output_logits_transform(x) is softcap(x * output_logits_scale()), and applied to the
    unembedded final-norm output it gives HF's logits."""
    has_model = specimen.origin.has_model
    if has_model and not specimen.head:
        check.skip("the model has no vocabulary head")
    # A release that states no scale acts on 1.0 in its attributions, which run on processed weights.
    processed = specimen.mode == "compat" and not specimen.case.processing.get("no_processing")
    if not has_model or processed or hasattr(specimen.adapter, "output_logits_scale"):
        check(transform_is_stated_scale)
    if has_model and specimen.norm_feeds_head:

        def wrong_before_transform() -> str | None:
            ours, theirs = check.run(unembedded), centred(specimen.hf_head_output)
            if any(constant_ratio(centred(logits), theirs) for logits in (ours, ours - specimen.bridge.b_U)):
                return None
            return "the logits are wrong before any scale, which hf_parity or compat_invariance reports"

        check(transform_gives_hfs_logits, unless=wrong_before_transform)
