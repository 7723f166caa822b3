import inspect
import itertools
import math
from random import Random
from typing import Any

import torch
from transformer_lens import patching
from transformer_lens.tools import analysis

from harness.checking.analyses import attribution, interchange, jacobian, sweeps
from harness.checking.analyses.places import activations_in_hf, has_one_stack
from harness.checking.analyses.sweeps import Cell, Sites
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.models.specimen import Specimen

Arguments = dict[str, Any]

HEAD_PARTS = ["z", "q", "k", "v", "pattern"]
# Each sweep's activations and axes, as its documentation gives them.
SWEEPS = {
    **{part: ([part], ["layer", "pos"]) for part in ("resid_pre", "resid_mid", "attn_out", "mlp_out")},
    **{f"attn_head_{p.replace('z', 'out')}_all_pos": ([p], ["layer", "head"]) for p in HEAD_PARTS},
    **{f"attn_head_{p.replace('z', 'out')}_by_pos": ([p], ["layer", "pos", "head"]) for p in HEAD_PARTS[:-1]},
    "attn_head_pattern_by_pos": (["pattern"], ["layer", "head", "pos"]),
    "attn_head_pattern_dest_src_pos": (["pattern"], ["layer", "head", "pos", "src"]),
    "block_every": (["resid_pre", "attn_out", "mlp_out"], ["layer", "pos"]),
    "attn_head_all_pos_every": (HEAD_PARTS, ["layer", "head"]),
    "attn_head_by_pos_every": (HEAD_PARTS, ["layer", "pos", "head"]),
}
MOST_PASSES = 80  # For one sweep: the largest, on two blocks of four heads.
HAS_RESULTS = hasattr(patching, "PatchingResult")


def draw_prompts(random: Random, batch: int, length: int) -> Arguments:
    """A clean and a corrupt batch that differ in every token. Give two different sizes, or axes can be mistaken."""
    pairs = torch.tensor([[random.sample(range(8, 16), 2) for _ in range(length)] for _ in range(batch)])
    return {"clean": pairs[..., 0], "corrupt": pairs[..., 1]}


def only(sites: Sites, *activations: str) -> Sites:
    """A reproducer spells out what its probe is given."""
    return {activation: sites[activation] for activation in activations}


def in_every_block(sites: Sites, *activations: str) -> bool:
    """Whether all blocks have these activations, in the same number of heads."""
    same_heads = all(len({heads for _, heads in sites[name].values()}) == 1 for name in activations)
    return same_heads and all(sites[name].keys() == sites["resid_pre"].keys() for name in activations)


def draw_cell(random: Random, sites: Sites, activation: str, axes: list[str]) -> Cell:
    layer, (_, heads) = random.choice(list(sites[activation].items()))
    # The first position attends only to itself, so its query and pattern cannot matter.
    at = {"layer": layer, "head": random.randrange(heads), "pos": (pos := random.randint(1, 2))}
    return activation, {axis: at.get(axis, random.randint(0, pos)) for axis in axes}


def check_cells(specimen: Specimen, check: Check, random: Random, sites: Sites) -> set[str]:
    """One cell of every named sweep. Returns the activations that TL patched as HF does."""
    # With autograd on TL patches a copy and returns it; with it off, the tensor itself.
    given: Arguments = draw_prompts(random, 2, 3) | {"autograd": specimen.mode == "raw"}
    named = {name: (parts[0], axes) for name, (parts, axes) in SWEEPS.items() if len(parts) == 1 and sites[parts[0]]}
    if specimen.mode == "compat":  # Folding the value biases relies on each row of the pattern summing to one.
        named.pop("attn_head_pattern_dest_src_pos", None)
    cells = {f"get_act_patch_{name}": draw_cell(random, sites, *sweep) for name, sweep in named.items()}
    if specimen.mode == "compat":  # The sweeps are the same code in both modes, so one for each activation will do.
        cells = dict({cell[0]: (name, cell) for name, cell in cells.items()}.values())
    activations = list(dict.fromkeys(activation for activation, _ in cells.values()))
    # The attention's own activations are tried together first, to share passes.
    heads = {name: cell for name, cell in cells.items() if cell[0] in HEAD_PARTS}
    all_hold = heads and check.holds(sweeps.chosen_cells_are_hfs, sites=sites, cells=heads, **given)
    sound = {activation for activation in activations if all_hold and activation in HEAD_PARTS}
    for activation in (activation for activation in activations if activation not in sound):
        own = {name: cell for name, cell in cells.items() if cell[0] == activation}
        if check(sweeps.chosen_cells_are_hfs, sites=only(sites, activation), cells=own, where=activation, **given):
            sound.add(activation)
    return sound


