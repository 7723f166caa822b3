"""Which lines of an adapter have run, and which config fields decide whether the others do."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import re
import tokenize
from collections.abc import Iterator

import coverage
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter

Lines = dict[str, set[int]]
"""By file."""


class AdapterLines:
    def __init__(self, adapter: type, unexecuted: dict[str, list[int]] | None = None) -> None:
        """`unexecuted` is what earlier turns have left."""
        own = [
            cls for cls in adapter.__mro__ if issubclass(cls, ArchitectureAdapter) and cls is not ArchitectureAdapter
        ]
        # Line -> the names in the conditions around it. A class from a prompt has no source, and so no lines.
        self._guards: dict[str, dict[int, set[str]]] = {}
        self._spans: dict[str, dict[int, int]] = {}  # Any line of a statement -> its first.
        for cls in own:
            with contextlib.suppress(OSError, TypeError):
                self._read(inspect.getfile(cls), cls.__name__)
        self.unexecuted: Lines = {file: set(lines) for file, lines in (unexecuted or self._guards).items()}

    def _read(self, file: str, name: str) -> None:
        with tokenize.open(file) as source:
            tree = ast.parse(source.read())
        for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name == name):
            for method in (node for node in owner.body if isinstance(node, ast.FunctionDef)):
                for statement, names in _statements(method.body, set()):
                    self._guards.setdefault(file, {})[statement.lineno] = names
                    lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
                    self._spans.setdefault(file, {}).update(dict.fromkeys(lines, statement.lineno))

    @contextlib.contextmanager
    def watched(self) -> Iterator[Lines]:
        """Fills in the lines that ran meanwhile."""
        ran: Lines = {}
        meter = coverage.Coverage(data_file=None, config_file=False, include=list(self._guards) or ["nothing"])
        with meter.collect():
            yield ran
        data = meter.get_data()
        ran |= {file: set(data.lines(os.path.realpath(file)) or ()) for file in self._guards}

    def note(self, ran: Lines) -> None:
        for file, lines in ran.items():
            self.unexecuted[file] -= {self._spans[file].get(line) for line in lines}

    def count(self) -> int:
        return sum(map(len, self.unexecuted.values()))

    def deciding_names(self) -> list[set[str]]:
        """For each line that has not run, the names in the conditions that lead to it."""
        return [
            names for file, lines in self.unexecuted.items() for n in sorted(lines) if (names := self._guards[file][n])
        ]


def _statements(body: list[ast.stmt], names: set[str]) -> Iterator[tuple[ast.stmt, set[str]]]:
    """A condition may read a variable, so a name also stands for those in what was last assigned to it."""
    sources: dict[str, set[str]] = {}
    for statement in body:
        is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if is_text or isinstance(statement, ast.Global | ast.Nonlocal) or getattr(statement, "value", 0) is None:
            continue  # Python runs no code for these.
        yield statement, names
        if isinstance(statement, ast.Assign):
            sources |= {name: _names(statement.value) for target in statement.targets for name in _names(target)}
        tested = _names(statement.test) if isinstance(statement, ast.If | ast.While) else set()
        guards = names.union(tested, *(sources.get(name, ()) for name in tested))
        blocks = [getattr(statement, part, []) for part in ("body", "orelse", "finalbody")]
        for block in [
            *blocks,
            *(branch.body for part in ("handlers", "cases") for branch in getattr(statement, part, [])),
        ]:
            yield from _statements(block, guards)


def _names(node: ast.AST) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w+", ast.unparse(node)))
