"""The `check` that a property is given: it runs probes and records how they came out.

A probe is a small function of fixtures (attributes of the specimen) and literal arguments. It returns
`(actual, expected)`, or `(actual, expected, terms)` for a sum. It uses only torch, transformers, TL and
other such functions, because its source becomes the reproducer.
"""

from __future__ import annotations

import inspect
import math
import re
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from harness.checking.refusals import crash_site, missing_library, refusal
from harness.checking.reproducer import Probe, script_for
from harness.core.errors import one_line
from harness.core.results import TOLERANCE, Failure, Verdict
from harness.models.specimen import Specimen
from harness.models.standalone import comparable
from harness.models.tolerance import constant_ratio, relative_error, size_of

Excuse = Callable[[], str | None]
Place = str | Callable[[], str | None] | None


class Stop(Exception):
    """Ends one property on one specimen; the verdict already says why."""


def caching_keeps_output(bridge: Any, cached_logits: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """run_with_cache returns the output of a plain forward pass."""
    return comparable(bridge, cached_logits), comparable(bridge, logits)


@cache
def _parameters(probe: Probe) -> tuple[str, ...]:
    return tuple(inspect.signature(probe).parameters)


class Check:
    def __init__(self, specimen: Specimen, name: str) -> None:
        self._specimen, self._name = specimen, name
        self.verdict = Verdict()

    def __call__(
        self,
        probe: Probe,
        *,
        where: Place = None,
        unless: Excuse | None = None,
        may_refuse: bool = False,
        exact: bool = False,
        **arguments: Any,
    ) -> bool:
        """Compare, record, and say whether the claim held. The property goes on either way.

        `where` names the place at fault. `unless` is asked only after a failure, and returns
        a reason if HF itself does not satisfy the claim here.
        """
        try:
            actual, expected, *terms = self._call(probe, arguments)
            actual, expected = torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach()
            error = relative_error(actual, expected, *terms)
        except Stop:
            raise
        except Exception as crash:
            self._crashed(probe, arguments, crash, where, unless, may_refuse)
            return False
        tolerance = 0.0 if exact else TOLERANCE
        if error <= tolerance:
            self.verdict.compared = True
            self.verdict.error = max(self.verdict.error, error)
            return True
        if not self._excused(unless):
            allowed = tolerance * size_of(expected.nan_to_num(0, 0, 0), *terms)
            self._fail(probe, arguments, where, allowed, **_mismatch(actual, expected, error))
        return False

    def run(self, probe: Probe, *, may_refuse: bool = False, **arguments: Any) -> Any:
        """Return what `probe` returns. A crash or a refusal ends the property."""
        try:
            return self._call(probe, arguments)
        except Stop:
            raise
        except Exception as crash:
            self._crashed(probe, arguments, crash, None, None, may_refuse)
            raise Stop from crash

    def holds(self, probe: Probe, **arguments: Any) -> bool:
        """A trial comparison for narrowing a search. Only its success is recorded."""
        try:
            error = relative_error(*self._call(probe, arguments))
        except Stop:
            raise
        except Exception:  # The caller repeats the narrowed call through `check(...)`, which records it.
            return False
        self.verdict.compared |= error <= TOLERANCE
        return error <= TOLERANCE

    def passed(self) -> None:
        """Count a claim that has no two sides to compare, such as "it runs"."""
        self.verdict.compared = True

    def note(self, reason: str) -> None:
        """Part of the claim does not apply."""
        self.verdict.skipped = self.verdict.skipped or reason

    def skip(self, reason: str) -> NoReturn:
        """The model structurally lacks what the claim is about."""
        self.note(reason)
        raise Stop

    def require_cache(self) -> None:
        """A cache is only evidence if caching is neutral; if not, the fault is `hook_neutrality`'s."""
        shared = self._specimen.shared
        if "caching" not in shared:
            inner = Check(self._specimen, "hook_neutrality")
            shared["caching"] = (inner(caching_keeps_output), inner.verdict)
        neutral, verdict = shared["caching"]
        if not neutral:
            self.verdict.failures += verdict.failures
            self.verdict.skipped = self.verdict.skipped or verdict.skipped
            raise Stop

    def _call(self, probe: Probe, arguments: dict[str, Any]) -> Any:
        fixtures = [name for name in _parameters(probe) if name not in arguments]
        if "cache" in fixtures:
            self.require_cache()
        return probe(**{name: getattr(self._specimen, name) for name in fixtures}, **arguments)

    def _excused(self, unless: Excuse | None) -> bool:
        reason = unless() if unless else None
        if reason:
            self.note(reason)
        return bool(reason)

    def _crashed(
        self,
        probe: Probe,
        arguments: dict[str, Any],
        crash: Exception,
        where: Place,
        unless: Excuse | None,
        may_refuse: bool,
    ) -> None:
        if isinstance(crash, OSError) and crash.errno:  # A full disk is not TL's fault.
            raise crash
        if lack := missing_library(crash):
            self.verdict.unavailable = lack
            raise Stop from crash
        if reason := _without_folders(refusal(crash, may_refuse) or ""):
            self.note(f"TL refuses: {reason}")
            self.verdict.refusals.append(reason)
        elif not self._excused(unless):
            site = crash_site(crash)
            kind = type(crash).__name__ + (f" in {site.name}" if site else "")
            detail = _without_folders(one_line(crash)) + (
                f" ({Path(site.filename).name}:{site.lineno})" if site else ""
            )
            self._fail(probe, arguments, where if isinstance(where, str) else None, None, kind, detail=detail)

    def _fail(
        self,
        probe: Probe,
        arguments: dict[str, Any],
        where: Place,
        allowed: float | None,
        kind: str,
        **more: Any,
    ) -> None:
        self.verdict.compared |= allowed is not None or self._name == "builds"  # Elsewhere a crash compares nothing.
        failure = Failure(
            property=self._name,
            symptom=f"{probe.__name__}: {kind}",
            mode=self._specimen.mode,
            where=where() if callable(where) else where,
            claim=" ".join((inspect.getdoc(probe) or "").split()),
            **more,
        )
        if all(failure.signature() != earlier.signature() for earlier in self.verdict.failures):
            failure.script = script_for(self._specimen, probe, arguments, allowed)
            self.verdict.failures.append(failure)


def _without_folders(message: str) -> str:
    """TL names a booted model by its temporary folder, which differs from run to run."""
    return re.sub(rf"{re.escape(tempfile.gettempdir())}/tmp\w+", "the checkpoint", message)


def _mismatch(actual: Tensor, expected: Tensor, error: float) -> dict[str, Any]:
    if actual.shape != expected.shape:
        return {
            "kind": "wrong shape",
            "detail": f"shape {list(actual.shape)}, expected {list(expected.shape)}",
        }
    worst = (actual - expected).abs().nan_to_num(math.inf).flatten().topk(min(3, actual.numel())).indices

    def shown(values: Tensor) -> list[float | str]:
        return [float(f"{v:.6g}") if math.isfinite(v) else str(v) for v in values.flatten()[worst].tolist()]

    values = {"actual": shown(actual), "expected": shown(expected)}
    if math.isinf(error):
        return values | {"kind": "not finite", "detail": "the values are not all finite"}
    detail = f"relative error {error:.2g}"
    return values | {
        "kind": "wrong values",
        "detail": detail,
        "error": error,
        "ratio": constant_ratio(actual, expected),
    }
