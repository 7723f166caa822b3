"""One architecture from start to finish: run every property's search over the planned rows."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from harness.core.case import Case
from harness.core.outcomes import Kind, Verdict
from harness.core.refusals import Refusal
from harness.core.results import ArchitectureReport, Coverage, Finding, Result
from harness.engine.cells import cell
from harness.engine.driver import Driver, Evaluate
from harness.engine.search import Search, Shrunk, Standing
from harness.engine.shrinking import least_row, without_triggers
from harness.findings.ledger import Ledger
from harness.models.origins import Origin
from harness.space.knobs import WEIGHTS, Space
from harness.space.rows import Row


class Campaign:
    def __init__(
        self,
        origin: Origin,
        space: Space,
        names: Sequence[str],
        evaluate: Evaluate,
        ledger: Ledger,
        requires: dict[str, str],
    ) -> None:
        self._origin, self._space, self._ledger, self._requires = origin, space, ledger, requires
        self._driver = Driver(evaluate)
        self._searches = {name: Search(name, space, ledger) for name in names}
        self._coverage = Coverage(architecture=origin.key, undrawn_fields=space.undrawn())
        self._planned: dict[str, list[tuple[Case, Verdict]]] = {name: [] for name in names}
        self._refused: list[Row] = []  # Triggers on which TL has been seen to refuse the model.
        self._started = time.monotonic()

    def explore(self, plan: Iterable[tuple[Row, Sequence[str]]], seconds: float) -> Iterator[ArchitectureReport]:
        """Run each row for its properties. Yield the results so far whenever there is a new finding."""
        for planned, names in plan:
            for row in self._around_refusals(planned):
                before = self._count_found()
                self._run(row, names)
                if self._count_found() > before:
                    yield self.report(finished=False)
            tallies = [self._searches[name].tally for name in names]
            if all(tally.cases[Kind.UNAVAILABLE] and not tally.models for tally in tallies):
                return
            if time.monotonic() - self._started > seconds:
                return

    def _count_found(self) -> int:
        return sum(shrunk.standing is not Standing.KNOWN for s in self._searches.values() for shrunk in s.found)

    def _around_refusals(self, row: Row) -> Iterator[Row]:
        """A refusal of the whole model is tried once, on its trigger alone. After that no case is spent on it."""
        for refusal in (refusal for refusal in self._ledger.refusals() if refusal.whole_model):
            expected = partial(self._expects, refusal)
            while expected(row) and (trigger := least_row(row, expected)):
                if trigger not in self._refused:
                    if not self._driver.verdicts(self._space.case(trigger), ["builds"])["builds"].unwrapped:
                        break  # This TL takes such a model, so it is checked like any other.
                    self._refused.append(trigger)
                    yield trigger
                row = without_triggers(row, [trigger], self._coverage.drawn)
        yield row

    def _expects(self, refusal: Refusal, row: Row) -> bool:
        return refusal.expects(self._space.case(row), "raw", {})

    def _run(self, row: Row, names: Sequence[str]) -> None:
        coverage, case = self._coverage, self._space.case(row)
        returned = self._driver.run({name: self._searches[name].explore(row, coverage.drawn) for name in names})
        verdicts = {name: verdict for name in names if (verdict := returned[name])}
        for name, verdict in verdicts.items():
            self._planned[name].append((case, verdict))
        coverage.drawn += 1
        rejections = [reason for verdict in verdicts.values() for reason in verdict.reasons(Kind.REJECTED)]
        if rejections and self._origin.has_model:
            coverage.rejected += 1
            coverage.rejection = coverage.rejection or rejections[0]

    def try_pinned_cases(self) -> None:
        """An entry's pinned case may have stopped failing, or may now give another wrong answer."""
        for entry in self._ledger.finding:
            is_asked = entry.pinned.architecture == self._origin.key and {*entry.properties} <= self._searches.keys()
            if is_asked and entry.fits_installed_versions():
                verdicts = self._driver.verdicts(entry.pinned, entry.properties).values()
                alike = [f for verdict in verdicts for f in verdict.failures if entry.resembles(entry.pinned, f)]
                if not alike and all(verdict.ran for verdict in verdicts):
                    self._coverage.stale_entries.append(entry.id)
                for failure in alike:
                    found = self._searches[failure.property].found
                    reported = {s.failure.signature() for s in found if s.standing is not Standing.KNOWN}
                    if not self._ledger.entry_for(entry.pinned, failure) and failure.signature() not in reported:
                        found.append(Shrunk({}, entry.pinned, failure, Standing.OTHER_NUMBERS))

    def report(self, finished: bool = True) -> ArchitectureReport:
        searches = self._searches.values()
        moved = {knob for search in searches for knob in search.moved}
        refusals = {reason for search in searches for kind, reason in search.tally.reasons if kind is Kind.REFUSED}
        unwrapped = [verdict.unwrapped for planned in self._planned.values() for _, verdict in planned if verdict.ran]
        coverage = self._coverage.model_copy(
            update={
                "seconds": round(time.monotonic() - self._started, 2),
                "refusals": sorted(refusals),
                "never_wrapped": unwrapped[0] if unwrapped and all(unwrapped) else None,
                "hooks": {search.name: hooks for search in searches if (hooks := search.tally.hooks())},
                "moved_knobs": sorted(moved),
                "unmoved_knobs": sorted(self._space.knobs.keys() - moved),
            }
        )
        # A short turn of fuzzing may end before a property has had a case. It then has no result.
        reached = [s for s in searches if self._planned[s.name] or not self._origin.has_model]
        results = [cell(self._origin, s.name, s.tally, self._findings(s), self._planned[s.name]) for s in reached]
        crashes = {f.name(): f for r in results for f in r.blocked_by if f.is_new() and f.property == "builds"}
        if crashes and not self._planned.get("builds"):  # Not asked for, but it must not pass in silence.
            key = self._origin.key
            results.append(Result(architecture=key, property="builds", status="failed", findings=[*crashes.values()]))
        return ArchitectureReport(results=results, coverage=coverage, finished=finished)

    def _findings(self, search: Search) -> list[Finding]:
        """Triggers that move the same knobs to other values are one finding, unless the ledger parts them."""
        findings: dict[object, Finding] = {}
        for shrunk in search.found:
            config, settings = self._space.describe(shrunk.case)
            if WEIGHTS not in shrunk.trigger:
                settings.pop("weight_seed", None)
            entry = self._ledger.lookalike(shrunk.case, shrunk.failure)
            finding = Finding(
                **shrunk.failure.model_dump(),
                architecture=self._origin.key,
                config=config,
                settings=settings,
                boundaries=list(shrunk.boundaries),
                case=shrunk.case,
                requires=self._requires,
                known=entry.bug if entry and shrunk.standing is Standing.KNOWN else None,
            )
            if entry and finding.known is None:
                finding.hint = f"It looks like the known bug {entry.bug}, but that one gives other numbers."
            findings.setdefault((finding.signature(), frozenset(shrunk.trigger), finding.known), finding)
        return list(findings.values())
