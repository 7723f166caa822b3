from random import Random
from typing import Any

from harness.checking.analyses import weight_circuits as circuits
from harness.checking.analyses.weight_circuits import Layer, Layers
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.heads import heads_in_pattern
from harness.checking.structure.layout import LENGTH
from harness.checking.structure.promises import named_blocks
from harness.models.anatomy import blocks, components
from harness.models.specimen import Specimen


def module_for(specimen: Specimen, name: str) -> tuple[str, str]:
    path = components(specimen).get(name)
    return ("hf", path) if path and specimen.mode == "raw" else ("bridge", name)


def heads_in_hf(specimen: Specimen, block: str) -> int | None:
    """For a kernel that shows no pattern. cfg has one count, though layers may differ."""
    theirs = dict(named_blocks(specimen)).get(block)
    keys = theirs.attentions[0].keys if theirs and theirs.attentions else None
    return len(keys) if keys is not None and keys.shape[1] == LENGTH else None


def describe(specimen: Specimen, block: str) -> Layer:
    """The projections that the block runs, its number of heads, and the norm that feeds its MLP."""
    cached = specimen.cache.cache_dict
    attn = f"{block}.self_attn" if f"{block}.self_attn.hook_in" in cached else f"{block}.attn"
    groups = [{part: f"{attn}.{part.lower()}" for part in "QKVO"}, {p: f"{block}.mlp.{p}" for p in ("in", "out")}]
    names = {
        p: n for group in groups for p, n in group.items() if all(f"{n}.hook_in" in cached for n in group.values())
    }
    if "in" in names and f"{block}.mlp.gate.hook_in" in cached:
        names["gate"] = f"{block}.mlp.gate"
    normed, read = cached.get(f"{block}.ln2.hook_out"), cached.get(f"{block}.mlp.in.hook_in")
    feeds_mlp = normed is not None and read is not None and normed.flatten().equal(read.flatten())
    return {
        "paths": {part: module_for(specimen, name) for part, name in names.items()},
        "heads": heads_in_pattern(cached, attn) or heads_in_hf(specimen, block) or specimen.bridge.cfg.n_heads,
        "norm": module_for(specimen, f"{block}.ln2") if feeds_mlp else None,
    }


def check_stacked_circuits(specimen: Specimen, check: Check, random: Random, layers: Layers) -> None:
    layers = {n: layer | {"paths": {part: layer["paths"][part] for part in "QKVO"}} for n, layer in layers.items()}
    each = [check.run(circuits.layer_weights, layer=layer) for layer in layers.values()]
    shapes = {tuple(weights[f"W_{part}"].shape for part in "QKVO") for weights in each}
    if len(shapes) > 1 or len(layers) < len(specimen.bridge.blocks_with("attn")):
        check.note("the heads differ from layer to layer, or borrow another layer's keys, so they do not stack")
        return
    held = [check(circuits.circuit_is_hfs, layers=layers, name=name, where=name) for name in ("QK", "OV")]
    if not all(held):
        return
    if specimen.mode == "compat":  # The rest reads the same accessors in both modes.
        return
    if specimen.is_large:
        check.note("the model is too large to multiply the circuits of every pair of heads")
        return
    check(
        circuits.factored_algebra_is_dense, layers=layers, name=random.choice(["QK", "OV"]), row=random.choice([1, -1])
    )
    if not specimen.has_decoder:
        for mode in "QKV":
            check(circuits.composition_is_hfs, layers=layers, mode=mode, where=mode)
        # Heads about as wide as the stream all span it, and only by rounding differ.
        if all(2 * each[0][name].shape[2] <= each[0][name].shape[1] for name in ("W_Q", "W_V")):
            role, order = random.choice("QKV"), random.choice(["forward", "all"])
            check(circuits.affinity_is_hfs, layers=layers, role=role, order=order)


def check_params_and_vectors(specimen: Specimen, check: Check, random: Random, layers: Layers) -> None:
    for parts, sublayer, kinds in (("QKVO", "attn", ["OV"]), (("in", "gate", "out"), "mlp", ["w_in", "w_out"])):
        if not (having := [n for n, layer in layers.items() if parts[0] in layer["paths"]]):
            continue
        number = random.choice(having)
        layer = layers[number]
        names = [f"{kind}_{part}" for part in parts for kind in "Wb" if part in layer["paths"]]
        held = check(circuits.block_params_are_hfs, layer=layer, number=number, names=names, where=sublayer)
        is_asked = specimen.norm_feeds_head and not (specimen.is_large and specimen.mode == "compat")
        for kind in kinds if held and is_asked else ():
            drawn: dict[str, Any] = {
                "head_index": random.randrange(layer["heads"]) if kind == "OV" else None,
                "count": 4,
            }
            check(circuits.singular_vectors_are_hfs, layer=layer, number=number, kind=kind, where=kind, **drawn)


def check_stored_weights(specimen: Specimen, check: Check) -> None:
    paths, theirs = components(specimen), dict(specimen.hf.named_parameters(remove_duplicate=False))
    norms = ["ln_final", *(f"{block}.{norm}" for block in blocks(specimen) for norm in ("ln1", "ln2"))]
    stored = {f"{n}.{w[0]}": f"{paths.get(n)}.{w}" for n in norms for w in ("weight", "bias")}
    stored |= {"unembed.W_U": f"{specimen.head}.weight", "unembed.b_U": f"{specimen.head}.bias"}
    if specimen.embeddings and not specimen.x.is_floating_point():
        stored["embed.W_E"] = f"{specimen.embeddings[0]}.weight"
    if stored := {key: name for key, name in stored.items() if name in theirs}:
        check(circuits.stored_params_are_hfs, stored=stored, exact=True)
    if f"{paths.get('pos_embed')}.weight" in theirs and not specimen.x.is_floating_point():
        check(circuits.position_table_is_hfs, path=paths["pos_embed"], exact=True)


@claim(cases="few")
def test_circuits(specimen: Specimen, check: Check) -> None:
    """QK, OV, composition scores, get_params and SVDInterpreter agree with HF's weights, with grouped heads too."""
    check.require_cache()
    random = specimen.random(f"circuits {specimen.mode}")
    layers = {n: describe(specimen, block) for n, block in enumerate(blocks(specimen))}
    if attending := {n: layer for n, layer in layers.items() if "O" in layer["paths"]}:
        check_stacked_circuits(specimen, check, random, attending)
    else:
        check.note("no block has plain query, key, value and output projections")
    if "blocks.0" in blocks(specimen):
        check_params_and_vectors(specimen, check, random, layers)
        if specimen.mode == "raw":
            check_stored_weights(specimen, check)
