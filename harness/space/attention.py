"""Rules for layer types, windows and RoPE. Their valid values depend on the model's own defaults and code."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from harness.space.fields import ROPE_BASES, WIDE_WINDOW
from harness.space.rules import Rule, choice, follow, hybrid, layers, size
from harness.space.spans import between

FULL, SLIDING = "full_attention", "sliding_attention"


@cache
def _modeling_source(config_class: type) -> str:
    folder = Path(inspect.getfile(sys.modules[config_class.__module__])).parent
    return "".join(path.read_text(encoding="utf-8") for path in sorted(folder.glob("modeling*.py")))


def attention_rules(config_class: type, names: set[str], default: Any) -> dict[str, Rule]:
    """`default` is the config class's own default instance."""
    rules: dict[str, Rule] = {}
    if "sliding_window" in names:
        needed = "layer_types" in names or "use_sliding_window" in names
        rules["sliding_window"] = (
            size(3, rare=[64], extreme=WIDE_WINDOW)
            if needed
            else size(128, between(2, 4, usual=3), rare=[None], extreme=WIDE_WINDOW)
        )
    if "layer_types" in names:
        others = sorted(set(getattr(default, "layer_types", None) or ()) - {FULL, SLIDING})
        if others:
            rules["layer_types"] = hybrid(FULL, *others)
        elif "sliding_window" in names:
            rules["layer_types"] = size(layers(FULL), _windowed(SLIDING, FULL), _windowed(FULL, SLIDING))
        else:
            rules["layer_types"] = follow(layers(FULL))
    if "rope_parameters" in names:
        template = getattr(default, "rope_parameters", None) or {}
        rules["rope_type"] = choice("default", "linear", "yarn", rare=["llama3", "dynamic", "longrope"])
        if "rope_theta" not in names:
            rules["rope_theta"] = choice(*ROPE_BASES, rare=[between(1e5, 1e7, usual=1e6)])
        rules["rope_length"] = choice(4, extreme={"long": between(5, 32, unit="tokens before RoPE rescales")})
        if "partial_rotary_factor" not in names and "partial_rotary_factor" in _modeling_source(config_class):
            rules["partial_rotary_factor"] = choice(1.0, 0.5)
        rules["rope_parameters"] = follow(lambda c: _rope_by_layer_type(c, template))
    return rules


def _windowed(*kinds: str) -> Callable[[Any], list[str]]:
    return lambda c: layers(*kinds)(c) if c.get("use_sliding_window", True) else layers(FULL)(c)


def rotary_pairs(c: Any) -> int:
    named = (c.get(name) for name in ("rotary_width", "qk_rope_head_dim", "head_dim", "kv_channels"))
    width = next(filter(None, named), None) or c.hidden // c.heads
    return int(width * (c.get("partial_rotary_factor") or 1.0)) // 2


def _factors(pairs: int) -> dict[str, list[float]]:
    return {
        "short_factor": [1.0 + index / 4 for index in range(pairs)],
        "long_factor": [2.0 + index for index in range(pairs)],
    }


def resized_factors(c: Any, released: dict[str, Any]) -> dict[str, Any]:
    """A released config's own RoPE parameters. Only its lists depend on the size of a head."""
    return released | (_factors(rotary_pairs(c)) if "long_factor" in released else {})


def rope(c: Any) -> dict[str, Any]:
    """The drawn RoPE variant. The original context is so short that every variant bends a tiny input."""
    pairs = rotary_pairs(c)
    if isinstance(c.rope_type, dict):
        return resized_factors(c, c.rope_type) | c.get("rope_extra", {})
    scaled = {"factor": 16.0, "original_max_position_embeddings": c.rope_length}
    variants: dict[str, dict[str, Any]] = {
        "linear": {"factor": 4.0},
        "dynamic": {"factor": 4.0},
        "yarn": scaled | ({"mscale": 1.0, "mscale_all_dim": 0.7} if c.get("kv_lora_rank") else {}),
        "llama3": scaled | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "longrope": scaled | _factors(pairs),
    }
    variant = "linear" if c.rope_type == "dynamic" and pairs < 2 else c.rope_type  # HF divides by pairs - 1.
    parameters = {"rope_type": variant, "rope_theta": c.rope_theta} | variants.get(variant, {})
    if c.get("partial_rotary_factor") is not None:
        parameters["partial_rotary_factor"] = c.partial_rotary_factor
    return parameters | c.get("rope_extra", {})


def _rope_by_layer_type(c: Any, template: dict[str, Any]) -> dict[str, Any]:
    if not any(isinstance(value, dict) for value in template.values()):
        return rope(c)
    if isinstance(c.rope_type, dict):
        return c.rope_type
    # Windowed layers get a base of their own, so that mixing up the two shows.
    return {kind: rope(c) | ({"rope_theta": 500.0} if kind == SLIDING else {}) for kind in template}
