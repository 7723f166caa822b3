"""An attention's heads, and what it adds to the stream besides them. Copied into reproducers."""

from typing import Any

import torch
from torch import Tensor


def heads_in_pattern(cached: dict[str, Tensor], attn: str) -> int | None:
    """None unless the pattern is [batch, head, query, key], which that of a local attention need not be."""
    pattern, z = cached.get(f"{attn}.hook_pattern"), cached.get(f"{attn}.o.hook_in")
    if pattern is None or pattern.ndim != 4 or (z is not None and z.ndim > 2 and pattern.shape[2] != z.shape[1]):
        return None
    return pattern.shape[1]


def attention_bias(bridge: Any, cache: Any, block: str, attn: str, rest: Tensor) -> Tensor:
    """The output bias as it reaches the stream. Its one multiplier is fitted to `rest`, what the heads leave."""
    parts = bridge.get_submodule(block)._modules
    bias = getattr(parts[attn], "b_O", None)
    row = torch.zeros_like(rest) + (0 if bias is None else bias)
    if f"{block}.ln1_post.hook_scale" in cache.cache_dict:
        norm, scale = parts["ln1_post"], cache[f"{block}.ln1_post.hook_scale"]
        row = row if norm.uses_rms_norm else row - row.mean(-1, keepdim=True)
        gain = norm.weight + bool(getattr(norm, "uses_weight_offset", False))
        shift = 0 if getattr(norm, "bias", None) is None else norm.bias
        row = row / scale * gain + shift
    return row * ((rest * row).sum() / row.square().sum().clamp(min=torch.finfo(row.dtype).tiny))
