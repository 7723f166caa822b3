"""A tensor of HF's pass, arranged as TL's docs say that a hook shows it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from torch import Tensor

from harness.models.standalone import centred
from harness.models.trace import Node

HEADS_FIRST = (0, 2, 1, 3)


class Form(Enum):
    PLAIN = "the tensor itself"
    SCORES = "the same, but any very negative number stands for a masked position"
    PER_HEAD_COPY = "a copy for each head"
    PER_HEAD_PARTS = "each head's share of it"
    BY_EXPERT = "the chosen experts' weights, spread over all experts"


@dataclass(frozen=True)
class Place:
    node: Node
    role: str  # In words that follow "HF's".
    shape: tuple[int, ...] | None = None  # None where TL documents no shape.
    order: tuple[int, ...] | None = None  # How to permute HF's axes first.
    slack: str | None = None  # What weight processing may change. See `up_to`.
    repeats: int | None = None  # HF has each head this many times.
    stream: int | None = None  # Which of several stacked streams.
    factor: float | None = None  # A multiplier that HF applies on the way from a folded norm, or from the heads.
    form: Form = Form.PLAIN
    other: Node | None = None  # The second tensor that a form needs; for a fused projection's input, its one part.
    readers: tuple[Place, ...] = ()  # The projections that read a per-head copy.
    folded_from: Node | None = None  # The place in HF's own terms, if `node` is it before a folded gain.

    @property
    def fits(self) -> bool:
        """Whether the tensor can take the shape."""
        if self.shape is None or self.form not in (Form.PLAIN, Form.SCORES):
            return True
        known, size = abs(math.prod(self.shape)), self.node.value.numel()
        size //= 1 if self.stream is None else len(self.node.value)
        return known > 0 and size % known == 0 if -1 in self.shape else size == known

    def in_any_layout(self) -> list[Place]:
        """For where TL documents no shape, or has the wrong one: heads may come before or after positions."""
        first = self.order or tuple(range(self.node.value.ndim))
        orders = (
            [self.order, tuple(first[axis] for axis in HEADS_FIRST)]
            if len(first) == 4 and self.stream is None
            else [self.order]
        )
        return [replace(self, shape=None, order=order) for order in orders]

    def literal(self) -> dict[str, Any]:
        """As a probe takes it."""
        parts: dict[str, Any] = {"step": self.node.name, "order": self.order, "shape": self.shape}
        parts |= {"repeats": self.repeats, "factor": self.factor, "stream": self.stream}
        return {name: value for name, value in parts.items() if value is not None}


def arranged(tensor: Tensor, place: dict[str, Any], like: Tensor) -> Tensor:
    """HF's tensor in the hook's layout. Where none is documented, the hook may have any shape."""
    tensor = tensor[place["stream"]] if "stream" in place else tensor
    tensor = tensor.permute(place["order"]) if "order" in place else tensor
    tensor = tensor[:, :, :: place["repeats"]] if "repeats" in place else tensor
    tensor = tensor * place["factor"] if "factor" in place else tensor
    if "shape" in place:
        return tensor.reshape(place["shape"])
    if (
        like.ndim and len(like) > 1 and tensor.numel() * len(like) == like.numel()
    ):  # HF has one row for the whole batch.
        return tensor.reshape(1, *like.shape[1:]).expand_as(like)
    return tensor.reshape(like.shape) if tensor.numel() == like.numel() else tensor


def up_to(values: Tensor, slack: str | None) -> Tensor:
    """Without what weight processing changes: each vector's `mean`, or a `bias` that is the same at every token."""
    values = centred(values) if slack and "mean" in slack else values
    return values - values.mean((0, 1), keepdim=True) if slack and "bias" in slack and values.ndim > 2 else values
