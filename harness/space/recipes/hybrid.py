"""State-space models, and hybrids of them with attention."""

from typing import Any

from harness.space.attention import FULL
from harness.space.rules import MANY_LAYERS, choice, draw, follow, hold, hybrid, layers, size

_LINEAR = "linear_attention"
_MAMBA, _ATTENTION = "mamba", "attention"  # The older names, which every transformers 5 release reads.
_TWO_OR_MORE = size(2, rare=[3, 4], extreme=MANY_LAYERS)

RECIPES: dict[str, dict[str, Any]] = {
    "mamba2": {
        "num_heads": size(4, 2),
        "head_dim": follow(lambda c: c.expand * c.hidden // c.heads),
    },
    "mamba falcon_mamba": {"hidden_size": size(48, 16)},
    "bamba": {"attn_layer_indices": size(lambda c: [c.depth - 1], [0], rare=[lambda c: list(range(c.depth))])},
    "falcon_h1": {
        "mamba_d_ssm": size(32, None),
        "mlp_multipliers": draw([1.0, 1.0], [2.5, 0.25]),
        "ssm_multipliers": draw([1.0] * 5, [0.5, 2.0, 0.25, 1.5, 0.75]),
    },
    "granitemoehybrid": {
        "layer_types": hybrid(_ATTENTION, _MAMBA),
        "position_embedding_type": draw("rope", None),
        "num_local_experts": size(4, 6, 0),
    },
    "jamba": {
        "attn_layer_period": size(2, rare=[1]),
        "attn_layer_offset": size(lambda c: min(c.attn_layer_period, c.depth) - 1, 0),
        "expert_layer_period": size(2, 1),
        "expert_layer_offset": size(lambda c: c.expert_layer_period - 1, 0),
        "num_experts": size(4, 6, rare=[1]),
    },
    "lfm2 lfm2_moe": {"layer_types": hybrid(FULL, "conv")},
    "lfm2": {
        "full_attn_idxs": hold("only fills in layer_types, which is drawn"),
        "block_auto_adjust_ff_dim": draw(False, True),
        "block_multiple_of": size(4, 16),
    },
    "nemotron_h": {
        "layers_block_type": size(
            [_MAMBA, _ATTENTION, "mlp"],
            [_ATTENTION, "moe", _MAMBA],
            rare=[[_ATTENTION], ["mlp", _MAMBA, "moe", _ATTENTION]],
        ),
    },
    "olmo_hybrid": {
        "num_hidden_layers": _TWO_OR_MORE,
        "layer_types": size(layers(_LINEAR, FULL), layers(FULL, _LINEAR)),  # HF demands both kinds.
    },
    "recurrent_gemma": {
        "num_hidden_layers": _TWO_OR_MORE,
        "block_types": size(["recurrent", "attention"], ["attention", "recurrent"]),
        "rope_type": choice("default"),  # HF refuses the others.
        "lru_width": size(lambda c: c.hidden, rare=[lambda c: 6 * c.heads]),
    },
    "zamba2": {
        "layers_block_type": hybrid("hybrid", _MAMBA),
        "num_mem_blocks": size(1, 2),
        "rotary_width": choice(lambda c: 2 * c.hidden // c.heads),
        "use_shared_attention_adapter": draw(False, lambda c: c.num_key_value_heads == c.heads),
    },
}
