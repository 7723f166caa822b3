"""A standalone script for a failure, assembled from the source of the very functions that found it."""

from __future__ import annotations

import inspect
import math
import re
import sys
from collections.abc import Callable, Hashable, Iterable
from keyword import iskeyword
from typing import Any, cast

import torch
from torch import Tensor

from harness.checking.sources import source_of
from harness.core.modules import file_of
from harness.models import standalone
from harness.models.origins import AdapterOnly, Origin
from harness.models.specimen import Specimen
from harness.models.steps import Loaded, Step
from harness.models.tapping import tensors_of

Probe = Callable[..., Any]

# How a script makes each fixture, in an order in which they can be defined. HF speaks before TL is involved.
_HF_FIXTURES = {
    "hf": "new_hf()",
    "eager_hf": "new_hf()",
    "hf_logits": "output(hf, x, kw)",
    "hf_precap": "logits_before_cap(hf, head, x, kw)",
    "hf_resid": "input_of(hf, final_norm, x, kw)",
    "hf_tensors": "tensors_of(eager_hf, x, kw)",
    "hf_head_weight": "hf.get_submodule(head).weight",
}
_TL_FIXTURES = {
    "bridge": "new_bridge()",
    "adapter": "bridge.adapter",
    "logits": "bridge(x, **kw)",
    "cached_logits": "bridge.run_with_cache(x, **kw)[0]",
    "cache": "bridge.run_with_cache(x, **kw)[1]",
    "hooked": "bridge.run_with_cache(x, **kw)[1].cache_dict",
}
_LITERALS = ("x", "kw", "text", "text_kw", "head", "final_norm", "embeddings")
_IMPORTED = ("torch", "transformers", "transformer_lens")
_FACTORY = "transformer_lens.factories.architecture_adapter_factory"


def script_for(specimen: Specimen, probe: Probe, arguments: dict[str, Any], allowed: float | None) -> str:
    """`allowed` is the absolute tolerance; None for a crash, where running the probe is the test."""
    script = _Script()
    parameters = inspect.signature(probe).parameters
    setup = _setup(script, specimen, {name for name in parameters if name not in arguments})
    passed = ", ".join(f"{n}={script.spell(arguments[n]) if n in arguments else n}" for n in parameters)
    passed = re.sub(r"^((\w+)=\2(, |$))+", lambda m: re.sub(r"\w+=", "", m[0]), passed)
    ending = [f"{script.spell(probe)}({passed})"]
    if allowed is not None:
        ending = [
            f"actual, expected, *_ = {ending[0]}",
            "actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)",
            f"torch.testing.assert_close(actual, expected, rtol=0, atol={allowed:.2g}, check_dtype=False)",
        ]
    opening = [*_import_paragraphs(script.imports), "torch.set_grad_enabled(False)"]
    return "\n\n".join([*opening, *script.definitions.values(), *setup, _paragraph("The check.", ending)]) + "\n"