def passes_of(sites: Sites, parts: list[str], axes: list[str]) -> int:
    """How many forward passes a sweep over two positions takes."""
    return sum(math.prod(sweeps.axis_sizes(sites, part, axes, 2)) for part in parts)


def every_cell_holds(check: Check, sites: Sites, activation: str, axes: list[str], prompts: Arguments) -> bool:
    """The one cell that check_cells drew may have hidden a fault of this activation."""
    name = next(name for name, (parts, own) in SWEEPS.items() if parts == [activation] and {*own} == {*axes})
    places = itertools.product(*map(range, sweeps.axis_sizes(sites, activation, axes, prompts["clean"].shape[1])))
    cells = ({f"get_act_patch_{name}": (activation, dict(zip(axes, at, strict=True)))} for at in places)
    given: Arguments = prompts | {"sites": only(sites, activation), "autograd": False, "where": activation}
    return all(check(sweeps.chosen_cells_are_hfs, cells=cell, **given) for cell in cells)


def check_whole_sweeps(check: Check, random: Random, sites: Sites, sound: set[str]) -> None:
    """An activation that turns out to be at fault is taken out of `sound`."""
    possible = [name for name, (parts, _) in SWEEPS.items() if {*parts} <= sound and in_every_block(sites, *parts)]
    possible = [name for name in possible if passes_of(sites, *SWEEPS[name]) <= MOST_PASSES]
    forms: list[Arguments] = [{}, {"reduce": "mean"}, {"reduce": "none"}]
    for is_stack in (False, True):
        if names := [name for name in possible if name.endswith("every") == is_stack]:
            name = random.choice(names)
            parts, axes = SWEEPS[name]
            options = random.choice(forms) | random.choice([{}, {"baseline": True}]) if HAS_RESULTS else {}
            sweep: Arguments = {"name": f"get_act_patch_{name}", "parts": parts, "axes": axes, "options": options}
            prompts = draw_prompts(random, 3, 2)
            sweep |= prompts | {"sites": only(sites, *parts)}
            if not check.holds(sweeps.whole_sweep_is_hfs, **sweep):
                sound -= {part for part in parts if not every_cell_holds(check, sites, part, axes, prompts)}
                if {*parts} <= sound:
                    check(sweeps.whole_sweep_is_hfs, where=name, **sweep)
    if HAS_RESULTS and "resid_pre" in possible and "resid_pre" in sound:
        check(sweeps.statistics_follow_from_hfs_scores, sites=only(sites, "resid_pre"), **draw_prompts(random, 2, 3))


def check_direct_paths(check: Check, random: Random, sites: Sites) -> None:
    into, depth = random.choice("qkv"), len(sites["resid_pre"])
    if hasattr(patching, "get_act_patch_direct_path") and depth > 1 and in_every_block(sites, "z", "norm", into):
        source = depth - 2, random.randrange(sites["z"][0][1])
        path: Arguments = {
            "source": source,
            "into": into,
            "every": random.random() < 0.3 and depth * sites["z"][0][1] <= 8,
        }
        check(sweeps.direct_paths_are_hfs, sites=only(sites, "z", "norm", into), **path, **draw_prompts(random, 2, 3))


def check_attribution(specimen: Specimen, check: Check, random: Random, sites: Sites) -> None:
    if not in_every_block(sites, "z", "mlp_out"):
        check.note("attribution patching needs heads and an MLP in every block")
        return
    nodes: Arguments = {"sites": only(sites, "embed", "z", "mlp_out"), **draw_prompts(random, 2, 3)}
    if not check(attribution.node_scores_are_first_order, granularity="node", where="nodes", **nodes):
        return
    if not hasattr(analysis, "faithfulness"):  # Edges came with it.
        return
    if specimen.is_large:
        check.note("the model is too large to score every edge")
        return
    if not check(attribution.node_scores_are_first_order, granularity="edge", where="edges", **nodes):
        return
    pair = draw_prompts(random, 1, 2)
    if in_every_block(sites, "norm", *"qkv"):
        head: Arguments = draw_cell(random, sites, "z", ["layer", "head"])[1]
        check(attribution.edges_into_head_are_first_order, sites=only(sites, "norm", *"qkv"), **head, **pair)
    given: Arguments = {"sites": only(sites, "resid_post", "z", "mlp_out", *"qkv"), **pair}
    if check(attribution.faithfulness_is_hfs_ablation, without=[], means=None, where="complete circuit", **given):
        writers = [draw_cell(random, sites, "z", ["layer", "head"]), draw_cell(random, sites, "mlp_out", ["layer"])]
        without = [(activation, at | {"pos": random.randrange(2)}) for activation, at in writers]
        means = random.choice([None, torch.tensor([[5, 6], [7, 4]])])
        check(attribution.faithfulness_is_hfs_ablation, without=without, means=means, where="part circuit", **given)


