"""HF's residual stream between its blocks."""

from typing import Any

import torch
from torch import Tensor

from harness.models.anatomy import components
from harness.models.specimen import Specimen


def hf_stack(specimen: Specimen) -> str | None:
    """The path of HF's list of blocks, if the bridge has one stack. Their order is then HF's own."""
    return components(specimen).get("blocks.0", "").rpartition(".")[0] or None


def hf_stream(hf: Any, stack: str, layer: int, x: Tensor, kw: dict[str, Any]) -> Tensor:
    """What enters block `layer`, or leaves the last block if there is no such one."""
    blocks, seen = hf.get_submodule(stack), []

    def note(_: Any, args: Any, kwargs: Any, result: Any = None) -> None:
        stream = result if result is not None else args or kwargs["hidden_states"]
        seen.append((stream if torch.is_tensor(stream) else stream[0]).clone())

    register = blocks[-1].register_forward_hook if layer == len(blocks) else blocks[layer].register_forward_pre_hook
    with register(note, with_kwargs=True):
        hf(x, **kw)
    return seen[0]
