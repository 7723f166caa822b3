"""Padded batches of a specimen's tokens, and HF's answer without the padding."""

import inspect
from typing import Any

import torch
from torch import Tensor

from harness.models.specimen import Specimen
from harness.models.standalone import output
from harness.space.fields import PAD


def padded_batch(specimen: Specimen) -> tuple[Tensor, Tensor]:
    """Tokens and their mask. Even rows are padded."""
    text = specimen.text
    mask = torch.ones_like(text)
    mask[::2, : min(2, text.shape[1] - 1)] = 0
    if specimen.case.padding == "right":
        mask = mask.flip(1)
    return text.masked_fill(mask == 0, PAD), mask


def positions_for(hf: Any, mask: Tensor) -> dict[str, Tensor]:
    """`position_ids` that skip the padding, if HF takes them."""
    takes_positions = "position_ids" in inspect.signature(hf.forward).parameters
    return {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if takes_positions else {}


def unpadded_rows(hf: Any, ids: Tensor, mask: Tensor, kw: dict[str, Any]) -> list[Tensor]:
    rows = [(ids[n, mask[n].bool()][None], {k: v[n][None] for k, v in kw.items()}) for n in range(len(ids))]
    return [output(hf, *row)[0] for row in rows]
