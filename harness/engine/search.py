"""One property's search: run a row, explain each failure, then step around it and look again.

A search sees only the verdicts that it asks for, so its results cannot depend on which other properties run.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial

from harness.core.case import Case
from harness.core.outcomes import NEAR_MISS, Failure, Kind, Outcome, Verdict
from harness.engine.driver import Ask, Asking
from harness.engine.shrinking import Shrinker, least_row, without_triggers
from harness.engine.tally import Tally
from harness.findings.ledger import Ledger
from harness.space.knobs import HOOK_KNOBS, Space
from harness.space.rows import Row, reaches

_DETOURS = 4


class Standing(Enum):
    """A failure's place in the ledger."""

    KNOWN = "an entry covers it"
    OTHER_NUMBERS = "an entry would cover it, but that bug gives other numbers"
    UNLISTED = "no entry is like it"


@dataclass(frozen=True)
class Shrunk:
    trigger: Row  # The choices without which the failure goes away.
    case: Case
    failure: Failure
    standing: Standing
    boundaries: tuple[str, ...] = ()


@dataclass
class Search:
    name: str
    space: Space
    ledger: Ledger
    found: list[Shrunk] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    moved: set[str] = field(default_factory=set)  # Knobs that left their simplest value in a compared case.

    def explore(self, row: Row, turn: int) -> Asking[Verdict | None]:
        """Returns the verdict on the row itself. `turn` varies which choice of a trigger is given up."""
        deadly = [known.trigger for known in self.found if known.failure.fatal]
        if {} in deadly:
            return None  # Every case would cost a process, or a whole timeout.
        planned, first = row, None
        row = without_triggers(row, [t for t in deadly if reaches(row, t)], turn)
        for _ in range(1 + _DETOURS):
            verdict, triggers = yield from self._run(row)
            first = verdict if row == planned else first
            # Changing only how hooks are exercised would ask another question, not uncover more of this one.
            detour = without_triggers(row, [t for t in triggers if not t.keys() <= HOOK_KNOBS], turn)
            if detour == row:
                break
            row = detour
        return first

    def _run(self, row: Row) -> Asking[tuple[Verdict, list[Row]]]:
        """The verdict with its dismissals, and the triggers to step around."""
        case = self.space.case(row)
        verdict = yield Ask(case, self.name)
        outcomes, triggers = [], []
        familiar = [known.trigger for known in self.found if known.standing is Standing.KNOWN]
        for outcome in verdict.outcomes:
            trigger = (yield from self._explain(row, case, outcome.failure)) if outcome.failure else {}
            if trigger is None and outcome.failure:
                scrutinised = yield Ask(case, outcome.failure.property, scrutinise=True)
                dismissals = [other for other in scrutinised.outcomes if other.kind is Kind.DISMISSED]
                outcomes += dismissals or [Outcome(Kind.DISMISSED, "it does not recur on a fresh copy of the model")]
            else:
                outcomes.append(outcome)
                # A known wrong value leaves the case's other comparisons standing, so one detour around it is enough.
                hides_little = outcome.kind is Kind.FAILED and verdict.has(Kind.HELD) and trigger in familiar
                triggers += [trigger] if trigger and not hides_little else []
        verdict = replace(verdict, outcomes=tuple(outcomes))
        self.tally.add(case, verdict)
        self.moved |= row.keys() if verdict.compared else set()
        return verdict, triggers

    def _explain(self, row: Row, case: Case, failure: Failure) -> Asking[Row | None]:
        """The failure's trigger, or None if it is dismissed. It is recorded if it is new."""
        standing = self._standing(case, failure)
        alike = [known for known in self.found if known.failure.signature() == failure.signature()]
        for known in alike:
            explains = standing is not Standing.OTHER_NUMBERS or known.standing is standing
            if explains and reaches(row, known.trigger):
                return known.trigger
        shrunk: Shrunk | None
        if standing is Standing.KNOWN:
            shrunk = yield from self._recognise(row, case, failure)
        elif (case.is_half or (failure.error or 1.0) < NEAR_MISS) and not (yield from self._confirm([(row, failure)])):
            return None  # Rounding has no trigger, so shrinking it would be wasted.
        else:
            guesses = [{name: row[name] for name in k.trigger} for k in alike if k.trigger.keys() <= row.keys()]
            guesses += [known.trigger for known in self.found if reaches(row, known.trigger)]
            shrinker = Shrinker(self.space, row, failure, partial(self._recurs, failure, standing))
            yield from shrinker.shrink([{}, *guesses])
            shrunk = yield from self._confirm([(shrinker.row, shrinker.failure), (row, failure)])
            if shrunk and shrunk.trigger == shrinker.row:
                shrunk = replace(shrunk, boundaries=tuple(shrinker.boundaries))
        if shrunk is None:
            return None
        self.found.append(shrunk)
        return shrunk.trigger

    def _standing(self, case: Case, failure: Failure) -> Standing:
        entry = self.ledger.lookalike(case, failure)
        if entry is None:
            return Standing.UNLISTED
        return Standing.KNOWN if entry.covers(case, failure) else Standing.OTHER_NUMBERS

    def _recognise(self, row: Row, case: Case, failure: Failure) -> Asking[Shrunk]:
        """A known bug's trigger is in its entry, so one model confirms what shrinking would find with many.

        That model has the same weights on every seed, so the ledger can know its wrong answer.
        """
        entry = self.ledger.lookalike(case, failure)
        assert entry is not None
        trigger = least_row(row, lambda part: entry.expects(self.space.case(part), failure.mode, failure.adapter))
        witness = self.space.case(trigger)
        again = (yield Ask(witness, failure.property)).recurrence(failure)
        if again is None:  # The detour around the trigger shows whether another bug is behind it.
            return Shrunk(trigger, case, failure, Standing.KNOWN)
        return Shrunk(trigger, witness, again, self._standing(witness, again))

    def _confirm(self, candidates: list[tuple[Row, Failure]]) -> Asking[Shrunk | None]:
        """The first candidate that HF's own behaviour does not explain."""
        for row, failure in candidates:
            case = self.space.case(row)
            standing = self._standing(case, failure)
            is_sure = failure.error is None or standing is Standing.KNOWN
            if is_sure or (yield Ask(case, failure.property, scrutinise=True)).recurrence(failure):
                return Shrunk(row, case, failure, standing)
        return None

    def _recurs(self, failure: Failure, standing: Standing, row: Row) -> Asking[Failure | None]:
        """Asks only the property at fault, which for a blocked search is the cheaper one."""
        case = self.space.case(row)
        again = (yield Ask(case, failure.property)).recurrence(failure)
        if again and standing is Standing.OTHER_NUMBERS and self._standing(case, again) is Standing.KNOWN:
            return None  # The other wrong answer must not shrink into the known one.
        return again
