"""What the hooks around one HF module promise."""

from __future__ import annotations

from harness.checking.meanings.place import Form, Place
from harness.models.sites import is_projection
from harness.models.tapping import is_matrix
from harness.models.trace import Trace

ALIASES = {
    "hook_embed": ["embed.hook_out"],
    "hook_pos_embed": ["pos_embed.hook_out", "conv_pos_embed.hook_out", "hook_out"],
    "hook_unembed": ["unembed.hook_out"],
    "hook_hidden_states": ["hook_out"],
    "hook_expert_weights": ["gate.hook_expert_weights", "router.hook_expert_weights"],
    "hook_expert_indices": ["gate.hook_expert_indices", "router.hook_expert_indices"],
    "hook_router_scores": ["hook_second_output"],
    "hook_in_proj": ["in_proj.hook_out", "in.hook_out"],
    "hook_conv": ["conv1d.hook_out", "conv.hook_out"],
    "hook_gated": ["out.hook_in"],
    "hook_gate": ["gate.hook_out", "hook_second_input"],
    **{f"hook_{part}": [f"{part}.hook_out"] for part in "qkv"},
    **{f"hook_{part}_normed": [f"{part}_norm.hook_out"] for part in "qk"},
    "hook_attn_out": ["ln1_post.hook_out", "post_attention_layernorm.hook_out", "attn.hook_out"],
    "hook_mlp_out": ["ln2_post.hook_out", "post_feedforward_layernorm.hook_out", "mlp.hook_out"],
    "hook_z": ["o.hook_in"],
    "hook_vision_embed": ["embeddings.hook_out"],
    **{f"hook_{part}": [f"{part}.hook_out"] for part in ("x_proj", "dt_proj", "inner_norm", "kv")},
    **{f"hook_{part}": ["hook_out"] for part in ("ssm_out", "vision_out", "audio_features")},
    **{f"hook_{part}_{end}": [f"hook_{end}"] for part in ("linear_attn", "vision_proj") for end in ("in", "out")},
    **{
        f"hook_{part}_{end}": [f"{part}.hook_{end}"]
        for part in ("mixer", "time_mix", "channel_mix")
        for end in ("in", "out")
    },
}
"""A name -> the hooks beside it that it stands for, by TL's docs and docstrings. The first that exists counts."""

_STEPS = {
    "hook_in": ("in", "input of"),
    "hook_out": ("out", "output of"),
    "hook_scale": ("scale", "denominator of"),
    "hook_normalized": ("normalized", "normalised input, before the gain, of"),
    "hook_second_input": ("in+1", "second input of"),
    "hook_second_output": ("out+1", "second output of"),
    "hook_cos": ("out", "output of"),
    "hook_sin": ("out+1", "second output of"),
}


def module_meanings(trace: Trace, path: str) -> dict[str, list[Place]]:
    nodes = {hook: (trace.named.get(f"{path}:{step}"), words) for hook, (step, words) in _STEPS.items()}
    if nodes["hook_out"][0] is None and "Conv" in type(trace.modules.get(path)).__name__:
        # A state-space mixer convolves with this module's weight and never calls the module.
        for node in (node for node in trace.nodes if node.name == f"{path.rpartition('.')[0]}:conv1d.0"):
            trimmed = node.onward(lambda child: child.operation == "getitem")
            source = node.parents[0].line(lambda step: step.operation != "to")
            return {
                "hook_in": [Place(step, f"input of {path}") for step in source],
                "hook_out": [Place(step, f"output of {path}") for step in trimmed],
            }
    if path.endswith("attn") or f"{path}:softmax.0" in trace.named:  # Its tables are inputs.
        del nodes["hook_cos"], nodes["hook_sin"]
    found = {hook: [Place(node, f"{words} {path}")] for hook, (node, words) in nodes.items() if node}
    if path.endswith("_hc"):  # A hyper-connection returns its weights, its mixing matrix and then the stream.
        outputs = {"hook_post": "out", "hook_comb": "out+1", "hook_out": "out+2"}
        found |= {
            hook: [Place(trace.named[f"{path}:{step}"], f"output of {path}")]
            for hook, step in outputs.items()
            if f"{path}:out+2" in trace.named
        }
    return found


def router_meanings(trace: Trace, path: str) -> dict[str, list[Place]]:
    """A router returns its choice of experts, their weights, and a logit for each expert, in any order."""
    outputs = [node for step in ("", "+1", "+2", "+3", "+4") if (node := trace.named.get(f"{path}:out{step}"))]
    chosen = next((node for node in outputs if not node.value.is_floating_point() and node.value.ndim == 2), None)
    floats = [node for node in outputs if node.value.is_floating_point()]
    if not floats or len(floats) == len(outputs):
        return {}
    logits = max(floats, key=lambda node: node.value.numel())
    # The router has made its choice by the time that it returns, so the logits that count are those inside it.
    made = logits if is_matrix(logits.module) else logits.parents[0]
    if logits.value.shape[-1] == 1:  # This router returns only the best expert's share.
        made = next((node for node in trace.nodes[::-1] if is_projection(node) and node.is_inside(path)), made)
    meanings = {"hook_out": [Place(made, "router logits")]}
    if chosen is not None:
        weights = [node for node in floats if node is not logits and node.value.shape == chosen.value.shape]
        spread = [Place(n, "expert weights", logits.value.shape[:], form=Form.BY_EXPERT, other=chosen) for n in weights]
        meanings |= {"hook_expert_indices": [Place(chosen, "chosen experts")], "hook_expert_weights": spread}
    return meanings
