"""`lenscheck export`."""

import argparse
import ast
import re
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.files import write_text
from harness.core.results import Finding
from harness.findings import saved


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a saved case")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.py", help="default: print it")


def regression_test(finding: Finding) -> str:
    """The finding's script as one test function, which leaves torch's grad mode as it found it."""
    try:
        statements = ast.parse(finding.script).body
    except SyntaxError as error:
        raise UsageError(f"the saved case's script is damaged: {error}") from error
    imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    steps = [node for node in statements if node not in imports and "set_grad_enabled" not in ast.unparse(node)]
    if not steps:
        raise UsageError("the saved case holds no script")
    name = re.sub(r"[^a-z0-9]+", "_", finding.name().lower())
    (function,) = ast.parse(f"@torch.no_grad()\ndef test_{name}(): pass").body
    assert isinstance(function, ast.FunctionDef)
    function.body = [ast.Expr(ast.Constant(finding.claim)), *steps]
    return ast.unparse(ast.Module([*imports, function], [])) + "\n"


def execute(arguments: argparse.Namespace) -> int:
    source = regression_test(saved.read_case(arguments.file))
    if arguments.output is None:
        print(source, end="")
    elif arguments.output.exists():
        raise UsageError(f"{arguments.output} exists; choose another name or remove it")
    else:
        write_text(arguments.output, source)
    return 0
