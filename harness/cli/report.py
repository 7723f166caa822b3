"""`lenscheck report`."""

import argparse
from pathlib import Path

from harness.core.files import read_model, require_apart, write_text
from harness.core.options import add_options
from harness.core.results import Report
from harness.engine.merging import merged_reports
from harness.findings.known_bugs import described
from harness.findings.ledger import PACKAGED, read_ledger
from harness.reports import markdown, terminal, wording
from harness.reports.outputs import add_outputs, add_verbose, output_paths, write_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="JSON", help="reports to merge")
    add_outputs(parser)
    add_verbose(parser)
    add_options(parser.add_argument, "json")


def _read(path: Path) -> Report:
    """A report from 0.2 has only the ids of its known bugs. The packaged ledger has the words for them."""
    report = read_model(path, Report, "JSON report")
    if ids := {finding.known for finding, _ in report.findings() if finding.known and not report.known_bugs}:
        report.known_bugs = [bug for bug in described(read_ledger(PACKAGED)) if bug.id in ids]
    return report


def execute(arguments: argparse.Namespace) -> int:
    require_apart(arguments.reports, [arguments.lenscheck_json, *output_paths(arguments)])
    report = merged_reports([_read(path) for path in arguments.reports])
    write_outputs(arguments, report)
    if arguments.lenscheck_json:
        write_text(Path(arguments.lenscheck_json), report.model_dump_json(indent=1) + "\n")
    if arguments.verbose:
        print(terminal.summary(report, verbose=True))
    elif arguments.lenscheck_json or any(output_paths(arguments)):
        print(wording.tally(report), wording.verdict(report), sep="\n")
    else:
        print(markdown.render(report), end="")
    return report.exit_status()
