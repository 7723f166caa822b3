"""`lenscheck replay`."""

import argparse
import dataclasses
import shlex
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.options import Options, add_options
from harness.core.outcomes import WAYS_OUT
from harness.engine import tasks
from harness.engine.pool import Pool
from harness.findings import saved
from harness.gate.behaviour import BEHAVIOUR
from harness.gate.losses import LOST_COVERAGE
from harness.reports import terminal, wording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a saved case, such as .lenscheck/findings/NAME.json")
    add_options(parser.add_argument, "adapter", "remote_code", "checkpoint", "plugin", "case_timeout")


def execute(arguments: argparse.Namespace) -> int:
    finding, options = saved.read_case(arguments.file), Options.parsed(arguments)
    if finding.symptom == LOST_COVERAGE or finding.property == BEHAVIOUR:
        raise UsageError("this finding is a difference between two trees, so run `lenscheck gate` again")
    if missing := saved.missing_options(finding, options):
        flags = shlex.join(word for pair in missing.items() for word in pair)
        raise UsageError(f"this case ran with {terminal.printable(flags)}; if you trust that, add it to the command")
    options = dataclasses.replace(options, arch=(finding.architecture,), no_known=True)
    with Pool(1) as pool:
        print(wording.header(pool.call(tasks.survey, options).environment))
        (verdict,) = pool.call(tasks.run_cases, options, [(finding.case, finding.property)])
    saved.require_ran(verdict)
    if not verdict.failures:
        how = "" if verdict.compared else f" ({'; '.join(verdict.reasons(*WAYS_OUT))})"
        print(terminal.printable(f"fixed: {wording.title(finding)}{how}"))
        return 0
    same = verdict.recurrence(finding)
    print("still failing:" if same else "still failing, in another way:")
    for failure in [same] if same else verdict.failures:
        print(terminal.finding_text(finding.model_copy(update=dict(failure)), []))
    return 1
