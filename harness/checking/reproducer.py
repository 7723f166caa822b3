"""A standalone script for a failure, assembled from the source of the very functions that found it."""

from __future__ import annotations

import ast
import inspect
import math
import os
import re
import symtable
import sys
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from keyword import iskeyword
from typing import Any, cast

import torch
from torch import Tensor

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
_WIDTH = 120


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
            f"actual, expected = map(torch.as_tensor, {ending[0]}[:2])",
            f"torch.testing.assert_close(actual, expected, rtol=0, atol={allowed:.2g}, check_dtype=False)",
        ]
    imports = sorted(script.imports, key=lambda line: (line.startswith("from"), line))
    body = [*script.definitions.values(), *map(_wrapped, [*setup, *ending])]
    return "\n".join([*imports, "torch.set_grad_enabled(False)", *body, ""])


def _setup(script: _Script, specimen: Specimen, wanted: set[str]) -> list[str]:
    origin = specimen.origin
    registration = _registration(script, origin)
    if isinstance(origin, AdapterOnly):
        return [*registration, *script.statements([origin.adapter_step(specimen.case)])]
    for name, value in reversed((_HF_FIXTURES | _TL_FIXTURES).items()):
        wanted = wanted | set(re.findall(r"\w+", value)) if name in wanted else wanted
    helpers = vars(standalone) | {"tensors_of": tensors_of}
    for name in sorted(wanted & helpers.keys()):
        script.spell(helpers[name])
    lines = script.function("new_hf", script.statements(specimen.model_steps()), "hf")
    if "new_bridge" in wanted:
        lines += script.function("new_bridge", script.statements(specimen.bridge_steps(), "new_hf()"), "bridge")
    lines += [f"{name} = {script.spell(getattr(specimen, name))}" for name in _LITERALS if name in wanted]
    for name, value in (_HF_FIXTURES | _TL_FIXTURES).items():
        lines += registration if name == "bridge" else []
        lines += [f"{name} = {value}"] if name in wanted else []
        if name == "eager_hf" and name in wanted:
            lines.append("eager_hf.set_attn_implementation('eager')" if specimen.case.attention != "eager" else "")
        if name == "bridge" and name in wanted:
            lines += [f"bridge.set_{flag}(True)" for flag in specimen.flags]
    return list(filter(None, lines))


def _registration(script: _Script, origin: Origin) -> list[str]:
    if origin.adapter_under_test is None:
        return []
    script.imports |= {"import runpy", f"from {_FACTORY} import ArchitectureAdapterFactory, SUPPORTED_ARCHITECTURES"}
    file = os.path.abspath(inspect.getfile(origin.adapter_under_test))
    return [
        f"SUPPORTED_ARCHITECTURES[{origin.key!r}] = runpy.run_path({file!r})[{origin.adapter_under_test.__name__!r}]",
        f"ArchitectureAdapterFactory.register_adapter({origin.key!r}, SUPPORTED_ARCHITECTURES[{origin.key!r}])",
    ]


class _Script:
    """Spells values as source, collecting the imports and definitions that they need."""

    def __init__(self) -> None:
        self.imports = {"import torch"}
        self.definitions: dict[str, str] = {}

    def function(self, name: str, statements: list[str], result: str) -> list[str]:
        return [f"def {name}():", *(f"    {line}" for line in [*statements, f"return {result}"])]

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
            self.imports.add(f"from {value.__module__} import {value.__name__}{alias}")
        elif name not in self.definitions:
            self.definitions[name], used = _source(cast(Hashable, value))
            namespace = value.__globals__ if inspect.isfunction(value) else vars(sys.modules[value.__module__])
            for other in used:
                if other in namespace:
                    self._define(other, namespace[other])
            self.definitions[name] = self.definitions.pop(name)  # After what it uses.


@cache
def _source(function: Any) -> tuple[str, list[str]]:
    """Source without annotations, and the global names that it uses."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    tree = _WithoutAnnotations().visit(tree)
    source = "\n".join(line for line in ast.unparse(ast.fix_missing_locations(tree)).splitlines() if line)
    return source, list(dict.fromkeys(_globals_in(symtable.symtable(source, "probe", "exec"))))


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for inner in table.get_children():
        yield from _globals_in(inner)


class _WithoutAnnotations(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return ast.Assign([node.target], node.value) if node.value else None


def _wrapped(line: str) -> str:
    """Break a long line between keyword arguments, never inside a string."""
    if len(line) <= _WIDTH:
        return line
    pieces = re.findall(r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?!, \w+=)[^'"])+(?:, |$)""", line)
    lines = [""]
    for piece in pieces if "".join(pieces) == line else [line]:
        if lines[-1].strip() and len(lines[-1] + piece) > _WIDTH:
            lines[-1:] = [lines[-1].rstrip(), " " * 8]
        lines[-1] += piece
    return "\n".join(lines)
