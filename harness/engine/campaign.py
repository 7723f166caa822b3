"""One architecture from start to finish: plan the rows, run every property's search, sum up."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Sequence

from harness.core.case import Case
from harness.core.results import ArchitectureReport, Coverage, Finding, Result, Status, Verdict
from harness.engine.search import Driver, Evaluator, Search
from harness.findings.ledger import Ledger
from harness.models.origins import AdapterOnly, Origin
from harness.space.knobs import Space
from harness.space.scope import Row


def unchecked(key: str, names: Sequence[str], status: Status, reason: str) -> ArchitectureReport:
    results = [Result(architecture=key, property=name, status=status, reason=reason) for name in names]
    return ArchitectureReport(results=results, coverage=Coverage(architecture=key))


class Campaign:
    def __init__(
        self,
        origin: Origin,
        space: Space,
        names: Sequence[str],
        checkable: Sequence[str],
        evaluator: Evaluator,
        ledger: Ledger,
        requires: dict[str, str],
    ) -> None:
        self._origin, self._space, self._ledger, self._requires = origin, space, ledger, requires
        self._driver = Driver(evaluator)
        self._searches = {name: Search(name, space) for name in names}
        self._active = {name: self._searches[name] for name in checkable}
        self._coverage = Coverage(architecture=origin.key, undrawn_fields=space.undrawn())
        self._planned: dict[str, list[tuple[Case, Verdict]]] = {name: [] for name in names}
        self._moved: set[str] = set()
        self._started = time.monotonic()

    def explore(self, rows: Iterable[Row], seconds: float) -> Iterator[ArchitectureReport]:
        """Yield the results so far whenever there is a new finding."""
        searches = self._active
        for row in rows:
            before = sum(len(search.found) for search in searches.values())
            self._driver.run({name: search.explore(row, self._coverage.drawn) for name, search in searches.items()})
            case = self._space.case(row)
            verdicts = self._driver.recall(case)
            for name in searches.keys() & verdicts.keys():
                self._planned[name].append((case, verdicts[name]))
            verdict = next(iter(verdicts.values()), None)
            self._coverage.drawn += 1
            if verdict and verdict.rejected and self._origin.has_model:
                self._coverage.rejected += 1
                self._coverage.rejection = self._coverage.rejection or verdict.rejected
            elif verdict and not verdict.unavailable:
                self._moved |= row.keys()
            if sum(len(search.found) for search in searches.values()) > before:
                yield self.outcome(finished=False)
            if all(search.summary.unavailable and not search.models for search in searches.values()):
                return
            if time.monotonic() - self._started > seconds:
                return

    def try_pinned_cases(self) -> None:
        """Note the entries whose pinned case no longer shows their symptom."""
        for entry in self._ledger.finding:
            if entry.pinned.architecture == self._origin.key and set(entry.properties) <= self._active.keys():
                verdicts = self._driver.verdicts(entry.pinned, entry.properties).values()
                ran = not any(v.rejected or v.unavailable or v.harness_error for v in verdicts)
                if ran and not any(entry.covers(entry.pinned, f) for v in verdicts for f in v.failures):
                    self._coverage.stale_entries.append(entry.id)

    def outcome(self, finished: bool = True) -> ArchitectureReport:
        refusals = (r for planned in self._planned.values() for _, verdict in planned for r in verdict.refusals)
        coverage = self._coverage.model_copy(
            update={
                "seconds": round(time.monotonic() - self._started, 2),
                "refusals": sorted({re.sub(r"\d+", "N", reason) for reason in refusals}),
                "moved_knobs": sorted(self._moved),
                "unmoved_knobs": sorted(self._space.knobs.keys() - self._moved),
            }
        )
        results = [self._result(search) for search in self._searches.values()]
        crashes = {f.name(): f for r in results for f in r.blocked_by if f.is_new() and f.property == "builds"}
        if crashes and "builds" not in self._searches:  # Not asked for, but it must not pass in silence.
            key = self._origin.key
            results.append(Result(architecture=key, property="builds", status="failed", findings=[*crashes.values()]))
        return ArchitectureReport(results=results, coverage=coverage, finished=finished)

    def _findings(self, search: Search) -> list[Finding]:
        """Triggers that move the same knobs to other values are one finding, unless the ledger parts them."""
        findings: dict[object, Finding] = {}
        for shrunk in search.found:
            config, settings = self._space.describe(shrunk.case)
            known = self._ledger.entry_for(shrunk.case, shrunk.failure)
            finding = Finding(
                **shrunk.failure.model_dump(),
                architecture=self._origin.key,
                config=config,
                settings=settings,
                case=shrunk.case,
                requires=self._requires,
                known=known,
            )
            findings.setdefault((finding.signature(), frozenset(shrunk.trigger), known), finding)
        return list(findings.values())

    def _result(self, search: Search) -> Result:
        findings, summary = self._findings(search), search.summary
        examples = len(search.models) if self._origin.has_model else 0
        examples = examples if self._origin.has_drawn_weights else min(examples, 1)
        own = [finding for finding in findings if finding.property == search.name]
        others = [finding for finding in findings if finding.property != search.name]
        blockers = ", ".join(sorted({finding.property for finding in others}))
        reason = f"{'partly ' if examples else ''}blocked by {blockers}" if others else None
        # Wrong numbers upstream make this claim false too. A crash upstream only leaves less to compare.
        inherited = [f for f in others if not examples or (f.is_new() and f.property != "builds")]
        deciding = own if any(finding.is_new() for finding in own) else own + inherited
        status: Status
        if summary.harness_error:
            status, reason = "error", summary.harness_error
        elif any(finding.is_new() for finding in deciding):
            status = "failed"
        elif deciding:
            status = "known"
        elif examples:
            status = "passed"
            reason = f"partly unavailable: {summary.unavailable}" if summary.unavailable else reason
        elif isinstance(self._origin, AdapterOnly):
            held = f"; the adapter-only half held on {len(search.models)} configs" if search.models else ""
            if summary.rejected and not search.models:
                held = f"; the adapter-only half needs a real config ({summary.rejected})"
            status, reason = "unavailable", self._origin.reason + held
        elif summary.unavailable:
            status, reason = ("unavailable", summary.unavailable)
        elif summary.skipped:
            status, reason = "not_applicable", summary.skipped
        elif summary.rejected:
            status, reason = (
                "unavailable",
                f"HF ran none of the drawn configs ({summary.rejected}); add a recipe",
            )
        else:
            status, reason = "error", "the property neither compared anything nor said why not"
        return Result(
            architecture=self._origin.key,
            property=search.name,
            status=status,
            reason=reason,
            examples=examples,
            max_error=summary.error if examples else None,
            findings=deciding,
            blocked_by=[finding for finding in others if finding not in deciding],
            planned=self._planned[search.name],
        )
