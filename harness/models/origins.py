"""Where an architecture's models come from, and how TL is made to wrap them.

Each origin also spells its own steps as source, for reproducers.
"""

from __future__ import annotations

import copy
import inspect
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module

from harness.core.case import ATTENTION, Case
from harness.models.registry import adapter_for
from harness.models.standalone import draw_weights, tiny_tokenizer
from harness.space import fields
from harness.space.knobs import Space
from harness.space.rules import Rule, draw, follow, size
from harness.space.scope import Schema

_tokenizer = cache(tiny_tokenizer)
_FROM_MODULE = "from transformer_lens.model_bridge.sources import build_bridge_from_module"
_BRIDGE = "from transformer_lens.model_bridge import TransformerBridge"
_TL_CONFIG = "from transformer_lens.config import TransformerBridgeConfig"
_FACTORY = "from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory"


@dataclass(frozen=True)
class Source:
    """Lines of a reproducer."""

    imports: list[str]
    lines: list[str]


def keywords(values: Mapping[Any, Any]) -> str:
    if all(name.isidentifier() for name in values):
        return ", ".join(f"{name}={value!r}" for name, value in values.items())
    return f"**{values!r}"


def _experts_for(dtype: torch.dtype) -> dict[str, str]:
    """The grouped expert kernels have no float64."""
    return {"experts_implementation": "eager"} if dtype == torch.float64 else {}


class Origin:
    """A model class that transformers ships."""

    has_model = True
    has_drawn_weights = True
    adapter_under_test: type | None = None  # One that TL does not ship, so a script must register it.

    def __init__(self, key: str, model_class: Any, config_class: Any = None) -> None:
        self.key, self.model_class = key, model_class
        self.config_class = config_class or model_class.config_class
        self.main_input: str = getattr(model_class, "main_input_name", "input_ids")

    def space(self, seed: int) -> Space:
        impossible = frozenset() if self.model_class._supports_sdpa else frozenset({"sdpa"})
        needs_media = self.main_input != "input_ids"
        return Space(self.key, Schema.of(self.config_class), seed=seed, impossible=impossible, needs_media=needs_media)

    def allocate(self, case: Case) -> Any:
        config = copy.deepcopy(case.config) | {"architectures": [self.key]}
        kernels = {"attn_implementation": config.pop(ATTENTION, "eager")} | _experts_for(getattr(torch, case.dtype))
        return self.model_class(self.config_class(**config, **kernels))

    def build(self, case: Case) -> Any:
        torch.manual_seed(case.weight_seed)
        model = self.allocate(case).eval()
        if self.has_drawn_weights:
            draw_weights(model, case.weight_seed)
        if case.nudge:
            for weight in model.parameters():
                weight.data.mul_(1 + case.nudge * torch.randn(weight.shape))
        return model.double() if case.dtype == "float64" else model

    def wrap(self, model: Any, case: Case) -> Any:
        if case.loader == "module":
            return build_bridge_from_module(model, self.key, hf_config=model.config)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            options = self._boot_options(case)
            return TransformerBridge.boot_transformers(folder, tokenizer=_tokenizer(), dtype=model.dtype, **options)

    def reloaded(self, model: Any) -> Any:
        """HF's own round trip through a checkpoint."""
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            return self.model_class.from_pretrained(folder, attn_implementation="eager", **_experts_for(model.dtype))

    def _boot_options(self, case: Case) -> dict[str, Any]:
        overrides: dict[str, Any] = {} if self.key == self.model_class.__name__ else {"architectures": [self.key]}
        if case.dtype == "float64":
            overrides["_experts_implementation_internal"] = "eager"
        return {"device": "cpu"} | ({"hf_config_overrides": overrides} if overrides else {})

    def registration_source(self) -> Source:
        if self.adapter_under_test is None:
            return Source([], [])
        file = os.path.abspath(inspect.getfile(self.adapter_under_test))
        loaded = f"runpy.run_path({file!r})[{self.adapter_under_test.__name__!r}]"
        lines = [
            f"SUPPORTED_ARCHITECTURES[{self.key!r}] = {loaded}",
            f"ArchitectureAdapterFactory.register_adapter({self.key!r}, SUPPORTED_ARCHITECTURES[{self.key!r}])",
        ]
        return Source(["import runpy", f"{_FACTORY}, SUPPORTED_ARCHITECTURES"], lines)

    def _class_source(self) -> tuple[str, str]:
        return f"transformers.{self.config_class.__name__}", f"transformers.{self.model_class.__name__}"

    def build_source(self, case: Case) -> Source:
        """Defines `hf`, inside the script's `build()`."""
        config_class, model_class = self._class_source()
        defaults = {field.name: field.default for field in fields.fields_of(self.config_class)}
        needed = {k: v for k, v in case.config.items() if k not in defaults or repr(defaults[k]) != repr(v)}
        attention = needed.pop(ATTENTION, "eager")
        config = f"{config_class}({keywords(needed | {'architectures': [self.key], 'attn_implementation': attention})})"
        return Source([], [f"hf = {model_class}({config}).eval()"])

    def wrap_source(self, case: Case) -> Source:
        """Defines `bridge`."""
        if case.loader == "module":
            line = f"bridge = build_bridge_from_module(model := build(), {self.key!r}, hf_config=model.config)"
            return Source([_FROM_MODULE], [line])
        options = keywords(self._boot_options(case))
        boot = f"bridge = TransformerBridge.boot_transformers(folder.name, tokenizer=tiny_tokenizer(), {options})"
        lines = ["folder = tempfile.TemporaryDirectory()", "build().save_pretrained(folder.name)", boot]
        return Source(["import tempfile", _BRIDGE], lines)


