"""The hooks that TL's `model_structure.md` promises for a model that is built as HF's is."""

from __future__ import annotations

import re
from collections.abc import Iterator

from harness.checking.meanings.component import router_meanings
from harness.checking.structure.facts import adds_positions_to_stream, rotates
from harness.checking.structure.layout import Attention, Block, Layout, layout_of
from harness.checking.structure.wrappers import is_a, wrappers
from harness.models.specimen import Specimen

_ATTENTION_NAMES = ("attn", "self_attn", "cross_attn")
_IN_ATTENTION = ("hook_in", "hook_q", "hook_attn_scores", "hook_pattern", "hook_z")
_APPLY_ROTATION = ("PositionEmbeddingsAttentionBridge", "JointQKVPositionEmbeddingsAttentionBridge")
_DOCUMENTED_NORM = re.compile(r"\w*ln_final|\w*blocks\.\d+\.(ln\d(_post)?|norm)")
_HOOKS_OF_FLAG = {
    "use_attn_result": ("{attn}.hook_result",),
    "use_attn_in": ("hook_attn_in",),
    "use_split_qkv_input": ("hook_q_input", "hook_k_input", "hook_v_input"),
    "use_hook_mlp_in": ("hook_mlp_in",),
}


def promised_hooks(specimen: Specimen) -> list[str]:
    """Those that need no flag. Where a whole component is missing, only its `hook_out` is listed."""
    layout = layout_of(specimen)
    hooks = [*_outside_blocks(specimen, layout), *_of_norms(specimen, layout), *_of_routers(specimen)]
    for name, block in named_blocks(specimen):
        hooks += [f"{name}.{hook}" for hook in _of_block(specimen, name, block)]
    return list(dict.fromkeys(hooks))


def gated_hooks(specimen: Specimen) -> Iterator[tuple[str, str]]:
    """Each flag, with a hook that it switches on."""
    wrapped = wrappers(specimen)
    for name, block in named_blocks(specimen):
        attn = attention_name(specimen, name, block.attentions[0]) if block.attentions else None
        for flag, hooks in _HOOKS_OF_FLAG.items():
            applies = _has_mlp(block) if flag == "use_hook_mlp_in" else attn in wrapped[block.path][1]._modules
            yield from ((flag, f"{name}.{hook.format(attn=attn)}") for hook in hooks if applies)


def other_ends(specimen: Specimen) -> Iterator[str]:
    """A component that shows its input shows its output too. The reverse holds if HF hands it vectors or tokens."""
    fed = {call.path for call in layout_of(specimen).recording.calls if call.input is not None} | {*specimen.embeddings}
    fired = specimen.cache.cache_dict
    for path, (name, _) in wrappers(specimen).items():
        yield from [f"{name}.hook_out"] * (f"{name}.hook_in" in fired)
        yield from [f"{name}.hook_in"] * (f"{name}.hook_out" in fired and path in fed)


def named_blocks(specimen: Specimen) -> list[tuple[str, Block]]:
    """HF's blocks that are wrapped, with TL's names for them. The others are unmapped modules."""
    wrapped = wrappers(specimen)
    return [(wrapped[block.path][0], block) for block in layout_of(specimen).blocks if block.path in wrapped]


def _has_mlp(block: Block) -> bool:
    return bool(block.neurons or block.expert_banks)


def _outside_blocks(specimen: Specimen, layout: Layout) -> Iterator[str]:
    if specimen.embeddings and not specimen.x.is_floating_point():
        yield "hook_embed"
        if adds_positions_to_stream(layout):
            yield "hook_pos_embed"
    if specimen.head:
        yield from ("unembed.hook_in", "hook_unembed")


def _of_norms(specimen: Specimen, layout: Layout) -> Iterator[str]:
    wrapped = wrappers(specimen)
    names = [wrapped[norm.path][0] for norm in layout.norms if norm.path in wrapped]
    if specimen.norm_feeds_head and specimen.final_norm not in wrapped:  # It may have no weights.
        yield "ln_final.hook_out"
    for name in filter(_DOCUMENTED_NORM.fullmatch, names):
        yield from (f"{name}.{hook}" for hook in ("hook_in", "hook_scale", "hook_normalized", "hook_out"))


def _of_routers(specimen: Specimen) -> Iterator[str]:
    """Where HF's router returns its choice and the weights, they are hooks of the router and of the MLP around it."""
    components = dict(wrappers(specimen).values())
    for path, (name, component) in wrappers(specimen).items():
        if is_a(component, "MoERouterBridge") and hasattr(component, "weights_index"):  # Older releases have neither.
            parent = name.rpartition(".")[0]
            owners = [name, *[parent] * is_a(components.get(parent), "MoEBridge")]
            for hook, places in router_meanings(specimen.trace, path).items():
                yield from (f"{owner}.{hook}" for owner in owners if places)


def _of_block(specimen: Specimen, name: str, block: Block) -> Iterator[str]:
    parts = wrappers(specimen)[block.path][1]._modules
    yield from ("hook_in", "hook_out")
    if block.has_one_stream:
        yield from ("hook_resid_pre", "hook_resid_post")
        yield from ["hook_attn_out"] * bool(block.attentions)
        yield from ["hook_resid_mid"] * (block.is_parallel is False)
        yield from ["hook_mlp_out"] * _has_mlp(block)
    for attention in block.attentions:
        attn = attention_name(specimen, name, attention)
        yield f"{attn}.hook_out"
        if attn in parts:
            yield from (f"{attn}.{hook}" for hook in _IN_ATTENTION)
            if attention.makes_keys:
                yield from (f"{attn}.hook_k", f"{attn}.hook_v")
            if rotates(attention) and is_a(parts[attn], *_APPLY_ROTATION):
                yield from (f"{attn}.{hook}" for hook in ("hook_cos", "hook_sin", "hook_rot_q", "hook_rot_k"))
    if _has_mlp(block):
        yield "mlp.hook_out"
    if block.neurons and not block.expert_banks and "mlp" in parts:
        yield from ("mlp.hook_in", "mlp.hook_pre", "mlp.hook_post")
        yield from ["mlp.hook_pre_linear"] * block.neurons[0].gated


def attention_name(specimen: Specimen, block: str, attention: Attention) -> str:
    """`attn`, unless the adapter has given this module another of the names that TL's docs use."""
    wrapped, path = wrappers(specimen), attention.path
    while path and path not in wrapped:
        path = path.rpartition(".")[0]
    name = wrapped[path][0].removeprefix(f"{block}.") if path else ""
    return name if name in _ATTENTION_NAMES else "attn"
