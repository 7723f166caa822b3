"""Describing how two tensors differ, in the fields of a Failure."""

import math
from typing import Any

from torch import Tensor

from harness.models.standalone import wave
from harness.models.tolerance import constant_ratio


def mismatch(actual: Tensor, expected: Tensor, error: float, size: float) -> tuple[str, dict[str, Any]]:
    """The kind of difference, and its figures. `size` is what `error` is relative to."""
    if actual.shape != expected.shape:
        return "wrong shape", {"detail": f"shape {list(actual.shape)}, expected {list(expected.shape)}"}
    difference = actual - expected
    worst = difference.abs().nan_to_num(math.inf).flatten().topk(min(3, actual.numel())).indices

    def shown(values: Tensor) -> list[float | str]:
        return [float(f"{v:.6g}") if math.isfinite(v) else str(v) for v in values.flatten()[worst].tolist()]

    values = {"actual": shown(actual), "expected": shown(expected)}
    if math.isinf(error):
        return "not finite", values | {"detail": "the values are not all finite"}
    # Its sum moves if any of the wrong values does. In float32, masked scores would overflow it.
    weighted = difference.double() * wave(difference.shape)
    return "wrong values", values | {
        "detail": f"relative error {error:.2g}",
        "error": error,
        "ratio": constant_ratio(actual, expected),
        "fingerprint": float(weighted.sum()) / (size * math.sqrt(actual.numel())),
    }
