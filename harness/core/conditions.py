"""Conditions on a case, such as `num_key_value_heads < num_attention_heads`. They are parsed, never executed."""

import ast
import fnmatch
import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import metadata
from typing import Annotated, Any

from packaging.version import Version
from pydantic import AfterValidator, Field

from harness.core.case import Case, Frozen
from harness.core.outcomes import TOLERANCE, Mode

_TOKEN = re.compile(r'(?P<text>"(?:\\.|[^"\\])*")|(?P<number>\d[\w.]*)|(?P<word>[A-Za-z_][\w.]*)')
# Python has no `has` or `lacks`, so they borrow the syntax of `is` and `is not`.
_WORDS = {"and": "and", "or": "or", "in": "in", "has": "is", "lacks": "is not"}
_CONSTANTS = {"true": "True", "false": "False", "null": "None", "none": "None"}
_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
}


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, float) and isinstance(right, float):  # One of them may have been measured.
        return math.isclose(left, right, rel_tol=TOLERANCE)
    return left == right


_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: _equal,
    ast.NotEq: lambda left, right: not _equal(left, right),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.contains,
    ast.IsNot: lambda items, item: item not in items,
    ast.In: lambda item, items: item in items,
}


@cache
def _parse(clause: str) -> tuple[ast.expr, dict[str, str]]:
    """The tree, and the field that each of its names stands for: a field's name need not be a Python name."""
    fields: dict[str, str] = {}

    def as_python(token: re.Match[str]) -> str:
        if token["text"]:
            return repr(json.loads(token["text"]))
        if spelled := token["number"] or _WORDS.get(token["word"]) or _CONSTANTS.get(token["word"].lower()):
            return spelled
        fields[name := f"field{len(fields)}"] = token["word"]
        return name

    try:
        tree = ast.parse(f"({_TOKEN.sub(as_python, clause)}\n)", mode="eval").body
        _require_condition(tree)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        operators = "== != < <= > >= has lacks in"
        raise ValueError(f"{clause!r} is not NAME OPERATOR VALUE with one of {operators}, joined by and, or") from None
    return tree, fields


def _require_condition(node: ast.expr) -> None:
    if isinstance(node, ast.BoolOp):
        for part in node.values:
            _require_condition(part)
    elif isinstance(node, ast.Compare) and len(node.ops) == 1:
        _require_value(node.left)
        _require_value(node.comparators[0])
    else:
        raise ValueError


def _require_value(node: ast.expr) -> None:
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        _require_value(node.left)
        _require_value(node.right)
    elif not isinstance(node, ast.Name):
        ast.literal_eval(node)


def _value(node: ast.expr, lookup: Callable[[str], Any]) -> Any:
    if isinstance(node, ast.BinOp):
        return _ARITHMETIC[type(node.op)](float(_value(node.left, lookup)), float(_value(node.right, lookup)))
    return lookup(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def _is_true(node: ast.expr, lookup: Callable[[str], Any]) -> bool:
    if isinstance(node, ast.BoolOp):
        return (all if isinstance(node.op, ast.And) else any)(_is_true(part, lookup) for part in node.values)
    assert isinstance(node, ast.Compare)
    try:
        return bool(_COMPARISONS[type(node.ops[0])](_value(node.left, lookup), _value(node.comparators[0], lookup)))
    except (KeyError, TypeError, ValueError, ArithmeticError):  # A field that the case lacks, or null < 3.
        return False


def validate(clause: str) -> str:
    _parse(clause)
    return clause


def names_in(clauses: Iterable[str]) -> set[str]:
    return {name for clause in clauses for name in _parse(clause)[1].values()}


def holds(clause: str, facts: Mapping[str, Any]) -> bool:
    """A comparison with a field that the case lacks is false."""
    tree, fields = _parse(clause)

    def lookup(name: str) -> Any:
        # A bare name also means the language model's field of a multimodal config.
        nested = f"text_config.{fields[name]}"
        return facts[nested if nested in facts else fields[name]]

    return _is_true(tree, lookup)


def matches_any(text: str, globs: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(text.lower(), glob.lower()) for glob in globs)


Clause = Annotated[str, AfterValidator(validate)]


class Conditional(Frozen):
    """Reviewed data about TL that holds for some cases only."""

    id: str
    architectures: list[str] = Field(min_length=1)  # Globs.
    when: list[Clause] = []  # All must hold.
    unless: list[Clause] = []  # None may hold.

    def fits_installed_versions(self) -> bool:
        about_versions = [clause for clause in self.when if names_in([clause]) <= versions().keys()]
        return all(holds(clause, versions()) for clause in about_versions)

    def expects(self, case: Case, mode: Mode, adapter: Mapping[str, Any]) -> bool:
        if not matches_any(case.architecture, self.architectures):
            return False
        facts = facts_of(case, mode, adapter) if self.when or self.unless else {}
        return all(holds(clause, facts) for clause in self.when) and not any(holds(c, facts) for c in self.unless)


@cache
def versions() -> dict[str, list[int]]:
    """Major and minor. TL's own is left out, as a checkout has none."""
    releases = {name: Version(metadata.version(name)) for name in ("transformers", "torch")}
    return {f"versions.{name}": [release.major, release.minor] for name, release in releases.items()}


def facts_of(case: Case, mode: Mode, adapter: Mapping[str, Any]) -> dict[str, Any]:
    traits = {f"adapter.{name}": value for name, value in adapter.items()}
    return case.facts() | {"mode": mode} | traits | versions()
