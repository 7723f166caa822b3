"""Ledger conditions: comparisons such as `num_key_value_heads < num_attention_heads`. They are never executed."""

import contextlib
import json
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "has": operator.contains,
    "lacks": lambda items, item: item not in items,
    "in": lambda item, items: item in items,
}
_NAME = r"[A-Za-z_][\w.]*"
_PRODUCT = rf"{_NAME}(?:\s*\*\s*(?:{_NAME}|\d+))*"
_COMPARISON = re.compile(rf"\s*({_PRODUCT})\s*(==|!=|<=|>=|<|>|(?<=\s)(?:has|lacks|in)\s)\s*(.+?)\s*")
_OUTSIDE_QUOTES = r'(?=(?:[^"]*"[^"]*")*[^"]*$)'
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


def _parse(comparison: str) -> tuple[str, str, str]:
    match = _COMPARISON.fullmatch(comparison)
    if not match:
        raise ValueError(f"{comparison!r} is not NAME OPERATOR VALUE with one of {' '.join(_OPERATORS)}")
    left, sign, right = match.groups()
    try:
        _value(right, defaultdict(int))
    except ValueError:
        raise ValueError(f"{right} in {comparison!r} is neither a field name nor a JSON value") from None
    return left, sign.strip(), right


def _value(text: str, facts: Mapping[str, Any]) -> Any:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if not re.fullmatch(_PRODUCT, text):
        return json.loads(text)
    factors = [int(name) if name.isdigit() else facts[name] for name in re.split(r"\s*\*\s*", text)]
    return factors[0] if len(factors) == 1 else math.prod(map(float, factors))


def _alternatives(clause: str) -> list[list[tuple[str, str, str]]]:
    """`and` binds tighter than `or`."""
    return [
        [_parse(comparison) for comparison in re.split(rf"\s+and\s+{_OUTSIDE_QUOTES}", alternative)]
        for alternative in re.split(rf"\s+or\s+{_OUTSIDE_QUOTES}", clause)
    ]


def validate(clause: str) -> None:
    _alternatives(clause)


def holds(clause: str, facts: dict[str, Any]) -> bool:
    """A name that the case lacks makes its comparison false, so a typo cannot widen an entry."""
    # A bare name also means the language model's field of a multimodal config.
    facts = facts | {name.removeprefix("text_config."): value for name, value in facts.items() if "." in name}
    for comparisons in _alternatives(clause):
        with contextlib.suppress(KeyError, TypeError, ValueError):  # Also for null < 3.
            if all(_OPERATORS[sign](_value(left, facts), _value(right, facts)) for left, sign, right in comparisons):
                return True
    return False
