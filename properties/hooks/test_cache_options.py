from typing import Any

import torch
from torch import Tensor

from harness.checking.call_options import Options, check_options, differ, first_difference, is_plain
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.core.outcomes import without_layers
from harness.models.specimen import Specimen

Axes = dict[str, int | None]  # Each hook's position axis; None where tokens are flattened into the batch.

_SLICES = ("none", "last", "range", "step", "list", "tensor")
_CALLS = ("run_with_cache", "as_dict", "get_caching_hooks", "add_caching_hooks", "cache_some")


def inputs(x: Tensor, kw: dict[str, Any], batch: int, length: int) -> tuple[Tensor, dict[str, Any]]:
    """Text of this size for each side that reads text."""
    ids = torch.arange(batch * length).reshape(batch, length) % 7 + 8
    first = torch.cat([x, x])[:batch] if x.is_floating_point() else ids
    return first, ({"decoder_input_ids": ids} if "decoder_input_ids" in kw else {})


def cached(
    bridge: Any, x: Tensor, kw: dict[str, Any], length: int, options: dict[str, Any], call: str = "run_with_cache"
) -> dict[str, Tensor]:
    cache = cache_through(bridge, call, *inputs(x, kw, 2, length), **options)
    return {name: value for name, value in cache.items() if torch.is_tensor(value)}


def cut(value: Tensor, axis: int | None, positions: list[int] | None) -> Tensor:
    return value if axis is None or positions is None else value.index_select(axis, torch.tensor(positions))


def pos_slice_cuts_positions(
    bridge: Any, x: Tensor, kw: dict[str, Any], name: str, axis: int | None
) -> tuple[Tensor, Tensor]:
    """pos_slice cuts the axis that grows with the input. It leaves tokens whole that are flattened into the batch."""
    whole, part = (cached(bridge, x, kw, 5, {"names_filter": name, "pos_slice": s})[name] for s in (None, (1, 3)))
    return first_difference({name: part}, {name: cut(whole, axis, [1, 2])})


def any_position_can_be_picked(bridge: Any, x: Tensor, kw: dict[str, Any]) -> tuple[float, float]:
    """A full cache can be cut to a position of the input by its index."""
    return float(bool(cached(bridge, x, kw, 5, {"pos_slice": 4}))), 1.0


def caching_hooks_hold(bridge: Any, x: Tensor, kw: dict[str, Any], name: str) -> tuple[Tensor, Tensor]:
    """What run_with_cache holds at a hook, get_caching_hooks holds too."""
    ours = cached(bridge, x, kw, 5, {"names_filter": name}, "get_caching_hooks")
    return first_difference({name: ours.get(name, [])}, {name: cached(bridge, x, kw, 5, {"names_filter": name})[name]})


def cache_through(bridge: Any, call: str, x: Tensor, kw: dict[str, Any], **options: Any) -> Any:
    if call in ("run_with_cache", "as_dict"):
        return bridge.run_with_cache(x, return_cache_object=call != "as_dict", **options, **kw)[1]
    if call == "get_caching_hooks":
        cache, forward, _ = bridge.get_caching_hooks(**options)
        bridge.run_with_hooks(x, fwd_hooks=forward, **kw)
        return cache
    try:
        cache = {}
        if call == "add_caching_hooks" or isinstance(options["names_filter"], (str, list)):
            bridge.add_caching_hooks(cache=cache, **options)
        elif options["names_filter"]:
            bridge.cache_some(cache, options["names_filter"], remove_batch_dim=options["remove_batch_dim"])
        else:
            bridge.cache_all(cache, remove_batch_dim=options["remove_batch_dim"])
        bridge(x, **kw)
    finally:
        bridge.reset_hooks()
    return cache


