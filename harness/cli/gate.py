"""`lenscheck gate`."""

import argparse
import dataclasses
import os
import tempfile
import uuid
from pathlib import Path

from harness.cli.progress import Ticker
from harness.core.errors import UsageError
from harness.core.files import require_apart
from harness.core.options import Options, add_options, add_workers
from harness.core.results import Gate, Report
from harness.engine.pool import Pool
from harness.engine.recorder import Recorder
from harness.gate import sources
from harness.gate.run import GateRun
from harness.reports import gate_comment, markdown, terminal, wording
from harness.reports.outputs import add_outputs, output_paths, write_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", help="folder or git ref (default: the merge base with the PR's target)")
    parser.add_argument("--head", help="folder or git ref (default: the working tree)")
    parser.add_argument("--dry-run", action="store_true", help="say what would be checked and why, then stop")
    add_options(parser.add_argument)
    add_outputs(parser)
    add_workers(parser)


def execute(arguments: argparse.Namespace) -> int:
    options = Options.parsed(arguments)
    require_apart(options.input_files(), [options.json, *output_paths(arguments)])
    try:
        return _gate(arguments, options)
    except (Exception, KeyboardInterrupt) as error:  # The last run's green comment must not be posted for this one.
        if not arguments.dry_run:
            _publish(arguments, Report(results=[], problems=[str(error) or type(error).__name__]))
        raise


def _gate(arguments: argparse.Namespace, options: Options) -> int:
    if options.adapter:
        raise UsageError("the gate compares two TransformerLens trees; use `lenscheck run` or `fuzz` with --adapter")
    if arguments.lenscheck_out is None:  # The checkout stays untouched.
        options = dataclasses.replace(options, out=f"{tempfile.gettempdir()}/lenscheck-gate-{uuid.uuid4().hex[:8]}")
    recorder = Recorder(options)
    with tempfile.TemporaryDirectory(prefix="lenscheck-") as scratch, recorder.interruptible():
        base, head = sources.both_sides(arguments.base, arguments.head, Path(scratch))
        print(f"base: {base.label}\nhead: {head.label}", flush=True)
        if not (arguments.base or options.arch) and sources.are_one(base, head):
            raise UsageError(f"the head is {base.label}, with no change on top; name an older commit with --base")
        recorder.gate = Gate(base=base.label, head=head.label, remarks=sources.remarks(base, head))
        workers = max(1, arguments.workers // 2)
        with Pool(workers, base.folder) as base_pool, Pool(workers, head.folder) as head_pool:
            run = GateRun(options, recorder.gate, (base, head), (base_pool, head_pool))
            survey = run.select()
            print(wording.header(survey.environment), *wording.selection(recorder.gate), sep="\n", flush=True)
            if arguments.dry_run:
                print(*gate_comment.outlook(recorder.gate), sep="\n")
            else:
                recorder.begin(survey)
                _record(run, recorder)
    if arguments.dry_run:
        return 2 if recorder.partial else 0
    report = recorder.report()
    print(terminal.summary(report))
    recorder.write(report)
    _publish(arguments, report)
    return report.exit_status()


def _record(run: GateRun, recorder: Recorder) -> None:
    if run.gate.doubt:
        print(f"comparing one case of every other architecture, since {run.gate.doubt}", flush=True)
        run.widen()
    with Ticker(len(run.gate.selection)) as ticker:
        for outcome in run.examine():
            ticker.found(recorder.add(outcome))
            ticker.finished(outcome)


def _publish(arguments: argparse.Namespace, report: Report) -> None:
    write_outputs(arguments, report)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a", encoding="utf-8") as file:
            file.write("" if summary == str(arguments.markdown) else markdown.render(report))
