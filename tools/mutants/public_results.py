"""A plain record of what TransformerLens gives a user. It uses none of the properties, and never asks HF."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformer_lens import ActivationCache, FactoredMatrix, SVDInterpreter, patching
from transformer_lens.tools import analysis

Calls = Iterator[tuple[str, Callable[[], Any]]]
Record = dict[str, Any]

CLEAN = torch.tensor([[9, 14, 8, 11, 12, 10], [13, 8, 15, 9, 10, 14]])
CORRUPT = CLEAN.roll(1, 1)
MASK = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]])
TEXTS = ["abc", "hgfed"]
_CFG = (
    "d_model d_head d_mlp d_vocab n_heads n_key_value_heads n_layers eps act_fn normalization_type gated_mlp attn_only"
    " positional_embedding_type rotary_dim parallel_attn_mlp attention_dir"
)
_WEIGHTS = "W_E W_pos W_U b_U W_Q W_K W_V W_O b_Q b_K b_V b_O W_in W_gate W_out b_in b_out QK OV"


def _metric(logits: Tensor) -> Tensor:
    return (logits[:, -1, 9] - logits[:, -1, 12]).mean()


def forward(bridge: Any, kw: dict[str, Any]) -> Calls:
    yield "logits", lambda: bridge(CLEAN, **kw)
    yield "masked", lambda: bridge(CLEAN, attention_mask=MASK, **kw)[:, 2:]
    yield "loss", lambda: bridge(CLEAN, attention_mask=MASK, return_type="loss", loss_per_token=True, **kw)
    yield "labels", lambda: bridge(CLEAN, labels=CORRUPT, return_type="loss")
    yield "resumed", lambda: bridge(bridge(CLEAN, stop_at_layer=1), start_at_layer=1)
    yield "strings", lambda: bridge(TEXTS, return_type="loss", **kw)
    yield "tokens", lambda: [bridge.to_tokens(TEXTS, prepend_bos=False), bridge.to_str_tokens(TEXTS[0])]


def hooks(bridge: Any, kw: dict[str, Any]) -> Calls:
    def edited(ending: str) -> Any:
        names = [name for name in bridge.hook_dict if name.endswith(ending)]
        return bridge.run_with_hooks(CLEAN, fwd_hooks=[(names[0], lambda value, hook: value * 0.5)], **kw)

    def gated(flag: str) -> Any:
        getattr(bridge, f"set_{flag}")(True)
        try:
            return bridge.run_with_cache(CLEAN, **kw)
        finally:
            getattr(bridge, f"set_{flag}")(False)

    def gradients() -> Any:
        with torch.enable_grad():
            return bridge.run_with_cache(CLEAN, return_type="loss", incl_bwd=True, names_filter="blocks.0.hook_out")

    yield "cache", lambda: bridge.run_with_cache(CLEAN, **kw)
    yield "cut", lambda: bridge.run_with_cache(CLEAN[:1], pos_slice=(1, 3), remove_batch_dim=True)
    yield "gradients", gradients
    for name in ("resid_pre", "q", "k", "v", "pattern", "z", "attn_out", "normalized", "pre", "post", "mlp_out"):
        yield f"edit at {name}", partial(edited, f".hook_{name}")
    for flag in ("use_attn_result", "use_hook_mlp_in", "use_attn_in", "use_split_qkv_input"):
        yield flag, partial(gated, flag)


def weights(bridge: Any, kw: dict[str, Any]) -> Calls:
    for name in _CFG.split():
        yield name, partial(getattr, bridge.cfg, name)
    for name in _WEIGHTS.split():
        yield name, partial(getattr, bridge, name)
    yield "parameters", bridge.tl_parameters
    yield "bias", lambda: bridge.accumulated_bias(1, mlp_input=True)
    yield "composition", lambda: bridge.all_composition_scores("K")
    yield "singular values", lambda: [bridge.OV.S, bridge.QK.norm(), (bridge.OV @ bridge.W_U).AB]
    yield "singular vectors", lambda: SVDInterpreter(bridge).get_singular_vectors("OV", 1, 3, head_index=0).abs()


def stacks(bridge: Any, kw: dict[str, Any]) -> Calls:
    cached = cache(lambda: bridge.run_with_cache(CLEAN, **kw)[1])

    def called(name: str, *arguments: Any, **options: Any) -> Any:
        return getattr(cached(), name)(*arguments, **options)

    onto = torch.linspace(-1, 1, bridge.cfg.d_model)
    calls: dict[str, dict[str, Any]] = {
        "decompose_resid": {"mlp_input": True},
        "accumulated_resid": {"incl_mid": True},
        "stack_head_results": {"incl_remainder": True},
        "stack_neuron_results": {"neuron_slice": (1, 4), "incl_remainder": True, "project_output_onto": onto},
        "get_full_resid_decomposition": {"mlp_input": True, "project_output_onto": onto},
    }
    for name, options in calls.items():
        yield name, partial(called, name, -1, return_labels=True)
        yield f"{name}, normed", partial(called, name, -1, apply_ln=True, pos_slice=-1)
        yield f"{name}, in part", partial(called, name, 1, apply_ln=True, return_labels=True, **options)
    yield "logit_attrs", lambda: called("logit_attrs", called("decompose_resid"), CLEAN, CORRUPT)
    yield "stack_activation", partial(called, "stack_activation", "resid_post")
    yield "state", partial(called, "compute_ssm_state")
    yield "effective attention", partial(called, "compute_ssm_effective_attention", include_dt_scaling=True)


def readouts(bridge: Any, kw: dict[str, Any]) -> Calls:
    for unit in ("component", "layer", "head"):
        yield unit, partial(analysis.direct_logit_attribution, bridge, CLEAN, 9, 12, unit=unit)
    yield "lens", lambda: analysis.logit_lens(bridge, CLEAN, incl_mid=True)
    yield "ranks", lambda: analysis.logit_lens(bridge, CLEAN, positions=None, targets=[9, 12], return_type="probs")
    yield "directions", lambda: bridge.tokens_to_residual_directions(CLEAN)


def patches(bridge: Any, kw: dict[str, Any]) -> Calls:
    clean, corrupt = CLEAN[:, :3], CORRUPT[:, :3]

    def sweep(name: str) -> Any:
        return getattr(patching, f"get_act_patch_{name}")(bridge, corrupt, bridge.run_with_cache(clean)[1], _metric)

    def attributed(granularity: str) -> Any:
        with torch.enable_grad():
            config = analysis.EdgeAttributionConfig(granularity=granularity)
            result = analysis.attribution_patch(bridge, clean[:1], corrupt[:1], _metric, config)
        return torch.tensor([*result.node_scores.values(), *result.edge_scores.values()])

    def interchanged() -> Any:
        hook, swap = "blocks.0.hook_out", analysis.SubspaceInterchange(analysis.random_basis(bridge.cfg.d_model, 3, 0))
        task = {"task_logits": lambda tokens: bridge(tokens)[:, -1], "positions": torch.tensor([1, 2])}
        source = analysis.collect_activations(bridge, hook, corrupt, **task)
        return analysis.intervened_logits(bridge, hook, swap, clean, source, **task)

    for name in ("resid_pre", "mlp_out", "attn_head_out_all_pos", "attn_head_pattern_all_pos"):
        yield name, partial(sweep, name)
    yield from ((granularity, partial(attributed, granularity)) for granularity in ("node", "edge"))
    yield "interchange", interchanged


def generation(bridge: Any, kw: dict[str, Any]) -> Calls:
    generate = partial(bridge.generate, max_new_tokens=3, verbose=False)
    yield "greedy", lambda: generate(CLEAN, attention_mask=MASK, do_sample=False, output_logits=True)
    yield "uncached", lambda: generate(CLEAN, do_sample=False, use_past_kv_cache=False)
    yield "sampled", lambda: generate(CLEAN, top_k=5, temperature=0.7)
    yield "text", lambda: generate(TEXTS, do_sample=False)


SECTIONS = {section.__name__: section for section in (forward, hooks, weights, stacks, readouts, patches, generation)}


@dataclasses.dataclass(frozen=True)
class Raised:
    exception: str


def record(bridge: Any, section: str) -> Record:
    kw = {"decoder_input_ids": CORRUPT} if getattr(bridge.original_model.config, "is_encoder_decoder", False) else {}
    results: Record = {}
    for name, call in SECTIONS[section](bridge, kw):
        torch.manual_seed(0)
        try:
            results |= _flat(name, call())
        except Exception as error:  # Not every call is for every model.
            results[name] = Raised(type(error).__name__)
    return results


def _flat(name: str, value: Any) -> Record:
    """Tensors as arrays, and what holds them taken apart."""
    if isinstance(value, FactoredMatrix):
        value = value.AB
    elif isinstance(value, ActivationCache):
        value = value.cache_dict
    elif dataclasses.is_dataclass(value) or hasattr(value, "scores"):
        value = {key: part for key, part in vars(value).items() if not key.startswith("_")}
    if isinstance(value, Tensor):
        return {name: value.detach().double().nan_to_num(-1).masked_fill(value < -1e4, -1).numpy()}
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {key: leaf for index, part in parts for key, leaf in _flat(f"{name} {index}", part).items()}
    return {name: value} if isinstance(value, str | float | int | None) else {}


def changed(before: Record, after: Record) -> list[str]:
    """By a thousandth or more, which no rounding explains."""

    def differs(old: Any, new: Any) -> bool:
        if not (hasattr(old, "shape") and hasattr(new, "shape")):
            return type(old) is not type(new) or old != new
        return old.shape != new.shape or abs(old - new).max(initial=0) > 1e-3 * abs(old).max(initial=0.01)

    gave_results = [name for name, value in before.items() if not isinstance(value, Raised)]
    return [name for name in gave_results if name not in after or differs(before[name], after[name])]


def raises_anew(before: Record, after: Record) -> bool:
    return any(isinstance(value, Raised) and not isinstance(before.get(name), Raised) for name, value in after.items())
