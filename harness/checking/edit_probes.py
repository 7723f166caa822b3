"""The same edit, made at a TL hook and at its place in HF. Copied into reproducers.

An edit adds `change(place)`. Beside the keys that `arranged` reads, its place has `dims`, the change's shape at the
hook, and `size`. Where a norm's gain is folded into the next weights, `gain` names it.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.models.standalone import centred, comparable, output, wave, weighted_sum
from harness.models.tapping import run_tapped

Spec = dict[str, Any]
Kwargs = dict[str, Any]


def change(place: Spec) -> Tensor:
    irregular = wave(place["dims"]) * place["size"]
    return centred(irregular) if place.get("centred") else irregular  # Processed weights ignore a vector's mean.


def as_hf_has_it(values: Tensor, place: Spec, like: Tensor) -> Tensor:
    if "stream" in place:
        return torch.stack([values * (stream == place["stream"]) for stream in range(len(like))])
    order = place.get("order", range(like.ndim))
    values = values.sum(2) / place.get("divisor", 1) if place.get("summed") else values
    values = values.repeat_interleave(place["repeats"], 2) if "repeats" in place else values
    return values.reshape([like.shape[axis] for axis in order]).permute(torch.tensor(order).argsort().tolist())


def edited_in_tl(
    bridge: Any, x: Tensor, kw: Kwargs, edits: dict[str, Callable[[Tensor], Tensor]], in_place: bool
) -> Tensor:
    undo = []

    def apply(edit: Callable[[Tensor], Tensor], value: Tensor) -> Tensor | None:
        if not in_place or 0 in value.stride():  # torch itself refuses to edit an expanded tensor.
            return edit(value).to(value)
        undo.append((value, value.clone()))
        value.copy_(edit(value))
        return None

    hooks = [(name, lambda value, hook, edit=edit: apply(edit, value)) for name, edit in edits.items()]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(has no effect on the output|does not affect the|and never fired)")
            return bridge.run_with_hooks(x, fwd_hooks=hooks, **kw).clone()
    finally:
        for value, before in reversed(undo):  # The edit may have landed in an input or a buffer.
            value.copy_(before)


def edited_in_hf(hf: Any, x: Tensor, kw: Kwargs, changes: list[tuple[Spec, Tensor]], in_place: bool = False) -> Tensor:
    gains, undo = {}, []
    steps = [place[key] for place, _ in changes for key in ("step", "gain") if key in place]

    def tap(name: str, tensor: Tensor, _: Any) -> Tensor:
        gains[name] = tensor
        for place, values in changes:
            if name == place["step"]:
                values = as_hf_has_it(values, place, tensor).to(tensor)
                values = values * gains[place["gain"]].reshape(tensor.shape) if "gain" in place else values
                if in_place and 0 not in tensor.stride():
                    undo.append((tensor, tensor.clone()))
                    tensor.add_(values)
                else:
                    tensor = tensor + values
        return tensor

    result = run_tapped(hf, x, kw, tap, steps).clone()
    for tensor, before in reversed(undo):
        tensor.copy_(before)
    return result


def edit_has_hfs_effect(
    bridge: Any, eager_hf: Any, x: Tensor, kw: Kwargs, places: dict[str, Spec], in_place: bool
) -> tuple[Tensor, Tensor]:
    """An edit at the hook changes the output as the same edit to that tensor does in HF."""
    edits = {name: lambda value, place=place: value + change(place) for name, place in places.items()}
    ours = edited_in_tl(bridge, x, kw, edits, in_place)  # type: ignore[arg-type]
    changes = [(place, change(place)) for place in places.values()]
    # Made in place, an edit may reach that tensor's other readers too, as it would in HF.
    answers = [comparable(bridge, edited_in_hf(eager_hf, x, kw, changes, way)) for way in sorted({False, in_place})]
    return comparable(bridge, ours), min(answers, key=lambda theirs: (comparable(bridge, ours) - theirs).abs().sum())


def rewritten(value: Tensor) -> Tensor:
    return value * (1 + value) if value.is_floating_point() else value.roll(1, -1)


def rewrite_has_hfs_effect(
    bridge: Any, eager_hf: Any, x: Tensor, kw: Kwargs, name: str, step: str, in_place: bool
) -> tuple[Tensor, Tensor]:
    """Other ids, or other weights for the same experts, change the output as they do in HF."""
    ours = edited_in_tl(bridge, x, kw, {name: rewritten}, in_place)
    theirs = run_tapped(eager_hf, x, kw, lambda at, tensor, _: rewritten(tensor) if at == step else tensor, [step])
    return comparable(bridge, ours), comparable(bridge, theirs)


def fork_has_hfs_effect(
    bridge: Any,
    eager_hf: Any,
    x: Tensor,
    kw: Kwargs,
    name: str,
    place: Spec,
    readers: list[Spec],
    heads: list[int] | None,
    in_place: bool,
) -> tuple[Tensor, Tensor]:
    """An edit to the input of some heads, or of one part of a fused projection, reaches those alone, as in HF."""

    def only(values: Tensor) -> Tensor:
        return (
            values
            if heads is None
            else values * torch.isin(torch.arange(values.shape[2]), torch.tensor(heads))[:, None]
        )

    def edit(value: Tensor) -> Tensor:
        return value + only(change(place)[:, :, None].expand_as(value) if value.ndim == 4 else change(place))

    # HF has no such input. So it runs with the whole input edited, and again with only those readers changed.
    runs: list[dict[str, Tensor]] = [{}, {}]
    for seen, size in zip(runs, (0, 1), strict=True):

        def tap(at: str, tensor: Tensor, _: Any, seen: Any = seen, size: int = size) -> Tensor:
            seen[at] = tensor.clone()
            return tensor + size * change(place).reshape(tensor.shape).to(tensor) if at == place["step"] else tensor

        run_tapped(eager_hf, x, kw, tap, [spec["step"] for spec in (place, *readers)])
    changes = []
    for reader in readers:
        moved = runs[1][reader["step"]] - runs[0][reader["step"]]
        moved = moved.permute(reader.get("order", tuple(range(moved.ndim)))).reshape(reader.get("shape", -1))
        changes.append((reader, only(moved)))
    ours = edited_in_tl(bridge, x, kw, {name: edit}, in_place)
    return comparable(bridge, ours), comparable(bridge, edited_in_hf(eager_hf, x, kw, changes))


def compared_gradients(ours: Tensor, theirs: Tensor, place: Spec, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A gradient that cancels to nothing is judged against the output's `scale`."""
    ours, theirs = (centred(g) if place.get("centred") else g for g in (ours.sum_to_size(place["dims"]), theirs))
    return ours, theirs, scale.detach() / place["size"] / 30