def options_cut_full_cache(
    bridge: Any,
    x: Tensor,
    kw: dict[str, Any],
    axes: Axes,
    call: str,
    names_filter: str,
    pos_slice: str,
    remove_batch_dim: bool,
) -> tuple[Tensor, Tensor]:
    """A cache with names_filter, pos_slice and remove_batch_dim holds that cut of the full cache, and no other hook."""
    first, rest = inputs(x, kw, 1 if remove_batch_dim else 2, 5)
    points = bridge.hook_dict
    names = list(axes)[:1] if names_filter == "string" else list(axes)
    full = bridge.run_with_cache(first, names_filter=names, **rest)[1]
    spelling = {name: name for name in names}
    if names_filter == "aliases":
        spelling = {name: [other for other in points if points[other] is points[name]][-1] for name in names}
    filters = {"string": names[0], "predicate": lambda name: name in names, "none": None}
    options = {"names_filter": filters.get(names_filter, list(spelling.values())), "remove_batch_dim": remove_batch_dim}
    slices = {"last": -1, "range": (1, 3), "step": (0, 5, 2), "list": [3, 0], "tensor": torch.tensor([2, 2, 1])}
    positions = None
    if pos_slice != "none" and call not in ("add_caching_hooks", "cache_some"):  # Those take none.
        options["pos_slice"] = slices[pos_slice]
        positions = {"last": [4], "range": [1, 2], "step": [0, 2, 4], "list": [3, 0], "tensor": [2, 2, 1]}[pos_slice]
    cache = cache_through(bridge, call, first, rest, **options)
    expected = {spelling[name]: cut(full[name], axes[name], positions) for name in names}
    expected = {name: value[0] if remove_batch_dim else value for name, value in expected.items()}
    asked = [points[name] for name in names]
    unasked = [name for name in cache if names_filter != "none" and points[name] not in asked]
    return first_difference({name: cache[name] for name in [*expected, *unasked] if name in cache}, expected)


def cache_cuts_rows(bridge: Any, x: Tensor, kw: dict[str, Any], names: list[str], rows: str) -> tuple[Tensor, Tensor]:
    """apply_slice_to_batch_dim and remove_batch_dim give those rows of a cache, and say if a batch axis is left."""
    first, rest = inputs(x, kw, 2, 5)
    cache = bridge.run_with_cache(first, names_filter=names, **rest)[1]
    index: Any = {"range": slice(1, 2), "list": [1, 0, 1]}.get(rows, 1)
    expected = {name: cache[name][index] for name in names} | {"has_batch_dim": index != 1}
    part = cache.apply_slice_to_batch_dim((1, 2) if rows == "removed" else index)
    part = part.remove_batch_dim() if rows == "removed" else part
    return first_difference({name: part[name] for name in names} | {"has_batch_dim": part.has_batch_dim}, expected)


def hooks_see_no_batch_axis(bridge: Any, x: Tensor, kw: dict[str, Any], name: str, edit: str) -> tuple[Tensor, Tensor]:
    """Under run_with_hooks(remove_batch_dim=True) a hook sees the one row, and acts as it does with the batch axis."""
    first, rest = inputs(x, kw, 1, 5)
    seen = []

    def hook(value: Tensor, hook: Any) -> Tensor | None:
        seen.append(value.clone())
        if edit == "in_place":
            value.mul_(0.5)
        return value * 0.5 if edit == "returned" else None

    expected = {"output": bridge.run_with_hooks(first, fwd_hooks=[(name, hook)], **rest), "seen": seen[-1][0]}
    result = bridge.run_with_hooks(first, fwd_hooks=[(name, hook)], remove_batch_dim=True, **rest)
    return first_difference({"output": result, "seen": seen[-1]}, expected)


def gradients_are_cut_alike(bridge: Any, x: Tensor, kw: dict[str, Any], name: str, call: str) -> tuple[Tensor, Tensor]:
    """With incl_bwd, a cached gradient is cut by pos_slice and remove_batch_dim as its activation is."""
    first, _ = inputs(x, kw, 1, 5)
    options = {"names_filter": name, "incl_bwd": True, "pos_slice": (1, 3), "remove_batch_dim": True}
    seen: list[Tensor] = []
    try:
        with torch.enable_grad():
            keep = [(name, lambda value, hook: seen.append(value))]
            (gradient,) = torch.autograd.grad(bridge.run_with_hooks(first, fwd_hooks=keep, return_type="loss"), seen)
            if call == "run_with_cache":
                cache = bridge.run_with_cache(first, return_type="loss", **options)[1]
            else:
                cache, forward, backward = bridge.get_caching_hooks(**options)
                with bridge.hooks(fwd_hooks=forward, bwd_hooks=backward):
                    bridge(first, return_type="loss").backward()
    finally:
        bridge.zero_grad()
    return cache[f"{name}_grad"], gradient[0, 1:3]


