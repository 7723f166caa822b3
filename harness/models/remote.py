"""Model code from a folder or the Hub, run because the user asked."""

from __future__ import annotations

import inspect
import itertools
import re
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers

from harness.core.case import Case
from harness.core.errors import UnavailableError, one_line
from harness.models import remote_building
from harness.models.inputs import inputs_for
from harness.models.limits import require_small
from harness.models.origins import ModelOrigin
from harness.models.standalone import output
from harness.models.steps import Loaded, Step, perform
from harness.space.custom import custom_schema
from harness.space.knobs import Space
from harness.space.rows import Choice, Row
from harness.space.rules import Draw, hold
from harness.space.scope import Schema

_TIME = re.compile(r"t|time(steps?)?|sigma|noise_level")
_OUTPUT_OPTIONS = re.compile(r"use_cache|return_\w+|output_\w+")


class RemoteCode(ModelOrigin):
    """Nobody has written a recipe for it, so what the code can run is found by trying, without TL."""

    is_custom_code = True

    def __init__(self, key: str, source: str, revision: str | None, adapter: type) -> None:
        self._adapter_modules = {base.__module__ for base in adapter.__mro__[:-1]}
        steps = (
            Step("", remote_building.remote_config_class, source, revision),
            Step("", remote_building.remote_model_class, key, source, revision),
        )
        try:
            config_class, model_class = (Loaded(perform([step]), step) for step in steps)
            self._released = _released_values(key, source, revision)
        except Exception as error:  # It is someone else's code, and can raise anything.
            raise UnavailableError(f"cannot load the model code in {source}: {self._whose_fault(error)}") from error
        super().__init__(key, model_class.value, config_class.value)
        self._classes, self._location = (config_class, model_class), (source, revision)
        self._call_defaults: dict[str, Any] = {"zeros": [], "switches": [], "same_noise": False}
        self._find_how_it_runs()

    def head_of(self, model: Any) -> Any:
        """Custom code need not say which module is its head."""
        size = getattr(model.config, "vocab_size", None)
        heads = [module for module in model.modules() if getattr(module, "out_features", 0) == size]
        return model.get_output_embeddings() or (heads[-1] if heads else None)

    def _first_steps(self, case: Case) -> list[Step]:
        drawing = Step("hf", remote_building.drawn_custom_model, self._classes[1], seed=case.weight_seed)
        return [self.config_step(case), drawing, *self._calling_steps("hf")]

    def wrap_steps(self, case: Case) -> list[Step]:
        if case.loader == "boot":
            booting = Step("bridge", remote_building.booted_custom_model, **self.boot_options(case))
            return [booting, *self._calling_steps("bridge")]
        return [Step("hf", remote_building.let_in_by_adapter, self.key, *self._location), *super().wrap_steps(case)]

    def _calling_steps(self, name: str) -> list[Step]:
        needed = any(self._call_defaults.values())
        return [Step(name, remote_building.with_call_defaults, **self._call_defaults)] * needed

    def reloaded(self, model: Any, case: Case) -> Any:
        with remote_building.without_old_memory():
            return perform(self._calling_steps("hf"), super().reloaded(model, case))

    def save(self, model: Any, folder: str) -> None:
        remote_building.save_custom_model(model, folder)

    def schema(self) -> Schema:
        return replace(self._schema, rules=dict(self._schema.rules))

    def _find_how_it_runs(self) -> None:
        """The released flags with plain arguments, or else with the first change that makes the code run."""
        failures = []
        for changes, arguments in self._ways_to_run():
            self._trial_schema = custom_schema(self.config_class, self._released | changes)
            self._call_defaults |= arguments
            if (failure := self._failure_of({})) is None:
                self._call_defaults["same_noise"] = not torch.equal(*self._outputs({}, passes=2))
                return
            failures.append(failure)
        raise UnavailableError(f"no tiny model of this code runs: {self._whose_fault(failures[0])}") from failures[0]

    def _ways_to_run(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Changes to the config, each with the further arguments of a pass."""
        parameters = inspect.signature(self.model_class.forward).parameters.values()
        zeros = [parameter.name for parameter in parameters if _TIME.fullmatch(parameter.name)]
        switches = [p.name for p in parameters if "bool" in str(p.annotation) and not _OUTPUT_OPTIONS.fullmatch(p.name)]
        calls = [([], []), *[(zeros, [])] * bool(zeros), *((zeros, [switch]) for switch in switches)]
        flips = [{name: not value} for name, value in self._released.items() if isinstance(value, bool)]
        for changes, (zeros, switches) in itertools.product([{}, {"use_cache": False}, *flips], calls):
            yield changes, {"zeros": zeros, "switches": switches}

    @cached_property
    def _schema(self) -> Schema:
        """Without the classes of values that the code rejects even when all else is simple."""
        rules = dict(self._trial_schema.rules)
        for name, rule in rules.items():
            if isinstance(rule, Draw) and len(rule.values) > 1:
                failures = {kind: self._failure_of({name: Choice(kind)}) for kind in range(1, len(rule.values))}
                if rejected := {kind: failure for kind, failure in failures.items() if failure}:
                    kept = rule.without(rejected.keys())
                    reason = f"the code rejects its other values ({one_line(next(iter(rejected.values())))})"
                    rules[name] = hold(reason, rule.values[0]) if len(kept.values) == 1 and rule.is_field else kept
        return replace(self._trial_schema, rules=rules)

    def _outputs(self, row: Row, passes: int = 1) -> list[torch.Tensor]:
        case = Space(self.key, self._trial_schema).case(row)
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            require_small(self, case)
            model = self.build(case)
            inputs = inputs_for(case, self.main_input, 16, bool(getattr(model.config, "is_encoder_decoder", False)))
            return [output(model, inputs.x, inputs.kw) for _ in range(passes)]

    def _failure_of(self, row: Row) -> Exception | None:
        try:
            return None if self._outputs(row)[0].isfinite().all() else ValueError("its output is not finite")
        except Exception as error:  # It is someone else's code, and can raise anything.
            if row and self._is_adapters(error):  # Dropping the value would hide the fault.
                raise UnavailableError(f"with another {', '.join(row)}, {self._whose_fault(error)}") from error
            return error

    def _is_adapters(self, error: BaseException) -> bool:
        """Whether it arose in the adapter's preparations or patches, and not in model code that those call."""
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = [name for name in modules if name in self._adapter_modules or name.startswith("transformers_modules")]
        return bool(owners) and owners[-1] in self._adapter_modules

    def _whose_fault(self, error: BaseException) -> str:
        if isinstance(error, ModuleNotFoundError) or "pip install" in str(error):
            return f"it needs a package that is not installed, which is no fault of the adapter. {one_line(error)}"
        if isinstance(error, OSError):
            return one_line(error)
        if self._is_adapters(error):
            verdict = "the adapter's prepare_loading fails, or a patch that it made"
        else:
            verdict = f"the code fails on transformers {transformers.__version__}, before TL wraps anything"
        return f"{verdict}.\n{''.join(traceback.format_exception(type(error), error, error.__traceback__, limit=-4))}"


def _released_values(key: str, source: str, revision: str | None) -> dict[str, Any]:
    """Its config.json, with whatever the adapter changes before loading."""
    stored = transformers.PretrainedConfig.get_config_dict(source, revision=revision)[0]
    before = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=True).to_dict()
    after = remote_building.prepared_config(key, source, revision).to_dict()
    return stored | {name: value for name, value in after.items() if name not in before or before[name] != value}
