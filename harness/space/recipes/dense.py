"""Dense decoders."""

from typing import Any

from harness.space.attention import FULL, SLIDING
from harness.space.rules import HF_DEFAULT, MANY_LAYERS, choice, draw, follow, hold, layers, size

RECIPES: dict[str, dict[str, Any]] = {
    "codegen": {"n_head": size(4, 8), "n_embd": size(64, 32)},  # HF splits the heads four ways.
    "falcon": {
        "num_kv_heads": size(
            lambda c: c.heads,
            lambda c: -(-c.heads // 2) if c.new_decoder_architecture else c.heads,
            lambda c: 1 if c.new_decoder_architecture else c.heads,
        ),
        "parallel_attn": draw(True, lambda c: c.new_decoder_architecture),
        "num_ln_in_parallel_attn": draw(None, 1, lambda c: 2 if c.new_decoder_architecture else None),
    },
    "gpt_neo": {
        "attention_types": size(lambda c: [[["global"], c.depth]], lambda c: [[layers("local", "global")(c), 1]]),
    },
    "mpt": {
        "expansion_ratio": size(4, 1),
        "logit_scale": draw(None, 2.5),
        "norm_type": hold("HF always uses LayerNorm"),
    },
    "MptAttentionConfig": {
        "attn_impl": hold("HF has only the torch implementation"),
        "alibi_bias_max": draw(8, 4),
        "softmax_scale": draw(None, 0.8),
        "attn_pdrop": hold("typed as an integer; unused in eval mode"),
    },
    "opt": {"word_embed_proj_dim": size(lambda c: c.hidden, 20)},
    "rwkv": {
        "attention_hidden_size": follow(lambda c: c.hidden),
        "rescale_every": draw(6, 1),
        "num_hidden_layers": size(2, rare=[3, 4], extreme=MANY_LAYERS),  # HF's initialiser divides by depth - 1.
        "use_cache": hold("with a cache HF mixes up the rows of a one-token batch", False),
    },
    "openai-gpt": {"afn": draw("gelu", "relu", "silu")},
    "phi3": {
        "rope_type": choice("default", "longrope"),
        "original_max_position_embeddings": size(4, 32),
    },
    "ministral3": {
        "rope_extra": choice(
            {"llama_4_scaling_beta": 0.0, "original_max_position_embeddings": 4},
            {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 4},
        ),
    },
    "exaone4": {"sliding_window_pattern": hold("only fills in layer_types, which is drawn")},
    "modernbert-decoder": {
        "local_attention": size(6, rare=[128]),
        "layer_types": size(layers(FULL), layers(FULL, SLIDING), layers(SLIDING, FULL)),
    },
    "hrm_text": {
        "H_cycles": size(1, 2),
        "L_cycles": size(1, 2),
        "L_bp_cycles": hold("used only in training"),
        "num_layers_per_stack": hold("HF derives it from num_hidden_layers"),
    },
    "huginn_raven": {
        "n_layers": follow(lambda c: c.n_layers_in_prelude + c.n_layers_in_recurrent_block + c.n_layers_in_coda),
        "n_layers_in_recurrent_block": size(1, 2),
        "mean_recurrence": size(2, 1, 3),
    },
    "muse_glimmer_text": {
        "layer_rope_theta": size(HF_DEFAULT, layers(10000.0), layers(0, 50.0)),
        "final_logit_softcapping": draw(20.0, 0.7, rare=[3.0]),
    },
    "bert roberta": {"type_vocab_size": size(2, 1)},
}
