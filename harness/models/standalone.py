"""Helpers of probes. Their source is copied into reproducers, so they may use only torch, transformers and TL."""

from typing import Any

import torch
from torch import Tensor


def logits_in(result: Any) -> Tensor:
    """A model without a head has its last stream first. One with a head may put a loss before the logits."""
    logits = result if torch.is_tensor(result) else getattr(result, "logits", None)
    return result[0] if logits is None else logits


def output(hf: Any, x: Tensor, kw: dict[str, Any]) -> Tensor:
    return logits_in(hf(x, **kw))


def input_of(hf: Any, path: str, x: Tensor, kw: dict[str, Any]) -> Tensor:
    seen: list[Tensor] = []
    with hf.get_submodule(path).register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())):
        hf(x, **kw)
    return seen[-1]


def output_of(hf: Any, path: str, x: Tensor, kw: dict[str, Any]) -> Tensor:
    """The module's first output."""
    seen: list[Any] = []
    with hf.get_submodule(path).register_forward_hook(lambda _, __, out: seen.append(out)):
        hf(x, **kw)
    return seen[-1] if torch.is_tensor(seen[-1]) else seen[-1][0]


def huge(like: Tensor) -> float:
    """A factor that drowns a norm's eps or a soft cap's bend, and does not overflow in this dtype."""
    return 2**8 if like.dtype == torch.float16 else 2**20


def logits_before_cap(hf: Any, head: str, x: Tensor, kw: dict[str, Any]) -> Tensor:
    # A soft cap is linear near zero, so shrinking the head's output switches it off.
    with hf.get_submodule(head).register_forward_hook(lambda _, __, logits: logits / huge(logits)):
        logits = output(hf, x, kw)
    return logits * huge(logits)


def centred(values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True)


def comparable(bridge: Any, values: Tensor) -> Tensor:
    # Compatibility mode may shift all logits, or the whole stream, by a constant.
    return centred(values) if bridge.compatibility_mode else values


def wave(shape: Any) -> Tensor:
    """Irregular values that need no seed."""
    return (torch.arange(torch.Size(shape).numel()) + 1).double().square().sin().float().reshape(shape)


def weighted_sum(result: Tensor) -> Tensor:
    """A loss for any model. It ignores the shift that compatibility mode gives the logits."""
    return (centred(result) * wave(result.shape)).sum()
