from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.heads import heads_in_pattern
from harness.checking.structure.promises import attention_name, named_blocks
from harness.models.anatomy import blocks
from harness.models.inputs import InputKind
from harness.models.specimen import Specimen

# A projection's name in its sublayer -> its accessors.
_PROJECTIONS = {
    "q": ("W_Q", "b_Q"),
    "k": ("W_K", "b_K"),
    "v": ("W_V", "b_V"),
    "o": ("W_O", "b_O"),
    "in": ("W_in", "b_in"),
    "gate": ("W_gate", "b_gate"),
    "out": ("W_out", "b_out"),
}
_OWNERS = {"attn": "q k v o", "self_attn": "q k v o", "cross_attn": "q k v o", "mlp": "in gate out"}


def cfg_states_real_size(bridge: Any, name: str, real: list[int]) -> tuple[float, float]:
    """cfg states a size that the real weights have (one of them, where layers differ)."""
    stated = getattr(bridge.cfg, name) or (bridge.cfg.n_heads if name == "n_key_value_heads" else 0)
    return float(stated), float(stated if stated in real else real[0])


def accessors_give_projection(
    bridge: Any, cache: Any, owner: str, part: str, weight: str, bias: str
) -> tuple[Tensor, Tensor]:
    """A projection's input times its W_* accessor, plus its b_* accessor, is its output."""
    module, x, y = (
        bridge.get_submodule(owner),
        cache[f"{owner}.{part}.hook_in"],
        cache[f"{owner}.{part}.hook_out"],
    )
    w, b = getattr(module, weight), getattr(module, bias, None)
    if part == "q" and y.numel() * len(w[0]) == 2 * x.numel() * w[:, 0].numel():
        y = y.reshape(-1, 2, w.shape[-1])[:, 0]  # This projection also makes each head's output gate.
    w = w.flatten(0, 1) if part == "o" else w.permute(1, 0, 2).flatten(1) if part in "qkv" else w
    return (x.reshape(-1, len(w)) @ w + (0 if b is None else b.flatten())).flatten(), y.flatten()


def query_weight_has_hfs_heads(bridge: Any, owner: str, heads: int, width: int) -> tuple[Tensor, Tensor]:
    """W_Q has as many heads as HF's attention, each as wide as the queries that meet the keys there."""
    return torch.tensor(bridge.get_submodule(owner).W_Q.shape[::2]).float(), torch.tensor([heads, width]).float()


def stack_is_the_layers(bridge: Any, owners: list[str], name: str) -> tuple[Tensor, Tensor]:
    """The bridge's stacked accessor holds each layer's own."""
    return getattr(bridge, name), torch.stack([getattr(bridge.get_submodule(owner), name) for owner in owners])


def embedding_is_hfs(bridge: Any, hf: Any, embeddings: list[str]) -> tuple[Tensor, Tensor]:
    """The raw W_E is HF's own embedding weight."""
    return bridge.W_E, hf.get_submodule(embeddings[0]).weight


def _hf_depth(hf: Any) -> list[int]:
    """A model that loops over its blocks counts each pass as a layer."""
    depth = getattr(getattr(hf, "config", None), "num_hidden_layers", None)
    return [depth] if depth else []


def _real_sizes(specimen: Specimen, owners: list[str]) -> dict[str, list[int]]:
    """Read off the activations, which the real weights made, and off HF's own modules."""
    cached, names = specimen.cache.cache_dict, blocks(specimen)

    def widths(*hooks: str) -> list[tuple[str, int]]:
        """Values for each position at these hooks of each sublayer."""
        found = ((owner, cached.get(f"{owner}.{hook}")) for owner in owners for hook in hooks)
        return [(owner, v.shape[min(2, v.ndim - 1) :].numel()) for owner, v in found if v is not None]

    heads = {owner: count for owner in owners if (count := heads_in_pattern(cached, owner))}
    d_head = {owner: width // heads[owner] for owner, width in widths("o.hook_in") if owner in heads}
    stacks = [name.partition(".")[0] for name in names]
    sizes = {
        "d_model": [cached[f"{name}.hook_out"].shape[-1] for name in names if f"{name}.hook_out" in cached],
        "n_layers": [*map(stacks.count, stacks), len(names), *_hf_depth(specimen.hf)],
        "n_heads": list(heads.values()),
        "d_head": list(d_head.values()),
        "n_key_value_heads": [
            width // d_head[owner] for owner, width in widths("v.hook_out", "k.hook_out") if owner in d_head
        ],
        "d_mlp": [width for _, width in widths("out.hook_in")],
        "d_vocab": [specimen.hf.get_submodule(path).num_embeddings for path in specimen.embeddings],
        "d_vocab_out": [specimen.hf_logits.shape[-1]] if specimen.head else [],
    }
    return {name: sorted(set(real)) for name, real in sizes.items() if real}


def _check_query_widths(specimen: Specimen, check: Check) -> None:
    """A projection can make more than queries, such as a gate, so reproducing it does not settle W_Q's width."""
    for name, block in named_blocks(specimen):
        for attention in block.attentions:
            owner = f"{name}.{attention_name(specimen, name, attention)}"
            if attention.keys is not None and f"{owner}.q.hook_in" in specimen.cache.cache_dict:
                heads, width = attention.softmax.output.shape[:-2].numel(), attention.keys.shape[-1]
                check(query_weight_has_hfs_heads, owner=owner, heads=heads, width=width, where="W_Q", exact=True)


@claim()
def test_config_shapes(specimen: Specimen, check: Check) -> None:
    """cfg sizes and the W_* and b_* accessors agree with the real weights."""
    check.require_cache()
    bridge, cached = specimen.bridge, specimen.cache.cache_dict
    owners = [f"{b}.{kind}" for b in blocks(specimen) for kind in _OWNERS if kind in bridge.get_submodule(b)._modules]
    if specimen.mode == "raw":
        for name, real in _real_sizes(specimen, owners).items():
            check(cfg_states_real_size, name=name, real=real, where=f"cfg.{name}", exact=True)
        if specimen.embeddings and "embed" in bridge._modules and specimen.input_kind is not InputKind.MEDIA:
            check(embedding_is_hfs, where="W_E", exact=True)
    for part, (weight, bias) in _PROJECTIONS.items():
        having = [o for o in owners if part in _OWNERS[o.rpartition(".")[2]].split()]
        having = [o for o in having if part != "gate" or f"{o}.in.hook_in" in cached]  # Elsewhere it is a router.
        held = [
            f"{owner}.{part}.hook_in" in cached
            and check(
                accessors_give_projection,
                owner=owner,
                part=part,
                weight=weight,
                bias=bias,
                where=weight,
            )
            for owner in having
        ]
        if part == "q" and any(held):
            _check_query_widths(specimen, check)
        if held and all(held) and having[0].startswith("blocks."):
            for name in (weight, bias):
                layers = [getattr(bridge.get_submodule(owner), name, None) for owner in having]
                if name != "b_gate" and all(t is not None and t.shape == layers[0].shape for t in layers):  # type: ignore[union-attr]
                    check(stack_is_the_layers, owners=having, name=name, where=f"bridge.{name}")
