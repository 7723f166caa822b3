"""A model is made by a list of steps. A run calls them and a script spells them, so the two cannot differ."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


class Step:
    """`name = function(what the step before made, *args, **kwargs)`."""

    def __init__(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> None:
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs


@dataclass(frozen=True)
class Loaded:
    """A value that a run loads once, and the step by which a script loads it."""

    value: Any
    step: Step


def _value(item: Any) -> Any:
    return item.value if isinstance(item, Loaded) else item


def perform(steps: Iterable[Step], *start: Any) -> Any:
    """`start` is what the first step takes, if it takes anything."""
    made = start
    for step in steps:
        function: Callable[..., Any] = _value(step.function)
        made = (function(*made, *map(_value, step.args), **step.kwargs),)
    return made[0]
