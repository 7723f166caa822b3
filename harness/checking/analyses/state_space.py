"""Probes of what a cache reconstructs about a state-space mixer."""

from typing import Any

import torch
import transformers
from torch import Tensor


def cached_mixers(bridge: Any, text: Tensor, eager_scan: bool) -> Any:
    """With `eager_scan` TL runs the recurrence itself, in place of HF's kernel."""
    from transformer_lens.model_bridge.generalized_components.ssm_protocol import find_ssm_mixer

    mixers = [mixer for mixer in map(find_ssm_mixer, bridge.blocks) if mixer is not None]
    try:
        for mixer in mixers:
            mixer.eager_scan = eager_scan
        return bridge.run_with_cache(text, use_cache=False)[1]
    finally:
        for mixer in mixers:
            mixer.eager_scan = False


def mixers_are_listed(cache: Any, layers: list[int]) -> tuple[Tensor, Tensor]:
    """ssm_layers names the blocks that have a state-space mixer in HF."""
    return torch.tensor(cache.ssm_layers()) + 1.0, torch.tensor(layers) + 1.0


def stacks_only_if_every_block_mixes(bridge: Any, text: Tensor, every: bool) -> tuple[float, float]:
    """The states of all layers are one tensor if every block has a mixer, and otherwise a dict by layer."""
    return 1.0 + torch.is_tensor(cached_mixers(bridge, text, False).compute_ssm_state()), 1.0 + every


def hf_state(hf: Any, tokens: Tensor, layer: int) -> Tensor:
    """The recurrent state that HF keeps for generating on from these tokens."""
    result = hf(tokens, use_cache=True)
    kept = getattr(result, "cache_params", None) or result.past_key_values
    state = kept.layers[layer].recurrent_states
    return state if torch.is_tensor(state) else state[0]


def state_is_hfs(bridge: Any, hf: Any, text: Tensor, layer: int, step: int, eager_scan: bool) -> tuple[Tensor, Tensor]:
    """compute_ssm_state gives HF's recurrent state after that token, whichever way it is asked for."""
    cache, expected = cached_mixers(bridge, text, eager_scan), hf_state(hf, text[:, : step + 1], layer)
    steps = cache.compute_ssm_state()[layer]
    # A gated delta net has time before its heads, and Mamba after them.
    time = 1 if "linear_attn" in bridge.blocks[layer]._modules else 2
    ways = [steps.select(time, step), *(cache.compute_ssm_state(layer, at) for at in (step, step - text.shape[1]))]
    return torch.stack(ways), torch.stack([expected] * 3)


def inside_mixer(hf: Any, text: Tensor, path: str) -> list[tuple[str, Tensor]]:
    """Each tensor that HF's mixer computes, after the name of the operation."""
    seen: list[tuple[str, Tensor]] = []

    class Record(torch.overrides.TorchFunctionMode):
        inside = False

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if self.inside and torch.is_tensor(result) and result.is_floating_point():
                seen.append((func.__name__, result.clone()))
            return result

    mixer, mode = hf.get_submodule(path), Record()
    before = mixer.register_forward_pre_hook(lambda *_: setattr(mode, "inside", True))
    with before, mixer.register_forward_hook(lambda *_: setattr(mode, "inside", False)), mode:
        hf(text, use_cache=False)
    return seen


def nearest(value: Tensor, seen: list[tuple[str, Tensor]]) -> Tensor:
    """The tensor of HF's that is most like this [batch, channel, position] one, with its channels first or last."""
    batch, channels, length = value.shape
    alike = [tensor for _, tensor in seen if tensor.numel() == value.numel()]
    layouts = [t.reshape(value.shape) for t in alike] + [t.reshape(batch, length, channels).mT for t in alike]
    return min(layouts, key=lambda tensor: float((tensor - value).abs().nan_to_num(1e30).max()))


def attention_gives_scan_output(
    bridge: Any, hf: Any, text: Tensor, layer: int, path: str, eager_scan: bool
) -> tuple[Tensor, ...]:
    """The effective attention with dt, applied to the scan's input and with the skip D, gives HF's scan output."""
    attention = cached_mixers(bridge, text, eager_scan).compute_ssm_effective_attention(include_dt_scaling=True)[layer]
    mixer, seen = hf.get_submodule(path), inside_mixer(hf, text, path)
    batch, heads, length, _ = attention.shape
    convolved = next(tensor for operation, tensor in seen if operation == "conv1d")[..., :length]
    x = transformers.activations.ACT2FN[mixer.activation](convolved)[:, : mixer.out_proj.in_features]
    x = x.reshape(batch, heads, -1, length)
    mixed = (x @ attention.mT + mixer.D[:, None, None] * x).flatten(1, 2)
    return mixed, nearest(mixed, seen), x.abs() @ attention.abs().mT


def forms_of_attention_agree(
    bridge: Any, hf: Any, text: Tensor, layer: int, path: str, eager_scan: bool
) -> tuple[Tensor, Tensor]:
    """The plain effective attention lacks only HF's dt, and is the sum over state coordinates where those are kept."""
    attention = cached_mixers(bridge, text, eager_scan).compute_ssm_effective_attention
    plain, scaled = attention(layer), attention(layer, include_dt_scaling=True)
    dt = nearest(
        (scaled * plain).sum(-2) / plain.float().square().sum(-2).clamp(min=1e-30), inside_mixer(hf, text, path)
    )
    forms = [plain]
    if hf.get_submodule(path).A_log.ndim == 2:  # Only Mamba-1 decays each state coordinate at its own rate.
        forms.append(attention(layer, per_state_coord=True).sum(2))
    return torch.stack(forms) * dt[:, :, None], torch.stack([scaled] * len(forms))
