"""Text encoder-decoders."""

from typing import Any

from harness.space.fields import PAD
from harness.space.rules import draw, follow, hold, size

RECIPES: dict[str, dict[str, Any]] = {
    "t5 mt5 longt5": {"feed_forward_proj": draw("relu", "gated-gelu", rare=["gated-silu", "gelu"])},
    "t5 mt5 longt5 switch_transformers": {"decoder_start_token_id": hold("special token", PAD)},
    "t5": {"tie_word_embeddings": draw(True, False)},  # No field, but it decides the scale before the head.
    "longt5": {
        "encoder_attention_type": draw("local", "transient-global"),
        "local_radius": size(2, 8),
        "global_block_size": size(2, 4),
    },
    "switch_transformers": {
        "expert_capacity": size(64, 2),
        "num_sparse_encoder_layers": size(1, lambda c: c.depth),
        "num_sparse_decoder_layers": size(1, lambda c: c.num_decoder_layers),
    },
    "led": {"attention_window": size(4, 6)},
    "marian": {"decoder_vocab_size": follow(lambda c: c.vocab_size)},
    "t5gemma": {
        "vocab_size": follow(lambda c: c.decoder.vocab_size),
        "encoder": {"vocab_size": follow(lambda c: c.text.vocab_size)},
    },
    "t5gemma2": {
        "encoder": {
            "text_config": {
                "vocab_size": follow(lambda c: c.text.vocab_size),
                "hidden_size": follow(lambda c: c.text.hidden),
                "num_attention_heads": follow(lambda c: c.text.heads),
            },
            "mm_tokens_per_image": size(4, 1),
        },
    },
}
