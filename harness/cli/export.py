"""`lenscheck export`."""

import argparse
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.files import write_text
from harness.findings import saved
from harness.findings.exporting import regression_test


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a saved case")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.py", help="default: print it")


def execute(arguments: argparse.Namespace) -> int:
    source = regression_test(saved.read_case(arguments.file))
    if arguments.output is None:
        print(source, end="")
    elif arguments.output.exists():
        raise UsageError(f"{arguments.output} exists; choose another name or remove it")
    else:
        write_text(arguments.output, source)
    return 0
