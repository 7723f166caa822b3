"""The Gemma family's text models."""

from typing import Any

from harness.space.attention import FULL, SLIDING
from harness.space.rules import choice, draw, follow, hold, layers, size


def _shareable_layers(c: Any) -> int:
    """The last layer may reuse keys and values only if an earlier one has its type."""
    return int(c.layer_types[-1] in c.layer_types[:-1])


_PER_LAYER_INPUT = {"vocab_size_per_layer_input": follow(lambda c: c.vocab_size)}

RECIPES: dict[str, dict[str, Any]] = {
    "gemma3n_text": _PER_LAYER_INPUT
    | {
        "num_kv_shared_layers": size(0, _shareable_layers),
        "activation_sparsity_pattern": size(layers(0.0), layers(0.6, 0.0)),
        "altup_num_inputs": size(2, 3),
        "altup_active_idx": hold("HF's own layers assume stream 0"),
        "final_logit_softcapping": draw(30.0, 0.7),
    },
    "gemma4_text gemma4_unified_text": {
        "layer_types": size(layers(FULL), lambda c: layers(FULL, SLIDING)(c)[::-1]),  # The last must be full.
        "num_kv_shared_layers": size(0, _shareable_layers),
        "global_head_dim": size(lambda c: c.head_dim, lambda c: c.head_dim + 8),
        "rope_type": choice("default", "proportional", "linear", rare=["yarn"]),
        "num_global_key_value_heads": size(None, 1),
        "use_bidirectional_attention": draw(None, "vision", rare=["all"]),
    },
    "gemma4_text": _PER_LAYER_INPUT
    | {"hidden_size_per_layer_input": size(8, lambda c: 4 if c.num_kv_shared_layers else 0)},
}
