"""The steps that make HF's model and the bridge. Their source is copied into reproducers."""

import subprocess
import tempfile
from typing import Any
from unittest import mock

import torch
import transformers
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module


def drawn_model(config: Any, model_class: Any, seed: int) -> Any:
    torch.default_generator.manual_seed(seed)
    hf = model_class(config).eval()
    torch.default_generator.manual_seed(seed)
    for w in filter(torch.is_floating_point, hf.state_dict().values()):
        w.copy_(torch.randn(w.shape) / w.shape[-1] ** 0.5 if w.ndim > 1 else w + torch.rand(w.shape) - 0.5)
    return hf


def pretrained_model(model_class: Any, location: str, **options: Any) -> Any:
    return model_class.from_pretrained(location, **options).eval()


def nudged(hf: Any, amount: float, seed: int) -> Any:
    torch.manual_seed(seed + hash(amount) % 1000 + 1)
    for weight in hf.parameters():
        weight.data.mul_(1 + amount * torch.randn(weight.shape))
    return hf


def cast(hf: Any, dtype: torch.dtype) -> Any:
    return hf.to(dtype)


def with_identity_norm(hf: Any, path: str) -> Any:
    norm = hf.get_submodule(path)
    for name, weight in norm.named_parameters():
        weight.data.fill_(name == "weight")
    gain = getattr(norm, "weight", None)
    if gain is not None and norm(torch.arange(len(gain)).to(gain)[None, None] % 2 * 2 - 1).max() > 1.5:
        gain.data.zero_()  # This norm multiplies by 1 + w.
    return hf


def wrapped(hf: Any, key: str) -> Any:
    return build_bridge_from_module(hf, key, hf_config=hf.config)


def wrapped_native(model: Any, key: str) -> Any:
    return build_bridge_from_module(model, key, tl_config=model.cfg)


def tiny_tokenizer() -> Any:
    vocab = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *"01234abcdefgh"])}
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>"}
    return transformers.GPT2Tokenizer(vocab=vocab, merges=[], add_bos_token=True, name_or_path="tiny", **special)


def booted(hf: Any, save: Any = None, **options: Any) -> Any:
    """Save the model, and load it as boot_transformers loads one from the Hub."""

    class WithoutInstalls(subprocess.Popen):  # type: ignore[type-arg]
        # For a multimodal checkpoint TL runs `pip install torchvision`, which can replace torch.
        def __init__(self, args: Any, *more: Any, **keywords: Any) -> None:
            if "pip" in args and "install" in args:
                raise PermissionError("nothing may be installed here")
            super().__init__(args, *more, **keywords)

    with tempfile.TemporaryDirectory() as folder, mock.patch("subprocess.Popen", WithoutInstalls):
        (save or type(hf).save_pretrained)(hf, folder)
        return TransformerBridge.boot_transformers(folder, tokenizer=tiny_tokenizer(), dtype=hf.dtype, **options)


def in_compatibility_mode(bridge: Any, **flags: bool) -> Any:
    bridge.enable_compatibility_mode(**flags)
    return bridge


def lone_adapter(**values: Any) -> Any:
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory

    cfg = TransformerBridgeConfig.from_dict(values)
    vars(cfg).update(values)
    return ArchitectureAdapterFactory.select_architecture_adapter(cfg)
