from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.models.specimen import Specimen


def directions_are_columns(bridge: Any, tokens: Any, ids: Any) -> tuple[Tensor, Tensor]:
    """tokens_to_residual_directions returns the W_U columns, with no scale."""
    return bridge.tokens_to_residual_directions(tokens), bridge.W_U.T[torch.tensor(ids)]


def unembedding_is_hfs(bridge: Any, hf_head_weight: Tensor) -> tuple[Tensor, Tensor]:
    """The raw W_U is HF's own output weight."""
    return bridge.W_U, hf_head_weight.T


@claim(needs=["builds"])
def test_residual_directions(specimen: Specimen, check: Check) -> None:
    """tokens_to_residual_directions returns exactly the W_U columns for every form of token,
    and the raw W_U is HF's own output weight."""
    if not specimen.head:
        check.skip("the model has no vocabulary head")
    if specimen.mode == "raw":
        check(unembedding_is_hfs, exact=True)
    text = specimen.text
    one = int(text[0, 0])
    forms: list[tuple[Any, Any]] = [(one, one), (text[0, 0], one), (text[0, :1], one), (text[:1, :1], one)]
    forms += [(tokens, tokens.tolist()) for tokens in (text[0], text[:, 0], text) if tokens.numel() > 1]
    if specimen.case.loader == "boot":  # Only then is there a tokenizer; it reads "c" as 10.
        forms.append(("c", 10))
    for tokens, ids in forms:
        check(directions_are_columns, tokens=tokens, ids=ids, exact=True)
