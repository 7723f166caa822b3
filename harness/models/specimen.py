"""A case made real: HF's references, and the bridge, first raw and then in compatibility mode.

Public attributes are the fixtures that a probe can name as parameters.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from harness.checking.refusals import wants_real_config
from harness.core.case import Case
from harness.core.results import Mode
from harness.models import standalone
from harness.models.inputs import inputs_for
from harness.models.origins import AdapterOnly, Origin
from harness.models.tolerance import agree_easily, constant_ratio


class Specimen:
    def __init__(self, origin: Origin, case: Case) -> None:
        """Raises whatever HF raises for a case that it cannot run."""
        self.origin, self.case = origin, case
        self.mode: Mode = "raw"
        self.flags: list[str] = []  # The gated hooks that are switched on right now.
        self.shared: dict[Any, Any] = {}  # Work that several properties need, for the current mode.
        self._bridge: Any = None
        self._processed = False
        self.settled: set[tuple[str, str]] = set()  # (probe, hook) pairs that need no second look in the next mode.
        if origin.has_model:
            self._take_references()
        else:
            self._try_adapter()

    def _try_adapter(self) -> None:
        """Any other crash comes again inside the probe that asks for the adapter, and is a finding there."""
        try:
            self.adapter  # noqa: B018
        except Exception as error:
            if wants_real_config(error):
                raise

    def _take_references(self) -> None:
        """Wrapping changes the model in place, so everything HF has to say is recorded first."""
        model = self._unwrapped = self.origin.build(self.case)
        self.has_decoder = bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else model.head
        self.head: str | None = next((path for path, module in model.named_modules() if module is head), None)
        vocab = head.weight.shape[0] if self.head else 16
        inputs = inputs_for(self.case, self.origin.main_input, vocab, self.has_decoder)
        self.x, self.kw, self.text, self.text_kw = inputs.x, inputs.kw, inputs.text, inputs.text_kw
        self._trace(model)
        if self.case.final_norm == "identity" and self.final_norm:
            standalone.make_identity(model.get_submodule(self.final_norm))
            self._trace(model)
        if not self.hf_logits.isfinite().all():
            raise FloatingPointError("HF's own output is not finite")
        self.hf_precap = self.hf_logits
        if self.head:
            self.hf_head_weight: Tensor = head.weight.clone()
            if constant_ratio(self.hf_logits, self.hf_head_output) is None and not self.has_decoder:
                self.hf_precap = standalone.logits_before_cap(model, self.head, self.x, self.kw)

    def _trace(self, model: Any) -> None:
        """Run HF, noting its token embeddings, its last norm, and what reaches its output head."""
        self.final_norm: str | None = None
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

    def enter_compatibility_mode(self) -> None:
        self.mode = "compat"
        self.shared.clear()
        for name in ("logits", "_cached_run"):
            vars(self).pop(name, None)

    @cached_property
    def hf(self) -> Any:
        """A second copy of the HF model, which TL never sees."""
        return self._fresh(self.case)

    def _fresh(self, case: Case) -> Any:
        model = self.origin.build(case)
        if case.final_norm == "identity" and self.final_norm:
            standalone.make_identity(model.get_submodule(self.final_norm))
        return model

    @cached_property
    def eager_hf(self) -> Any:
        """An adapter may switch attention to eager, so where HF's kernels disagree there is no one oracle."""
        return self.hf if self.case.attention == "eager" else self._fresh(self.case.plainly_loaded())

    @property
    def kernels(self) -> list[Any]:
        """HF's model under each attention kernel that the bridge may use."""
        return list(dict.fromkeys([self.hf, self.eager_hf]))

    def hf_contradicts_itself(self) -> bool:
        """Whether HF's model changes with the attention kernel, or in a save and load."""
        try:
            if self.case.loader == "boot":
                other = self.origin.reloaded(self.hf)
                weights = self.hf.state_dict()
                if not all(torch.equal(weight, weights[name]) for name, weight in other.state_dict().items()):
                    return True
            elif self.case.attention == "sdpa":
                other = self.eager_hf
            else:
                return False
            return not agree_easily(standalone.output(other, self.x, self.kw), self.hf_logits)
        except Exception:  # No TL code ran above.
            return True

    @property
    def bridge(self) -> Any:
        if self._bridge is None:
            self._bridge = self.origin.wrap(self._unwrapped, self.case)
        if self.mode == "compat" and not self._processed:
            self._processed = True
            self._bridge.enable_compatibility_mode(**self.case.processing)
        return self._bridge

    @property
    def adapter(self) -> Any:
        return self.origin.adapter(self.case) if isinstance(self.origin, AdapterOnly) else self.bridge.adapter

    @cached_property
    def logits(self) -> Tensor:
        return self.bridge(self.x, **self.kw)

    @cached_property
    def _cached_run(self) -> tuple[Tensor, Any]:
        return self.bridge.run_with_cache(self.x, **self.kw)

    @property
    def cached_logits(self) -> Tensor:
        return self._cached_run[0]

    @property
    def cache(self) -> Any:
        return self._cached_run[1]

    @contextlib.contextmanager
    def restoring_flags(self) -> Iterator[None]:
        try:
            yield
        finally:
            while self.flags:
                getattr(self.bridge, f"set_{self.flags.pop()}")(False)
