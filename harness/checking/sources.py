"""A function's source as a script shows it: as its author wrote it, but without type annotations."""

import ast
import contextlib
import inspect
import re
import symtable
import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Any

_FOR_LINTERS = re.compile(r"  # (type: ignore|noqa).*")


@cache
def source_of(function: Any) -> tuple[str, list[str]]:
    """The source, and the global names that it uses."""
    original = textwrap.dedent(inspect.getsource(function))
    tree = ast.fix_missing_locations(_WithoutAnnotations().visit(ast.parse(original)))
    source = ast.unparse(tree)
    # Cutting the text keeps the comments. It is used only if it gives the same code as editing the tree.
    with contextlib.suppress(SyntaxError):
        cut = _FOR_LINTERS.sub("", _with_annotations_cut(original)).rstrip()
        source = cut if ast.unparse(ast.parse(cut)) == source else source
    return source, list(dict.fromkeys(_globals_in(symtable.symtable(source, "probe", "exec"))))


def _with_annotations_cut(source: str) -> str:
    text = source.encode()  # Python counts columns in bytes.
    starts = [0, *(match.end() for match in re.finditer(b"\n", text))]
    spans = []
    for node in ast.walk(ast.parse(source)):
        for field, sign in (("annotation", b":"), ("returns", b" ->")):
            if annotation := getattr(node, field, None):
                start = text.rfind(sign, 0, starts[annotation.lineno - 1] + annotation.col_offset)
                spans.append((start, starts[annotation.end_lineno - 1] + annotation.end_col_offset))
    for start, end in sorted(spans, reverse=True):
        text = text[:start] + text[end:]
    return text.decode(errors="replace")


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for inner in table.get_children():
        yield from _globals_in(inner)


class _WithoutAnnotations(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return ast.Assign([node.target], node.value) if node.value else None
