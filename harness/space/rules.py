"""The vocabulary of recipes: a field is drawn from a few classes of values, or held for a reason.

A class is one value, a range of numbers (`between`), or a function of the config being built, so that constraints hold
by construction: `draw(lambda c: c.heads, 1)`. The first class is the simplest, and cases shrink towards it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from harness.space.spans import between

if TYPE_CHECKING:
    from harness.space.scope import Scope

HF_DEFAULT: Any = object()
"""Leave the field out, so that the config class fills it."""

Theme = Literal["deep", "long", "large", "small"]
"""The extreme cases: many layers, a long prompt, large numbers, and small or odd ones."""

Extremes = Mapping[Theme, Any] | None

MANY_LAYERS: Extremes = {"deep": between(3, 12, unit="layers")}


@dataclass(frozen=True)
class Draw:
    values: tuple[Any, ...]
    common: int  # This many leading values are covered in pairs; the rest are covered singly.
    is_size: bool = False  # Still drawn when the flags come from a released config.
    is_field: bool = True  # False for a choice that only feeds other fields.
    themes: tuple[Theme, ...] = ()  # One for each of the last values, which only the extreme cases take.

    @property
    def ordinary(self) -> int:
        """How many leading values are not extreme."""
        return len(self.values) - len(self.themes)

    def without(self, kinds: Collection[int]) -> Draw:
        kept = [kind for kind in range(len(self.values)) if kind not in kinds]
        return replace(
            self,
            values=tuple(self.values[kind] for kind in kept),
            common=sum(kind < self.common for kind in kept),
            themes=tuple(self.themes[kind - self.ordinary] for kind in kept if kind >= self.ordinary),
        )


@dataclass(frozen=True)
class Hold:
    reason: str
    value: Any = HF_DEFAULT


Rule = Draw | Hold


def draw(*values: Any, rare: Sequence[Any] = (), extreme: Extremes = None) -> Draw:
    """A flag, multiplier or variant."""
    extreme = extreme or {}
    return Draw((*values, *rare, *extreme.values()), min(len(values), 3), themes=tuple(extreme))


def size(*values: Any, rare: Sequence[Any] = (), extreme: Extremes = None) -> Draw:
    """A size, a count, or a layout that depends on them."""
    return replace(draw(*values, rare=rare, extreme=extreme), is_size=True)


def choice(*values: Any, rare: Sequence[Any] = (), extreme: Extremes = None) -> Draw:
    """A knob that is no config field; other rules read it."""
    return replace(draw(*values, rare=rare, extreme=extreme), is_field=False)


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
