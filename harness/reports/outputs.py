"""The report files that `gate` and `report` can write."""

import argparse
from pathlib import Path

from harness.core.files import write_text
from harness.core.results import Report
from harness.reports import html, junit, markdown

WRITERS = {"markdown": markdown.render, "html": html.render, "junit": junit.render}


def add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--markdown", "--md", type=Path, metavar="FILE", help="write a summary for a PR comment")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one self-contained page")
    parser.add_argument("--junit", "--junitxml", type=Path, metavar="FILE", help="write JUnit XML")


def output_paths(arguments: argparse.Namespace) -> list[Path | None]:
    return [getattr(arguments, name) for name in WRITERS]


def write_outputs(arguments: argparse.Namespace, report: Report) -> None:
    for name, render in WRITERS.items():
        if path := getattr(arguments, name):
            write_text(path, render(report))
