"""Mixture-of-experts and latent-attention decoders."""

from typing import Any

from harness.space.attention import rope
from harness.space.rules import HF_DEFAULT, choice, draw, follow, hold, layers, size

_HEAVY, _SPARSE = "heavily_compressed_attention", "compressed_sparse_attention"

RECIPES: dict[str, dict[str, Any]] = {
    "deepseek_v2 deepseek_v3 youtu glm4_moe_lite glm_moe_dsa minicpm3": {
        "num_key_value_heads": follow(lambda c: c.heads),  # Latent attention expands to every head.
    },
    "deepseek_v2 deepseek_v3 youtu glm4_moe_lite minicpm3": {"q_lora_rank": size(20, None, lambda c: c.hidden)},
    "glm4_moe_lite": {"partial_rotary_factor": choice(1.0)},  # HF's attention rotates the whole RoPE part.
    "deepseek_v2": {
        "topk_method": draw("greedy", "group_limited_greedy"),
        # HF views the RoPE part, which follows each of these, as complex numbers. That needs an even offset.
        "kv_lora_rank": size(10, lambda c: c.hidden),
        "qk_nope_head_dim": size(8, 6),
    },
    "glm_moe_dsa": {
        "layer_types": hold("HF has one layer type"),
        "indexer_types": size(layers("full"), layers("full", "shared")),
        "index_head_dim": size(8, 16),
        "index_topk": size(64, 3),
    },
    "deepseek_v4": {
        "layer_types": size(layers("sliding_attention"), layers(_HEAVY, _SPARSE), layers(_SPARSE, _HEAVY)),
        "mlp_layer_types": size(layers("moe"), layers("hash_moe", "moe")),
        "compress_rates": size({_SPARSE: 2, _HEAVY: 4}, {_SPARSE: 3, _HEAVY: 2}),
        "num_key_value_heads": hold("HF shares one key-value head", 1),
        "o_groups": size(1, lambda c: 2 - c.heads % 2),
        "hc_mult": size(2, 4),
        "index_head_dim": follow(lambda c: c.head_dim),
        "index_topk": size(64, 2),
        "scoring_func": draw("sqrtsoftplus", "sigmoid"),
        "rope_parameters": follow(rope),
    },
    "ernie4_5_moe": {
        "moe_layer_end_index": size(-1, lambda c: c.moe_layer_start_index + c.moe_layer_interval - 1),
        "moe_num_shared_experts": size(1, 2, 0),
    },
    "jetmoe": {"num_key_value_heads": size(2, 3, 1), "kv_channels": size(12, 8), "hidden_size": size(48, 16)},
    "laguna": {
        "gating": draw(True, "per-element"),
        "num_attention_heads_per_layer": size(HF_DEFAULT, lambda c: layers(c.heads, 2 * c.heads)(c)),
        "moe_apply_router_weight_on_input": hold("HF refuses True"),
    },
    "llama4_text": {
        "layer_types": hold("HF derives it from no_rope_layers"),
        "moe_layers": hold("HF derives it from interleave_moe_layer_step"),
        "floor_scale": draw(8192, 2),
    },
    "phimoe": {
        "num_experts_per_tok": hold("HF's router always picks two", 2),
        "rope_extra": choice(
            {"original_max_position_embeddings": 4, "short_mscale": 1.0, "long_mscale": 1.0},
            {"original_max_position_embeddings": 4, "short_mscale": 1.2, "long_mscale": 1.5},
        ),
    },
}
