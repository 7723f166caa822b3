"""What a norm does, from its outputs alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.checking.structure.recording import Call
from harness.models.standalone import centred, wave
from harness.models.tolerance import agree


@dataclass(frozen=True)
class Norm:
    centres: bool
    eps: float
    adds_one: bool | None  # Whether its gain is 1 + weight. None if it has no weight.


def unit_vector(width: int, like: Tensor) -> Tensor:
    """Mean 0 and variance 1, so that any norm without gain, bias and eps leaves it alone."""
    vector = centred(wave([1, 1, width]).to(like))
    return vector / vector.square().mean().sqrt()


def centres(call: Call) -> bool:
    """Whether it takes out the mean, as a LayerNorm does and an RMS norm does not."""
    assert call.input is not None
    vector = 1e4 * unit_vector(call.input.shape[-1], call.input)
    return agree(call.module(vector + 1e4), call.module(vector))


def measure(call: Call) -> Norm:
    assert call.input is not None
    norm: Any = call.module
    vector = unit_vector(call.input.shape[-1], call.input)
    sizes = 10.0 ** torch.arange(4.0, -8.0, -1.0).to(vector)
    bias = norm(torch.zeros_like(vector))
    outputs = norm(sizes[:, None] * vector)[0] - bias[0]
    # Each output is the first times size / sqrt(size ** 2 + eps). That fixes eps best where it is near a half.
    shares = (outputs @ outputs[0] / outputs[0].square().sum()).double()
    best = int((shares - 0.5).abs().argmin())
    eps = float(sizes[best]) ** 2 * (float(shares[best]) ** -2 - 1)
    weight = getattr(norm, "weight", None)
    return Norm(
        centres=centres(call),
        eps=float(f"{eps:.5g}"),
        adds_one=None if weight is None else agree(outputs[0], (1 + weight) * vector[0, 0]),
    )
