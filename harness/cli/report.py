"""`lenscheck report`."""

import argparse
from pathlib import Path

from harness.core.files import read_model, require_apart, write_text
from harness.core.options import add_options
from harness.core.results import Report
from harness.engine.merging import merged_reports
from harness.reports import markdown, wording
from harness.reports.outputs import add_outputs, output_paths, write_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="JSON", help="reports to merge")
    add_outputs(parser)
    add_options(parser.add_argument, "json")


def execute(arguments: argparse.Namespace) -> int:
    require_apart(arguments.reports, [arguments.lenscheck_json, *output_paths(arguments)])
    report = merged_reports([read_model(path, Report, "JSON report") for path in arguments.reports])
    write_outputs(arguments, report)
    if arguments.lenscheck_json:
        write_text(Path(arguments.lenscheck_json), report.model_dump_json(indent=1) + "\n")
    if arguments.lenscheck_json or any(output_paths(arguments)):
        print(wording.tally(report), wording.verdict(report), sep="\n")
    else:
        print(markdown.render(report), end="")
    return report.exit_status()
