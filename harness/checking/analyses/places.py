"""Where HF's model has the things that TL's analyses name."""

from dataclasses import dataclass

from torch import Tensor

from harness.checking.analyses.in_hf import Site, calls_at, streams_at
from harness.checking.analyses.sweeps import Sites
from harness.models.anatomy import components
from harness.models.specimen import Specimen, once


@dataclass(frozen=True)
class Block:
    """A block's stream before it, as its MLP reads it, and after it."""

    pre: Site
    mid: Site | None
    post: Site
    is_sequential: bool  # Whether the MLP reads what attention wrote.
    normed: tuple[Site, ...]  # Those of the three that a norm reads.


def has_one_stack(specimen: Specimen) -> bool:
    return "blocks.0" in components(specimen) and not specimen.has_decoder


@once(per_mode=False)
def blocks_in_hf(specimen: Specimen) -> list[Block]:
    paths, sites = components(specimen), []
    for n in range(len(specimen.bridge.blocks)):
        block, mlp = paths[f"blocks.{n}"], paths.get(f"blocks.{n}.mlp") or paths.get(f"blocks.{n}.mlp.in")
        sites.append(((block, "input"), (mlp, "source") if mlp else None, (block, "output")))
    every = [site for three in sites for site in three if site]
    streams = dict(zip(every, streams_at(specimen.hf, specimen.x, specimen.kw, every), strict=True))
    return [
        Block(
            pre,
            mid,
            post,
            is_sequential=mid is not None and not streams[mid][0].equal(streams[pre][0]),
            normed=tuple(site for site in (pre, mid, post) if site and streams[site][1]),
        )
        for pre, mid, post in sites
    ]


# An activation's hook, its side in HF, and the parts of a block that may hold it, best first. What follows a
# sublayer's last projection, or resid_mid, treats each position on its own: a patch does the same further on.
_ACTIVATIONS = {
    "resid_pre": ("hook_resid_pre", "input", [""]),
    "resid_mid": ("hook_resid_mid", "output", [""]),
    "resid_post": ("hook_resid_post", "output", [""]),
    "attn_out": ("hook_attn_out", "output", [".attn.o"]),
    "mlp_out": ("hook_mlp_out", "output", [".ln2_post", ".mlp.out", ".mlp"]),
    "norm": ("ln1.hook_in", "input", [".ln1"]),
    "pattern": ("attn.hook_pattern", "softmax", [".attn"]),
    "z": ("attn.hook_z", "input", [".attn.o"]),
    **{part: (f"attn.hook_{part}", "output", [f".attn.{part}"]) for part in "qkv"},
}


@once(per_mode=False)
def activations_in_hf(specimen: Specimen) -> Sites:
    """Each activation that TL has a hook for and that HF computes once, with HF's number of heads."""
    paths, hooks, found = components(specimen), specimen.bridge.hook_dict, {}
    for n in range(len(specimen.bridge.blocks)):
        for activation, (hook, side, parts) in _ACTIVATIONS.items():
            path = next((paths[f"blocks.{n}{part}"] for part in parts if f"blocks.{n}{part}" in paths), None)
            if path and f"blocks.{n}.{hook}" in hooks:
                found[activation, n] = path, side
    calls = calls_at(specimen.eager_hf, specimen.text, {}, list(found.values()))
    values = {key: calls[site][0] for key, site in found.items() if len(calls[site]) == 1}
    sites: Sites = {activation: {} for activation in _ACTIVATIONS}
    for activation, n in values:
        if heads := _heads(activation, n, values, specimen.text.numel()):
            sites[activation][n] = found[activation, n], heads
    for n in sites["q"].keys() & sites["k"].keys():
        ((path, _), heads), shared = sites["q"][n], sites["k"][n][1]
        if (
            values["q", n].numel() * shared == 2 * values["k", n].numel() * heads
        ):  # A query, then a gate, for each head.
            sites["q"][n] = (path, "output before its gate"), heads
    # Some models norm their embeddings, and hook_embed is then what the first block gets.
    embed = (paths["blocks.0"], "input") if "embed_ln" in paths else (specimen.embeddings[0], "output")
    return sites | {"embed": {0: (embed, 1)}}


def _heads(activation: str, layer: int, values: dict[tuple[str, int], Tensor], tokens: int) -> int | None:
    """Read off HF's pattern. Keys and values have as many fewer heads as the values are narrower than z."""
    if activation not in ("pattern", "z", "q", "k", "v"):
        return 1 if values[activation, layer].ndim <= 3 else None  # Of several streams, TL may hook only one.
    pattern, z, v = (values.get((name, layer)) for name in ("pattern", "z", "v"))
    if pattern is None:
        return None
    heads = pattern[..., 0].numel() // tokens
    if activation in ("k", "v"):
        return None if z is None or v is None else heads * v.numel() // z.numel()
    return heads
