"""One property's search: run a row, shrink each failure, then step around it and look again.

A search asks for a verdict by yielding a case and a property. It sees only what it asks for, so its
results cannot depend on which other properties run, and searches that ask for the same case share one model.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from harness.core.case import Case
from harness.core.results import Failure, Verdict
from harness.space.knobs import HOOK_KNOBS, Space
from harness.space.scope import Row

T = TypeVar("T")
Asking = Generator[tuple[Case, str], Verdict, T]
Evaluator = Callable[[Case, Sequence[str]], dict[str, Verdict]]

NEAR_MISS = 1e-2
_NUDGE = 1e-3
_DETOURS = 4
_SETTING_ODDS = 3  # A setting is more often part of a trigger than a config field is.


@dataclass(frozen=True)
class Shrunk:
    trigger: Row  # The choices without which the failure goes away.
    case: Case
    failure: Failure


def confirm(case: Case, failure: Failure) -> Asking[bool]:
    """Rounding fades in float64, and a routing tie breaks when the weights move a little. A bug stays."""
    if failure.error is None or case.loader == "adapter":
        return True
    for dtype in ("float64", "float32") if failure.error < NEAR_MISS else ("float32",):
        verdict = yield case.model_copy(update={"dtype": dtype, "nudge": _NUDGE}), failure.property
        if any(again.signature()[:2] == failure.signature()[:2] for again in verdict.failures):
            return True
        if verdict.compared and not any(other.error is None for other in verdict.failures):
            return False
    return True  # No rerun got as far as the comparison, so nothing speaks against the failure.


@dataclass
class Search:
    name: str
    space: Space
    found: list[Shrunk] = field(default_factory=list)
    models: set[int] = field(default_factory=set)  # Those on which the comparison was made.
    summary: Verdict = field(default_factory=Verdict)  # The first of each kind of remark, and the worst error.

    def explore(self, row: Row, turn: int) -> Asking[None]:
        """`turn` varies which choice of a trigger is given up."""
        deadly = [known.trigger for known in self.found if known.failure.fatal]
        if {} in deadly:
            return  # Every case would cost a process, or a whole timeout.
        row = _without_triggers(row, [t for t in deadly if t.items() <= row.items()], turn)
        for _ in range(1 + _DETOURS):
            triggers = []
            for failure in (yield from self._ask(row)).failures:
                triggers.append((yield from self._explain(row, failure)))
            # Changing only how hooks are exercised would ask another question, not uncover more of this one.
            detour = _without_triggers(row, [t for t in triggers if not t.keys() <= HOOK_KNOBS], turn)
            if detour == row:
                return
            row = detour

    def _ask(self, row: Row) -> Asking[Verdict]:
        case = self.space.case(row)
        verdict = yield case, self.name
        if verdict.compared:
            self.models.add(hash((repr(case.plainly_loaded().config), case.weight_seed, case.final_norm)))
        summary = self.summary
        summary.error = max(summary.error, verdict.error)
        for remark in ("skipped", "rejected", "unavailable", "harness_error"):
            setattr(summary, remark, getattr(summary, remark) or getattr(verdict, remark))
        return verdict

    def _recurs(self, row: Row, failure: Failure) -> Asking[Failure | None]:
        """Asks only the property at fault, which for a blocked search is the cheaper one."""
        verdict = yield self.space.case(row), failure.property
        return next((again for again in verdict.failures if again.signature() == failure.signature()), None)

    def _explain(self, row: Row, failure: Failure) -> Asking[Row]:
        """The failure's trigger; it is recorded if new. Noise has the empty trigger."""
        alike = [known.trigger for known in self.found if known.failure.signature() == failure.signature()]
        for trigger in alike:
            if trigger.items() <= row.items():
                return trigger
        guesses = [{name: row[name] for name in trigger} for trigger in alike if trigger.keys() <= row.keys()]
        guesses += [known.trigger for known in self.found if known.trigger.items() <= row.items()]
        trigger, smallest = yield from self._shrink(row, failure, [{}, *guesses])
        for candidate, witness in ((trigger, smallest), (row, failure)):
            case = self.space.case(candidate)
            if (yield from confirm(case, witness)):
                self.found.append(Shrunk(candidate, case, witness))
                return candidate
        return {}

    def _shrink(self, row: Row, failure: Failure, guesses: list[Row]) -> Asking[tuple[Row, Failure]]:
        """Find the needed knobs one by one: each ends the shortest run of suspects with which the failure recurs."""
        for guess in guesses:
            if again := (yield from self._recurs(guess, failure)):
                row, failure = guess, again
                break

        def recurs_with(names: list[str]) -> Asking[bool]:
            nonlocal row, failure
            candidate = {name: row[name] for name in names}
            if again := (yield from self._recurs(candidate, failure)):
                row, failure = candidate, again
            return again is not None

        needed: list[str] = []
        odds = {name: _SETTING_ODDS if self.space.is_setting(name) else 1 for name in row}
        suspects = sorted(row, key=lambda name: (-odds[name], name))
        while suspects and not (yield from recurs_with(needed)):
            cleared = 0
            while len(suspects) - cleared > 1:
                middle = cleared + _halfway([odds[name] for name in suspects[cleared:]])
                if (yield from recurs_with(needed + suspects[:middle])):
                    suspects = suspects[:middle]
                else:
                    cleared = middle
            needed.append(suspects.pop())
        # A knob may have been needed only to offset one that has gone since.
        while needed:
            for name in needed:
                if (yield from recurs_with([other for other in needed if other != name])):
                    needed.remove(name)
                    break
            else:
                break
        return row, failure


