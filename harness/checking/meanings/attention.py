"""What each hook of an attention promises."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from harness.checking.meanings.place import HEADS_FIRST, Form, Place
from harness.models.layers import Layer
from harness.models.sites import Attention, is_linear_step, is_projection
from harness.models.tolerance import constant_ratio
from harness.models.trace import Node

_ROLES = {"q": "queries", "k": "keys", "v": "values"}


def attention_meanings(layer: Layer, site: Attention) -> dict[str, list[Place]]:
    """By hook, relative to the attention. Any one of a hook's places will do."""
    length, width = site.queries[0].value.shape[-2:]
    batch = len(site.mixed.value if site.mixed.value.ndim == 4 else layer.entry.value)
    sources, value_width = site.values[0].value.shape[-2:]
    scores = (batch, site.mixed.value.numel() // (batch * length * value_width), length, sources)
    shapes = {"q": (batch, length, -1, width), "k": (batch, sources, -1, width), "v": (batch, sources, -1, value_width)}
    meanings = {
        "hook_attn_scores": _of_size(_masked(site), scores, "attention scores before the softmax", Form.SCORES),
        "hook_pattern": _of_size(site.pattern, scores, "attention pattern", Form.PLAIN),
    }
    for part, line in zip("qkv", (site.queries, site.keys, site.values), strict=True):
        slack, role = "bias" if part == "v" else None, _ROLES[part]
        final = [replace(place, slack=slack) for place in _as_multiplied(line, shapes[part], role)]
        if site.is_latent:  # Its class documents these three as they enter the products.
            meanings[f"hook_{part}"] = final[::-1]
            continue
        # A query projection may make an output gate too, which is no part of the queries.
        first = next(node for node in line[::-1] if part != "q" or node.value.numel() == line[0].value.numel())
        projected = Place(first, role, shapes[part], _memory_order(first), slack)
        size = projected.node.value.numel()
        meanings[f"hook_{part}"] = meanings[f"{part}.hook_out"] = [] if site.is_clamped else [projected]
        if part != "v":
            meanings[f"hook_rot_{part}"] = [_rotated(place, projected) for place in final]
        for norm in (node for node in line if node.operation == "norm" and node.value.numel() >= size):
            meanings[f"hook_{part}_normed"] = [Place(norm, f"normalised {role}")]
    if any(node.operation == "cat" and len(node.live_parents) == 2 for node in site.values):
        # One softmax runs over the block's own keys and the encoder's. HF returns the two parts, its own first.
        own = [node for node in layer.nodes if node.name == f"{site.softmax.path}:out+1"]
        meanings["hook_pattern"] = [Place(node, "attention pattern", (*scores[:3], length)) for node in own]
    if site.is_latent:
        meanings |= _latent_meanings(layer, site, batch)
    for name in ("cos", "sin"):
        tables = [node for node in layer.nodes if node.path == site.softmax.path and _is_table(node, name)]
        meanings[f"hook_{name}"] = [Place(node, f"{name} table") for node in tables]
    if site.projection is not None:
        meanings |= _output_meanings(site.projection, (batch, length, scores[1], -1))
        meanings["hook_result"] += _as_added(layer, site, meanings["hook_result"][0])
    else:  # Experts do the projecting.
        meanings["hook_z"] = list(_in_any_layout(site.mixed, (batch, length, -1, value_width), "weighted values"))
    return {hook: places for hook, places in meanings.items() if places}


def _rotated(place: Place, projected: Place) -> Place:
    """Falcon repeats its grouped keys before it rotates them. The hook has each once, as hook_k does."""
    repeats = max(1, place.node.value.numel() // projected.node.value.numel())
    return replace(place, role=f"{place.role} after any rotation", repeats=repeats if repeats > 1 else None)


def _output_meanings(projection: Node, per_head: tuple[int, ...]) -> dict[str, list[Place]]:
    z = Place(projection.parents[0], "weighted values, as the output projection reads them", per_head, slack="bias")
    out = Place(projection, "attention's output projection", (*per_head[:2], -1), slack="mean")
    parts = Place(projection, "head results", per_head, slack="mean bias", form=Form.PER_HEAD_PARTS, other=z.node)
    return {"hook_z": [z], "o.hook_in": [z], "o.hook_out": [out], "hook_result": [parts]}


def _as_added(layer: Layer, site: Attention, results: Place) -> list[Place]:
    """Where the block multiplies what attention adds, TL may give the heads' shares of that product."""
    added = [write.added for write in layer.writes if site.softmax in write.made_from]
    factors = [(node, constant_ratio(node.value.flatten(), results.node.value.flatten())) for node in added]
    for node in added:  # With a norm in between, the shares are multiplied but not normalised.
        norms = [step for step in node.line(lambda step: step.is_product) if step.operation == "norm"]
        factors += [(results.node, constant_ratio(node.value.flatten(), norm.value.flatten())) for norm in norms]
    return [replace(results, node=node, factor=factor) for node, factor in factors if factor]


def _latent_meanings(layer: Layer, site: Attention, batch: int) -> dict[str, list[Place]]:
    meanings = {}
    for name, line in (("q", site.queries), ("kv", site.values)):
        expansion = line[0].line(is_projection)[-1].parents[0].line(is_projection)
        norms = [node for node in expansion if node.operation == "norm" and node.is_inside(site.softmax.path)]
        meanings[f"hook_{name}_latent"] = [Place(node, f"compressed {name}") for node in norms]
    for part, line in (("q", site.queries), ("k", site.keys)):
        joins = [node for node in line if node.operation == "cat" and len(node.live_parents) == 2][:1]
        # HF may instead copy the two parts of the keys into an empty tensor.
        for joined in joins or [node for node in layer.nodes if node.operation == "copy"][-1:]:
            rotated = joined.live_parents[1].line(lambda node: not is_linear_step(node))
            shape = (batch, joined.value.shape[-2], -1, rotated[0].value.shape[-1])
            meanings[f"hook_rot_{part}"] = list(_as_multiplied(rotated, shape, f"rotated part of the {_ROLES[part]}"))
    return meanings


def _masked(site: Attention) -> list[Node]:
    """The softmax's input, back to where the mask was added. Attention sinks widen it in between."""
    line = site.softmax.live_parents[0].line(lambda node: node.is_product)
    masking = (n for n, node in enumerate(line) if node.operation in ("add", "iadd", "where", "masked_fill"))
    return line[: next(masking, len(line)) + 1]


def _of_size(nodes: list[Node], shape: tuple[int, ...], role: str, form: Form) -> list[Place]:
    size = shape[0] * shape[1] * shape[2] * shape[3]
    return [Place(node, role, shape, form=form) for node in nodes if node.value.numel() == size][:1]


def _as_multiplied(line: list[Node], shape: tuple[int, ...], role: str) -> Iterator[Place]:
    """The steps since the last one that mixed two tensors, as a rotation does; the earliest first."""
    mixing = (n for n, node in enumerate(line) if not is_linear_step(node) and node.operation != "norm")
    for node in line[: next(mixing, len(line)) + 1][::-1]:
        if node.operation == "transpose" and node.parents[0].operation == "new_empty":  # It was filled in since.
            yield Place(node, role, shape, (0, 3, 1, 2))
        elif node.value.ndim == 4 and node.operation != "new_empty":
            yield from _in_any_layout(node, shape, role)


def _in_any_layout(node: Node, shape: tuple[int, ...], role: str) -> Iterator[Place]:
    """Heads may come before or after positions. Where the two counts are equal, only the values tell which."""
    size = node.value.shape
    if len(size) == 4 and size[2] == shape[1] and size[3] == shape[3]:
        yield Place(node, role, shape, HEADS_FIRST)
    if len(size) > 2 and size[1] == shape[1] and size[-1] % shape[3] == 0:
        yield Place(node, role, shape)


def _memory_order(node: Node) -> tuple[int, ...] | None:
    """A view of a projection's output still lies in memory as (batch, position, head, width)."""
    strides = node.value.stride()
    order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
    return None if order == tuple(sorted(order)) else order


def _is_table(node: Node, function: str) -> bool:
    """Whether a module's input is a table of cosines, or of sines."""
    if node.operation != "in" or node.is_live:
        return False
    while node.parents and node.operation not in ("cos", "sin"):
        node = node.parents[0]
    return node.operation == function
