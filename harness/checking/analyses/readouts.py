"""Probes of logit_lens and logit_readout under their options."""

import functools
from typing import Any

import torch
from torch import Tensor

from harness.checking.analyses.in_hf import Site, edited_output, side_by_side, streams_at
from harness.checking.analyses.stacks import Options, as_index
from harness.models.standalone import wave


def read_out_by_hf(hf: Any, final_norm: str, vectors: Tensor) -> Tensor:
    """HF's logits if these [..., position, d_model] vectors reach its final norm."""
    rows = vectors.flatten(0, -3)
    logits = edited_output(hf, torch.full(rows.shape[:2], 9), {}, [((final_norm, "input"), lambda _: rows)])
    return logits.reshape(*vectors.shape[:-1], -1)


def readout_against(readout: Any, logits: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """A readout's values, entropy and ranks, and what they should be for these logits."""
    log_probs = logits.log_softmax(-1)
    values = {"logits": logits, "log_probs": log_probs, "probs": log_probs.exp()}[options.get("return_type", "logits")]
    pairs = [(readout.entropy, -(log_probs.exp() * log_probs).sum(-1))]
    if "top_k" in options:
        best = values.topk(options["top_k"]).values
        pairs += [(readout.values, best), (values.gather(-1, readout.top_ids), best)]
    elif "targets" in options:
        targets = options["targets"]
        ids = (targets[..., None] if torch.is_tensor(targets) else torch.tensor(targets)).expand(*logits.shape[:-1], -1)
        lead = logits[..., None, :] - logits.gather(-1, ids)[..., None]
        margin = 1e-4 * logits.abs().max()  # Rounding may order two tokens this close either way.
        ranks = readout.target_ranks.clamp((lead > margin).sum(-1), (lead > -margin).sum(-1) - 1)
        pairs += [(readout.values, values.gather(-1, ids)), (readout.target_ranks / 32, ranks / 32)]
    else:
        pairs.append((readout.values, values[..., options.get("vocab", slice(None))]))
    return side_by_side(pairs)


def lens_reads_hfs_streams(
    cache: Any, hf: Any, x: Tensor, kw: Options, final_norm: str, sites: list[Site], options: Options, rerun: bool
) -> tuple[Tensor, Tensor]:
    """Each entry of logit_lens is what HF's final norm and head make of HF's stream there, under every option."""
    from transformer_lens.tools.analysis import logit_lens

    streams = torch.stack([stream for stream, _ in streams_at(hf, x, kw, sites)])
    logits = read_out_by_hf(hf, final_norm, streams)[as_index(options.get("layers"))]
    logits = logits[:, :, as_index(options.get("positions", -1))][:, as_index(options.get("batch_slice"))]
    result = logit_lens(cache.model, x, **options) if rerun else cache.logit_lens(**options)
    return readout_against(result.readout, logits, options)


def last_entry_reads_hfs_stream(
    cache: Any, hf: Any, x: Tensor, kw: Options, final_norm: str, site: Site
) -> tuple[Tensor, Tensor]:
    """Only the logits, which is as much as the property logit_lens judges."""
    ((stream, _),) = streams_at(hf, x, kw, [site])
    return cache.logit_lens(layers=[-1], positions=None).readout.values, read_out_by_hf(hf, final_norm, stream[None])


def readout_is_hfs(bridge: Any, hf: Any, final_norm: str, hf_resid: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """logit_readout of any vectors is what HF's final norm and head make of them."""
    from transformer_lens.tools.analysis import logit_readout

    vectors = wave(hf_resid.shape).to(hf_resid)
    return readout_against(logit_readout(bridge, vectors, **options), read_out_by_hf(hf, final_norm, vectors), options)


def readout_describes_itself(bridge: Any, hf_resid: Tensor, apply_ln: bool) -> tuple[Tensor, Tensor]:
    """A readout's fields say which tokens it holds and what was applied."""
    from transformer_lens.tools.analysis import logit_readout

    readout = logit_readout(bridge, hf_resid, targets=[12, 9], return_type="probs", apply_ln=apply_ln)
    said = [readout.selected_ids.tolist(), readout.return_type, readout.per_row_targets]
    said += [readout.applied_ln, readout.applied_output_transform]
    true = [[12, 9], "probs", False, apply_ln, True]
    return torch.tensor([ours == right for ours, right in zip(said, true, strict=True)]).float(), torch.ones(len(true))


def lens_result_describes_itself(cache: Any, labels: list[str], row: int | None) -> tuple[Tensor, Tensor]:
    """A lens result's labels, axes, ranks and table are those of its values, and a `lens` is given each stream."""
    options = {"layers": [-1, 0], "positions": None, "batch_slice": row, "targets": [12, 9]}
    result, raw = cache.logit_lens(**options), cache.logit_lens(**options, apply_ln=False)
    scaled = cache.logit_lens(**options, apply_ln=False, lens=lambda stream, layer: stream * (layer + 1))
    streams = cache.accumulated_resid()[[-1, 0]][:, as_index(row)]
    table = result.to_dataframe().query(f"token_index == 9 and layer == {labels[0]!r}")
    said = [result.labels, result.has_batch_dim, result.readout.applied_ln, raw.readout.applied_ln]
    true = [[labels[-1], labels[0]], row is None, True, False]
    read = functools.partial(unnormed_logits, cache.model)
    return side_by_side(
        [
            ([ours == right for ours, right in zip(said, true, strict=True)], [True] * len(true)),
            (result.rank_trajectory(9) / 32, result.readout.target_ranks[..., 1] / 32),
            (table["logit"].tolist(), result.values[1, ..., 1].flatten()),
            (raw.values, read(streams)),
            (scaled.values, torch.stack([read(streams[0] * len(labels)), read(streams[1])])),
        ]
    )


def unnormed_logits(bridge: Any, streams: Tensor) -> Tensor:
    """Of tokens 12 and 9. The properties logit_scale and residual_directions vouch for the parts."""
    return bridge.adapter.apply_output_logits_transform(streams @ bridge.W_U + bridge.b_U)[..., [12, 9]]
