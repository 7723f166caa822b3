"""Where an architecture's models come from, and the steps by which they are built and wrapped."""

from __future__ import annotations

import copy
import inspect
import re
import tempfile
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformer_lens.config import TransformerBridgeConfig

from harness.core.case import ATTENTION, Case
from harness.models import building
from harness.models.steps import Step, perform
from harness.space import fields
from harness.space.knobs import Space
from harness.space.rules import MANY_LAYERS, Rule, draw, follow, size
from harness.space.scope import Schema


def expert_kernel(case: Case) -> dict[str, str]:
    """HF's grouped expert kernel takes tiny sizes only in float32."""
    return {} if case.dtype == "float32" else {"experts_implementation": "eager"}


class Origin(ABC):
    has_drawn_weights = True
    is_custom_code = False

    def __init__(self, key: str) -> None:
        self.key = key
        self.adapter_under_test: type | None = None  # One that TL does not ship, so a script must register it.

    @property
    def has_model(self) -> bool:
        return isinstance(self, ModelOrigin)

    @abstractmethod
    def space(self, seed: int) -> Space: ...


class ModelOrigin(Origin):
    """A model class that transformers ships."""

    def __init__(self, key: str, model_class: Any, config_class: Any = None) -> None:
        super().__init__(key)
        self.model_class = model_class
        self.config_class = config_class or model_class.config_class
        self.main_input: str = getattr(model_class, "main_input_name", "input_ids")
        self._classes: tuple[Any, Any] = self.config_class, model_class  # As the steps name them.
        self.modules = frozenset({model_class.__module__, self.config_class.__module__})  # Grows as models are built.

    def space(self, seed: int) -> Space:
        impossible = frozenset() if self.model_class._supports_sdpa else frozenset({"sdpa"})
        needs_media = self.main_input != "input_ids"
        return Space(self.key, self.schema(), seed=seed, impossible=impossible, needs_media=needs_media)

    def schema(self) -> Schema:
        return Schema.of(self.config_class)

    @cached_property
    def _defaults(self) -> dict[str, str]:
        return {field.name: repr(field.default) for field in fields.fields_of(self.config_class)}

    def config_step(self, case: Case) -> Step:
        # None is left in: it also stands for a field whose default is made by a factory, or is missing.
        needed = {k: v for k, v in case.config.items() if v is None or self._defaults.get(k) != repr(v)}
        needed = copy.deepcopy(needed) | {"architectures": [self.key]}
        kernel = needed.pop(ATTENTION, "eager")
        parts = {name: needed[name] for name in getattr(self.config_class, "sub_configs", ()) if needed.get(name)}
        kernels = {name: part.pop(ATTENTION, kernel) for name, part in parts.items()}  # A tower may have its own.
        kernel = {"": kernel, **kernels} if {*kernels.values()} - {kernel} else kernel
        return Step("config", self._classes[0], **needed, attn_implementation=kernel, **expert_kernel(case))

    def _first_steps(self, case: Case) -> list[Step]:
        return [self.config_step(case), Step("hf", building.drawn_model, self._classes[1], seed=case.weight_seed)]

    def model_steps(self, case: Case) -> list[Step]:
        steps = self._first_steps(case)
        if case.nudge:
            steps.append(Step("hf", building.nudged, case.nudge, seed=case.weight_seed))
        if case.dtype != "float32":
            steps.append(Step("hf", building.cast, getattr(torch, case.dtype)))
        return steps

    def wrap_steps(self, case: Case) -> list[Step]:
        if case.loader == "module":
            return [Step("bridge", building.wrapped, self.key)]
        return [Step("bridge", building.booted, **self.boot_options(case))]

    def boot_options(self, case: Case) -> dict[str, Any]:
        overrides: dict[str, Any] = {} if self.key == self.model_class.__name__ else {"architectures": [self.key]}
        overrides |= {f"_{name}_internal": value for name, value in expert_kernel(case).items()}
        return {"device": "cpu"} | ({"hf_config_overrides": overrides} if overrides else {})

    def head_of(self, model: Any) -> Any:
        """The module that makes the logits of a vocabulary, or None."""
        return model.get_output_embeddings()

    def build(self, case: Case) -> Any:
        return perform(self.model_steps(case))

    def wrap(self, model: Any, case: Case) -> Any:
        return perform(self.wrap_steps(case), model)

    def save(self, model: Any, folder: str) -> None:
        model.save_pretrained(folder)

    def reloaded(self, model: Any, case: Case) -> Any:
        """HF's own round trip through a checkpoint."""
        with tempfile.TemporaryDirectory() as folder:
            self.save(model, folder)
            return self.model_class.from_pretrained(folder, attn_implementation="eager", **expert_kernel(case))


_TL_SIZES: dict[str, Rule] = {
    "d_model": size(48, 24),
    "n_heads": size(4, 6),
    "d_head": size(lambda c: c.d_model // c.n_heads, 16),
    "n_layers": size(2, rare=[3, 1], extreme=MANY_LAYERS),
    "n_ctx": size(128),
    "d_vocab": size(59, lambda c: c.d_model),
    "d_mlp": size(56, lambda c: c.d_model),
    "output_logits_soft_cap": draw(-1.0, 0.7),
}


def _tl_config(case: Case) -> dict[str, Any]:
    return {name: value for name, value in case.config.items() if name != ATTENTION}


class Native(ModelOrigin):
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

    def config_step(self, case: Case) -> Step:
        return Step("config", TransformerBridgeConfig, **_tl_config(case))

    def head_of(self, model: Any) -> Any:
        return model.head

    def wrap_steps(self, case: Case) -> list[Step]:
        return [Step("bridge", building.wrapped_native, self.key)]


class AdapterOnly(Origin):
    """No model can be built, but the adapter can, with the multipliers that its source reads."""

    def __init__(self, key: str, adapter: type, reason: str) -> None:
        super().__init__(key)
        self._adapter, self.reason = adapter, reason

    def space(self, seed: int) -> Space:
        files = {inspect.getfile(cls) for cls in self._adapter.__mro__[:-2]}
        source = "".join(Path(file).read_text(encoding="utf-8") for file in sorted(files))
        read = set(re.findall(r'cfg(?:\.|,\s*")(\w+)', source))
        multipliers = sorted(name for name in read if re.fullmatch(rf"{fields.MULTIPLIER}|dim_model_base", name))
        rules = {name: fields.multiplier() for name in multipliers} | _TL_SIZES
        space = Space(self.key, Schema("", rules, {}, {}, []), seed=seed, base={"loader": "adapter"})
        return space.without_settings()

    def adapter_step(self, case: Case) -> Step:
        return Step("adapter", building.lone_adapter, **_tl_config(case), architecture=self.key)
