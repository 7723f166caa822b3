"""For each field of TL's cfg, the values that are true of HF's model.

Layers can differ, so each answer is a list. It is empty where the model has no such part.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from harness.checking.structure.layout import LENGTH, Attention, Layout, Neurons, count_experts, layout_of
from harness.checking.structure.norms import measure
from harness.checking.structure.recording import Call, Step
from harness.core.case import flatten
from harness.models.specimen import Specimen, once
from harness.models.tolerance import agree, agree_easily
from harness.space.fields import EXPERTS

Facts = dict[str, list[Any]]


@once(per_mode=False)
def facts_of(specimen: Specimen) -> Facts:
    layout = layout_of(specimen)
    facts = _norms(layout) | _mlps(layout) | _positions(layout) | _masks(layout) | _caps(layout) | _experts(layout)
    return {name: list(dict.fromkeys(values)) for name, values in facts.items() if values}


def _norms(layout: Layout) -> Facts:
    last = {block.path.rpartition(".")[0]: block.call.output for block in layout.blocks}.values()
    inside = {call.path for block in layout.blocks for call in block.call.calls}
    norms = {call.path: measure(call) for call in layout.stream_norms}
    inner = [norm for path, norm in norms.items() if path in inside]
    final = [
        norms[call.path]
        for call in layout.stream_norms
        if call.path not in inside and any(layout.recording.flows(end, call.input) for end in last)
    ]
    unnormed = [None] * (bool(final) and not inner)
    inner = inner or final  # Blocks that normalise only what they write leave just the last norm on the stream.
    kinds = [name for norm in inner for name in (("LN", "LNPre") if norm.centres else ("RMS", "RMSPre"))]
    return {
        "eps": [norm.eps for norm in inner + final],
        "normalization_type": [*kinds, *unnormed],
        # TL reads this flag as "RMS even if the other norms are not".
        "final_rms": [not norm.centres for norm in final] + [False] * bool(final and "RMS" in kinds),
        "rmsnorm_uses_offset": [n.adds_one for n in inner + final if n.adds_one is not None and not n.centres],
    }


def _mlps(layout: Layout) -> Facts:
    neurons = [found for block in layout.blocks for found in block.neurons]
    has_mlp = bool(neurons) or any(block.expert_banks for block in layout.blocks)
    return {
        "act_fn": [name for found in neurons for name in _activation_names(found)],
        "gated_mlp": [found.gated for found in neurons],
        "attn_only": [False] * has_mlp,
        "parallel_attn_mlp": [block.is_parallel for block in layout.blocks if block.is_parallel is not None],
    }


def _curve(function: nn.Module) -> Tensor:
    """Large values, which show a clamp, are scaled down so as not to drown the gap between the kinds of GELU."""
    points = torch.cat([torch.linspace(-3, 1, 17), torch.tensor([12.0])])
    return function(points.clone()) / points.clamp(min=1)


@cache
def _curves() -> dict[str, Tensor]:
    """HF's activations that have no weights, by the names that TL shares."""
    functions = {name: ACT2FN[name] for name in ACT2FN}
    return {name: _curve(function) for name, function in functions.items() if not list(function.parameters())}


def _activation_names(neurons: Neurons) -> list[str]:
    if neurons.function is None:
        return [name for name in _curves() if agree_easily(ACT2FN[name](neurons.input), neurons.output)]
    if list(neurons.function.parameters()):
        return [name for name, kind in ACT2FN.items() if kind is type(neurons.function)]
    curve = _curve(neurons.function)
    return [name for name, known in _curves().items() if agree(curve, known)]


def _varies(by_position: Tensor) -> bool:
    return not agree(by_position, by_position[:1].expand_as(by_position))


def rotates(attention: Attention) -> bool:
    return attention.keys is not None and _varies(attention.keys.transpose(0, 1))


def _self_attentions(layout: Layout) -> Iterator[Attention]:
    return (block.attentions[0] for block in layout.blocks if block.attentions)


def _config_values(layout: Layout, pattern: str) -> list[Any]:
    """The fields of HF's config for the text model whose last name matches."""
    config: Any = getattr(layout.model, "config", None)
    fields = vars(layout.model.cfg) if config is None else flatten(config.get_text_config().to_dict())
    values = [value for name, value in fields.items() if re.fullmatch(pattern, name.rpartition(".")[2])]
    return [item for value in values for item in (value if isinstance(value, list) else [value]) if item]


