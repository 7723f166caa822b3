"""Reading and editing HF's own forward pass at a site: a module's path, and a side such as "input"."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.models.standalone import output

Site = tuple[str, str]
Edit = Callable[[Tensor], Tensor]


def with_first_float_edited(tree: Any, edit: Edit) -> Any:
    leaves, structure = torch.utils._pytree.tree_flatten(tree)
    for n in [n for n, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.is_floating_point()][:1]:
        leaves[n] = edit(leaves[n])
    return torch.utils._pytree.tree_unflatten(leaves, structure)


def edit_at(hf: Any, site: Site, edit: Edit, stack: Any) -> None:
    """Keep the edit until `stack` closes. The side "softmax" is the result of a softmax inside the module."""
    module = hf.get_submodule(site[0])

    class Softmax(torch.overrides.TorchFunctionMode):
        inside = False

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            return edit(result) if self.inside and getattr(func, "__name__", "") == "softmax" else result

    if site[1] == "input":
        hook = module.register_forward_pre_hook(lambda _, *call: with_first_float_edited(call, edit), with_kwargs=True)
    elif site[1] == "softmax":
        mode = stack.enter_context(Softmax())
        stack.enter_context(module.register_forward_pre_hook(lambda *_: setattr(mode, "inside", True)))
        hook = module.register_forward_hook(lambda *_: setattr(mode, "inside", False))
    else:
        hook = module.register_forward_hook(lambda _, __, result: with_first_float_edited(result, edit))
    stack.enter_context(hook)


def edited_output(hf: Any, x: Tensor, kw: dict[str, Any], edits: list[tuple[Site, Edit]]) -> Tensor:
    with contextlib.ExitStack() as stack:
        for site, edit in edits:
            edit_at(hf, site, edit, stack)
        return output(hf, x, kw)


def calls_at(hf: Any, x: Tensor, kw: dict[str, Any], sites: list[Site]) -> dict[Site, list[Tensor]]:
    """What passes each site, once for each time that HF gets there."""
    seen: dict[Site, list[Tensor]] = {site: [] for site in sites}

    def keeping(site: Site) -> Edit:
        def keep(value: Tensor) -> Tensor:
            seen[site].append(value.clone())
            return value

        return keep

    edited_output(hf, x, kw, [(site, keeping(site)) for site in seen])
    return seen


def values_at(hf: Any, x: Tensor, kw: dict[str, Any], sites: list[Site]) -> list[Tensor]:
    seen = calls_at(hf, x, kw, sites)
    return [seen[site][-1] for site in sites]


def streams_at(hf: Any, x: Tensor, kw: dict[str, Any], sites: list[Site]) -> list[tuple[Tensor, Any]]:
    """The residual stream at each site, and the norm that reads it, if any.

    The side "source" is the module's input as it was before any norm.
    """
    norms = [path for path, module in hf.named_modules() if "Norm" in type(module).__name__]
    watched = [(path, "input" if side == "source" else side) for path, side in sites]
    seen = calls_at(hf, x, kw, [*watched, *((path, side) for path in norms for side in ("input", "output"))])

    def norm_with(side: str, value: Tensor) -> str | None:
        return next((n for n in norms if any(t.flatten().equal(value.flatten()) for t in seen[n, side])), None)

    streams = []
    for (_, side), site in zip(sites, watched, strict=True):
        stream = seen[site][-1]
        if side == "source" and (norm := norm_with("output", stream)) and seen[norm, "input"]:
            stream = seen[norm, "input"][-1]
        norm = norm_with("input", stream)
        streams.append((stream.reshape(len(x), -1, stream.shape[-1]), norm and hf.get_submodule(norm)))
    return streams


def weight_and_bias(projection: Any) -> tuple[Tensor, Tensor]:
    """W and b such that the module computes x @ W + b, however it stores them."""
    module = getattr(projection, "original_component", projection)
    width = getattr(module, "in_features", len(module.weight))
    bias = projection(module.weight.new_zeros(1, 1, width))[0, 0]
    return projection(torch.eye(width).to(module.weight)[None])[0] - bias, bias


def side_by_side(pairs: list[tuple[Any, Any]]) -> tuple[Tensor, Tensor]:
    """Several (actual, expected) pairs as one. A pair whose shapes differ stands for them all."""
    pairs = [(torch.as_tensor(actual).double(), torch.as_tensor(expected).double()) for actual, expected in pairs]
    joined = torch.cat([pair[0].flatten() for pair in pairs]), torch.cat([pair[1].flatten() for pair in pairs])
    return next((pair for pair in pairs if pair[0].shape != pair[1].shape), joined)
