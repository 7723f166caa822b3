"""Helpers whose source is copied into reproducers, so they may use only torch, transformers and TL."""

from typing import Any

import torch
import transformers
from torch import Tensor


def draw_weights(hf: Any, seed: int) -> None:
    torch.manual_seed(seed)
    for w in filter(torch.is_floating_point, hf.state_dict().values()):
        w.copy_(torch.randn(w.shape) / w.shape[-1] ** 0.5 if w.ndim > 1 else w + torch.rand(w.shape) - 0.5)


def make_identity(norm: Any) -> None:
    for name, weight in norm.named_parameters():
        weight.data.fill_(name == "weight")
    gain = getattr(norm, "weight", None)
    if gain is not None and norm(torch.arange(len(gain)).to(gain)[None, None] % 2 * 2 - 1).max() > 1.5:
        gain.data.zero_()  # This norm multiplies by 1 + w.


def tiny_tokenizer() -> Any:
    vocab = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *"01234abcdefgh"])}
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>"}
    return transformers.GPT2Tokenizer(vocab=vocab, merges=[], add_bos_token=True, name_or_path="tiny", **special)


def remote_classes(key: str, source: str, revision: str | None) -> tuple[Any, Any]:
    import transformer_lens.model_bridge  # noqa: F401
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
    from transformer_lens.model_bridge.sources import build_bridge_config_from_hf
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    config = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=True)
    cfg = build_bridge_config_from_hf(config, key, source, torch.float32)
    # Much Hub code predates transformers 5 and imports only after the adapter has prepared for it.
    loading = {"config": config, "revision": revision, "trust_remote_code": True}
    ArchitectureAdapterFactory.select_architecture_adapter(cfg).prepare_loading(source, loading)
    models = sorted((ref for auto, ref in config.auto_map.items() if "Model" in auto), key=lambda r: "LM" not in r)
    reference = next((ref for ref in models if ref.lower().endswith(key.lower())), models[0])
    model_class = get_class_from_dynamic_module(reference, source, revision=revision)
    model_class.register_for_auto_class(next(auto for auto, ref in config.auto_map.items() if ref == reference))
    return type(config), model_class


def output(hf: Any, x: Tensor, kw: dict[str, Any]) -> Tensor:
    return result if torch.is_tensor(result := hf(x, **kw)) else result[0]


def input_of(hf: Any, path: str, x: Tensor, kw: dict[str, Any]) -> Tensor:
    seen: list[Tensor] = []
    with hf.get_submodule(path).register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())):
        hf(x, **kw)
    return seen[-1]


def logits_before_cap(hf: Any, head: str, x: Tensor, kw: dict[str, Any]) -> Tensor:
    # A soft cap is linear near zero, so shrinking the head's output switches it off.
    with hf.get_submodule(head).register_forward_hook(lambda _, __, logits: logits / 2**24):
        return output(hf, x, kw) * 2**24


def centred(values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True)


def comparable(bridge: Any, values: Tensor) -> Tensor:
    # Compatibility mode may shift all logits, or the whole stream, by a constant.
    return centred(values) if bridge.compatibility_mode else values


def wave(shape: Any) -> Tensor:
    """Irregular values that need no seed."""
    return (torch.arange(torch.Size(shape).numel()) + 1).double().square().sin().float().reshape(shape)
