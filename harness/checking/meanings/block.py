"""What each hook of a block promises."""

from __future__ import annotations

import re
from dataclasses import replace

from harness.checking.meanings.attention import attention_meanings
from harness.checking.meanings.component import module_meanings
from harness.checking.meanings.place import Form, Place
from harness.models.layers import Layer
from harness.models.sites import Neurons, is_linear_step, is_projection
from harness.models.trace import Node, Trace

Meanings = dict[str, list[Place]]


def block_meanings(trace: Trace, layer: Layer, parts: dict[str, str], is_text: bool) -> Meanings:
    """By hook, relative to the block. `parts` holds the HF path of each component that the adapter maps in it."""
    found = _stream_meanings(layer)
    for name, path in _norm_paths(layer, parts).items():
        found |= {f"{name}.{hook}": _by_token(layer, places) for hook, places in module_meanings(trace, path).items()}
    names = ["self_attn" if "self_attn" in parts else "attn", "cross_attn"]
    for name, site in zip(names, layer.attentions, strict=False):
        found |= {f"{name}.{hook}": places for hook, places in attention_meanings(layer, site).items()}
        for part, line in zip("qkv", (site.queries, site.keys, site.values), strict=True):
            source = line[-1].line(is_projection)[-1].parents[0]
            own = None if is_projection(line[-1]) else line[-1]  # A fused projection has no input for one part alone.
            found[f"{name}.{part}.hook_in"] = _by_token(
                layer, [Place(source, f"input of the {part} projection", other=own)]
            )
    for name in ("mlp", *parts):
        found |= {f"{name}.{hook}": places for hook, places in _mlp_meanings(trace, layer, name, parts).items()}
    return found | _entry_meanings(trace, layer, found, parts, is_text)


def _by_token(layer: Layer, places: list[Place]) -> list[Place]:
    """With the documented shape, (batch, position, width). HF flattens the tokens in some modules."""
    tokens = layer.entry.value.shape[:2]
    return [
        replace(place, shape=(*tokens, -1))
        if layer.entry.value.ndim == 3 and place.node.value.shape[:-1].numel() == tokens.numel()
        else place
        for place in places
    ]


def _stream_meanings(layer: Layer) -> Meanings:
    def places(role: str, *nodes: Node) -> list[Place]:
        return [Place(node, role, layer.entry.value.shape[:], slack="mean") for node in nodes]

    found = dict.fromkeys(("hook_in", "hook_resid_pre"), places("stream before the block", layer.entry))
    found |= dict.fromkeys(("hook_out", "hook_resid_post"), places("stream after the block", layer.exit))
    if layer.entry.value.ndim == 4:  # Several streams. TL may show the first, which is the one that the block works on.
        for hook in ("hook_resid_pre", "hook_resid_post"):
            found[hook] = [*found[hook], *(replace(p, stream=0, shape=p.node.value.shape[1:]) for p in found[hook])]
        return found
    for number, (out, mid) in enumerate(
        (("hook_attn_out", "hook_resid_mid"), ("hook_cross_attn_out", "hook_resid_mid2"))
    ):
        if write := layer.attention_write(number):
            found[out] = places("attention's addition to the stream", write.added)
            found[mid] = places("stream after the attention", *layer.stream_after(write))
    if layer.mlp_write:
        found["hook_mlp_out"] = places("MLP's addition to the stream", layer.mlp_write.added)
    return found


def _norm_paths(layer: Layer, parts: dict[str, str]) -> dict[str, str]:
    """TL numbers the norms by their position. One that it names otherwise, such as `pre_ln`, is not counted."""
    paths: dict[str, str] = {}
    for pattern, on_stream in ((r"ln\d", True), (r"ln\d_post", False)):
        names = sorted(name for name in parts if re.fullmatch(pattern, name))
        others = {path for name, path in parts.items() if not re.fullmatch(r"ln\d(_post)?", name)}
        norms = [norm.path for norm in layer.norms(on_stream) if norm.path not in others]
        paths |= dict(zip(names, norms, strict=True)) if len(names) == len(norms) else {}
    return paths


def _neurons(layer: Layer, name: str, parts: dict[str, str]) -> Neurons | None:
    if name == "mlp" and layer.mlp_write:
        sites = [site for site in layer.neurons if site.out in layer.mlp_write.made_from]
        if dense := [site for site in sites if not re.search("expert|shared", site.out.path)]:
            return dense[0]
    inside = [site for site in layer.neurons if site.out.path.rpartition(".")[0] == parts.get(name)]
    return inside[0] if inside and not re.search("attn|mixer|mamba|conv|time_mix", name) else None


