"""Is any ledger entry wider than its bug?  python -m tools.audit_ledger [OPTIONS OF lenscheck run]

Lists the planned cases that meet an entry's conditions and on which its claims hold all the same.
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from harness.core.case import Case
from harness.core.options import Options, add_options, add_workers
from harness.core.outcomes import Kind, Verdict
from harness.core.results import ArchitectureReport
from harness.engine import tasks
from harness.engine.pool import Pool, events
from harness.findings.ledger import Entry, ledger_for


@dataclass
class Evidence:
    """The planned cases that meet one entry's conditions."""

    failing: list[Case] = field(default_factory=list)
    passing: list[Case] = field(default_factory=list)

    def hints(self) -> list[str]:
        """The facts that most passing cases have and no failing one has."""
        seen = {fact for case in self.failing for fact in _facts(case)}
        counts = Counter(fact for case in self.passing for fact in _facts(case) - seen)
        return [f"{fact} ({count})" for fact, count in counts.most_common(4)]


def _facts(case: Case) -> set[str]:
    return {f"{name}={value}" for name, value in case.facts().items() if name != "weight_seed"}


def gather(entry: Entry, outcomes: Iterable[ArchitectureReport]) -> Evidence:
    """A case that another bug blocks, or that TL refuses, is evidence for neither side."""
    evidence = Evidence()
    for outcome in outcomes:
        rows: dict[str, tuple[Case, list[Verdict]]] = {}
        for result in (result for result in outcome.results if result.property in entry.properties):
            for case, verdict in result.planned:
                rows.setdefault(case.model_dump_json(), (case, []))[1].append(verdict)
        # Only a failure records what the adapter is like.
        adapter = next((f.adapter for result in outcome.results for f in result.present() if f.adapter), {})
        for case, verdicts in rows.values():
            if any(entry.covers(case, failure) for verdict in verdicts for failure in verdict.failures):
                evidence.failing.append(case)
            elif (entry.expects(case, "raw", adapter) or entry.expects(case, "compat", adapter)) and all(
                verdict.compared and not verdict.failures and not verdict.has(Kind.REFUSED) for verdict in verdicts
            ):
                evidence.passing.append(case)
    return evidence


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser.add_argument)
    add_workers(parser)
    arguments = parser.parse_args()
    options = Options.parsed(arguments)
    with Pool(arguments.workers) as pool:
        for key in pool.call(tasks.survey, options).selected:
            pool.submit(key, tasks.check_architecture, options, key)
        outcomes = [event.value for event in events(pool) if not event.done and event.value.finished]
    found = {entry.id: gather(entry, outcomes) for entry in ledger_for(options).finding}
    wide = {name: evidence for name, evidence in found.items() if evidence.passing}
    for name, evidence in wide.items():
        print(f"{name}: {len(evidence.failing)} fail, {len(evidence.passing)} pass: {', '.join(evidence.hints())}")
    print(f"{len(wide)} of {len(found)} entries cover a case that passes.")
    return int(bool(wide))


if __name__ == "__main__":
    raise SystemExit(main())
