"""The kinds of attention mask that a call can be given, and what HF answers under each."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.excuses import hf_alone
from harness.models.specimen import Specimen
from harness.models.standalone import comparable, output
from harness.models.tolerance import agree_easily

SHORTEST = 4  # A gap needs a token on each side, and a loss needs two neighbours.


def real_tokens(ids: Tensor, kind: str) -> Tensor:
    """Which tokens a mask of this kind keeps. It pads the even rows, or all if they share one."""
    real = torch.ones_like(ids, dtype=torch.bool)
    hidden = {"none": slice(0), "left": slice(2), "right": slice(-2, None), "float": slice(1), "shared": slice(1)}
    real[:: 1 if kind == "shared" else 2, hidden.get(kind, slice(1, 2))] = False  # The other kinds have a gap.
    return real


def mask_argument(ids: Tensor, kind: str) -> dict[str, Tensor]:
    real = real_tokens(ids, kind)
    if kind.endswith("4d"):
        seen = real[:, None, None] & torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
        forms = {"keeping_4d": seen, "blocking_4d": ~seen, "additive_4d": ~seen * torch.finfo(torch.float32).min}
    else:
        forms = {"float": real.float(), "shared": real[:1].long(), "right": real}
    return {} if kind == "none" else {"attention_mask": forms.get(kind, real.long())}


def hf_arguments(hf: Any, ids: Tensor, kind: str) -> dict[str, Tensor]:
    """The mask in its plainest form, with positions that skip what it hides unless the model derives its own."""
    if kind == "none" or kind.endswith("4d"):
        return mask_argument(ids, "none" if kind == "none" else "additive_4d")
    mask = real_tokens(ids, kind).long()
    own_ways = ("get_rope_index", "create_position_ids_from_input_ids")
    derives_positions = any(hasattr(type(part), way) for part in hf.modules() for way in own_ways)
    if kind == "right" or derives_positions or "position_ids" not in inspect.signature(hf.forward).parameters:
        return {"attention_mask": mask}
    return {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


def masked_pass_is_hfs(bridge: Any, hf: Any, text: Tensor, mask: str) -> tuple[Tensor, Tensor]:
    """Under each form of mask, the tokens that it keeps get HF's output."""
    real = real_tokens(text, mask)
    ours, theirs = bridge(text, **mask_argument(text, mask)), output(hf, text, hf_arguments(hf, text, mask))
    return comparable(bridge, ours[real]), comparable(bridge, theirs[real])


def _hf_reads(models: Callable[[], list[Any]], ids: Tensor, kind: str) -> bool:
    """Whether each model runs with this mask, and all give one answer."""
    first, real = models()[0], real_tokens(ids, kind)
    given = mask_argument(ids, kind) if kind.endswith("4d") else hf_arguments(first, ids, kind)
    plain = output(first, ids, hf_arguments(first, ids, kind))
    return all(agree_easily(output(hf, ids, given)[real], plain[real]) for hf in models())


def _boolean_kind(specimen: Specimen) -> str:
    """In most models True keeps a key. In a few, such as MPT, it blocks one."""

    def reads(kind: str) -> bool:
        return not hf_alone(partial(_hf_reads, lambda: [specimen.hf], specimen.text, kind), "it does not")()

    return "blocking_4d" if reads("blocking_4d") and not reads("keeping_4d") else "keeping_4d"


def sound_masks(specimen: Specimen, check: Check, kinds: Sequence[str]) -> list[str]:
    """Check the full pass under each kind of mask, and return "none" and the kinds under which it is HF's."""
    sound = ["none"]
    for kind in kinds:
        kind = _boolean_kind(specimen) if kind == "boolean_4d" else kind
        reads = partial(_hf_reads, lambda: specimen.kernels, specimen.text, kind)
        excuse = hf_alone(reads, f"with mask={kind}, HF itself has no one answer")
        if check(masked_pass_is_hfs, mask=kind, where=f"mask={kind}", unless=excuse):
            sound.append(kind)
    return sound
