"""Working through hundreds of hooks in a few passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.core.outcomes import without_layers
from harness.models.specimen import Specimen
from harness.models.standalone import comparable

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


def gates_keep_output(bridge: Any, x: Tensor, kw: dict[str, Any], hf_logits: Tensor) -> tuple[Tensor, Tensor]:
    """With its gated hooks switched on, the bridge still gives HF's output."""
    return comparable(bridge, bridge(x, **kw)), comparable(bridge, hf_logits)


def open_gates(specimen: Specimen, check: Check) -> None:
    """Switch on the case's gated hooks until the property ends."""
    specimen.logits  # noqa: B018  The baseline must be taken with the gates still shut.
    for flag in specimen.case.hook_flags:
        if check(switching_on, flag=flag, where=flag):
            specimen.flags.append(flag)


def caching_runs(hooked: dict[str, Tensor]) -> dict[str, Tensor]:
    """run_with_cache runs."""
    return hooked


def hooked_tensors(specimen: Specimen, check: Check) -> dict[str, Tensor]:
    """What every hook held, in the order of firing. Gates that change the output are hook_neutrality's to report."""
    check.require_cache()
    open_gates(specimen, check)
    if specimen.flags and not check.holds(gates_keep_output):
        check.note("switching on the gated hooks changes the output or is refused, which hook_neutrality judges")
        specimen.shut_gates()
    return {name: value for name, value in check.run(caching_runs).items() if torch.is_tensor(value)}


def offered_hooks(specimen: Specimen, check: Check) -> list[str]:
    """Open the gates, and name every hook that may then be used."""
    open_gates(specimen, check)
    return [name for name in dict.fromkeys(canonical_names(specimen).values()) if not is_shut(specimen, name)]


def is_shut(specimen: Specimen, hook: str) -> bool:
    return any(hook.endswith(suffix) and flag not in specimen.flags for suffix, flag in _GATES.items())


def canonical_names(specimen: Specimen) -> dict[str, str]:
    """Each hook's name -> the first name of its hook point."""
    hooks = specimen.bridge.hook_dict
    first = {id(point): name for name, point in reversed(hooks.items())}
    return {name: first[id(point)] for name, point in hooks.items()}


def by_kind(hooks: list[str]) -> dict[str, list[str]]:
    """The same hook in every layer is one kind."""
    kinds: dict[str, list[str]] = {}
    for hook in hooks:
        kinds.setdefault(without_layers(hook), []).append(hook)
    return kinds


def culprits(hooks: list[str], holds: Callable[[list[str]], bool]) -> Iterator[list[str]]:
    """For each family of hooks (such as every `hook_scale`) on which `holds` fails: its first guilty kind."""
    for family in guilty_families(hooks, holds):
        yield next((kind for kind in by_kind(family).values() if not holds(kind)), family)


def guilty_families(hooks: list[str], holds: Callable[[list[str]], bool]) -> list[list[str]]:
    families: dict[str, list[str]] = {}
    for hook in hooks:
        families.setdefault(hook.rpartition(".")[2], []).append(hook)
    return guilty_groups(list(families.values()), holds)


def guilty_groups(groups: list[list[str]], holds: Callable[[list[str]], bool]) -> list[list[str]]:
    """Found by bisection. Groups that fail only together come back as one."""
    together = [hook for group in groups for hook in group]
    if not together or holds(together):
        return []
    middle = len(groups) // 2
    return (guilty_groups(groups[:middle], holds) + guilty_groups(groups[middle:], holds) if middle else []) or [
        together
    ]
