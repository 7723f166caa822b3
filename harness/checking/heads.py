"""What a block's attention adds to the stream besides its heads. Copied into reproducers."""

from typing import Any

import torch
from torch import Tensor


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
    return row * (rest * row).sum() / row.square().sum().clamp(min=1e-30)
