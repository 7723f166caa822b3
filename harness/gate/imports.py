"""Which modules use which, following a name through a package's `__init__.py` to where it is defined."""

import ast
from collections.abc import Iterable
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from harness.engine.checkout import PACKAGE
from harness.gate.changes import parse

_LOADERS = {"import_module", "__import__", "spec_from_file_location", "run_module", "run_path"}


def module_name(path: Path) -> str:
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


class ImportGraph:
    def __init__(self, head: Path, base: Path) -> None:
        """The head's modules, and those that it deleted: whoever still imports one of them is affected."""
        self._files = {
            module_name(path.relative_to(root)): path
            for root in (base, head)
            for path in (root / PACKAGE).rglob("*.py")
        }
        self._imports = cache(self._read_imports)

    def _is_package(self, module: str) -> bool:
        return module in self._files and self._files[module].stem == "__init__"

    def _read_imports(self, module: str) -> list[tuple[str, str | None, str | None]]:
        """(module, name, name bound here) for each import, those inside functions included."""
        package = module if self._is_package(module) else module.rpartition(".")[0]
        found: list[tuple[str, str | None, str | None]] = []
        for node in ast.walk(parse(self._files[module], with_docstrings=True)):
            if isinstance(node, ast.Import):
                found += [(alias.name, None, None) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                found += [(source, alias.name, alias.asname or alias.name) for alias in node.names]
            elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _LOADERS:
                found += [(loaded, None, None) for loaded in self._may_load(node, package)]
        return [entry for entry in found if entry[0] in self._files]

    def _may_load(self, call: ast.Call, package: str) -> list[str]:
        """What is known of a computed name is its literal beginning. Nothing known means any module."""
        name = call.args[0] if call.args and ast.unparse(call.func).endswith("import_module") else None
        first = name.values[0] if isinstance(name, ast.JoinedStr) and name.values else name
        beginning = str(first.value) if isinstance(first, ast.Constant) else ""
        if beginning.startswith("."):
            anchors = [ast.unparse(anchor) for anchor in [*call.args[1:], *(word.value for word in call.keywords)]]
            is_from_here = anchors in (["__name__"], ["__package__"]) and not beginning.startswith("..")
            beginning = package + beginning if is_from_here else ""
        return [module for module in self._files if module.startswith(beginning)]

    def _definer(self, module: str, name: str | None) -> str:
        if f"{module}.{name}" in self._files:
            return f"{module}.{name}"
        for source, original, bound in self._imports(module) if name and self._is_package(module) else ():
            if bound == name and source != module:
                return self._definer(source, original)
        return module

    def reach(self, starts: Iterable[str], walls: Iterable[str] = ()) -> set[str]:
        """Every module that `starts` use, directly or not, without entering `walls`."""
        blocked = set(walls)
        seen: set[str] = set()
        pending = [module for module in starts if module in self._files]
        while pending:
            module = pending.pop()
            if module not in seen and module not in blocked:
                seen.add(module)
                pending += [self._definer(source, name) for source, name, _ in self._imports(module)]
        return seen
