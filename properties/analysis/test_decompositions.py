import inspect
import statistics
from random import Random
from typing import Any

import torch
from transformer_lens.tools import analysis

from harness.checking.analyses import readouts, stacks, state_space
from harness.checking.analyses.in_hf import Site
from harness.checking.analyses.places import blocks_in_hf, has_one_stack
from harness.checking.analyses.stacks import Options
from harness.checking.call_options import is_plain
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.models.anatomy import components, stream_is_additive
from harness.models.specimen import Specimen

PARTS, STREAMS = "decompose_resid", "accumulated_resid"
HEADS, NEURONS, FULL = "stack_head_results", "stack_neuron_results", "get_full_resid_decomposition"
DRAWS = 3  # For each call in each mode.
SLOTS = ("mixer", "mamba", "ssm", "linear_attn")  # What TL may call a state-space mixer.


def draw_cut(random: Random, size: int) -> Any:
    """Each of TL's forms of slice."""
    index = random.randrange(size)
    return random.choice([None, index, index - size, (index, size), (0, size, 2), sorted({index, size - 1})])


def draw_options(specimen: Specimen, random: Random, call: str) -> Options:
    """The options that choose a call's rows."""
    blocks = blocks_in_hf(specimen)
    layer = random.choice([-1, len(blocks), *range(call in (HEADS, NEURONS), len(blocks))])
    options = {
        "layer": layer,
        "mlp_input": 0 <= layer < len(blocks) and bool(blocks[layer].mid) and random.random() < 0.6,
        "mode": random.choice(["all", "all", "attn", "mlp"]),
        "incl_embeds": random.random() < 0.7,
        "incl_mid": all(block.mid for block in blocks) and random.random() < 0.5,
        "incl_remainder": random.random() < 0.6,
        "expand_neurons": random.random() < 0.6,
        "neuron_slice": draw_cut(random, 4),
    }
    return accepted(specimen, call, options)


def accepted(specimen: Specimen, call: str, options: Options) -> Options:
    """Each call takes some of the options, and an older release fewer."""
    takes = inspect.signature(getattr(specimen.cache, call)).parameters
    return {name: value for name, value in options.items() if name in takes}


def target_of(specimen: Specimen, options: Options) -> tuple[Site, int, bool]:
    """The stream that the options ask about, the sublayers that come before it, and whether a norm reads it."""
    blocks, layer = blocks_in_hf(specimen), options["layer"]
    if layer in (-1, len(blocks)):
        return blocks[-1].post, 2 * len(blocks), blocks[-1].post in blocks[-1].normed
    block = blocks[layer]
    site = block.mid if options.get("mlp_input") and block.mid else block.pre
    return site, 2 * layer + (site == block.mid and block.is_sequential), site in block.normed


