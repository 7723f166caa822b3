"""The rule for a config field that no recipe mentions, chosen by its name and then by its type."""

import dataclasses
import inspect
import math
import re
from dataclasses import dataclass
from typing import Any

from harness.space.rules import MANY_LAYERS, Draw, Extremes, Rule, choice, draw, follow, hold, layers, size
from harness.space.spans import between

HIDDEN = "hidden_size|d_model|n_embe?d|model_dim|hidden_dim|dim"
KV_HEADS = "num_key_value_heads|num_kv_heads|n_kv_heads|num_query_groups|multi_query_group_num"
HEADS = "num_attention_heads|n_heads?|num_heads|((en|de)coder_)?attention_heads"
DEPTH = "num_hidden_layers|n_layers?|num_layers|n(um)?_blocks|num_transformer_layers|depth|(en|de)coder_layers"
EXPERTS = "num_experts|num_local_experts|n_routed_experts|moe_num_experts"
MULTIPLIER = r"\w*(multiplier|_scale|_scaling|scal(e|ing)_factor)|scale_(emb|depth)"
SOFT_CAP = r"\w*(softcapping|soft_?cap|logit_cap)"

PAD, BOS, EOS, IMAGE, VIDEO, AUDIO, MEDIA_START, MEDIA_END = range(8)
FIRST_TEXT_TOKEN = 8
HIDDEN_SIZE = 48

WIDE_WINDOW: Extremes = {"long": between(4, 32, unit="tokens in a window")}
ROPE_BASES = (10000.0, between(20.0, 500.0, usual=50.0))
_SOFT_CAPS = between(0.5, 1.5, usual=0.7)
_GROUP = "query heads for each KV head"


@dataclass(frozen=True)
class Field:
    name: str
    annotation: str
    default: Any

    @property
    def optional(self) -> bool:
        return "None" in self.annotation or self.default is None


def fields_of(config_class: type) -> list[Field]:
    """Dataclass fields, and the `__init__` parameters that custom-code configs declare instead."""
    found: dict[str, Field] = {}
    for parameter in inspect.signature(config_class).parameters.values():
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            default = None if parameter.default is parameter.empty else parameter.default
            annotation = type(default) if parameter.annotation is parameter.empty else parameter.annotation
            found[parameter.name] = Field(parameter.name, str(annotation), default)
    if dataclasses.is_dataclass(config_class):
        for field in dataclasses.fields(config_class):
            default = None if field.default is dataclasses.MISSING else field.default
            found[field.name] = Field(field.name, str(field.type), default)
    return list(found.values())


def _small_hidden(c: Any) -> int:
    """Four dimensions a head, so that head count and head width can coincide."""
    return max(16, 4 * math.lcm(*c.matching(HEADS)))


def _usual_hidden(c: Any) -> int:
    return _small_hidden(c) if c.get("group_size") else HIDDEN_SIZE


def _heads(count: int) -> Any:
    """Large groups come with two KV heads, so that a head in the wrong group shows."""
    return lambda c: 2 * c.get("group_size", 0) or count


def _kv_heads(count: Any) -> Any:
    return lambda c: 2 if c.get("group_size") else count(c.heads)


def multiplier(neutral: float = 1.0) -> Draw:
    extreme: Extremes = {"large": between(4.0, 64.0), "small": between(0.25, 1 / 64)}
    return draw(neutral, between(1.3, 4.0, usual=2.5), between(0.25, 0.8), extreme=extreme)


def _head_width(c: Any) -> int:
    return c.hidden // c.heads


