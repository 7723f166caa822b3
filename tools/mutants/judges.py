"""Who may notice a mutant. Each judge returns its complaints, and only those that it lacks without the mutant count."""

import dataclasses
import pickle
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

from transformer_lens.benchmarks.adapter_coverage_runner import run_coverage_checks

from harness.core.case import Case
from harness.core.options import Options
from harness.core.results import ArchitectureReport, Gate
from harness.engine.tasks import session_for
from harness.gate.changes import changed_files
from harness.gate.examination import Examiner
from harness.gate.jobs import HEAD, Job
from harness.gate.selection import select
from harness.models.origins import ModelOrigin
from harness.space.plan import REFERENCE_FAMILIES
from tools.mutants.drawing import PACKAGE, area_of
from tools.mutants.mutating import Mutant, applied

Complaints = Generator[str, None, None]

# Only the time depends on this: the other properties run if these find nothing.
_LIKELIEST = {
    "cache": ["decompositions"],
    "analysis tools": ["patching", "circuits", "decompositions"],
    "weight processing": ["compat_invariance", "weight_processing"],
}


def _failures(report: ArchitectureReport) -> list[str]:
    found = [finding for result in report.results for finding in result.present() if finding.is_new()]
    return [" ".join([finding.architecture, *finding.signature()]) for finding in found]


def run(mutant: Mutant | None, case: Case, options: Options) -> Complaints:
    """`lenscheck run` on the mutant's family, and for shared code on the reference families too."""
    session = session_for(options)
    area = area_of(mutant.file) if mutant else "adapters"
    likeliest = _LIKELIEST.get(area, [])
    keys = dict.fromkeys([case.architecture, *REFERENCE_FAMILIES * (area not in ("adapters", "components"))])
    with applied(mutant):
        for names in filter(None, [likeliest, [name for name in session.properties if name not in likeliest]]):
            for key in keys:
                for report in session.check(key, names):
                    yield from _failures(report)


def adapter_coverage(mutant: Mutant | None, case: Case, options: Options) -> Complaints:
    """TL's own checks, on the very config on which the mutant changed a result."""
    origin = session_for(options).architectures.origin(case.architecture)
    assert isinstance(origin, ModelOrigin)
    with applied(mutant):
        try:
            bridge = origin.wrap(origin.build(case), case)
            summary = run_coverage_checks(bridge, origin.build(case), test_input="abcdefgh")
        except Exception as error:  # A crash tells its user as much as a failed check does.
            summary = {"checks": [{"name": type(error).__name__, "status": "failed"}]}
    for check in summary["checks"]:
        if check["status"].lower().startswith("fail"):
            yield f"{case.architecture} {check['name']}"


BASE_ANSWERS: dict[bytes, Any] = {}
"""Every mutant has the same base."""


def gate(mutant: Mutant | None, case: Case, options: Options) -> Complaints:
    """The gate's verdict on the mutant's family and the reference ones, if it selects them. Others only add to it."""
    keys = [case.architecture]
    if mutant:
        selected = _selected(mutant, options)
        keys = [key for key in dict.fromkeys([*keys, *REFERENCE_FAMILIES]) if key in selected]
    for profile in dict.fromkeys(["smoke", options.profile if mutant else "smoke"]):  # The cheaper one first.
        for key in keys:
            yield from _failures(_examined(key, mutant, dataclasses.replace(options, profile=profile)))


def _examined(key: str, mutant: Mutant | None, options: Options) -> ArchitectureReport:
    titles = {entry.id: entry.title for entry in session_for(options).ledger.finding}
    steps = Examiner(options, Gate(base="", head=""), titles=titles).examine(key)
    try:
        jobs = next(steps)
        while True:
            jobs = steps.send([_answer(job, mutant) for job in jobs])
    except StopIteration as ended:
        return ended.value


def _answer(job: Job, mutant: Mutant | None) -> Any:
    if job.side == HEAD and mutant:
        with applied(mutant):
            return list(job.task(*job.arguments))[-1]
    question = repr((job.task.__name__, job.arguments)).encode()
    if question not in BASE_ANSWERS:
        BASE_ANSWERS[question] = pickle.dumps(list(job.task(*job.arguments))[-1])
    return pickle.loads(BASE_ANSWERS[question])


def _selected(mutant: Mutant, options: Options) -> set[str]:
    lineages = session_for(options).survey().adapters
    with tempfile.TemporaryDirectory() as folder:
        head = Path(shutil.copytree(PACKAGE, Path(folder, PACKAGE.name), ignore=shutil.ignore_patterns("__pycache__")))
        (head / mutant.file.relative_to(PACKAGE)).write_text(mutant.source(), encoding="utf-8")
        trees = PACKAGE.parent, head.parent
        return set(select(changed_files(*trees), *trees, lineages, lineages).reasons)


JUDGES = {judge.__name__: judge for judge in (run, adapter_coverage, gate)}
