"""The `lenscheck` command. Each subcommand is a module with `add_arguments` and `execute`."""

import argparse
import importlib
import io
import signal
import sys
from collections.abc import Sequence

from harness.core.errors import UsageError

COMMANDS = {
    "run": "check the installed TransformerLens against Hugging Face",
    "list": "show architectures, properties, and the knobs drawn for one --arch",
    "explain": "describe a known bug, or all that touch an architecture, without running a model",
    "gate": "show what a change to TransformerLens broke or fixed",
    "fuzz": "search for as long as you like, also in an adapter of your own",
    "replay": "run a saved case again",
    "accept": "turn a saved case into a known-findings entry",
    "export": "write a saved case as a pytest test that needs no lenscheck",
    "report": "merge JSON reports; write Markdown, HTML or JUnit XML",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = [*(sys.argv[1:] if argv is None else argv)]  # Here `list` may be the submodule of that name.
    parser = argparse.ArgumentParser(
        prog="lenscheck",
        description="Check TransformerLens adapters against the Hugging Face models that they wrap.",
        epilog="Exit status: 0 nothing new, 1 new findings, 2 the check could not be made.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:  # Only the chosen command is imported, which keeps --help instant.
            command = importlib.import_module(f"harness.cli.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(execute=command.execute)
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # An adapter's message must not crash an ASCII terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return arguments.execute(arguments)
    except (UsageError, OSError) as error:
        print(f"lenscheck: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("lenscheck: interrupted", file=sys.stderr)
    except Exception:  # Python's own status for a crash, 1, would read as "new findings".
        sys.excepthook(*sys.exc_info())
    return 2
