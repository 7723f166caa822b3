"""Ledger conditions: comparisons such as `num_key_value_heads < num_attention_heads`. They are never executed."""

import json
import operator
import re
from collections.abc import Callable
from typing import Any

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "has": operator.contains,
}
_NAME = r"[A-Za-z_][\w.]*"
_COMPARISON = re.compile(rf"\s*({_NAME})\s*({'|'.join(_OPERATORS)})\s*(.+?)\s*")
_OR = re.compile(r'\s+or\s+(?=(?:[^"]*"[^"]*")*[^"]*$)')
_CONSTANTS = ("true", "false", "null")


def _parse(comparison: str) -> tuple[str, str, str | None, Any]:
    """The name, the operator, and either the other name or a literal."""
    match = _COMPARISON.fullmatch(comparison)
    if not match:
        raise ValueError(f"{comparison!r} is not NAME OPERATOR VALUE with one of {' '.join(_OPERATORS)}")
    name, sign, right = match.groups()
    if right.lower() in (*_CONSTANTS, "none"):
        right = right.lower().replace("none", "null")
    elif re.fullmatch(_NAME, right):
        return name, sign, right, None
    try:
        return name, sign, None, json.loads(right)
    except ValueError:
        raise ValueError(f"{right} in {comparison!r} is neither a field name nor a JSON value") from None


def validate(clause: str) -> None:
    for comparison in _OR.split(clause):
        _parse(comparison)


def holds(clause: str, facts: dict[str, Any]) -> bool:
    """A name that the case lacks makes its comparison false, so a typo cannot widen an entry."""
    return any(_compares(*_parse(comparison), facts) for comparison in _OR.split(clause))


def _compares(name: str, sign: str, other: str | None, literal: Any, facts: dict[str, Any]) -> bool:
    # A bare name also means the language model's field of a multimodal config.
    for prefix in ("", "text_config."):
        if prefix + name in facts and (other is None or prefix + other in facts):
            try:
                if _OPERATORS[sign](
                    facts[prefix + name], literal if other is None else facts[prefix + other]
                ):
                    return True
            except TypeError:  # Such as null < 3.
                continue
    return False
