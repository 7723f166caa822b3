"""Making a failing row smaller: first fewer knobs, then simpler values."""

from __future__ import annotations

from collections.abc import Callable

from harness.core.outcomes import Failure
from harness.engine.driver import Asking
from harness.space.knobs import WEIGHTS, Space
from harness.space.rows import Choice, Row, steps_in

_SETTING_ODDS = 3  # A setting is more often part of a trigger than a config field is.
_MOST_TRIES = 60  # Three knobs among forty take about 25. A failure that needs many more has no plain trigger.


class Shrinker:
    """Holds the smallest failing row so far."""

    def __init__(
        self, space: Space, row: Row, failure: Failure, recurs: Callable[[Row], Asking[Failure | None]]
    ) -> None:
        self.row, self.failure = row, failure
        self.boundaries: list[str] = []
        self._space, self._recurs, self._tries = space, recurs, 0

    def shrink(self, guesses: list[Row]) -> Asking[None]:
        for guess in guesses:
            if (yield from self._take(guess)):
                break
        yield from self._drop_knobs()
        for name in sorted(self.row.keys() - {WEIGHTS}) if self._tries < _MOST_TRIES else ():
            yield from self._simplify(name)

    def _take(self, candidate: Row) -> Asking[bool]:
        self._tries += 1
        if again := (yield from self._recurs(candidate)):
            self.row, self.failure = candidate, again
        return again is not None

    def _keep_only(self, names: list[str]) -> Asking[bool]:
        return self._take({name: self.row[name] for name in names})

    def _drop_knobs(self) -> Asking[None]:
        """Find the needed knobs one by one: each ends the shortest run of suspects with which the failure recurs."""
        needed: list[str] = []
        odds = {name: _SETTING_ODDS if self._space.is_setting(name) else 1 for name in self.row}
        suspects = sorted(self.row, key=lambda name: (-odds[name], name))
        while suspects and self._tries < _MOST_TRIES and not (yield from self._keep_only(needed)):
            cleared = 0
            while len(suspects) - cleared > 1:
                middle = cleared + _halfway([odds[name] for name in suspects[cleared:]])
                if (yield from self._keep_only(needed + suspects[:middle])):
                    suspects = suspects[:middle]
                else:
                    cleared = middle
            needed.append(suspects.pop())
        # A knob may have been needed only to offset one that has gone since.
        while needed and self._tries < _MOST_TRIES:
            for name in needed:
                if (yield from self._keep_only([other for other in needed if other != name])):
                    needed.remove(name)
                    break
            else:
                break

    def _simplify(self, name: str) -> Asking[None]:
        """An ordinary value in place of an extreme one, or else the first step of its range that fails."""
        knob, (kind, failing) = self._space.knobs[name], self.row[name]
        for simpler in [*range(1, knob.common if kind >= knob.ordinary else 0), *[kind] * (failing > 0)]:
            if (yield from self._take(self.row | {name: Choice(simpler)})):
                return
        passing = 0
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if (yield from self._take(self.row | {name: Choice(kind, middle)})):
                failing = middle
            else:
                passing = middle
        if failing and (yield from self._fails_further_on(name)):
            self.boundaries.append(self._space.boundary(name, self.row[name]))

    def _fails_further_on(self, name: str) -> Asking[bool]:
        """A fault that only one value shows has no boundary. So try the next, and the longest range's last."""
        knob, (kind, step) = self._space.knobs[name], self.row[name]
        numbers = knob.values[kind].numbers
        longer = [k for k, span in enumerate(knob.values) if getattr(span, "numbers", ())[: len(numbers)] == numbers]
        kind = max(longer, key=lambda other: steps_in(knob, other))
        last = steps_in(knob, kind) - 1
        for further in {min(step + 1, last), last}:
            if not (yield from self._recurs(self.row | {name: Choice(kind, further)})):
                return False
        return True


def _halfway(weights: list[float]) -> int:
    """Where to cut so that the parts weigh about the same, and neither is empty."""
    return min(range(1, len(weights)), key=lambda cut: abs(sum(weights[:cut]) - sum(weights[cut:])))


def without_triggers(row: Row, triggers: list[Row], turn: int) -> Row:
    """Give up one choice of each trigger. `turn` varies which."""
    dropped: set[str] = set()
    for trigger in sorted(filter(None, triggers), key=len):
        if not dropped & trigger.keys():
            dropped.add(sorted(trigger)[turn % len(trigger)])
    return {name: choice for name, choice in row.items() if name not in dropped}


def least_row(row: Row, still_holds: Callable[[Row], bool]) -> Row:
    """Drop every choice that a condition on the case does not need, and take the simplest value in each range that
    remains. No model is built."""
    if still_holds({}):
        return {}
    size = len(row) + 1
    while len(row) < size:
        size = len(row)
        for name in sorted(row):
            smaller = {other: choice for other, choice in row.items() if other != name}
            row = smaller if still_holds(smaller) else row
    for name, choice in sorted(row.items()):
        simpler = row | {name: Choice(choice.kind)}
        row = simpler if still_holds(simpler) else row
    return row