def hf_gradient(hf: Any, x: Tensor, kw: Kwargs, place: Spec, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    zero = torch.zeros(place["dims"], requires_grad=True)
    with torch.enable_grad():
        result = edited_in_hf(hf, x, kw, [(place, zero)])
        return torch.autograd.grad(loss(result), zero, materialize_grads=True)[0], result


def edit_keeps_its_graph(
    bridge: Any, eager_hf: Any, x: Tensor, kw: Kwargs, name: str, place: Spec
) -> tuple[Tensor, Tensor, Tensor]:
    """Zeros that are added at the hook get HF's gradient there, although they change no value."""
    zero = torch.zeros(place["dims"], requires_grad=True)
    with torch.enable_grad():
        result = edited_in_tl(bridge, x, kw, {name: lambda value: value + zero}, False)
        (ours,) = torch.autograd.grad(weighted_sum(result), zero, materialize_grads=True)
    theirs, scale = hf_gradient(eager_hf, x, kw, place, weighted_sum)
    return compared_gradients(ours, theirs, place, scale)


def seen_by_backward_hooks(bridge: Any, x: Tensor, kw: Kwargs, names: list[str]) -> tuple[Tensor, dict[str, Tensor]]:
    seen: dict[str, Any] = {}

    def keep(name: str, gradient: Tensor) -> None:
        # A hook may fire several times, even with different shapes.
        if torch.is_tensor(gradient) and seen.get(name, gradient).shape == gradient.shape:
            seen[name] = gradient.detach() + seen.get(name, 0)

    hooks = [(name, lambda gradient, hook, name=name: keep(name, gradient)) for name in names]
    with torch.enable_grad(), bridge.hooks(bwd_hooks=hooks):
        result = output(bridge, x, kw)
        weights = [weight for weight in bridge.original_model.parameters() if weight.requires_grad]
        torch.autograd.grad(weighted_sum(result), weights, allow_unused=True)
    return result.detach(), seen


def backward_hook_sees_hfs_gradient(
    bridge: Any, eager_hf: Any, x: Tensor, kw: Kwargs, name: str, place: Spec
) -> tuple[Tensor, Tensor, Tensor]:
    """A backward hook sees HF's gradient for the tensor that its name promises."""
    ours = seen_by_backward_hooks(bridge, x, kw, [name])[1].get(name, torch.zeros(place["dims"]))
    theirs, scale = hf_gradient(eager_hf, x, kw, place, weighted_sum)
    return compared_gradients(ours, theirs, place, scale)


def cached_gradient_is_hfs(
    bridge: Any, eager_hf: Any, x: Tensor, name: str, place: Spec
) -> tuple[Tensor, Tensor, Tensor]:
    """run_with_cache(incl_bwd=True) holds the gradient of HF's next-token loss."""

    def loss(logits: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), x[:, 1:].flatten())

    try:
        with torch.enable_grad():
            cache = bridge.run_with_cache(x, return_type="loss", names_filter=name, incl_bwd=True)[1]
    finally:
        bridge.original_model.zero_grad()
    theirs, _ = hf_gradient(eager_hf, x, {}, place, loss)
    return compared_gradients(cache[f"{name}_grad"], theirs, place, torch.tensor(1 / x.numel()))