def streams_named(specimen: Specimen, options: Options) -> dict[str, Site]:
    """The labels that accumulated_resid promises for these options, and where HF has each stream."""
    blocks, depth, named = blocks_in_hf(specimen), target_of(specimen, options)[1], {}
    for n, block in enumerate(blocks[: depth // 2 + 1]):
        named[f"{n}_pre"] = block.pre
        if block.mid and block.is_sequential and (depth == 2 * n + 1 or (options["incl_mid"] and depth > 2 * n)):
            named[f"{n}_mid"] = block.mid
    return named | ({"final_post": blocks[-1].post} if depth == 2 * len(blocks) else {})


def check_sum(specimen: Specimen, check: Check, call: str, options: Options) -> None:
    site, depth, _ = target_of(specimen, options)
    blocks = blocks_in_hf(specimen)
    # HF may add image features between blocks. They belong to the next block's input, and not to a remainder.
    if call in (HEADS, NEURONS) and not options.get("mlp_input"):
        site = blocks[depth // 2 - 1].post
    elif site == blocks[-1].post and specimen.case.media and specimen.final_norm and specimen.norm_feeds_head:
        site = specimen.final_norm, "input"
    where = call + " with neurons" * options.get("expand_neurons", False)
    check(stacks.rows_sum_to_stream, call=call, options=options, site=site, where=where)


def commonest_first_axis(specimen: Specimen) -> int:
    """A vision tower or an expert has patches or tokens there, and not the batch."""
    return statistics.mode(len(value) for value in specimen.hooked.values() if torch.is_tensor(value) and value.ndim)


def check_drawn_call(specimen: Specimen, check: Check, random: Random, call: str, has_neurons: bool) -> None:
    options = draw_options(specimen, random, call)
    if call == FULL and not has_neurons:
        options["expand_neurons"] = False
    site, depth, is_normed = target_of(specimen, options)
    if call == STREAMS:
        held = check(stacks.accumulated_rows_are_hfs_streams, options=options, sites=streams_named(specimen, options))
    else:
        held = check(stacks.options_select_rows, call=call, options=options, depth=depth, where=call)
    if not held:
        return
    if call == FULL or options.get("incl_remainder") or (options.get("mode") == "all" and options["incl_embeds"]):
        check_sum(specimen, check, call, options)
    # For the last stream accumulated_resid runs the whole final norm, whose gain compatibility mode has moved.
    has_own_norm = call == STREAMS and site[1] == "output" and specimen.mode == "compat"
    batch, length = specimen.cache["resid_pre", 0].shape[:2]
    view = {
        "batch": random.choice([None, "only", draw_cut(random, batch)]),
        "pos_slice": draw_cut(random, length),
        "apply_ln": is_normed and not has_own_norm and random.random() < 0.6,
    }
    if call in (NEURONS, FULL):
        view["projection"] = random.choice([None, [], [3]])
    where = "rows" if not view["apply_ln"] else "apply_ln at an MLP" if site[1] == "source" else "apply_ln"
    if view["batch"] is not None:
        where += " of part of the batch" + ", which most hooks lack" * (commonest_first_axis(specimen) != batch)
    check(stacks.options_only_change_the_view, call=call, options=options, view=view, site=site, where=where)


def check_labels(specimen: Specimen, check: Check, random: Random, calls: list[str]) -> None:
    """Each row is the part that its label names."""
    paths, cached, depth = components(specimen), specimen.cache.cache_dict, len(blocks_in_hf(specimen))
    hooks = {f"{n}_{part}": f"blocks.{n}.hook_{part}" for n in range(depth) for part in ("attn_out", "mlp_out")}
    hooks |= {} if specimen.case.media else {"embed": "hook_embed", "pos_embed": "hook_pos_embed"}
    hooks = {label: hook for label, hook in hooks.items() if hook in cached}
    check(stacks.rows_are_their_hooks, call=PARTS, options={}, hooks=hooks, where=PARTS)
    if FULL in calls:
        check(stacks.rows_are_their_hooks, call=FULL, options={"expand_neurons": False}, hooks=hooks, where=FULL)
    # Compatibility mode moves the value biases, and with them a share of each head's result.
    units = [(NEURONS, "N", "mlp.out"), *[(HEADS, "H", "attn.o")] * (specimen.mode == "raw")]
    for call, letter, part in (unit for unit in units if unit[0] in calls):
        if layers := [n for n in range(depth) if f"blocks.{n}.{part}" in paths]:
            for asked in (call, FULL) if {NEURONS, FULL} <= {*calls} else (call,):
                n = random.choice(layers)
                named: Options = {"call": asked, "prefix": f"L{n}{letter}", "projection": paths[f"blocks.{n}.{part}"]}
                check(stacks.rows_are_hfs_units, **named, where=f"{asked} {part}")


def check_neurons(specimen: Specimen, check: Check, random: Random) -> None:
    length = specimen.cache["resid_pre", 0].shape[1]
    for n, block in enumerate(specimen.bridge.blocks):
        if "mlp" in block._modules:
            if "ln2_post" not in block._modules:  # After a norm the bias differs by position; the full sum covers it.
                check(stacks.neurons_sum_to_mlp_out, layer=n)
            cuts = {"neurons": draw_cut(random, 4), "pos": draw_cut(random, length)}
            if n == 0 or not specimen.is_large:
                check(stacks.neuron_results_are_the_stack, layer=n, outputs=random.choice([None, [], [3]]), **cuts)


def check_stacks(specimen: Specimen, check: Check) -> None:
    random, blocks = specimen.random(f"stacks {specimen.mode}"), blocks_in_hf(specimen)
    # A call that TL declines, or that crashes, is tried only once.
    whole: Options = {"options": {"layer": -1}, "depth": 2 * len(blocks)}
    units = [HEADS] if specimen.is_large else [HEADS, NEURONS]
    units = [call for call in units if check(stacks.options_select_rows, call=call, where=call, **whole)]
    if specimen.is_large:
        check.note("the model is too large to stack all neurons, so they are summed layer by layer")
        check_neurons(specimen, check, random)
    calls = [PARTS, STREAMS, *units, *[FULL] * (HEADS in units)]
    if FULL in calls:
        for expand in {False, NEURONS in calls}:
            check_sum(specimen, check, FULL, {"layer": -1, "expand_neurons": expand})
    if NEURONS in calls:
        check_neurons(specimen, check, random)
    check_labels(specimen, check, random, calls)
    for call in calls * (1 if specimen.is_large else DRAWS):
        check_drawn_call(specimen, check, random, call, NEURONS in calls)
    hooks = [f"blocks.{n}.hook_resid_post" for n in range(len(blocks))]
    check(stacks.activations_are_stacked, layer=random.choice([-1, 1, len(blocks)]), hooks=hooks, exact=True)
    batch, length = specimen.cache["resid_pre", 0].shape[:2]
    if "ln_final.hook_scale" in specimen.cache.cache_dict:
        for call, tokens in [("apply_ln_to_stack", []), *[("logit_attrs", [9, 12])] * specimen.norm_feeds_head]:
            cuts = {"batch": draw_cut(random, batch), "pos": draw_cut(random, length)}
            check(stacks.slices_cut_the_result, call=call, tokens=tokens, **cuts, where=call)


def draw_readout(random: Random, length: int = 0) -> Options:
    selectors: list[Options] = [{}, {"top_k": 3}, {"vocab": [12, 9]}, {"targets": [12, 9]}]
    selectors += [{"targets": 8 + torch.arange(length) % 8}] if length else []  # One for each position.
    kind = random.choice(["logits", "log_probs", "probs"])
    return random.choice(selectors) | {"return_type": kind, "chunk_size": random.choice([4, 64])}


def check_readouts(specimen: Specimen, check: Check) -> None:
    random, (batch, length) = specimen.random("readouts"), specimen.cache["resid_pre", 0].shape[:2]
    if not check.holds(readouts.last_entry_reads_hfs_stream, site=blocks_in_hf(specimen)[-1].post):
        check.note("logit_lens does not give this model's output, which the property logit_lens judges")
        return
    for apply_ln in (True, False):
        check(readouts.readout_describes_itself, apply_ln=apply_ln)
    if is_plain(specimen.case):
        labels = list(streams_named(specimen, {"layer": -1, "incl_mid": False}))
        for row in (None, batch - 1):
            check(readouts.lens_result_describes_itself, labels=labels, row=row)
    for _ in range(DRAWS):
        check(readouts.readout_is_hfs, options=draw_readout(random, length))
        options = {"incl_mid": all(block.is_sequential for block in blocks_in_hf(specimen)) and random.random() < 0.5}
        sites = list(streams_named(specimen, {"layer": -1, **options}).values())
        cuts = {"positions": draw_cut(random, length), "batch_slice": draw_cut(random, batch)}
        chosen = {"layers": random.choice([None, [-1, 0], [1]])} | cuts | draw_readout(random)
        rerun = not specimen.kw and random.random() < 0.5
        check(readouts.lens_reads_hfs_streams, sites=sites, options=options | chosen, rerun=rerun)


def check_state_space(specimen: Specimen, check: Check) -> None:
    random, paths = specimen.random(f"mixers {specimen.mode}"), components(specimen)
    slots = [(n, paths.get(f"blocks.{n}.{slot}")) for n in range(len(specimen.bridge.blocks)) for slot in SLOTS]
    mixers = {n: path for n, path in slots if path and hasattr(specimen.hf.get_submodule(path), "A_log")}
    if not mixers:
        return
    if not check(state_space.mixers_are_listed, layers=list(mixers)):
        return
    layer, path = random.choice(list(mixers.items()))
    for eager_scan in (False, True):
        given: Options = {
            "layer": layer,
            "eager_scan": eager_scan,
            "where": "eager scan" if eager_scan else "HF's scan",
        }
        held = check(state_space.state_is_hfs, step=random.randrange(specimen.text.shape[1]), **given)
        if held and not eager_scan:
            check(state_space.stacks_only_if_every_block_mixes, every=len(mixers) == len(specimen.bridge.blocks))
        # TL calls the effective attention of a gated delta net, which has no skip D, a heuristic.
        has_skip = hasattr(specimen.hf.get_submodule(path), "D")
        if held and has_skip and check(state_space.attention_gives_scan_output, path=path, **given):
            check(state_space.forms_of_attention_agree, path=path, **given)


@claim(needs=["compat_invariance", "residual_sum"], cases="few")
def test_decompositions(specimen: Specimen, check: Check) -> None:
    """Neuron results, the full decomposition, accumulated streams and biases add up, with each option, and each
    row is the part that its label names. State-space reconstructions give the mixer's state and output."""
    if not has_one_stack(specimen):
        check.skip("the model has no single stack of blocks")
    if not stream_is_additive(specimen):
        check.skip("HF's stream is not a plain sum: its blocks normalise, scale, mix or repeat it")
    check.require_cache()
    check_stacks(specimen, check)
    check_state_space(specimen, check)
    if specimen.mode == "raw" and specimen.norm_feeds_head and specimen.embeddings and hasattr(analysis, "logit_lens"):
        check_readouts(specimen, check)
