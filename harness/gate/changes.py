"""What differs between two source trees, leaving out what cannot change behaviour."""

import ast
import filecmp
from collections import Counter
from pathlib import Path

from harness.gate.sources import PACKAGE

_PROSE = {".md", ".rst", ".png", ".svg", ".ipynb", ".pyc", ".pyi", ".typed"}
_HUB_CATALOGUE = Path(PACKAGE, "tools", "model_registry", "data")  # Lists Hub models; wraps none.


def parse(path: Path) -> ast.Module:
    """The code without its docstrings. A missing file is empty."""
    tree = ast.parse(path.read_bytes() if path.is_file() else b"", str(path))
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return tree


def changed_files(base: Path, head: Path) -> list[Path]:
    paths = {path.relative_to(root) for root in (base, head) for path in (root / PACKAGE).rglob("*") if path.is_file()}
    relevant = (p for p in paths if p.suffix.lower() not in _PROSE and not p.is_relative_to(_HUB_CATALOGUE))
    return sorted(path for path in relevant if not _same(base / path, head / path))


def _same(old: Path, new: Path) -> bool:
    if not (old.is_file() and new.is_file()):
        return False
    if filecmp.cmp(old, new, shallow=False):
        return True
    try:
        return old.suffix == ".py" and ast.dump(parse(old)) == ast.dump(parse(new))
    except SyntaxError:  # Importing it will say what is wrong.
        return False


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
    try:
        if ast.dump(before.visit(parse(old))) != ast.dump(after.visit(parse(new))):
            return None
    except SyntaxError:
        return None
    return {name for name, _ in (before.entries - after.entries) + (after.entries - before.entries)}
