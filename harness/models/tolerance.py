"""The one rule for whether two tensors agree."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from harness.core.outcomes import TOLERANCE

HALF_PRECISION_MARGIN = 4
"""How many times HF's own error in half precision the bridge may have. Processing rounds every weight again."""

_tolerance = ContextVar("tolerance", default=TOLERANCE)


def tolerance() -> float:
    """TOLERANCE, except while a case runs in half precision."""
    return _tolerance.get()


@contextlib.contextmanager
def with_rounding_of_hf(error: float) -> Iterator[None]:
    """`error` is how far HF's output in the case's dtype is from float32."""
    token = _tolerance.set(max(TOLERANCE, HALF_PRECISION_MARGIN * error))
    try:
        yield
    finally:
        _tolerance.reset(token)


def size_of(expected: Tensor, terms: Tensor | None = None) -> float:
    """What rounding error is proportional to: the expected values, or the terms summed to get them."""
    parts = [expected.abs()] if terms is None else [expected.abs(), terms.abs()]
    return max(max(float(part.max()) if part.numel() else 0.0 for part in parts), 1e-30)


def relative_error(actual: Tensor, expected: Tensor, terms: Tensor | None = None) -> float:
    """Infinite for different shapes and for anything that is not finite."""
    if actual.shape != expected.shape:
        return math.inf
    difference = float((actual - expected).abs().max()) if actual.numel() else 0.0
    error = difference and difference / size_of(expected, terms)
    return error if math.isfinite(error) else math.inf


def agree(actual: Tensor, expected: Tensor) -> bool:
    return relative_error(actual, expected) <= tolerance()


def agree_easily(actual: Tensor, expected: Tensor) -> bool:
    """With room to spare. TL is blamed only where HF itself meets the claim this well."""
    return relative_error(actual, expected) <= max(TOLERANCE / 10, (tolerance() - TOLERANCE) / 2)


def constant_ratio(actual: Tensor, expected: Tensor) -> float | None:
    if actual.shape != expected.shape or actual.numel() < 2:
        return None
    actual, expected = actual.double(), expected.double()
    ratio = float((actual * expected).sum() / torch.square(expected).sum())
    return ratio if ratio and agree_easily(actual, ratio * expected) else None
