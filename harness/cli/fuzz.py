"""`lenscheck fuzz`."""

import argparse
import dataclasses
import functools
import random
import textwrap

from harness.cli import run
from harness.cli.progress import Ticker
from harness.core.errors import UsageError
from harness.core.options import Options, seconds
from harness.core.results import ArchitectureReport, Coverage, Finding, Report, Result, Survey
from harness.engine import tasks
from harness.engine.fuzzing import Schedule
from harness.engine.merging import merged_turns
from harness.engine.pool import Pool, events
from harness.engine.recorder import Recorder
from harness.findings import saved
from harness.findings.ledger import ledger_for
from harness.reports import terminal, wording
from harness.reports.outputs import mark_unfinished, require_outputs, write_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--time", type=seconds, default=60.0, metavar="SECONDS", help="how long (default: 60)")
    run.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    options = Options.parsed(arguments)
    if arguments.lenscheck_seed is None:  # A second run should see new cases.
        options = dataclasses.replace(options, seed=random.randrange(1_000_000))
    require_outputs(arguments, options)
    recorder = Recorder(options)
    totals: dict[str, ArchitectureReport] = {}
    running: dict[tuple[str, int], ArchitectureReport] = {}  # Several turns may be at one architecture.
    selected: list[str] = []
    with recorder.interruptible(), Pool(arguments.workers) as pool:
        survey = pool.call(tasks.survey, options, copies=arguments.workers)
        recorder.begin(survey)
        mark_unfinished(arguments, recorder.report())
        selected = random.Random(options.seed).sample(survey.selected, len(survey.selected))
        print(
            f"{wording.header(survey.environment)}\nfuzzing for {arguments.time:g} s, seed {options.seed}",
            flush=True,
        )
        for outcome in _retry_saved(pool, options, survey):
            key = outcome.coverage.architecture
            totals[key] = merged_turns(totals.get(key), outcome)
            recorder.add(totals[key])
        schedule = Schedule(selected, arguments.workers, arguments.time, options.seed)

        def submit(count: int) -> None:
            for key, turn in schedule.take(count):
                turn = dataclasses.replace(turn, unexecuted=totals[key].coverage.unexecuted if key in totals else None)
                pool.submit((key, turn.seed), tasks.check_architecture, options, key, turn)

        submit(arguments.workers)
        with Ticker(None) as ticker:
            for event in events(pool):
                if event.done:
                    submit(1)
                    continue
                key, running[event.tag] = event.tag[0], event.value
                if event.value.finished:
                    totals[key] = merged_turns(totals.get(key), running.pop(event.tag))
                    ticker.finished(totals[key])
                    if all(result.status == "unavailable" for result in totals[key].results):
                        schedule.drop(key)
                parts = [totals.get(key), *(outcome for tag, outcome in running.items() if tag[0] == key)]
                ticker.found(recorder.add(functools.reduce(merged_turns, filter(None, parts))))
    report = recorder.report()
    print(f"{_coverage(report, selected)}\n\n{terminal.summary(report, arguments.verbose)}")
    recorder.write(report)
    if recorder.begun:
        write_outputs(arguments, report)
    return report.exit_status()


def _retry_saved(pool: Pool, options: Options, survey: Survey) -> list[ArchitectureReport]:
    """Saved failures go first. Those that still fail are findings of this run too."""
    findings: list[Finding] = []
    for path in sorted((options.output_folder() / "findings").glob("*.json")):
        try:
            finding = saved.read_case(path)
        except UsageError as error:
            raise UsageError(f"{error}; move it away to go on") from error
        wanted = finding.architecture in survey.selected and finding.property in survey.properties
        if wanted and not saved.missing_options(finding, options):
            findings.append(finding)
    if not findings:
        return []
    verdicts = pool.call(tasks.run_cases, options, [(finding.case, finding.property) for finding in findings])
    ledger, outcomes = ledger_for(options), []
    for finding, verdict in zip(findings, verdicts, strict=True):
        if failure := verdict.recurrence(finding):
            known = ledger.entry_for(finding.case, failure)
            result = Result(
                architecture=finding.architecture,
                property=finding.property,
                status="known" if known else "failed",
                findings=[finding.model_copy(update=dict(failure) | {"known": known})],
            )
            outcomes.append(ArchitectureReport(results=[result], coverage=Coverage(architecture=finding.architecture)))
    print(f"saved failures: {len(outcomes)} of {len(findings)} still fail", flush=True)
    return outcomes


def _coverage(report: Report, selected: list[str]) -> str:
    lines = ["== Covered =="]
    for coverage in (coverage for coverage in report.coverage if coverage.drawn):
        moved, unmoved = coverage.moved_knobs, coverage.unmoved_knobs
        lines.append(
            f"{coverage.architecture}: {coverage.drawn} cases, {len(moved)} of {len(moved + unmoved)} knobs moved;"
            f" never moved: {', '.join(unmoved) or 'none'}"
        )
        reached = {result.property for result in report.results if result.architecture == coverage.architecture}
        if missed := [name for name in report.properties if name not in reached]:
            lines.append(f"  properties not reached in time: {', '.join(missed)}")
        for file, numbers in (coverage.unexecuted or {}).items():
            lines.append(f"  lines that never ran in {file}: {', '.join(map(str, numbers)) or 'none'}")
    if unreached := sorted(set(selected) - {coverage.architecture for coverage in report.coverage}):
        lines.append(textwrap.fill(f"not reached in time: {', '.join(unreached)}", 110))
    return "\n".join(lines)
