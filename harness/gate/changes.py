"""What differs between two source trees, leaving out what cannot change behaviour."""

import ast
import filecmp
import json
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from harness.core.errors import UsageError, one_line
from harness.engine.checkout import PACKAGE

_PROSE = {".md", ".rst", ".png", ".svg", ".ipynb", ".pyc", ".pyi", ".typed"}
_HUB_CATALOGUE = Path(PACKAGE, "tools", "model_registry", "data")  # Lists Hub models; wraps none.


def parse(path: Path, with_docstrings: bool = False) -> ast.Module:
    """A missing file is empty."""
    try:
        tree = ast.parse(path.read_bytes() if path.is_file() else b"", str(path))
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} does not import: {one_line(error)}") from error
    for node in () if with_docstrings else ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return tree


def changed_files(base: Path, head: Path) -> list[Path]:
    """Raises if the head's version of a file does not parse: TL may read it only much later."""

    @cache
    def some_code_reads_docstrings() -> bool:
        return any(_reads_docstrings(file) for root in (base, head) for file in (root / PACKAGE).rglob("*.py"))

    def matters(path: Path) -> bool:
        old, new = base / path, head / path
        if old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False):
            return False
        if path.suffix == ".py":
            keep = some_code_reads_docstrings() or _names_its_docstring(new)
            return ast.dump(parse(new, keep)) != ast.dump(parse(old, keep)) or old.is_file() != new.is_file()
        if path.suffix == ".json" and new.is_file():
            _require_json(new)
        return not (path.is_relative_to(_HUB_CATALOGUE) and new.is_file())

    paths = {path.relative_to(root) for root in (base, head) for path in (root / PACKAGE).rglob("*") if path.is_file()}
    return [path for path in sorted(paths) if path.suffix.lower() not in _PROSE and matters(path)]


def _require_json(path: Path) -> None:
    try:
        json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} does not parse: {one_line(error)}") from error


def _names_its_docstring(path: Path) -> bool:
    return any(isinstance(node, ast.Name) and node.id == "__doc__" for node in ast.walk(parse(path)))


def _reads_docstrings(path: Path) -> bool:
    """Whose docstring it reads is not known, so then any may matter."""
    if not any(word in path.read_bytes() for word in (b"__doc__", b"getdoc")):
        return False
    return any(
        getattr(node, "attr", None) in ("__doc__", "getdoc")
        or getattr(node, "name", None) == "getdoc"  # As it is imported.
        or (isinstance(node, ast.Constant) and node.value == "__doc__")
        for node in _outside_docstring_edits(parse(path))
    )


def _outside_docstring_edits(node: ast.AST) -> Iterator[ast.AST]:
    """`f.__doc__ = f.__doc__ + note` turns prose into more prose."""
    if not (isinstance(node, ast.Assign) and all(getattr(t, "attr", None) == "__doc__" for t in node.targets)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _outside_docstring_edits(child)


class _Registrations(ast.NodeTransformer):
    """Lifts out the imports and table entries that name a registry key or an adapter class."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._statement = ""
        self.entries: Counter[tuple[str, str]] = Counter()  # (name, the entry that mentions it)

    def _lift(self, *parts: ast.AST | None) -> bool:
        words = {getattr(part, "id", None) or getattr(part, "value", None) for part in parts}
        text = self._statement + "".join(ast.dump(part) for part in parts if part)
        self.entries.update((str(name), text) for name in self._names & words)
        return bool(self._names & words)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> ast.AST:
        # Moving a key from one table to another is a change too.
        self._statement = ast.dump(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        return self.generic_visit(node)

    visit_AnnAssign = visit_Assign

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        self._statement = f"{node.level}{node.module}"
        node.names = [a for a in node.names if not self._lift(ast.Name(a.name), ast.Name(a.asname or a.name))]
        return node if node.names else None

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        kept = [(key, value) for key, value in zip(node.keys, node.values, strict=True) if not self._lift(key, value)]
        node.keys, node.values = [key for key, _ in kept], [value for _, value in kept]
        return self.generic_visit(node)

    def visit_List(self, node: ast.List | ast.Set | ast.Tuple) -> ast.AST:
        node.elts = [element for element in node.elts if not self._lift(element)]
        return self.generic_visit(node)

    visit_Set = visit_Tuple = visit_List


def registration_edit(old: Path, new: Path, names: set[str]) -> set[str] | None:
    """The keys and classes whose entries changed, or None if anything else changed too."""
    before, after = _Registrations(names), _Registrations(names)
    if ast.dump(before.visit(parse(old))) != ast.dump(after.visit(parse(new))):
        return None
    edited = {name for name, _ in (before.entries - after.entries) + (after.entries - before.entries)}
    return edited or None  # Without an edited entry, it is their order or a docstring that changed.
