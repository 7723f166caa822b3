"""The steps that make a model from custom code. Their source is copied into reproducers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from harness.models.building import booted


def prepared_config(key: str, source: str, revision: str | None, config: Any = None) -> Any:
    """Much Hub code predates transformers 5, and imports or runs only after the adapter has prepared for it."""
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
    from transformer_lens.model_bridge.sources import build_bridge_config_from_hf

    config = config or transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=True)
    cfg = build_bridge_config_from_hf(config, key, source, torch.float32)
    loading = {"config": config, "revision": revision, "trust_remote_code": True}
    ArchitectureAdapterFactory.select_architecture_adapter(cfg).prepare_loading(source, loading)
    return loading["config"]


def let_in_by_adapter(hf: Any, key: str, source: str, revision: str | None) -> Any:
    """TL's users reach custom code only through prepare_loading, which may refuse a config."""
    prepared_config(key, source, revision, hf.config)
    return hf


def remote_model_class(key: str, source: str, revision: str | None) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    auto_map = prepared_config(key, source, revision).auto_map
    models = sorted((ref for auto, ref in auto_map.items() if "Model" in auto), key=lambda ref: "LM" not in ref)
    reference = next((ref for ref in models if ref.lower().endswith(key.lower())), models[0])
    model_class = get_class_from_dynamic_module(reference, source, revision=revision)
    autos = [auto for auto, ref in auto_map.items() if ref == reference]
    model_class.register_for_auto_class(min(autos, key=lambda auto: ("CausalLM" not in auto, "LM" not in auto)))
    return model_class


def remote_config_class(source: str, revision: str | None) -> Any:
    return type(transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=True))


@contextlib.contextmanager
def without_old_memory() -> Iterator[None]:
    """torch.empty gives NaN meanwhile, so that what the code leaves unfilled is the same in every process."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)


def drawn_custom_model(config: Any, model_class: Any, seed: int) -> Any:
    """Buffers stay as they are: older code saves its RoPE tables with the weights."""
    torch.manual_seed(seed)
    with without_old_memory():
        hf = model_class(config).eval().float()
    torch.manual_seed(seed)
    for w in (parameter.data for parameter in hf.parameters()):
        noise = torch.rand(w.shape) - 0.5
        w.copy_(torch.randn(w.shape) / w.shape[-1] ** 0.5 if w.ndim > 1 else w.nan_to_num(1.0) + noise)
    return hf


def with_call_defaults(model: Any, zeros: list[str], switches: list[str], same_noise: bool) -> Any:
    """Give each pass the further arguments that the code needs: a zero for each row, or True. With `same_noise`, a
    model that draws random numbers draws the same ones in every pass."""
    hf = getattr(model, "original_model", model)

    def complete(_: Any, args: Any, kwargs: Any) -> Any:
        if same_noise:
            torch.manual_seed(0)
        rows = len(next(value for value in (*args, *kwargs.values()) if torch.is_tensor(value)))
        return args, {name: torch.zeros(rows) for name in zeros} | dict.fromkeys(switches, True) | kwargs

    hf.register_forward_pre_hook(complete, with_kwargs=True)
    return model


def save_custom_model(hf: Any, folder: str) -> None:
    """The files of a Hub repository. save_pretrained often fails on older code, which TL's users never ask of it."""
    from safetensors.torch import save_file
    from transformers.dynamic_module_utils import custom_object_save

    custom_object_save(hf, folder, config=hf.config)
    hf.config.save_pretrained(folder)
    weights = {name: weight.contiguous().clone() for name, weight in hf.state_dict().items()}
    save_file(weights, f"{folder}/model.safetensors", metadata={"format": "pt"})


def booted_custom_model(hf: Any, **options: Any) -> Any:
    with without_old_memory():
        return booted(hf, save_custom_model, trust_remote_code=True, **options)
