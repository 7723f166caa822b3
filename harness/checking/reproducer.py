"""A standalone script for a failure, assembled from the source of the very functions that found it."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from torch import Tensor

from harness.models import standalone
from harness.models.origins import keywords

if TYPE_CHECKING:
    from harness.models.specimen import Specimen

Probe = Callable[..., Any]

# How a script makes each fixture, in an order in which they can be defined.
_FIXTURES = {
    "hf": "hf = build()",
    "hf_logits": "hf_logits = output(hf, x, kw)",
    "hf_precap": "hf_precap = logits_before_cap(hf, head, x, kw)",
    "hf_resid": "hf_resid = input_of(hf, final_norm, x, kw)",
    "hf_head_weight": "hf_head_weight = hf.get_submodule(head).weight",
    "bridge": None,
    "adapter": "adapter = bridge.adapter",
    "logits": "logits = bridge(x, **kw)",
    "cached_logits": "cached_logits = bridge.run_with_cache(x, **kw)[0]",
    "cache": "cache = bridge.run_with_cache(x, **kw)[1]",
}
_LITERALS = ("x", "kw", "text", "text_kw", "head", "final_norm", "embeddings")
_WIDTH = 120


def script_for(specimen: Specimen, probe: Probe, arguments: dict[str, Any], allowed: float | None) -> str:
    """`allowed` is the absolute tolerance; None for a crash, where running the probe is the test."""
    parameters = inspect.signature(probe).parameters
    call = ", ".join(f"{n}={_literal(arguments[n])}" if n in arguments else f"{n}={n}" for n in parameters)
    call = re.sub(r"^((\w+)=\2(, |$))+", lambda m: re.sub(r"\w+=", "", m[0]), call)
    ending = [f"{probe.__name__}({call})"]
    if allowed is not None:
        ending = [
            f"actual, expected = map(torch.as_tensor, {ending[0]}[:2])",
            f"torch.testing.assert_close(actual, expected, rtol=0, atol={allowed:.2g}, check_dtype=False)",
        ]
    imports, setup = _setup(specimen, {name for name in parameters if name not in arguments})
    used, functions = _sources(probe, "\n".join(setup))
    registration = specimen.origin.registration_source()
    imports += used + registration.imports
    body = "\n".join([*functions, *map(_wrapped, [*registration.lines, *setup, *ending])])
    modules = [f"import {name}" for name in ("warnings", "torch", "transformers") if f"{name}." in body]
    return "\n".join([*dict.fromkeys(modules + imports), "torch.set_grad_enabled(False)", body, ""])


def _setup(specimen: Specimen, wanted: set[str]) -> tuple[list[str], list[str]]:
    origin, case = specimen.origin, specimen.case
    wrap = origin.wrap_source(case)
    if not origin.has_model:
        return wrap.imports, wrap.lines
    build = origin.build_source(case)
    steps = [f"torch.manual_seed({case.weight_seed})", *build.lines]
    steps += [f"draw_weights(hf, {case.weight_seed})"] if origin.has_drawn_weights else []
    if case.final_norm == "identity" and specimen.final_norm:
        steps.append(f"make_identity(hf.get_submodule({specimen.final_norm!r}))")
    bridge = list(wrap.lines)
    if specimen.mode == "compat":
        bridge.append(f"bridge.enable_compatibility_mode({keywords(case.processing)})")
    bridge += [f"bridge.set_{flag}(True)" for flag in specimen.flags]
    lines: list[str] = []
    for name, line in reversed(_FIXTURES.items()):
        if name in wanted:
            lines[:0] = [line] if line else bridge
            wanted = wanted | set(re.findall(r"\w+", line or ""))
    literals = ["; ".join(f"{name} = {_literal(getattr(specimen, name))}" for name in _LITERALS if name in wanted)]
    definition = ["def build():", *(f"    {step}" for step in [*steps, "return hf"])]
    return build.imports + wrap.imports, [*definition, *filter(None, literals), *lines]


def _literal(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"wave({list(value.shape)})" if value.is_floating_point() else f"torch.tensor({value.tolist()})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_literal(item)}" for name, item in value.items()) + "}"
    return repr(value)


def _sources(probe: Probe, setup: str) -> tuple[list[str], list[str]]:
    """Imports and definitions for the probe and every function that it or the set-up calls."""
    pending = [function for name, function in vars(standalone).items() if f"{name}(" in setup] + [probe]
    imports: list[str] = []
    found: dict[str, str] = {}
    while pending:
        function = pending.pop(0)
        if not inspect.isfunction(function) or function.__name__ in found:
            continue
        if function.__module__.partition(".")[0] in ("torch", "transformers", "transformer_lens"):
            imports.append(f"from {function.__module__} import {function.__name__}")
        else:
            found[function.__name__], names = _source(function)
            pending += [function.__globals__.get(name) for name in names]
    return imports, list(found.values())


@cache
def _source(function: Probe) -> tuple[str, list[str]]:
    """Source without annotations, and the global names that it uses."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    tree = _WithoutAnnotations().visit(tree)
    names = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
    source = "\n".join(line for line in ast.unparse(ast.fix_missing_locations(tree)).splitlines() if line)
    return source, list(dict.fromkeys(names))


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
