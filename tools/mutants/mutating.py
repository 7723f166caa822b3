"""Small changes to one line of a function, and running TransformerLens with one of them."""

import ast
import contextlib
import copy
import gc
import importlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType

_OPPOSITES: list[tuple[type, type]] = [
    (ast.Add, ast.Sub),
    (ast.Mult, ast.Div),
    (ast.And, ast.Or),
    (ast.Eq, ast.NotEq),
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn),
]
_SWAPPED = dict(_OPPOSITES) | {second: first for first, second in _OPPOSITES}


@dataclass(frozen=True)
class Mutant:
    file: Path
    line: int  # Where its statement begins.
    node: int  # Its place in ast.walk of the file.
    variant: int  # Which of that node's replacements.

    def tree(self) -> ast.Module:
        tree = ast.parse(self.file.read_bytes())
        target = next(itertools.islice(ast.walk(tree), self.node, None))
        replacement = ast.fix_missing_locations(ast.copy_location(list(_replacements(target))[self.variant], target))
        target.__class__, target.__dict__ = type(replacement), dict(vars(replacement))
        return tree

    @cache  # noqa: B019  A process lives for one mutant.
    def code(self) -> CodeType:
        return compile(self.tree(), str(self.file), "exec", dont_inherit=True)

    def source(self) -> str:
        return ast.unparse(self.tree())

    def __str__(self) -> str:
        node = _nodes(self.file)[self.node]
        old, new = (ast.unparse(n).splitlines()[0][:110] for n in (node, list(_replacements(node))[self.variant]))
        return f"{self.file.name}:{self.line}: `{old}` -> `{new}`"


@cache
def _nodes(file: Path) -> list[ast.AST]:
    return list(ast.walk(ast.parse(file.read_bytes())))


def _changed(node: ast.AST, **fields: object) -> ast.AST:
    twin = copy.copy(node)
    vars(twin).update(fields)
    return twin


def _replacements(node: ast.AST) -> Iterator[ast.AST]:
    match node:
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield ast.Constant(value + 1)
        case ast.UnaryOp(op=ast.Not() | ast.USub() | ast.Invert()):
            yield node.operand
        case ast.Compare(ops=[comparison]) if type(comparison) in _SWAPPED:
            yield _changed(node, ops=[_SWAPPED[type(comparison)]()])
        case ast.If() | ast.IfExp():
            yield _changed(node, test=ast.UnaryOp(ast.Not(), node.test))
        case ast.Expr(value=ast.Call()) | ast.Assign() | ast.AugAssign() | ast.Continue() | ast.Break():
            yield ast.Pass()
        case ast.Call():
            for dropped in node.keywords:
                yield _changed(node, keywords=[keyword for keyword in node.keywords if keyword is not dropped])
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in _SWAPPED:
        yield _changed(node, op=_SWAPPED[type(node.op)]())


def mutants_of(file: Path, executed: set[int]) -> list[Mutant]:
    """Those of the statements that ran. Only function bodies change, as only they run again after the import."""
    place = {id(node): index for index, node in enumerate(_nodes(file))}
    bodies = [node.body for node in _nodes(file) if isinstance(node, ast.FunctionDef)]
    statements = {id(s): s for body in bodies for top in body for s in ast.walk(top) if isinstance(s, ast.stmt)}
    return [
        Mutant(file, statement.lineno, place[id(node)], variant)
        for statement in statements.values()
        if statement.lineno in executed and not isinstance(statement, ast.FunctionDef | ast.ClassDef)
        for node in _own_nodes(statement)
        for variant, _ in enumerate(_replacements(node))
    ]


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Without the statements inside it."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from _own_nodes(child)


@cache
def _live_functions() -> list[FunctionType]:
    gc.unfreeze()  # Frozen objects are not listed.
    return [found for found in gc.get_objects() if type(found) is FunctionType]


def prepare_to_mutate(modules: Iterable[str]) -> None:
    """Only functions that exist can be changed, and TL imports some modules only when they are first used."""
    for module in modules:
        importlib.import_module(module)
    _live_functions.cache_clear()
    _live_functions()


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


@contextlib.contextmanager
def applied(mutant: Mutant | None) -> Iterator[None]:
    """Swaps the code of the file's functions, which costs far less than importing TransformerLens again."""
    with contextlib.ExitStack() as undo:
        if mutant:
            codes = _code_objects(mutant.code())
            mutated = {(code.co_name, code.co_firstlineno, code.co_freevars): code for code in codes}
            functions = [
                function for function in _live_functions() if function.__code__.co_filename == str(mutant.file)
            ]
            if not functions:
                raise ImportError(f"{mutant.file} was not imported in time, so its mutants would do nothing")
            for function in (function for function in functions if function.__code__.co_name != "<lambda>"):
                undo.callback(setattr, function, "__code__", old := function.__code__)
                function.__code__ = mutated.get((old.co_name, old.co_firstlineno, old.co_freevars), old)
        yield
