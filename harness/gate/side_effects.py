"""Whether importing a module may alter anything outside it. TL imports every adapter, whichever one is used."""

import ast

_HARMLESS_CALLS = {
    *("property", "staticmethod", "classmethod", "abstractmethod", "dataclass", "field", "contextmanager"),
    *("setter", "cache", "lru_cache", "cached_property", "no_grad", "overload", "runtime_checkable"),
    *("dict", "list", "set", "frozenset", "tuple", "range", "float", "getLogger", "TypeVar", "compile"),
}


def acts_on_import(module: ast.Module) -> bool:
    """False only if all that it does is import, define, and set its own names and its own classes' attributes."""
    own_classes = {node.name for node in module.body if isinstance(node, ast.ClassDef)}
    return not _only_defines(module.body, own_classes)


def _only_defines(statements: list[ast.stmt], own_classes: set[str]) -> bool:
    return all(_is_definition(statement, own_classes) for statement in statements)


def _is_definition(node: ast.stmt, own_classes: set[str]) -> bool:
    match node:
        case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Expr(value=ast.Constant()):
            return True
        case ast.FunctionDef():
            return all(map(_is_harmless_callable, node.decorator_list)) and _only_computes(node.args)
        case ast.ClassDef():
            header = all(map(_is_harmless_callable, node.decorator_list)) and all(map(_only_computes, node.bases))
            return header and not node.keywords and _only_defines(node.body, own_classes)
        case ast.Assign():
            return all(_is_own(target, own_classes) for target in node.targets) and _only_computes(node.value)
        case ast.AnnAssign():
            return _is_own(node.target, own_classes) and _only_computes(node)
        case ast.If():
            return _only_computes(node.test) and _only_defines(node.body + node.orelse, own_classes)
        case ast.Try():
            handling = [statement for handler in node.handlers for statement in handler.body]
            return _only_defines(node.body + handling + node.orelse + node.finalbody, own_classes)
    return False


def _is_own(target: ast.expr, own_classes: set[str]) -> bool:
    return isinstance(target, ast.Name) or (
        isinstance(target, ast.Attribute) and ast.unparse(target.value) in own_classes
    )


def _only_computes(node: ast.AST) -> bool:
    if isinstance(node, ast.Lambda):  # Its body does not run yet.
        return _only_computes(node.args)
    if isinstance(node, ast.Call) and not _is_harmless_callable(node.func):
        return False
    return all(map(_only_computes, ast.iter_child_nodes(node)))


def _is_harmless_callable(node: ast.expr) -> bool:
    named = node.func if isinstance(node, ast.Call) else node
    return ast.unparse(named).rpartition(".")[2] in _HARMLESS_CALLS and _only_computes(node)
