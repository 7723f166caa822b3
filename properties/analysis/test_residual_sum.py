from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.models.anatomy import blocks, components, stream_is_additive
from harness.models.specimen import Specimen
from harness.models.standalone import comparable, output_of

Compared = tuple[Tensor, Tensor, Tensor]


def embeddings_sum_to_stream(cache: Any) -> Compared:
    """The embedding rows of decompose_resid sum to the first block's input."""
    rows = cache.decompose_resid(layer=0)
    return rows.sum(0), cache["resid_pre", 0], rows.abs().sum(0)


def rows_sum_to_block_update(cache: Any, layer: int, end: str) -> Compared:
    """A block's rows of decompose_resid lead from resid_pre to resid_mid and resid_post."""
    earlier = len(cache.decompose_resid(layer=layer, incl_embeds=False)) if layer else 0  # No rows need not stack.
    at_mid = end == "resid_mid"
    rows = cache.decompose_resid(layer=layer + (not at_mid), mlp_input=at_mid, incl_embeds=False)[earlier:]
    return cache["resid_pre", layer] + rows.sum(0), cache[end, layer], rows.abs().sum(0)


def sublayers_sum_to_block_update(cache: Any, block: str, writers: list[str]) -> Compared:
    """A block's input and what its sublayers write sum to its output."""
    rows = torch.stack([cache[f"{block}.{name}"] for name in ("hook_resid_pre", *writers)])
    return rows.sum(0), cache[f"{block}.hook_resid_post"], rows.abs().sum(0)


def rows_sum_to_hfs_stream(
    bridge: Any, cache: Any, hf: Any, x: Tensor, kw: dict[str, Any], last_block: str
) -> Compared:
    """decompose_resid sums to the output of HF's last block."""
    rows, stream = cache.decompose_resid(), output_of(hf, last_block, x, kw)
    return comparable(bridge, rows.sum(0)), comparable(bridge, stream), rows.abs().sum(0)


def rows_sum_to_final_norm_input(bridge: Any, cache: Any, hf_resid: Tensor) -> Compared:
    rows = cache.decompose_resid()
    return comparable(bridge, rows.sum(0)), comparable(bridge, hf_resid), rows.abs().sum(0)


@claim()
def test_residual_sum(specimen: Specimen, check: Check) -> None:
    """Where HF's stream is additive, decompose_resid sums to it, and pre, mid and post add up in each block."""
    if not stream_is_additive(specimen):
        check.skip("HF's stream is not a plain sum: its blocks normalise, scale, mix or repeat it")
    check.require_cache()
    names, cached = blocks(specimen), specimen.cache.cache_dict
    if "blocks.0" not in names:
        for block in names:
            writers = ["hook_attn_out", "hook_mlp_out"]
            if f"{block}.cross_attn.hook_out" in cached:
                named = f"{block}.hook_cross_attn_out" in cached
                writers.append("hook_cross_attn_out" if named else "cross_attn.hook_out")
            if all(f"{block}.{name}" in cached for name in ("hook_resid_pre", *writers)):
                check(sublayers_sum_to_block_update, block=block, writers=writers, where=block)
            else:
                check.note("a block lacks its residual hooks, which hook_surface judges")
        return
    held = [check(embeddings_sum_to_stream)]
    for layer in range(len(specimen.bridge.blocks)):
        for end in ("resid_mid", "resid_post"):
            hook = f"blocks.{layer}.hook_{end}"
            if end == "resid_post" or hook in cached:
                held.append(check(rows_sum_to_block_update, layer=layer, end=end, where=hook))
            else:
                check.note("a block has no hook_resid_mid, which hook_surface judges")
    # What HF adds after its last block may count as part of the stream.
    if all(held) and not (specimen.final_norm and check.holds(rows_sum_to_final_norm_input)):
        check(rows_sum_to_hfs_stream, last_block=components(specimen)[f"blocks.{layer}"])