def _positions(layout: Layout) -> Facts:
    if not layout.blocks:
        return {}
    keys = [attention.keys for attention in _self_attentions(layout) if attention.keys is not None]
    moving = [a.keys for a in _self_attentions(layout) if a.keys is not None and rotates(a)]
    tables = [buffer for name, buffer in _buffers_used(layout) if name.endswith("inv_freq")]
    kinds = _kinds_of_position(layout, bool(moving))
    if not kinds and any("scaled_dot_product" in step.name for step in layout.recording.steps):
        return {}  # Custom code may have no eager attention, and a fused kernel does not show its keys.
    if not kinds:  # A config that chooses its layers one by one may leave none that rotates.
        unused = tables or (not keys and _config_values(layout, "rope_theta"))
        kinds = ["none", "rotary"] if unused else ["none"]
    facts: Facts = {"positional_embedding_type": kinds}
    if moving and "rotary" in kinds:
        widths = [2 * count for table in tables for count in (len(table), int(table.count_nonzero()))]
        widths = widths or [len(_moving_dimensions(k)) for k in moving]
        facts["rotary_base"] = _config_values(layout, r"\w*rope_theta|rotary_base")
        facts["rotary_dim"] = widths
        facts["rotary_adjacent_pairs"] = [
            adjacent
            for k in (keys[..., _moving_dimensions(keys)[0] :] for keys in moving)  # Some keep their first part still.
            for adjacent, partner in [(True, 1), *((False, width // 2) for width in widths)]
            if partner < k.shape[-1] and not _varies(k[..., [0, partner]].norm(dim=-1).T)
        ]
    return facts


def _buffers_used(layout: Layout) -> Iterator[tuple[str, Tensor]]:
    for call in layout.recording.calls:
        yield from call.module.named_buffers(recurse=False)


def _moving_dimensions(keys: Tensor) -> list[int]:
    return ((keys - keys[:, :1]).abs().amax((0, 1)) > 1e-5 * keys.abs().max()).nonzero().flatten().tolist()


def adds_positions_to_stream(layout: Layout) -> bool:
    """For tokens, which are all the same in the measuring pass. Pixels and audio differ by position anyway."""
    return bool(layout.blocks) and _varies(layout.arriving[layout.blocks[0].path])


def _kinds_of_position(layout: Layout, keys_move: bool) -> list[str]:
    calls = layout.recording.calls
    lookups = [call for call in calls if isinstance(call.module, nn.Embedding) and call.output is not None]
    if adds_positions_to_stream(layout):
        convolved = any(isinstance(call.module, nn.Conv1d) and "pos" in call.path for call in calls)
        return ["conv" if convolved else "standard"]
    inside = [call for block in layout.blocks for call in block.call.calls]
    if keys_move:
        learned = any(_varies(call.output.flatten(0, -2)) for call in lookups if call.output is not None)
        return ["shortformer" if learned else "rotary"]
    if any(call in inside for call in lookups):
        return ["relative_positional_bias"]
    last_rows = [pattern[:, -1] for pattern in _patterns(layout)]
    return ["alibi"] if any(_varies(rows[:, rows.any(0)].T) for rows in last_rows) else []


def _patterns(layout: Layout) -> Iterator[Tensor]:
    """[head, query, key] of each block's first attention, without the column of an attention sink."""
    for attention in _self_attentions(layout):
        pattern = attention.softmax.output
        queries, keys = pattern.shape[-2:]
        if attention.keys is not None and queries > 1 and keys - queries in (0, 1):
            yield pattern.flatten(0, -3)[..., :queries]


def _masks(layout: Layout) -> Facts:
    seen = [pattern.any(0) for pattern in _patterns(layout)]
    windows = [
        int(mask[-1].sum())
        for mask in seen
        if len(mask) == LENGTH and torch.equal(mask, torch.ones_like(mask).tril().triu(1 - int(mask[-1].sum())))
    ]
    complete = len(seen) == len(list(_self_attentions(layout)))
    return {
        "attention_dir": ["bidirectional" if mask.triu(1).any() else "causal" for mask in seen] * complete,
        # A window that the pass does not fill is no window. One that some layers have is the model's.
        "window_size": [window for window in windows if window < LENGTH] or windows,
    }


def _cap_in(steps: Iterable[Step]) -> float:
    """The c of `c * tanh(x / c)`, or zero."""
    steps = list(steps)
    for squash in (step for step in steps if step.name == "tanh"):
        for step in steps:
            if step.name in ("mul", "rmul") and [id(tensor) for tensor in step.inputs] == [id(squash.output)]:
                return float(f"{float(step.output.norm() / squash.output.norm()):.5g}")
    return 0.0


def _caps(layout: Layout) -> Facts:
    steps = layout.recording.steps
    end = layout.recording.maker(layout.recording.calls[-1].output)
    return {
        "attn_scores_soft_cap": [
            _cap_in(step for step in block.call.steps if step.bit & attention.softmax.direct_sources)
            for block in layout.blocks
            for attention in block.attentions
        ],
        "output_logits_soft_cap": [_cap_in(step for step in steps if step.bit & end.direct_sources)] if end else [],
    }


def _experts(layout: Layout) -> Facts:
    banks = [(block.call, bank) for block in layout.blocks for bank in block.expert_banks]
    if not banks:  # HF's config may count experts that none of these layers has.
        return {"num_experts": [0, *_config_values(layout, EXPERTS)]}
    chosen = [count for block, bank in banks for count in _chosen(block, bank)]
    return {
        "num_experts": [count_experts(bank.module) for _, bank in banks],
        "experts_per_token": chosen or _config_values(layout, "num_experts_per_tok"),
    }


def _chosen(block: Call, bank: Call) -> list[int]:
    """The k of the last top-k among the experts before they run."""
    choices = [step for step in block.steps if step.name == "topk" and bank.steps and step.bit < bank.steps[0].bit]
    return [step.output.shape[-1] for step in choices[-1:] if step.inputs[0].shape[-1] == count_experts(bank.module)]
