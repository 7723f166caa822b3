"""Matching the bridge's components with HF's modules, to ask HF about one particular place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from harness.models.specimen import Specimen, once
from harness.models.standalone import centred, output
from harness.models.tolerance import agree, relative_error, tolerance

_SUBLAYERS = ("attn", "self_attn", "cross_attn", "mlp", "mixer", "linear_attn")


@once(per_mode=False)
def components(specimen: Specimen) -> dict[str, str]:
    """TL's name for each wrapped module -> its path in the HF model."""
    bridge = specimen.bridge
    names = {id(point): name for name, point in reversed(bridge.hook_dict.items())}
    found: dict[str, str] = {}
    for path, _ in specimen.hf.named_modules():
        with contextlib.suppress(AttributeError):  # The bridge has replaced or dropped that module's parent.
            point = bridge.original_model.get_submodule(path)._modules.get("hook_in")
            if id(point) in names:
                found.setdefault(names[id(point)].removesuffix(".hook_in"), path)
    return found


def blocks(specimen: Specimen) -> list[str]:
    """TL's names for the blocks of every stack, such as `blocks.0` and `decoder_blocks.1`."""
    stacks = {name: stack for name, stack in specimen.bridge._modules.items() if name.endswith("blocks")}
    return [f"{name}.{layer}" for name, stack in stacks.items() for layer in range(len(stack))]


def _floats(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def _outputs(model: Any, root: Any, paths: dict[str, str], specimen: Specimen) -> dict[str, Tensor]:
    """Each module's first output, in the order in which they finish."""
    seen: dict[str, Tensor] = {}

    def keep(name: str, result: Any) -> None:
        if name not in seen and _floats(result):
            seen[name] = _floats(result)[0].clone()

    with contextlib.ExitStack() as hooks:
        for name, path in paths.items():
            hook = root.get_submodule(path).register_forward_hook(lambda _, __, out, name=name: keep(name, out))
            hooks.enter_context(hook)
        output(model, specimen.x, specimen.kw)
    return seen


def first_divergence(specimen: Specimen) -> str | None:
    """The first hook at which the bridge and HF part."""
    paths, bridge = components(specimen), specimen.bridge
    compat = specimen.mode == "compat"
    if compat:  # Folding changes what is inside a sublayer; only what is written to the stream must stay.
        whole = set(blocks(specimen))
        paths = {
            name: path
            for name, path in paths.items()
            if name in whole or name == "unembed" or (name.rpartition(".")[0] in whole and name.endswith(_SUBLAYERS))
        }
    theirs = _outputs(specimen.hf, specimen.hf, paths, specimen)
    for name, ours in _outputs(bridge, bridge.original_model, paths, specimen).items():
        if name in theirs and ours.numel() == theirs[name].numel():
            pair = (ours.reshape(theirs[name].shape), theirs[name])
            if not agree(*(map(centred, pair) if compat else pair)):
                return f"{name}.hook_out"
    return None


def stream_is_additive(specimen: Specimen) -> bool:
    """Whether HF's blocks pass one stream through untouched and only add to it, each block once."""
    paths = components(specimen)
    kept: list[bool] = []
    huge = 1e6 if specimen.origin.has_drawn_weights else 1e9  # Trained blocks can add thousands.
    huge = min(huge, torch.finfo(getattr(torch, specimen.case.dtype)).max / 16)

    def enlarge(_: Any, args: Any, kwargs: Any) -> Any:
        stream = _floats((args, kwargs))[0]
        return tree_map_only(Tensor, lambda t: huge * t / t.std() if t is stream else t, (args, kwargs))

    def compare(_: Any, args: Any, kwargs: Any, result: Any) -> None:
        stream = _floats((args, kwargs))[0]
        kept.append(stream.ndim == 3 and relative_error(_floats(result)[0], stream) < tolerance() / 2)

    names = [name for name in blocks(specimen) if name in paths]
    with contextlib.ExitStack() as hooks:
        for name in names:
            block = specimen.hf.get_submodule(paths[name])
            hooks.enter_context(block.register_forward_pre_hook(enlarge, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(compare, with_kwargs=True))
        output(specimen.hf, specimen.x, specimen.kw)
    return all(kept) and len(kept) <= len(names)


def hf_responds(specimen: Specimen, hook: str, value: Tensor | None, edit: Callable[[Tensor], Tensor]) -> bool:
    """Whether the same edit, made in HF's own model, changes its output."""
    paths = components(specimen)
    name, _, kind = hook.rpartition(".")
    while name:
        changed = _edit_in_hf(specimen, paths[name], kind, value, edit) if name in paths else None
        if changed is not None:
            return changed
        name, kind, value = name.rpartition(".")[0], "", None  # HF never calls it; ask about its parent.
    return hook.partition(".")[0] not in paths  # Otherwise HF runs no part of the component on this input.


def _edit_in_hf(
    specimen: Specimen, path: str, kind: str, value: Tensor | None, edit: Callable[[Tensor], Tensor]
) -> bool | None:
    """Whether the edit changed HF's output; None if the module never ran."""
    calls: list[bool] = []

    def edited(tree: Any, sure: bool) -> tuple[Any, bool]:
        """Edit the tensor that the hook saw: one with its values, or if `sure` of the side, with its size."""
        leaves, structure = tree_flatten(tree)
        if value is None:
            return tree, False
        kind_of = [(leaf.numel(), leaf.dtype) if torch.is_tensor(leaf) else None for leaf in leaves]
        alike = [n for n, found in enumerate(kind_of) if found == (value.numel(), value.dtype)]
        targets = [n for n in alike if agree(leaves[n].flatten(), value.flatten())] or alike * sure
        if not targets:
            return tree, False
        leaves[targets[0]] = edit(leaves[targets[0]])
        return tree_unflatten(leaves, structure), True

    def before(_: Any, args: Any, kwargs: Any) -> Any:
        tree, hit = ((args, kwargs), False) if kind == "hook_out" else edited((args, kwargs), kind == "hook_in")
        calls.append(hit)
        return tree

    def after(_: Any, __: Any, result: Any) -> Any:
        if any(calls):  # The hook is on the input, even if a later call has one of another size.
            return result
        # An inner tensor may be returned as well. That HF drops the copy does not mean that it has not used it.
        tree, hit = edited(result, True) if kind == "hook_out" else (result, False)
        return tree if hit else tree_map_only(Tensor, lambda t: edit(t) if t.is_floating_point() else t, result)

    module = specimen.hf.get_submodule(path)
    with module.register_forward_pre_hook(before, with_kwargs=True), module.register_forward_hook(after):
        result = output(specimen.hf, specimen.x, specimen.kw)
    return not agree(result, specimen.hf_logits) if calls else None
