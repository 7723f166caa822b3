"""Does the `ci` profile find TransformerLens's real bugs?  python -m tools.scorecard [--seed N ...]

The search is told the architecture and the property. `when`, `symptom` and `where` only judge what it found.
"""

import argparse
import json
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from pydantic import BaseModel

from harness.core import conditions
from harness.core.options import Options, add_workers
from harness.core.outcomes import Kind, Verdict
from harness.core.results import Finding
from harness.engine import tasks
from harness.engine.pool import Pool, events
from tools.releases import release


class Bug(BaseModel):
    architecture: str
    property: str
    buggy: str
    fixed: str | None
    what: str
    when: list[str]
    symptom: str
    where: str

    def is_shown_by(self, finding: Finding) -> bool:
        facts = finding.case.facts() | {"mode": finding.mode}
        return (
            finding.property == self.property
            and fnmatch(finding.symptom, self.symptom)
            and fnmatch(finding.where or "", self.where)
            and all(conditions.holds(clause, facts) for clause in self.when)
        )


_LISTS = sorted(Path(__file__).with_name("real_bugs").glob("*.json"))
BUGS = [Bug(**entry) for path in _LISTS for entry in json.loads(path.read_text())]


def _is_mended(finding: Finding, verdict: Verdict) -> bool:
    """The comparison that failed was reached on the fixed release, and held or was refused on purpose."""
    reached = (verdict.compared or verdict.has(Kind.REFUSED)) and all(
        f.property == finding.property for f in verdict.failures
    )
    return bool(reached) and all(failure.signature() != finding.signature() for failure in verdict.failures)


def own_coverage_check(key: str) -> Iterator[str]:
    """TL's own verdict on an ordinary tiny model: the simplest case, loaded as its benchmarks load it."""
    try:
        from transformer_lens.benchmarks.adapter_coverage_runner import run_coverage_checks
    except ImportError:
        yield "not in this release"
        return
    from harness.engine.sandbox import quieten
    from harness.engine.session import Session
    from harness.models.origins import ModelOrigin

    quieten()
    origin = Session(Options(no_known=True)).architectures.origin(key)
    assert isinstance(origin, ModelOrigin)
    case = origin.space(0).case({}).model_copy(update={"loader": "boot"})
    bridge = origin.wrap(origin.build(case), case)
    summary = run_coverage_checks(bridge, origin.build(case), lambda: origin.wrap(origin.build(case), case), "abcdefgh")
    failed = [check["name"] for check in summary["checks"] if check["status"].lower().startswith("fail")]
    yield f"fails {', '.join(failed)}" if failed else "passes"


def score(seeds: list[int], workers: int) -> tuple[dict[int, set[int]], dict[int, str]]:
    """For each bug, the seeds on which it was found, and TL's own verdict."""
    found: dict[int, set[int]] = {index: set() for index in range(len(BUGS))}
    candidates: dict[int, list[tuple[int, Finding]]] = {index: [] for index in found}
    baseline: dict[int, str] = {}
    for version in sorted({bug.buggy for bug in BUGS} | {bug.fixed for bug in BUGS if bug.fixed}):
        with Pool(workers, release(version)) as pool:
            for index, bug in enumerate(BUGS):
                if bug.fixed == version:
                    cases = [(finding.case, finding.property) for _, finding in candidates[index]]
                    pool.submit(("fixed", index, 0), tasks.run_cases, Options(no_known=True), cases)
                if bug.buggy == version:
                    pool.submit(("baseline", index, 0), own_coverage_check, bug.architecture)
                    for seed in seeds:
                        options = Options(property=(bug.property,), seed=seed, no_known=True)
                        pool.submit(("search", index, seed), tasks.check_architecture, options, bug.architecture)
            for event in (event for event in events(pool) if not event.done):
                step, index, seed = event.tag
                if step == "baseline":
                    baseline[index] = event.value
                elif step == "fixed":
                    pairs = zip(candidates[index], event.value, strict=True)
                    found[index] = {seed for (seed, finding), verdict in pairs if _is_mended(finding, verdict)}
                elif event.value.finished:
                    shown = [f for f in event.value.results[0].findings if BUGS[index].is_shown_by(f)]
                    candidates[index] += [(seed, finding) for finding in shown]
                    found[index] |= {seed} if shown and BUGS[index].fixed is None else set()
    return found, baseline


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, action="append", help="repeatable (default: 1, 2 and 3)")
    add_workers(parser)
    arguments = parser.parse_args()
    seeds = arguments.seed or [1, 2, 3]
    found, baseline = score(seeds, arguments.workers)
    print(
        "| Architecture | Property | Bug | In | Fixed in | lenscheck | TL's `adapter_coverage` |\n" + "|---" * 7 + "|"
    )
    for index, bug in enumerate(BUGS):
        verdict = f"{'found' if len(found[index]) == len(seeds) else 'MISSED'} {len(found[index])}/{len(seeds)}"
        cells = [bug.architecture, f"`{bug.property}`", bug.what, bug.buggy, bug.fixed or "live", verdict]
        print("|", " | ".join([*cells, baseline[index]]), "|")
    always = sum(len(on) == len(seeds) for on in found.values())
    print(f"\n{always} of {len(BUGS)} found on each of the seeds {', '.join(map(str, seeds))}.")
    return int(always < len(BUGS))


if __name__ == "__main__":
    raise SystemExit(main())
