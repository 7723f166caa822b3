"""Where HF's model has the things that TL's analyses name."""

from dataclasses import dataclass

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
        sites.append([(block, "input"), (mlp, "source") if mlp else None, (block, "output")])
    every = [site for three in sites for site in three if site]
    streams = dict(zip(every, streams_at(specimen.hf, specimen.x, specimen.kw, every), strict=True))
    return [
        Block(
            pre,
            mid,
            post,
            is_sequential=bool(mid) and not streams[mid][0].equal(streams[pre][0]),
            normed=tuple(site for site in (pre, mid, post) if site and streams[site][1]),
        )
        for pre, mid, post in sites
    ]


@once(per_mode=False)
def activations_in_hf(specimen: Specimen) -> Sites:
    """For each activation that TL offers a hook for, a site at which a patch of whole positions does the same."""
    paths, bridge, hooks = components(specimen), specimen.bridge, specimen.bridge.hook_dict
    cached = bridge.run_with_cache(specimen.text, names_filter=lambda name: name[-7:-1] == ".hook_")[1]
    sites: Sites = {"embed": {0: ((specimen.embeddings[0], "output"), 1)}}
    for n in range(len(bridge.blocks)):
        # What follows a sublayer's last projection, or resid_mid, treats each position on its own.
        candidates = {
            "resid_pre": ("hook_resid_pre", "input", [""]),
            "resid_mid": ("hook_resid_mid", "output", [""]),
            "resid_post": ("hook_resid_post", "output", [""]),
            "attn_out": ("hook_attn_out", "output", [".attn.o"]),
            "mlp_out": ("hook_mlp_out", "output", [".ln2_post", ".mlp.out", ".mlp"]),
            "norm": ("ln1.hook_in", "input", [".ln1"]),
            "z": ("attn.hook_z", "input", [".attn.o"]),
            "pattern": ("attn.hook_pattern", "softmax", [".attn"]),
            **{part: (f"attn.hook_{part}", "output", [f".attn.{part}"]) for part in "qkv"},
        }
        for activation, (hook, side, parts) in candidates.items():
            layers = sites.setdefault(activation, {})
            path = next((paths[f"blocks.{n}{part}"] for part in parts if f"blocks.{n}{part}" in paths), None)
            split = cached.cache_dict.get(f"blocks.{n}.{hook.replace('pattern', 'z')}")
            if path and f"blocks.{n}.{hook}" in hooks and (split is not None or not hook.startswith("attn.")):
                layers[n] = (path, side), 1 if split is None else split.shape[2]
    every = [site for layers in sites.values() for site, _ in layers.values()]
    calls = calls_at(specimen.eager_hf, specimen.text, {}, every)
    return {name: {n: at for n, at in layers.items() if len(calls[at[0]]) == 1} for name, layers in sites.items()}
