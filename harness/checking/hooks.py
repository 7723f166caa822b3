"""Working through hundreds of hooks in a few passes."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.core.outcomes import without_layers
from harness.models.specimen import Specimen
from harness.models.standalone import wave

_GATES = {
    "attn.hook_result": "use_attn_result",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
    "hook_q_input": "use_split_qkv_input",
    "hook_k_input": "use_split_qkv_input",
    "hook_v_input": "use_split_qkv_input",
}


def switching_on(bridge: Any, flag: str) -> tuple[float, float]:
    """A gated hook can be switched on, or TL says why not."""
    getattr(bridge, f"set_{flag}")(True)
    return float(getattr(bridge.cfg, flag)), 1.0


def offered_hooks(specimen: Specimen, check: Check) -> list[str]:
    """Switch on the case's gated hooks until the property ends, and name every hook that may be used."""
    specimen.logits  # noqa: B018  The baseline must be taken with the gates still shut.
    for flag in specimen.case.hook_flags:
        if check(switching_on, flag=flag, where=flag):
            specimen.flags.append(flag)
    names = {id(point): name for name, point in reversed(specimen.bridge.hook_dict.items())}
    shut = tuple(suffix for suffix, flag in _GATES.items() if flag not in specimen.flags)
    return [name for name in reversed(names.values()) if not name.endswith(shut)]


def by_kind(hooks: list[str]) -> dict[str, list[str]]:
    """The same hook in every layer is one kind."""
    kinds: dict[str, list[str]] = {}
    for hook in hooks:
        kinds.setdefault(without_layers(hook), []).append(hook)
    return kinds


def culprits(hooks: list[str], holds: Callable[[list[str]], bool]) -> Iterator[list[str]]:
    """For each family of hooks (such as every `hook_scale`) on which `holds` fails: its first guilty kind."""
    families: dict[str, list[str]] = {}
    for hook in hooks:
        families.setdefault(hook.rpartition(".")[2], []).append(hook)
    for family in _bisect(list(families.values()), holds):
        yield next((kind for kind in by_kind(family).values() if not holds(kind)), family)


def _bisect(groups: list[list[str]], holds: Callable[[list[str]], bool]) -> list[list[str]]:
    together = [hook for group in groups for hook in group]
    if holds(together):
        return []
    middle = len(groups) // 2
    return (_bisect(groups[:middle], holds) + _bisect(groups[middle:], holds) if middle else []) or [together]


def doubtful_hooks(specimen: Specimen, hooks: list[str], in_place: bool) -> dict[str, Tensor | None]:
    """The hooks that one backward pass cannot show to be live, each with the value that it saw.

    Every hook adds a small perturbation of its own. A gradient at it proves that the edit reached the output.
    """
    bridge = specimen.bridge
    model = bridge.original_model
    stored = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers())}
    seen: dict[str, Any] = {}
    perturbations: list[tuple[str, Tensor]] = []
    undo: list[tuple[Tensor, Tensor]] = []

    def perturb(name: str, value: Any) -> Any:
        seen.setdefault(name, value.detach().clone() if torch.is_tensor(value) else value)
        if not torch.is_tensor(value) or not value.is_floating_point():
            return None
        # Not zero, because TL may look for a changed value to notice an in-place edit.
        perturbation = torch.full_like(value, 1e-4, requires_grad=True)
        perturbations.append((name, perturbation))
        if not in_place:
            return value + perturbation
        if value.untyped_storage().data_ptr() not in stored:
            with contextlib.suppress(RuntimeError):  # Autograd forbids it on some views; those stay doubtful.
                before = value.detach().clone()
                undo.append((value.add_(perturbation).detach(), before))
        return None

    live: set[str] = set()
    edits = [(name, lambda value, hook, name=name: perturb(name, value)) for name in hooks]
    # With these hooks autograd skips its check that saved tensors were not edited in place.
    unchecked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    # After a crash every hook stays doubtful, and the edits one by one will name the culprit.
    survivable = contextlib.suppress(Exception)
    with warnings.catch_warnings(record=True, action="always") as warned, torch.enable_grad(), unchecked, survivable:
        x, kw = specimen.x.clone(), {name: value.clone() for name, value in specimen.kw.items()}
        result = bridge.run_with_hooks(x, fwd_hooks=edits, **kw)
        loss = (result * wave(result.shape)).sum()
        gradients = torch.autograd.grad(loss, [p for _, p in perturbations], allow_unused=True)
        live = {n for (n, _), g in zip(perturbations, gradients, strict=True) if g is not None and g.any()}
    for value, before in reversed(undo):
        value.copy_(before)
    text = " ".join(str(warning.message) for warning in warned or [])
    return {
        name: seen.get(name)
        for name in hooks
        if name not in live and repr(name) not in text and (name not in seen or torch.is_tensor(seen[name]))
    }
