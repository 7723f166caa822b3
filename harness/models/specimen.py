"""A case made real: HF's references, and the bridge, first raw and then in compatibility mode.

Public attributes are the fixtures that a probe can name as parameters.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from harness.core.case import Case
from harness.core.errors import RejectedError
from harness.core.outcomes import Mode
from harness.models import building, standalone
from harness.models.inputs import InputKind, inputs_for
from harness.models.limits import MAX_PARAMETERS
from harness.models.listening import listening
from harness.models.origins import AdapterOnly, ModelOrigin, Origin
from harness.models.pristine import PATCHED_EARLIER, Patches
from harness.models.steps import Step, perform
from harness.models.tolerance import constant_ratio
from harness.models.trace import Trace

T = TypeVar("T")


class Specimen:
    def __init__(self, origin: Origin, case: Case) -> None:
        """Raises whatever HF raises for a case that it cannot run."""
        self.origin, self.case = origin, case
        self.mode: Mode = "raw"
        self.flags: list[str] = []  # The gated hooks that are switched on right now.
        self.final_norm: str | None = None
        self.raw_logits: Tensor | None = None  # The raw bridge's output, once it has been asked for.
        self.was_patched = False  # Whether TL changed HF's classes in the course of this case.
        self.notices: list[str] = []  # What TL said while it entered compatibility mode.
        self._memo: dict[Any, Any] = {}
        self._bridge: Any = None
        self._processed = False
        self._oracles: list[Any] = []
        if isinstance(origin, ModelOrigin):
            self._models = origin
            self._patches = Patches(origin.modules)
            self._take_references()

    def _take_references(self) -> None:
        """Wrapping changes the model in place, so everything HF has to say is recorded first."""
        model = self._first_model()
        self.has_decoder = bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
        self.is_large = sum(weight.numel() for weight in model.parameters()) > MAX_PARAMETERS  # Only a checkpoint is.
        head = self._models.head_of(model)
        self.head: str | None = next((path for path, module in model.named_modules() if module is head), None)
        vocab = head.weight.shape[0] if self.head else 16
        inputs = inputs_for(self.case, self._models.main_input, vocab, self.has_decoder)
        self.x, self.kw, self.text, self.text_kw = inputs.x, inputs.kw, inputs.text, inputs.text_kw
        self.input_kind = inputs.kind
        self._trace(model)
        if steps := self._norm_steps():
            self._trace(perform(steps, model))
        if not self.hf_logits.isfinite().all():
            raise RejectedError("HF's own output is not finite")
        reads_only_tokens = inputs.kind is InputKind.TOKENS and not self.has_decoder
        if reads_only_tokens and self.head and self.hf_logits.shape[1] > self.x.shape[1]:
            raise RejectedError("HF's own output has more positions than its input")
        self.hf_precap = self.hf_logits
        if not hasattr(self, "hf_head_output"):  # Older code may use the head's weight without calling the module.
            self.head = None
        if self.head:
            self.hf_head_weight: Tensor = head.weight.clone()
            if constant_ratio(self.hf_logits, self.hf_head_output) is None and not self.has_decoder:
                self.hf_precap = standalone.logits_before_cap(model, self.head, self.x, self.kw)
        self._oracles.clear()
        self._unwrapped = None if self._patches else model  # The bridge must run the patches.

    def _first_model(self) -> Any:
        model = self.new_hf()
        modules = self._models.modules | {type(part).__module__ for part in model.modules()}
        for name in modules & PATCHED_EARLIER.keys():
            raise RuntimeError(f"{PATCHED_EARLIER[name]} is patched, so HF is no oracle; import harness.api first")
        if modules == self._models.modules:
            return model
        self._models.modules, self._patches = modules, Patches(modules)
        return self.new_hf() if self._patches else model

    def _trace(self, model: Any) -> None:
        """Run HF, noting its token embeddings, its last norm, and what reaches its output head."""
        self.final_norm = None
        self.embeddings: list[str] = []
        self.norm_feeds_head = False
        unembedded = [t for t in (self.x, self.kw.get("decoder_input_ids")) if t is not None]
        normed: list[Tensor] = []

        def note(path: str, module: nn.Module, args: tuple[Any, ...], result: Tensor) -> None:
            if path == self.head:
                self.hf_head_output = result.clone()
                self.norm_feeds_head = bool(normed) and constant_ratio(args[0], normed[-1]) is not None
            elif not (args and torch.is_tensor(args[0]) and torch.is_tensor(result)):
                return
            elif isinstance(module, nn.Embedding):
                matches = [
                    t for t in unembedded if t.numel() == args[0].numel() and (t.flatten() == args[0].flatten()).any()
                ]
                if matches and module.num_embeddings > int(matches[0].max()):
                    unembedded[:] = [t for t in unembedded if t is not matches[0]]
                    self.embeddings += [] if path in self.embeddings else [path]
            else:
                self.final_norm, self.hf_resid = path, args[0].clone()
                normed[:] = [result]

        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                if path == self.head or isinstance(module, nn.Embedding) or "Norm" in type(module).__name__:
                    hooks.enter_context(module.register_forward_hook(lambda *call, path=path: note(path, *call)))
            self.hf_logits: Tensor = standalone.output(model, self.x, self.kw)

    def _norm_steps(self) -> list[Step]:
        wanted = self.case.final_norm == "identity" and self.final_norm
        return [Step("hf", building.with_identity_norm, self.final_norm)] if wanted else []

    def model_steps(self, case: Case | None = None) -> list[Step]:
        return self._models.model_steps(case or self.case) + self._norm_steps()

    def bridge_steps(self) -> list[Step]:
        """From HF's model to the bridge in the present mode."""
        processing = Step("bridge", building.in_compatibility_mode, **self.case.processing)
        return [*self._models.wrap_steps(self.case), *[processing] * (self.mode == "compat")]

    def new_hf(self, case: Case | None = None) -> Any:
        """A fresh HF model that runs none of the adapter's patches."""
        return self._oracle(lambda: perform(self.model_steps(case)))

    def new_bridge(self) -> Any:
        """A fresh bridge in the present mode, for a probe that would spoil the shared one."""
        return perform(self.model_steps() + self.bridge_steps())

    def reloaded_hf(self) -> Any:
        """HF's model after its own save and load."""
        return self._oracle(lambda: self._models.reloaded(self.hf, self.case))

    def _oracle(self, make: Callable[[], Any]) -> Any:
        with self._patches.lifted():
            self._oracles.append(model := make())
        self._patches.shield(model)
        return model

    def is_oracle(self, model: object) -> bool:
        return any(model is oracle for oracle in self._oracles)

    def notice_patches(self) -> None:
        """Keep from the oracles whatever TL has done to HF's classes since the last look."""
        if self.origin.has_model and len(patches := Patches(self._models.modules)) != len(self._patches):
            self._patches, self.was_patched = patches, True
            for model in self._oracles:
                patches.shield(model)

    def enter_compatibility_mode(self) -> None:
        self.mode = "compat"
        for name in ("logits", "_cached_run"):
            vars(self).pop(name, None)

    def random(self, label: str) -> random.Random:
        """For drawing a call's options. The same case always draws the same ones."""
        return random.Random(f"{self.case.architecture} {self.case.weight_seed} {label}")

    @cached_property
    def hf(self) -> Any:
        """A second copy of the HF model, which TL never sees."""
        return self.new_hf()

    @cached_property
    def exact_hf(self) -> Any:
        """For measuring how the model is built: eager, and not in half precision."""
        return self.new_hf(self.case.plainly_loaded()).float() if self.case.is_half else self.eager_hf

    def rounding_of_hf(self) -> float:
        """In half precision, how far HF's output is from that of the same weights in float32."""
        if not (self.case.is_half and self.origin.has_model):
            return 0.0
        x, kw = tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, (self.x, self.kw))
        errors = (self.hf_logits - standalone.output(self.exact_hf, x, kw)).abs().amax(-1)
        typical = errors.median() / self.hf_logits.abs().max()  # Rounding can send a single token to another expert.
        return max(float(typical), torch.finfo(getattr(torch, self.case.dtype)).eps)

    @cached_property
    def eager_hf(self) -> Any:
        """An adapter may switch attention to eager, so where HF's kernels disagree there is no one oracle."""
        return self.hf if self.case.attention == "eager" else self.new_hf(self.case.plainly_loaded())

    @cached_property
    def trace(self) -> Trace:
        """Of the eager model, since the other kernels never form the scores."""
        return Trace(self.eager_hf, self.x, self.kw)

    @property
    def is_traced(self) -> bool:
        return "trace" in vars(self)

    @property
    def hf_tensors(self) -> dict[str, Tensor]:
        return self.trace.tensors

    @property
    def kernels(self) -> list[Any]:
        """HF's model under each attention kernel that the bridge may use."""
        return list(dict.fromkeys([self.hf, self.eager_hf]))

    @property
    def bridge(self) -> Any:
        if self._bridge is None:
            model = perform(self.model_steps()) if self._unwrapped is None else self._unwrapped
            self._bridge = self._models.wrap(model, self.case)
        if self.mode == "compat" and not self._processed:
            self._processed = True
            with listening() as self.notices:
                perform(self.bridge_steps()[-1:], self._bridge)
        return self._bridge

    @property
    def wrapped_so_far(self) -> Any:
        """The bridge if there is one yet, without making or changing it."""
        return self._bridge

    @property
    def adapter(self) -> Any:
        if isinstance(self.origin, AdapterOnly):
            return perform([self.origin.adapter_step(self.case)])
        return self.bridge.adapter

    @cached_property
    def logits(self) -> Tensor:
        logits = self.bridge(self.x, **self.kw)
        if self.mode == "raw":
            self.raw_logits = logits
        return logits

    @cached_property
    def _cached_run(self) -> tuple[Tensor, Any, dict[str, Tensor]]:
        logits, cache = self.bridge.run_with_cache(self.x, **self.kw)
        return logits, cache, dict(cache.cache_dict)  # A copy, since analyses add entries of their own to a cache.

    @property
    def cached_logits(self) -> Tensor:
        return self._cached_run[0]

    @property
    def cache(self) -> Any:
        return self._cached_run[1]

    @property
    def hooked(self) -> dict[str, Tensor]:
        """What every hook held, with the gated hooks that are switched on right now."""
        if not self.flags:
            return self._cached_run[2]
        key = "hooked", self.mode, *self.flags
        if key not in self._memo:
            self._memo[key] = self.bridge.run_with_cache(self.x, **self.kw)[1].cache_dict
        return self._memo[key]

    def reset_cache(self) -> None:
        """Drop what analyses have added to the cache, so that the next property finds it as a user would."""
        if "_cached_run" in vars(self):
            self.cache.cache_dict = dict(self._cached_run[2])

    def shut_gates(self) -> None:
        while self.flags:
            getattr(self.bridge, f"set_{self.flags.pop()}")(False)


def once(*, per_mode: bool) -> Callable[[Callable[[Specimen], T]], Callable[[Specimen], T]]:
    """For work on a specimen that several properties need. `per_mode` work is redone when a gate changes too."""

    def decorate(work: Callable[[Specimen], T]) -> Callable[[Specimen], T]:
        @wraps(work)
        def remembered(specimen: Specimen) -> T:
            key = work, (specimen.mode, *specimen.flags) if per_mode else None
            if key not in specimen._memo:
                specimen._memo[key] = work(specimen)
            return specimen._memo[key]

        return remembered

    return decorate