def _mlp_meanings(trace: Trace, layer: Layer, name: str, parts: dict[str, str]) -> Meanings:
    site = _neurons(layer, name, parts)
    if site is None:
        # A mixture of experts has no one set of neurons. TL's class declares these names for its input and output.
        ends = module_meanings(trace, parts[name]) if name in parts and re.search("(mlp|moe|experts)$", name) else {}
        return {"hook_pre": ends["hook_in"], "hook_post": ends["hook_out"]} if ends else {}

    def place(node: Node, role: str, other: Node | None = None) -> list[Place]:
        places = [Place(node, role, other=other)]
        return _by_token(layer, places) if name == "mlp" else places  # TL documents no shape for a shared expert.

    def reading(branch: Node) -> list[Place]:
        source = branch.line(is_projection)[-1].parents[0]
        return place(source, "input of the MLP", None if is_projection(branch) else branch)

    found = {"hook_pre": place(site.pre, "input of the activation function"), "hook_post": place(site.post, "neurons")}
    if site.pre_linear:
        found["hook_pre_linear"] = place(site.pre_linear, "linear branch of the gated MLP")
    for prefix in ("", "dense_"):
        if site.pre_linear:
            found |= {f"{prefix}gate.hook_in": reading(site.pre), f"{prefix}gate.hook_out": found["hook_pre"]}
        found[f"{prefix}in.hook_in"] = reading(site.pre_linear or site.pre)
        found[f"{prefix}in.hook_out"] = found.get("hook_pre_linear", found["hook_pre"])
        found[f"{prefix}out.hook_in"] = found["hook_post"]
        found[f"{prefix}out.hook_out"] = place(site.out, "MLP's output projection")
    if f"{parts.get(name)}:out" not in trace.named or not site.out.is_inside(parts[name]):  # HF has no MLP module.
        found |= {"hook_in": reading(site.pre), "hook_out": found["out.hook_out"]}
    return found


def _entry_meanings(trace: Trace, layer: Layer, found: Meanings, parts: dict[str, str], is_text: bool) -> Meanings:
    """The hooks on what a sublayer reads, before its norm if it has one."""
    attention = module_meanings(trace, parts.get("attn", "")).get("hook_in", [])
    mlp = found.get("mlp.hook_in") or module_meanings(trace, parts.get("mlp", "")).get("hook_in", [])
    mlp = mlp or found.get("ln2.hook_out", [])
    if not is_text:  # A vision tower's classes declare these as plain aliases.
        return {"hook_attn_in": attention, "hook_mlp_in": mlp}
    forks = {"hook_mlp_in": [replace(place, role="MLP's input, before its norm") for place in _before_norm(layer, mlp)]}
    for name in ("attn", "q", "k", "v"):
        readers = tuple(p for part in name.replace("attn", "qkv") for p in found.get(f"attn.hook_{part}", [])[:1])
        copies = [
            replace(place, role="attention's input, before its norm", form=Form.PER_HEAD_COPY, shape=first.shape)
            for first in readers[:1]
            for place in _before_norm(layer, attention)
        ]
        hook = "hook_attn_in" if name == "attn" else f"hook_{name}_input"
        forks[hook] = forks[f"attn.{hook}"] = [
            replace(place, other=readers[0].node, readers=readers) for place in copies
        ]
    return forks


def _before_norm(layer: Layer, inputs: list[Place]) -> list[Place]:
    """In a block that ends with a norm, the norms belong to the stream and not to a sublayer."""
    spine = {node for write in layer.writes for node in layer.stream_after(write)}
    is_post_norm = layer.exit.line(lambda node: not is_linear_step(node))[-1].operation == "norm"
    places = []
    for place in inputs:
        start = place.node.line(lambda node: node.operation == "norm" or node is layer.entry or node in spine)[-1]
        if not start.live_parents and start is not layer.entry:  # Compiled code hides the way back.
            continue
        node = start.parents[0] if start.operation == "norm" and not (is_post_norm and start in spine) else place.node
        places.append(Place(node, place.role, layer.entry.value.shape[:], slack="mean"))
    return places