def _import_paragraphs(imports: set[str]) -> list[str]:
    """The standard library first, as is usual."""
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
    standard = [line for line in ordered if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    return ["\n".join(lines) for lines in (standard, [line for line in ordered if line not in standard]) if lines]


def _paragraph(comment: str, lines: list[str]) -> str:
    return "\n".join([f"# {comment}", *lines]) if lines else ""


def _setup(script: _Script, specimen: Specimen, wanted: set[str]) -> list[str]:
    """Paragraphs that define the wanted fixtures."""
    origin = specimen.origin
    registration = _paragraph("The adapter under test.", _registration(script, origin))
    if isinstance(origin, AdapterOnly):
        return list(filter(None, [registration, *script.statements([origin.adapter_step(specimen.case)])]))
    for name, value in reversed((_HF_FIXTURES | _TL_FIXTURES).items()):
        wanted = wanted | set(re.findall(r"\w+", value)) if name in wanted else wanted
    helpers = vars(standalone) | {"tensors_of": tensors_of}
    for name in sorted(wanted & helpers.keys()):
        script.spell(helpers[name])
    builders = [script.function("new_hf", script.statements(specimen.model_steps()), "hf")]
    if "new_bridge" in wanted:
        steps = script.statements(specimen.bridge_steps(), "new_hf()")
        builders.append(script.function("new_bridge", steps, "bridge"))
    inputs = [f"{name} = {script.spell(getattr(specimen, name))}" for name in _LITERALS if name in wanted]
    follow_ups = {
        "eager_hf": ["eager_hf.set_attn_implementation('eager')"] if specimen.case.attention != "eager" else [],
        "bridge": [f"bridge.set_{flag}(True)" for flag in specimen.flags],
    }

    def made(fixtures: dict[str, str]) -> list[str]:
        needed = [name for name in fixtures if name in wanted]
        return [line for name in needed for line in (f"{name} = {fixtures[name]}", *follow_ups.get(name, []))]

    answers = _paragraph("Hugging Face's answers, taken before TransformerLens wraps a model.", made(_HF_FIXTURES))
    paragraphs = [
        *builders,
        _paragraph("The input.", inputs),
        # An adapter may patch HF, so it comes last, unless it must prepare for the model's own code.
        *([registration, answers] if origin.is_custom_code else [answers, registration]),
        _paragraph("The same model in TransformerLens.", made(_TL_FIXTURES)),
    ]
    return list(filter(None, paragraphs))


def _registration(script: _Script, origin: Origin) -> list[str]:
    if origin.adapter_under_test is None:
        return []
    script.imports |= {"import runpy", f"from {_FACTORY} import ArchitectureAdapterFactory, SUPPORTED_ARCHITECTURES"}
    file = file_of(origin.adapter_under_test)
    return [
        f"adapter_file = {file!r}",
        f"adapter_name = {origin.adapter_under_test.__name__!r}",
        f"key = {origin.key!r}",
        "SUPPORTED_ARCHITECTURES[key] = runpy.run_path(adapter_file)[adapter_name]",
        "ArchitectureAdapterFactory.register_adapter(key, SUPPORTED_ARCHITECTURES[key])",
    ]


def _public_module(value: Any) -> str:
    """Where a user would import it from: a private module may move between releases."""
    public = value.__module__.partition("._")[0]
    return public if vars(sys.modules[public]).get(value.__name__) is value else value.__module__


class _Script:
    """Spells values as source, collecting the imports and definitions that they need."""

    def __init__(self) -> None:
        self.imports = {"import torch"}
        self.definitions: dict[str, str] = {}

    def function(self, name: str, statements: list[str], result: str) -> str:
        return "\n    ".join([f"def {name}():", *statements, f"return {result}"])

    def statements(self, steps: Iterable[Step], *start: str) -> list[str]:
        lines = []
        for step in steps:
            lines.append(f"{step.name} = {self._call(step, *start)}")
            start = (step.name,)
        return lines

    def _call(self, step: Step, *first: str) -> str:
        named = [f"{name}={self.spell(value)}" for name, value in step.kwargs.items()]
        if not all(name.isidentifier() and not iskeyword(name) for name in step.kwargs):
            named = [f"**{self.spell(step.kwargs)}"]
        return f"{self.spell(step.function)}({', '.join([*first, *map(self.spell, step.args), *named])})"

    def spell(self, value: Any) -> str:
        if isinstance(value, Loaded):
            return self._call(value.step)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(self.spell, value))}]"
        if isinstance(value, tuple):  # torch.Size too.
            return f"({', '.join(map(self.spell, value))}{',' * (len(value) == 1)})"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        if inspect.isfunction(value) or inspect.isclass(value):
            return self._named(value)
        return repr(value)

    def _tensor(self, value: Tensor) -> str:
        if value.numel() > 1 and torch.equal(value, standalone.wave(value.shape).to(value.dtype)):
            conversion = "" if value.dtype == torch.float32 else f".to({value.dtype})"
            return f"{self.spell(standalone.wave)}({list(value.shape)}){conversion}"
        if not value.numel():
            return f"torch.empty({list(value.shape)}, dtype={value.dtype})"
        dtype = "" if value.dtype in (torch.float32, torch.int64, torch.bool) else f", dtype={value.dtype}"
        return f"torch.tensor({self.spell(value.tolist())}{dtype})"

    def _named(self, value: Any) -> str:
        package, name = value.__module__.partition(".")[0], value.__name__
        if package == "transformers" and hasattr(sys.modules[package], name):
            self.imports.add("import transformers")
            return f"transformers.{name}"
        self._define(name, value)
        return name

    def _define(self, name: str, value: Any) -> None:
        """Make `name` mean `value` in the script."""
        if inspect.ismodule(value):
            self.imports.add(f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}")
        elif not (inspect.isfunction(value) or inspect.isclass(value)):
            self.definitions.setdefault(name, f"{name} = {self.spell(value)}")
        elif value.__module__.partition(".")[0] in (*_IMPORTED, *sys.stdlib_module_names):
            alias = "" if value.__name__ == name else f" as {name}"
            self.imports.add(f"from {_public_module(value)} import {value.__name__}{alias}")
        elif name not in self.definitions:
            self.definitions[name], used = source_of(cast(Hashable, value))
            plain = inspect.unwrap(value)  # A decorator has the globals of its own module.
            namespace = plain.__globals__ if inspect.isfunction(plain) else vars(sys.modules[value.__module__])
            for other in used:
                if other in namespace:
                    self._define(other, namespace[other])
            self.definitions[name] = self.definitions.pop(name)  # After what it uses.
