from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.hooks import by_kind, culprits, gates_keep_output, offered_hooks
from harness.models.specimen import Specimen


def forward_hooks_change_nothing(
    bridge: Any, x: Tensor, kw: dict[str, Any], logits: Tensor, hooks: list[str]
) -> tuple[Tensor, Tensor]:
    """Forward hooks that return a copy of their input leave the output alone."""
    copies = [(name, lambda value, hook: value.clone() if torch.is_tensor(value) else value) for name in hooks]
    return bridge.run_with_hooks(x, fwd_hooks=copies, **kw), logits


def backward_hooks_change_nothing(
    bridge: Any, x: Tensor, kw: dict[str, Any], logits: Tensor, hooks: list[str]
) -> tuple[Tensor, Tensor]:
    """Backward hooks that do nothing leave the output alone."""
    with torch.enable_grad():
        idle = [(name, lambda gradient, hook: None) for name in hooks]
        return bridge.run_with_hooks(x, bwd_hooks=idle, **kw).detach(), logits


def _holds(check: Check, probe: Any, hooks: list[str]) -> bool:
    return check.holds(probe, hooks=hooks)


@claim(cases="some")
def test_hook_neutrality(specimen: Specimen, check: Check) -> None:
    """Caching, switching on gated hooks, and do-nothing forward or backward hooks change nothing."""
    check.require_cache()
    offered = offered_hooks(specimen, check)
    if specimen.flags and not check(gates_keep_output, where=" ".join(specimen.flags)):
        return
    for probe in (forward_hooks_change_nothing, backward_hooks_change_nothing):
        blamed = {hook.rpartition(".")[2] for hook in offered if check.has_blamed(probe, hook)}
        unblamed = [hook for hook in offered if hook.rpartition(".")[2] not in blamed]
        for hooks in culprits(unblamed, partial(_holds, check, probe)):
            check(probe, hooks=hooks, where=hooks[0] if len(by_kind(hooks)) == 1 else "several hooks together")