_BY_NAME: dict[str, Rule] = {
    # Fields that cannot change the logits of a model in eval mode.
    "transformers_version|architectures|id2label|label2id|problem_type|vocabulary_map": hold("metadata"),
    "dtype|router_dtype|mamba_ssm_cache_dtype": hold("comparisons are made in float32"),
    "return_dict|output_hidden_states|output_router_logits|add_router_probs|num_logits_to_keep": hold(
        "changes what is returned, not what is computed"
    ),
    "is_encoder_decoder|is_decoder|add_cross_attention": hold("makes it another architecture"),
    "chunk_size_feed_forward": hold("must divide the input length; only saves memory"),
    r"\w*initializer_\w+|init_\w+|\w+_init_\w+|time_step_(min|max|floor|scale)|rescale_prenorm_residual"
    r"|linear_(a_log|dt)_\w+": hold("only sets initial weights, and all weights are drawn"),
    r"\w*loss\w*|ctc_\w+|mask_(time|feature)_\w+|apply_spec_augment|\w*layerdrop|num_negatives"
    r"|contrastive_\w+|num_mtp_layers|num_nextn_predict_layers|mtp_\w+": hold("used only in training"),
    r"summary_\w+|classifier_proj_size|tdnn_\w+|xvector_\w+|use_weighted_layer_sum|encoder_stride": hold(
        "belongs to a task head that this class lacks"
    ),
    r"\w*suppress_tokens|forced_eos_token_id": hold("steers sampling, not logits", None),
    r"\w*no_repeat_ngram_size": hold("steers sampling, not logits", 0),
    "use_mamba_kernels|use_mem_eff_path|use_mambapy": hold("needs GPU kernels or another package", False),
    "use_associative_scan": hold("only chooses how the scan is compiled", False),
    # Special tokens sit below the text tokens in the tiny vocabulary.
    "pad_token_id": hold("special token", PAD),
    "(bos|cls|decoder_start)_token_id": hold("special token", BOS),
    "(eos|sep|eod)_token_id": hold("special token", EOS),
    "image_token_(id|index)": hold("special token", IMAGE),
    "video_token_(id|index)": hold("special token", VIDEO),
    "audio_token_(id|index)": hold("special token", AUDIO),
    r"(bo[ia]|\w+_start|\w+_bos)_token_(id|index)": hold("special token", MEDIA_START),
    r"\w+_token_(id|index)": hold("special token", MEDIA_END),
    # Sizes, both distinct and equal.
    # Most adapters refuse sides of different sizes, so that choice must not take up many rows.
    "decoder_layers": size(lambda c: c.get("encoder_layers", 2), rare=[3]),
    "decoder_attention_heads": size(lambda c: c.get("encoder_attention_heads", 4), rare=[2]),
    "decoder_ffn_dim": size(lambda c: c.get("encoder_ffn_dim", 56), rare=[20]),
    HIDDEN: size(_usual_hidden, _small_hidden),
    HEADS: size(_heads(4), _heads(6), rare=[_heads(1), _heads(2)], extreme={"small": _heads(3)}),
    KV_HEADS: size(_kv_heads(lambda n: n), _kv_heads(lambda n: n // 2 if n % 2 == 0 else 1), _kv_heads(lambda n: 1)),
    "head_dim|d_kv|kv_channels": size(_head_width, lambda c: _head_width(c) + 4, rare=[4]),
    DEPTH: size(2, rare=[between(3, 4), 1], extreme=MANY_LAYERS),
    "num_decoder_layers": size(lambda c: c.depth, rare=[3, 1]),
    "intermediate_size(_mlp)?|n_inner|d_ff|((en|de)coder_)?ffn_dim|ffn_hidden_size": size(
        56, lambda c: c.hidden, rare=[lambda c: c.hidden // 2, between(2, 24, make=lambda n: 4 * n)]
    ),
    r"\w+_intermediate_size|(expert_)?ffn_hidden_size": size(28, lambda c: c.hidden, lambda c: c.hidden // 2),
    "vocab_size": size(59, lambda c: c.hidden, rare=[between(60, 99)]),
    r"max_(\w+_)?position_embeddings|n_positions|n_ctx|max_seq_len|context_length|max_target_positions": size(
        128, rare=[lambda c: max(c.hidden, 40, c.prompt_length + 28)]
    ),
    # Attention layout.
    "max_window_layers": size(0, rare=[1]),
    "attention_chunk_size|attention_window_size|window_size": size(3, rare=[64], extreme=WIDE_WINDOW),
    "sliding_window_pattern|global_attn_every_n_layers|no_rope_layer_interval": size(2, rare=[1, 4]),
    "no_rope_layers": size(layers(1), layers(1, 0), layers(0, 1)),
    "query_pre_attn_scalar": draw(lambda c: c.head_dim, 3, 64),
    "rotary_dim": size(lambda c: _head_width(c), lambda c: _head_width(c) // 2),
    "clip_qkv": draw(None, between(0.3, 1.0, usual=0.5)),
    "relative_attention_num_buckets": size(8, rare=[4, 32]),
    "relative_attention_max_distance": size(20, rare=[128]),
    "q_lora_rank": size(20, lambda c: c.hidden),
    "kv_lora_rank": size(10, lambda c: c.hidden, rare=[7]),
    "qk_rope_head_dim": size(4, 8),
    "qk_nope_head_dim": size(8, 6, rare=[5]),
    "v_head_dim": size(lambda c: c.qk_nope_head_dim + c.qk_rope_head_dim, 10, 20),
    "rope_theta": draw(*ROPE_BASES),
    "partial_rotary_factor": draw(1.0, 0.5),
    "dim_model_base": draw(lambda c: c.hidden, between(12, 36), between(120, 60)),
    "pretraining_tp": draw(1, rare=[2]),
    # Mixture of experts.
    EXPERTS: size(4, 6, extreme={"large": between(5, 12, unit="experts"), "small": 7}),
    "num_experts_per_tok|moe_k|top_k_experts|moe_topk": size(2, 1, rare=[3]),
    "(n|num|moe_num)_shared_experts": size(1, 2),
    "n_group": size(1, lambda c: 2 - (c.get("experts") or 0) % 2),
    "topk_group": size(1, lambda c: c.n_group),
    "first_k_dense_replace|num_dense_layers|moe_layer_start_index": size(0, 1),
    "decoder_sparse_step|moe_layer_interval|interleave_moe_layer_step": size(1, 2),
    "mlp_only_layers": size([], [0]),
    "mlp_layer_types": size(layers("sparse"), layers("dense", "sparse"), rare=[layers("dense")]),
    "swiglu_limit": draw(7.0, 0.5),
    # State-space and linear-attention mixers.
    "(ssm_)?state_size|mamba_d_state": size(8, 5),
    r"conv_kernel|mamba_d_conv|linear_conv_kernel_dim|conv_L_cache|conv1d_width": size(4, 2),
    "(mamba_)?expand": size(2, 1),
    "(mamba_)?chunk_size": size(4, 16, extreme={"long": 32}),
    "time_step_rank|mamba_dt_rank": size(3, 8),
    "time_step_limit": draw([0.0, 1000.0], [0.5, 0.8]),
    "mamba_n_heads|n_mamba_heads|mamba_num_heads": size(4, 2),
    "(mamba_)?n_?groups": size(1, 2),
    "mamba_d_head": follow(lambda c: (c.get("mamba_d_ssm") or c.mamba_expand * c.hidden) // c.mamba_n_heads),
    "linear_num_key_heads": size(2, 4),
    "linear_num_value_heads": size(lambda c: c.linear_num_key_heads, lambda c: 2 * c.linear_num_key_heads),
    "linear_(key|value)_head_dim": size(8, 6),
    # Images.
    "image_size": size(8),
    "patch_size": size(4),
    "num_channels|in_channels": size(3, rare=[1]),
    r"out_hidden_size": follow(lambda c: c.text.hidden),
}

DROPOUT_LEVEL = choice(0.0, 0.3)
_ACTIVATIONS = ("gelu", "relu", "silu", "gelu_new", "gelu_pytorch_tanh", "relu2", "quick_gelu")


def group_rule(rules: dict[str, Rule]) -> dict[str, Rule]:
    """The knob for large groups of query heads, unless a recipe has its own rule for a size that follows from it."""
    if not all(any(rule is _BY_NAME[role] for rule in rules.values()) for role in (HIDDEN, HEADS, KV_HEADS)):
        return {}
    return {
        "group_size": choice(0, extreme={"small": between(2, 7, unit=_GROUP), "large": between(2, 16, unit=_GROUP)})
    }


def rule_for(field: Field) -> Rule | None:
    """None when nothing says what values the field may take."""
    return rule_by_name(field.name) or _by_type(field)


def rule_by_name(name: str) -> Rule | None:
    return next((rule for pattern, rule in _BY_NAME.items() if re.fullmatch(pattern, name)), None)


def _by_type(field: Field) -> Rule | None:
    name, default = field.name, field.default
    if isinstance(default, bool) or (default is None and "bool" in field.annotation):
        return draw(bool(default), not default)
    if "Literal[" in field.annotation and isinstance(default, str):
        return draw(default, *(v for v in re.findall(r"'([^']*)'", field.annotation) if v != default))
    if isinstance(default, str):
        if re.search(r"act(ivation)?(_fn|_function)?$|^afn$", name):
            first, *rest = (other for other in _ACTIVATIONS if other != default)
            return draw(default, first, rare=rest[:3])
        return None
    is_number = type(default) in (int, float) or (
        default is None and re.search("float|int", field.annotation) and "list" not in field.annotation
    )
    if not is_number:
        return None
    if re.search("dropout|pdrop|drop_path|jitter", name):
        return follow(lambda c: c.root.dropout_level)
    if re.fullmatch(SOFT_CAP, name):
        return draw(None if field.optional else default, _SOFT_CAPS, rare=[between(3.0, 50.0)])
    if re.fullmatch(MULTIPLIER, name) and "float" in field.annotation + type(default).__name__:
        return multiplier()
    if re.search(r"eps(ilon)?$", name):
        return draw(default or 1e-6, between(0.02, 0.1, usual=0.05))
    if "float" in field.annotation or isinstance(default, float):
        if not default:
            return draw(default, between(0.3, 0.8, usual=0.5))
        smaller = between(0.3, 0.8, usual=0.5, make=lambda share: float(f"{share * default:.6g}"))
        return draw(default, smaller, rare=[default * 2])
    if re.search(r"(size|dims?|rank|width|channels)$", name) and (default is None or default >= 8):
        return size(None, 8) if default is None else size(8, rare=[16])
    return None if default is None else size(min(default, 4), rare=[1 if default == 2 else 2])
