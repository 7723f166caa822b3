"""Reading and editing any tensor inside HF's forward pass, through torch's public hooks. Copied into reproducers.

A step is named "MODULE:in" or "MODULE:out", in a norm also "MODULE:scale", "MODULE:normalized" or "MODULE:gain", and
for an operation in the module's own code "MODULE:softmax.0".
Further inputs and outputs are numbered: "MODULE:out+1".
"""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from harness.models.standalone import output

Tap = Callable[[str, Tensor, Any], Tensor]
"""Given a step's name, its tensor and what it was made from; returns the tensor that HF goes on with."""


def is_norm(module: Any) -> bool:
    return "Norm" in type(module).__name__ and not module._modules


def is_matrix(module: Any) -> bool:
    kinds = (torch.nn.Linear, torch.nn.Embedding, torch.nn.modules.conv._ConvNd)
    return not module._modules and (isinstance(module, kinds) or type(module).__name__ == "Conv1D")


def measured_eps(module: Any, signs: Tensor, response: Tensor, bias: Tensor) -> float:
    """For a norm that keeps its eps in its code: a faint input comes out fainter by that much."""
    faint = 2**-10
    with torch.no_grad():
        ratio = float((module.forward(signs * faint) - bias).float().norm() / response.float().norm())
    return faint**2 * (1 - ratio**2) / (ratio**2 - faint**2) if 2 * faint < ratio < 1 else 0.0


def norm_in_steps(module: Any, path: str, x: Tensor, result: Tensor, tap: Tap) -> Tensor:
    """Redo a plain norm as scale, normalized, gain and bias. The gain and bias are measured, not read."""
    stated = next(filter(None, (getattr(module, name, None) for name in ("eps", "variance_epsilon", "epsilon"))), None)
    signs = (torch.arange(x.shape[-1]) % 2 * 2 - 1).to(x).expand_as(x)
    with torch.no_grad():
        bias, on_signs = module.forward(signs * 0), module.forward(signs)
    rounding = max(1e-5, 3 * torch.finfo(x.dtype).eps)
    for centring in (0, 1):
        part, unit = (t - centring * t.mean(-1, keepdim=True) for t in (x, signs))
        eps = stated or measured_eps(module, signs, on_signs - bias, bias) * float(unit.square().mean())
        scale = (part.square().mean(-1, keepdim=True) + eps).sqrt()
        gain = (on_signs - bias) * (unit.square().mean(-1, keepdim=True) + eps).sqrt() / unit
        if (part / scale * gain + bias - result).abs().max() <= rounding * result.abs().max():
            normalized = tap(f"{path}:normalized", part / tap(f"{path}:scale", scale, x), x)
            redone = normalized * tap(f"{path}:gain", gain, ()) + bias
            return redone.contiguous() if result.is_contiguous() else redone
    return result


def run_tapped(hf: Any, x: Tensor, kw: dict[str, Any], tap: Tap, only: list[str] | None = None) -> Tensor:
    """Tap every step, or for speed at least those named in `only`."""
    scopes: list[Any] = []  # For each running module its path and counts of operations; None hides them.

    def tap_each(name: str, tree: Any, sources: Any = None) -> Any:
        leaves, structure = tree_flatten(tree)
        for number, index in enumerate(n for n, leaf in enumerate(leaves) if torch.is_tensor(leaf)):
            leaves[index] = tap(
                f"{name}+{number}" if number else name, leaves[index], leaves[index] if sources is None else sources
            )
        return tree_unflatten(leaves, structure)

    class Operations(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            first = result[0] if type(result) is tuple and result else result
            if not (scopes and scopes[-1] and torch.is_tensor(first)):
                return result
            (path, counts), operation = scopes[-1], func.__name__.strip("_")
            name, sources = f"{path}:{operation}.{counts[operation]}", (*args, *(kwargs or {}).values())
            counts[operation] += 1
            return tap(name, result, sources) if first is result else tap_each(name, result, sources)

    def enter(path: str, module: Any, args: Any, kwargs: Any) -> Any:
        scopes.append(None)
        kwargs = dict(sorted(kwargs.items(), key=lambda item: item[0] != "hidden_states"))
        args, kwargs = tap_each(f"{path}:in", (args, kwargs))
        is_one_step = is_norm(module) or is_matrix(module)
        scopes[-1] = None if is_one_step else (path, collections.Counter())
        return args, kwargs

    def leave(path: str, module: Any, args: Any, kwargs: Any, result: Any) -> Any:
        was_one_step, scopes[-1] = scopes[-1] is None, None
        takes_one_tensor = len(args) == 1 and not kwargs and torch.is_tensor(args[0]) and args[0].numel()
        if is_norm(module) and takes_one_tensor and "Batch" not in type(module).__name__:
            result = norm_in_steps(module, path, args[0], result, tap)
        result = tap_each(f"{path}:out", result, (*args, *kwargs.values()) if was_one_step else None)
        scopes.pop()
        return result

    modules: dict[str, Any] = {}
    counting = False
    for path, _, step in (name.partition(":") for name in only or [":every.operation"]):
        module = hf.get_submodule(path)
        modules |= dict(module.named_modules(prefix=path)) if "." in step else {path: module}
        counting |= "." in step
    with contextlib.ExitStack() as stack:
        for path, module in modules.items():
            before, after = (lambda *call, f=f, path=path: f(path, *call) for f in (enter, leave))
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(after, with_kwargs=True))
        if counting:
            stack.enter_context(Operations())
        return output(hf, x, kw)


def tensors_of(hf: Any, x: Tensor, kw: dict[str, Any]) -> dict[str, Tensor]:
    """Every step of HF's pass, by name."""
    seen = {}

    def keep(name: str, tensor: Tensor, _: Any) -> Tensor:
        seen[name] = tensor.clone()
        return tensor

    run_tapped(hf, x, kw, keep)
    return seen
