"""A row: the choices that make one case."""

from typing import Any, NamedTuple

from harness.space.rules import Draw
from harness.space.spans import Span


class Choice(NamedTuple):
    kind: int  # Which of the knob's classes of values.
    step: int = 0  # Where that class is a range, how far along it.


Row = dict[str, Choice]
"""By knob. A knob that is left out has its simplest value."""

SIMPLEST = Choice(0)


def chosen(knob: Draw, choice: Choice) -> Any:
    value = knob.values[choice.kind]
    return value.at(choice.step) if isinstance(value, Span) else value


def steps_in(knob: Draw, kind: int) -> int:
    value = knob.values[kind]
    return len(value.numbers) if isinstance(value, Span) else 1


def reaches(row: Row, trigger: Row) -> bool:
    """Whether the row makes each of the trigger's choices, or one further along the same range."""
    return all(
        name in row and row[name].kind == kind and row[name].step >= step for name, (kind, step) in trigger.items()
    )