class RemoteCode(Origin):
    """Model code from a folder or the Hub, run because the user asked."""

    def __init__(self, key: str, classes: tuple[Any, Any], source: str, revision: str | None) -> None:
        super().__init__(key, classes[1], classes[0])
        self._call = f"remote_classes({key!r}, {source!r}, {revision!r})"

    def _boot_options(self, case: Case) -> dict[str, Any]:
        return super()._boot_options(case) | {"trust_remote_code": True}

    def _class_source(self) -> tuple[str, str]:
        return f"{self._call}[0]", f"{self._call}[1]"


class Checkpoint(Origin):
    """Real weights. Only the inputs and the bridge's options are drawn."""

    has_drawn_weights = False

    def __init__(self, origin: Origin, location: str) -> None:
        super().__init__(origin.key, origin.model_class, origin.config_class)
        self._origin, self._location = origin, location

    def space(self, seed: int) -> Space:
        impossible = frozenset({"final_norm"} | (set() if self.model_class._supports_sdpa else {"sdpa"}))
        return Space(self.key, Schema("", {}, {}, {}, []), seed=seed, impossible=impossible)

    def _loading(self, case: Case) -> dict[str, Any]:
        return {"attn_implementation": case.config[ATTENTION], "dtype": "float32"}

    def allocate(self, case: Case) -> Any:
        experts = _experts_for(getattr(torch, case.dtype))
        return self.model_class.from_pretrained(self._location, **self._loading(case), **experts)

    def _boot_options(self, case: Case) -> dict[str, Any]:
        return self._origin._boot_options(case)

    def build_source(self, case: Case) -> Source:
        model_class = self._origin._class_source()[1]
        return Source([], [f"hf = {model_class}.from_pretrained({self._location!r}, {keywords(self._loading(case))})"])


