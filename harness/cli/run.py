"""`lenscheck run`."""

import argparse
import glob

from harness.cli.progress import Ticker
from harness.core.options import Options, add_options, add_workers
from harness.engine import tasks
from harness.engine.pool import Pool, events
from harness.engine.recorder import Recorder
from harness.reports import terminal, wording
from harness.reports.outputs import add_outputs, add_verbose, mark_unfinished, require_outputs, write_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser.add_argument)
    add_outputs(parser)
    add_verbose(parser)
    add_workers(parser)


def execute(arguments: argparse.Namespace) -> int:
    options = Options.parsed(arguments)
    require_outputs(arguments, options)
    recorder = Recorder(options)
    with recorder.interruptible(), Pool(arguments.workers) as pool:
        by_name = options.arch and not any(map(glob.has_magic, options.arch))
        expected = len(options.arch) if by_name else 1 if options.config or options.checkpoint else arguments.workers
        survey = pool.call(tasks.survey, options, copies=expected)
        recorder.begin(survey)
        mark_unfinished(arguments, recorder.report())
        print(
            f"{wording.header(survey.environment)}\nprofile {options.profile}, seed {options.seed}",
            flush=True,
        )
        for key in survey.selected:
            pool.submit(key, tasks.check_architecture, options, key)
        with Ticker(len(survey.selected)) as ticker:
            for event in events(pool):
                if not event.done:
                    ticker.found(recorder.add(event.value))
                    if event.value.finished:
                        ticker.finished(event.value)
    report = recorder.report()
    print(terminal.summary(report, arguments.verbose))
    recorder.write(report)
    if recorder.begun:
        write_outputs(arguments, report)
    return report.exit_status()
