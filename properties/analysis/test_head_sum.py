from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.heads import attention_bias
from harness.checking.hooks import open_gates
from harness.models.anatomy import blocks
from harness.models.specimen import Specimen

Compared = tuple[Tensor, Tensor, Tensor]


def heads_sum_to_attn_out(bridge: Any, cache: Any, layer: int) -> Compared:
    """A layer's rows of stack_head_results and its output bias sum to hook_attn_out."""
    rows, labels = cache.stack_head_results(layer=layer + 1, return_labels=True)
    heads = rows[[label.startswith(f"L{layer}H") for label in labels]]
    total = cache[f"blocks.{layer}.hook_attn_out"]
    bias = attention_bias(bridge, cache, f"blocks.{layer}", "attn", total - heads.sum(0))
    return heads.sum(0) + bias, total, heads.abs().sum(0)


def hooked_results_sum_to_attn_out(bridge: Any, x: Tensor, kw: dict[str, Any], layer: int) -> Compared:
    """The same holds when hook_result supplies the heads."""
    return heads_sum_to_attn_out(bridge, bridge.run_with_cache(x, **kw)[1], layer)


def projected_heads_sum_to_output(bridge: Any, cache: Any, attn: str) -> Compared:
    """hook_z through W_O, and b_O, sum to the attention's output."""
    module = bridge.get_submodule(attn)
    z = cache[f"{attn}.hook_z"]
    heads = torch.einsum("bphd,hdm->hbpm", z.reshape(*z.shape[:2], *module.W_O.shape[:2]), module.W_O)
    return (
        heads.sum(0) + (0 if module.b_O is None else module.b_O),
        cache[f"{attn}.hook_out"],
        heads.abs().sum(0),
    )


@claim()
def test_head_sum(specimen: Specimen, check: Check) -> None:
    """Head results and the output bias sum to hook_attn_out."""
    check.require_cache()
    cached, names = specimen.cache.cache_dict, blocks(specimen)
    attentions = [f"{block}.{kind}" for block in names for kind in ("attn", "self_attn", "cross_attn")]
    if "blocks.0" not in names and (split := [attn for attn in attentions if f"{attn}.hook_z" in cached]):
        for attn in split:
            check(projected_heads_sum_to_output, attn=attn, where=attn)
        return
    stack = specimen.bridge.blocks if "blocks.0" in names else []
    layers = [n for n, block in enumerate(stack) if "attn" in block._modules]
    if not layers:
        check.skip("no block has an attention that TL splits into heads")
    held = [check(heads_sum_to_attn_out, layer=n, where=f"blocks.{n}.hook_attn_out") for n in layers]
    if all(held) and "use_attn_result" in specimen.case.hook_flags:
        open_gates(specimen, check)
        if "use_attn_result" in specimen.flags:
            check(
                hooked_results_sum_to_attn_out,
                layer=layers[-1],
                where=f"blocks.{layers[-1]}.attn.hook_result",
            )