def _position_axes(short: dict[str, Tensor], long: dict[str, Tensor]) -> Axes:
    """The first axis that grows by one with the input. Hooks without one promise nothing about positions."""
    axes: Axes = {}
    for name in (name for name in short if name in long and short[name].ndim == long[name].ndim > 1):
        sizes = list(zip(short[name].shape, long[name].shape, strict=True))
        if ".experts." in name and len(sizes) == 2:  # One expert's share of the tokens can have any size.
            axes[name] = None
        elif (5, 6) in sizes:
            axes[name] = sizes.index((5, 6))
        elif (10, 12) in sizes[:1]:
            axes[name] = None
        elif padded := [axis for axis, (old, new) in enumerate(sizes) if axis and old > 5 and new == old + 1]:
            axes[name] = padded[0]  # Such as a convolution's output, before HF trims it.
    return axes


def _check_each_hooks_axis(specimen: Specimen, check: Check) -> Axes:
    """Return the position axes of the hooks with a batch axis that pos_slice cuts rightly."""
    points = specimen.bridge.hook_dict
    short, long, part, hooked = (
        check.run(cached, length=length, options=options, call=call)
        for length, options, call in (
            (5, {}, "run_with_cache"),
            (6, {}, "run_with_cache"),
            (5, {"pos_slice": (1, 3)}, "run_with_cache"),
            (5, {}, "get_caching_hooks"),
        )
    )
    axes = {name: axis for name, axis in _position_axes(short, long).items() if points[name].name == name}

    def lacks(cache: dict[str, Tensor], name: str, expected: Tensor) -> bool:
        return differ(*first_difference({name: cache.get(name, [])}, {name: expected}))

    if axes:
        check.passed()
    miscut = [name for name, axis in axes.items() if lacks(part, name, cut(short[name], axis, [1, 2]))]
    missed = [name for name in axes if lacks(hooked, name, short[name])]
    for name in _one_per_component(miscut):
        check(pos_slice_cuts_positions, name=name, axis=axes[name], where=name)
    for name in _one_per_component(missed):
        check(caching_hooks_hold, name=name, where=name)
    usual = {
        name: axis for name, axis in axes.items() if axis and (len(short[name]), short[name].shape[axis]) == (2, 5)
    }
    return {name: axis for name, axis in usual.items() if name not in miscut + missed}


def _one_per_component(hooks: list[str]) -> list[str]:
    """The hooks of a component share a layout, in every layer, so the first speaks for them all."""
    return list({without_layers(name).rpartition(".")[0]: name for name in reversed(hooks)}.values())


@claim(modes=["raw"], needs=["hf_parity"], cases="few")
def test_cache_options(specimen: Specimen, check: Check) -> None:
    """names_filter, pos_slice, remove_batch_dim and incl_bwd give the same cut of the full cache,
    through every call that takes them."""
    check.require_cache()
    sound = _check_each_hooks_axis(specimen, check)
    if not is_plain(specimen.case) and sound:  # What follows is the same code whatever the model.
        return
    stream = [name for name in sound if name.partition(".")[0].endswith("blocks") and name.count(".") == 2]
    stream = [name for name in stream if name.endswith(("hook_in", "hook_out"))]
    stream, has_positions = stream or list(sound), bool(sound)
    if not has_positions:  # Pixels and audio keep their length.
        stream = [name for name in specimen.cache if name.endswith("blocks.0.hook_out")]
        sound = dict.fromkeys(stream)
    if not stream:
        check.skip("the model has no blocks")
    patterns = [name for name in sound if name.endswith("hook_pattern")]
    others = specimen.random("hooks").sample(list(sound), min(3, len(sound)))
    axes = {name: sound[name] for name in [stream[-1], *patterns[:1], *others]}
    filters = ["list", "string", "predicate", "aliases"]
    if not has_positions or check(any_position_can_be_picked):
        filters.append("none")
    options: Options = {
        "call": _CALLS,
        "names_filter": filters,
        "pos_slice": _SLICES if has_positions else _SLICES[:1],
        "remove_batch_dim": (False, True),
    }
    check_options(specimen, check, options_cut_full_cache, options, axes=axes)
    check_options(specimen, check, cache_cuts_rows, {"rows": ("one", "range", "list", "removed")}, names=stream[-2:])
    edits = {"edit": ("none", "returned", "in_place")}
    check_options(specimen, check, hooks_see_no_batch_axis, edits, name=stream[-1])
    if has_positions and specimen.head and not specimen.has_decoder:
        calls = {"call": ("run_with_cache", "get_caching_hooks")}
        check_options(specimen, check, gradients_are_cut_alike, calls, name=stream[-1])