_TL_SIZES: dict[str, Rule] = {
    "d_model": size(48, 24),
    "n_heads": size(4, 6),
    "d_head": size(lambda c: c.d_model // c.n_heads, 16),
    "n_layers": size(2, rare=[3, 1]),
    "n_ctx": size(64),
    "d_vocab": size(59, lambda c: c.d_model),
    "d_mlp": size(56, lambda c: c.d_model),
    "output_logits_soft_cap": draw(-1.0, 0.7),
}


def _tl_config(case: Case) -> dict[str, Any]:
    return {name: value for name, value in case.config.items() if name != ATTENTION}


class Native(Origin):
    """TL's own model class. The oracle is the same model before it is wrapped."""

    def __init__(self, key: str) -> None:
        from transformer_lens.model_bridge.sources.native import NativeModel

        super().__init__(key, NativeModel, TransformerBridgeConfig)

    def space(self, seed: int) -> Space:
        rules: dict[str, Any] = _TL_SIZES | {
            "n_key_value_heads": size(None, lambda c: c.n_heads // 2, 1),
            "act_fn": draw("gelu", "relu", "silu", rare=["gelu_new"]),
            "normalization_type": draw("LN", "RMS", rare=["LNPre", "RMSPre", None]),
            "positional_embedding_type": draw("standard", "rotary", rare=["shortformer"]),
            "rotary_dim": size(lambda c: c.d_head // 2 * 2, 2),
            "rotary_base": draw(10000, 50),
            "attention_dir": draw("causal", rare=["bidirectional"]),
            "attn_scores_soft_cap": draw(-1.0, 0.7),
            "use_attn_scale": draw(True, False),
            "attn_scale": draw(-1.0, 2.0),
            "eps": draw(1e-5, 0.05),
            "d_vocab_out": follow(lambda c: c.d_vocab),
            **{flag: draw(False, True) for flag in ("gated_mlp", "final_rms")},
            "attn_only": draw(False, rare=[True]),
        }
        return Space(self.key, Schema("", rules, {}, {}, []), seed=seed, impossible=frozenset({"loader"}))

    def allocate(self, case: Case) -> Any:
        return self.model_class(TransformerBridgeConfig(**_tl_config(case)))

    def wrap(self, model: Any, case: Case) -> Any:
        return build_bridge_from_module(model, self.key, tl_config=model.cfg)

    def build_source(self, case: Case) -> Source:
        imports = [_TL_CONFIG, "from transformer_lens.model_bridge.sources.native import NativeModel"]
        return Source(imports, [f"hf = NativeModel(TransformerBridgeConfig({keywords(_tl_config(case))})).eval()"])

    def wrap_source(self, case: Case) -> Source:
        line = f"bridge = build_bridge_from_module(model := build(), {self.key!r}, tl_config=model.cfg)"
        return Source([_FROM_MODULE], [line])


class AdapterOnly(Origin):
    """No model can be built, but the adapter can, with the multipliers that its source reads."""

    has_model = False

    def __init__(self, key: str, adapter: type, reason: str) -> None:
        self.key, self._adapter, self.reason = key, adapter, reason

    def space(self, seed: int) -> Space:
        files = {inspect.getfile(cls) for cls in self._adapter.__mro__[:-2]}
        source = "".join(Path(file).read_text(encoding="utf-8") for file in sorted(files))
        read = set(re.findall(r'cfg(?:\.|,\s*")(\w+)', source))
        multipliers = sorted(name for name in read if re.fullmatch(rf"{fields.MULTIPLIER}|dim_model_base", name))
        rules = {name: draw(1.0, 2.5, 0.25) for name in multipliers} | _TL_SIZES
        space = Space(self.key, Schema("", rules, {}, {}, []), seed=seed, base={"loader": "adapter"})
        return space.without_settings()

    def adapter(self, case: Case) -> Any:
        cfg = TransformerBridgeConfig.from_dict(_tl_config(case) | {"architecture": self.key})
        vars(cfg).update(_tl_config(case))
        return adapter_for(cfg)

    def wrap_source(self, case: Case) -> Source:
        lines = [
            f"values = dict({keywords(_tl_config(case) | {'architecture': self.key})})",
            "vars(cfg := TransformerBridgeConfig.from_dict(values)).update(values)",
            "adapter = ArchitectureAdapterFactory.select_architecture_adapter(cfg)",
        ]
        return Source(["import transformer_lens.model_bridge", _TL_CONFIG, _FACTORY], lines)