def check_interchange(check: Check, random: Random, sites: Sites) -> None:
    layer, (site, _) = random.choice(list(sites["resid_post"].items()))
    given: Arguments = dict(
        zip(("base", "source"), draw_prompts(random, 3, 4).values(), strict=True), layer=layer, site=site
    )
    forms = ["one", "aligned", "mean"] if hasattr(analysis, "PAD_POSITION") else ["one"]
    for probe, form in [*((interchange.interchange_is_hfs, f) for f in forms), (interchange.das_loss_is_hfs, None)]:
        form = form or random.choice(forms)
        widths = {"one": ([1] * 3, [1] * 3), "aligned": ([2, 1, 2], [2, 1, 2]), "mean": ([2, 1, 2], [1, 3, 2])}[form]
        options: Arguments = {
            "form": form,
            "spans": tuple([random.sample(range(3), width) for width in side] for side in widths),
            "strength": random.choice([1.0, 0.6]),
            "placebo": random.random() < 0.4,
            "batch_size": random.choice([2, 256]),
        }
        if form == "one":  # Only this form may count from the end.
            options["spans"][0][0][0] -= 4
        check(probe, options=options, **given)
    check(interchange.bases_span_their_directions, neurons=random.sample(range(8), 3))


def check_jacobian_lens(specimen: Specimen, check: Check, random: Random, sites: Sites) -> None:
    outputs, tokens = [site for site, _ in sites["resid_post"].values()], draw_prompts(random, 1, 3)["clean"]
    given: Arguments = {"outputs": outputs, "layer": random.randrange(len(outputs) - 1)}
    cuts = [None, [-1], [2, 0]]
    kinds = random.sample(["steering", "ablation", "swap"], 3)
    if not all(
        check(jacobian.lens_edit_is_hfs, tokens=tokens, kind=kind, positions=random.choice(cuts), where=kind, **given)
        for kind in kinds
    ):
        return
    options: Arguments = {"positions": random.choice(cuts), "use_jacobian": random.random() < 0.7}
    if "exclude_token_ids" in inspect.signature(analysis.JacobianLens.readout).parameters:
        options["exclude_token_ids"] = random.sample(range(16), random.choice([0, 8]))
    check(jacobian.lens_readout_is_hfs, tokens=tokens, options=options, **given)
    check(jacobian.sparse_parts_add_up, tokens=tokens, mode=random.choice(["substitute", "swap"]), **given)
    if specimen.case.loader == "boot":  # Only then is there a tokenizer.
        fitting = {"dim_batch": random.choice([12, 64]), "max_seq_len": 5, "skip_first_positions": random.randrange(2)}
        check(jacobian.fitted_lens_is_hfs_jacobian, prompts=["abcd", "hgfedc", "cafe"], options=fitting, **given)


@claim(cases="few")
def test_patching(specimen: Specimen, check: Check) -> None:
    """Each patching sweep, interchange and edit by the Jacobian lens equals the same patches made in HF. Attribution
    patching equals its first-order formula on HF's gradients, and a complete circuit is fully faithful."""
    if not (has_one_stack(specimen) and specimen.head and specimen.embeddings) or specimen.x.is_floating_point():
        check.skip("the model is not one stack of blocks from tokens to logits")
    sites, random = activations_in_hf(specimen), specimen.random(f"patching {specimen.mode}")
    if specimen.case.attention != "eager":  # HF's other kernels never form the pattern.
        sites = sites | {"pattern": {}}
    sound = check_cells(specimen, check, random, sites)
    if specimen.mode == "compat":  # The rest is the same code in both modes, or refuses this one.
        return
    check_whole_sweeps(check, specimen.random("sweeps"), sites, sound)
    if sound >= {"z", "attn_out"}:
        check_direct_paths(check, specimen.random("paths"), sites)
        check_attribution(specimen, check, specimen.random("attribution"), sites)
    if "resid_pre" in sound and in_every_block(sites, "resid_post"):
        if hasattr(analysis, "SubspaceInterchange"):
            check_interchange(check, specimen.random("interchange"), sites)
        if len(sites["resid_post"]) > 1:
            check_jacobian_lens(specimen, check, specimen.random("lens"), sites)