def _halfway(weights: list[float]) -> int:
    """Where to cut so that the parts weigh about the same, and neither is empty."""
    return min(range(1, len(weights)), key=lambda cut: abs(sum(weights[:cut]) - sum(weights[cut:])))


def _without_triggers(row: Row, triggers: list[Row], turn: int) -> Row:
    dropped: set[str] = set()
    for trigger in sorted(filter(None, triggers), key=len):
        if not dropped & trigger.keys():
            dropped.add(sorted(trigger)[turn % len(trigger)])
    return {name: index for name, index in row.items() if name not in dropped}


class Driver:
    """Runs searches side by side, answering all that wait for the same case from one model."""

    _REMEMBERED = 2000

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._verdicts: dict[str, dict[str, Verdict]] = {}

    def verdicts(self, case: Case, names: Sequence[str]) -> dict[str, Verdict]:
        key = case.model_dump_json()
        known = self._verdicts[key] = self._verdicts.pop(key, {})
        if missing := [name for name in names if name not in known]:
            known |= self._evaluator(case, missing)
        if len(self._verdicts) > self._REMEMBERED:
            del self._verdicts[next(iter(self._verdicts))]
        return known

    def recall(self, case: Case) -> dict[str, Verdict]:
        return self._verdicts.get(case.model_dump_json(), {})

    def run(self, askers: dict[str, Asking[T]]) -> dict[str, T]:
        returned: dict[str, T] = {}
        waiting: dict[str, tuple[str, Case, str]] = {}

        def advance(name: str, verdict: Verdict | None) -> None:
            try:
                case, asked = next(askers[name]) if verdict is None else askers[name].send(verdict)
                while asked in (known := self.recall(case)):
                    case, asked = askers[name].send(known[asked])
                waiting[name] = (case.model_dump_json(), case, asked)
            except StopIteration as stop:
                waiting.pop(name, None)
                returned[name] = stop.value

        for name in askers:
            advance(name, None)
        while waiting:
            groups: dict[str, list[str]] = {}
            for name, (key, _, _) in waiting.items():
                groups.setdefault(key, []).append(name)
            # The group that asks for most goes last: stragglers may yet join it.
            group = min(groups.values(), key=lambda names: len({waiting[name][2] for name in names}))
            asked = {name: waiting[name][2] for name in group}
            verdicts = self.verdicts(waiting[group[0]][1], list(dict.fromkeys(asked.values())))
            for name in group:
                advance(name, verdicts[asked[name]])
        return returned
