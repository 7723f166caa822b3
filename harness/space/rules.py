"""The vocabulary of recipes: a field is drawn from a few values, or held for a reason.

A value may be a function of the config being built, so constraints hold by construction:
`draw(lambda c: c.heads, 1)`. The first value is the simplest, and cases shrink towards it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.space.scope import Scope

HF_DEFAULT: Any = object()
"""Leave the field out, so that the config class fills it."""


@dataclass(frozen=True)
class Draw:
    values: tuple[Any, ...]
    common: int  # This many leading values are covered in pairs; the rest are covered singly.
    is_size: bool = False  # Still drawn when the flags come from a released config.
    is_field: bool = True  # False for a choice that only feeds other fields.


@dataclass(frozen=True)
class Hold:
    reason: str
    value: Any = HF_DEFAULT


Rule = Draw | Hold


def draw(*values: Any, rare: Sequence[Any] = ()) -> Draw:
    """A flag, multiplier or variant."""
    return Draw((*values, *rare), min(len(values), 3))


def size(*values: Any, rare: Sequence[Any] = ()) -> Draw:
    """A size, a count, or a layout that depends on them."""
    return Draw((*values, *rare), min(len(values), 3), is_size=True)


def choice(*values: Any, rare: Sequence[Any] = ()) -> Draw:
    """A knob that is no config field; other rules read it."""
    return Draw((*values, *rare), min(len(values), 3), is_field=False)


def hold(reason: str, value: Any = HF_DEFAULT) -> Hold:
    return Hold(reason, value)


def follow(value: Callable[[Scope], Any]) -> Hold:
    """A field that HF requires to agree with others."""
    return Hold("follows from other fields", value)


def layers(*kinds: Any) -> Callable[[Scope], list[Any]]:
    """One entry a layer, cycling through `kinds`."""
    return lambda c: [kinds[index % len(kinds)] for index in range(c.depth)]


def hybrid(attention: Any, *others: Any) -> Draw:
    """Layer lists that keep an attention layer at every depth, which HF's cache needs."""
    return size(
        lambda c: layers(attention, *others)(c)[::-1],
        layers(attention, *others[::-1]),
        rare=[layers(attention)],
    )
