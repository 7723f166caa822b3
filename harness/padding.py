"""The padded form of a specimen's tokens."""

import inspect

import torch
from torch import Tensor

from harness.space.fields import PAD
from harness.specimen import Specimen


def padded_batch(specimen: Specimen) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Tokens, mask, and `position_ids` that skip the padding if HF takes them. Even rows are padded."""
    text = specimen.text
    mask = torch.ones_like(text)
    mask[::2, : min(2, text.shape[1] - 1)] = 0
    if specimen.case.padding == "right":
        mask = mask.flip(1)
    takes_positions = "position_ids" in inspect.signature(specimen.hf.forward).parameters
    positions = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if takes_positions else {}
    return text.masked_fill(mask == 0, PAD), mask, positions
