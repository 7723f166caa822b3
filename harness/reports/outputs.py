"""The report files that a command can write."""

import argparse
from pathlib import Path

from harness.core.files import require_apart, require_writable, write_text
from harness.core.options import Options
from harness.core.results import Report
from harness.reports import html, junit, markdown

WRITERS = {"markdown": markdown.render, "html": html.render, "junit": junit.render}


def add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--markdown", "--md", type=Path, metavar="FILE", help="write a summary for a PR comment")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one self-contained page")
    parser.add_argument("--junit", "--junitxml", type=Path, metavar="FILE", help="write JUnit XML")


def output_paths(arguments: argparse.Namespace) -> list[Path | None]:
    return [getattr(arguments, name) for name in WRITERS]


def add_verbose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", "-v", action="store_true", help="print every known bug, gap and remark in full")


def require_outputs(arguments: argparse.Namespace, options: Options) -> None:
    """Before a run: every file can be written, and none would replace an input or another."""
    require_apart(options.input_files(), [options.json, *output_paths(arguments)])
    for path in filter(None, output_paths(arguments)):
        require_writable(path)


def mark_unfinished(arguments: argparse.Namespace, report: Report) -> None:
    """If this run is killed, the last run's files must not pass for its result."""
    for name, render in WRITERS.items():
        if (path := getattr(arguments, name)) and path.is_file() and not path.is_relative_to("/dev"):
            write_text(path, render(report.model_copy(update={"partial": True})))


def write_outputs(arguments: argparse.Namespace, report: Report) -> None:
    for name, render in WRITERS.items():
        if path := getattr(arguments, name):
            write_text(path, render(report))
