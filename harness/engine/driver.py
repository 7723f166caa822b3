"""Runs searches side by side. A search yields the verdict that it needs, and those for one case share one model."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeVar

from harness.core.case import Case
from harness.core.outcomes import Verdict

T = TypeVar("T")


class Ask(NamedTuple):
    case: Case
    property: str
    scrutinise: bool = False  # Dismiss the failures that HF's own ties or rounding explain.


Asking = Generator[Ask, Verdict, T]
Evaluate = Callable[[Case, Sequence[str], bool], dict[str, Verdict]]
_Key = tuple[str, bool]


def _key(case: Case, scrutinise: bool) -> _Key:
    return case.model_dump_json(), scrutinise


class Driver:
    _REMEMBERED = 2000

    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        self._verdicts: dict[_Key, dict[str, Verdict]] = {}

    def verdicts(self, case: Case, names: Sequence[str], scrutinise: bool = False) -> dict[str, Verdict]:
        key = _key(case, scrutinise)
        known = self._verdicts[key] = self._verdicts.pop(key, {})
        if missing := [name for name in names if name not in known]:
            known |= self._evaluate(case, missing, scrutinise)
        if len(self._verdicts) > self._REMEMBERED:
            del self._verdicts[next(iter(self._verdicts))]
        return {name: known[name] for name in names}

    def run(self, askers: dict[str, Asking[T]]) -> dict[str, T]:
        returned: dict[str, T] = {}
        waiting: dict[str, tuple[_Key, Ask]] = {}

        def advance(name: str, verdict: Verdict | None) -> None:
            try:
                ask = next(askers[name]) if verdict is None else askers[name].send(verdict)
                while ask.property in (known := self._verdicts.get(key := _key(ask.case, ask.scrutinise), {})):
                    ask = askers[name].send(known[ask.property])
                waiting[name] = (key, ask)
            except StopIteration as stop:
                waiting.pop(name, None)
                returned[name] = stop.value

        for name in askers:
            advance(name, None)
        while waiting:
            groups: dict[_Key, dict[str, Ask]] = {}
            for name, (key, ask) in waiting.items():
                groups.setdefault(key, {})[name] = ask
            # The group that asks for most goes last: stragglers may yet join it.
            group = min(groups.values(), key=lambda asks: len({ask.property for ask in asks.values()}))
            first = next(iter(group.values()))
            asked = list(dict.fromkeys(ask.property for ask in group.values()))
            verdicts = self.verdicts(first.case, asked, first.scrutinise)
            for name, ask in group.items():
                advance(name, verdicts[ask.property])
        return returned
