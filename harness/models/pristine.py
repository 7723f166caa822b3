"""HF's code as it was imported. An adapter may patch an HF class, and the oracle must not run that patch."""

import contextlib
import functools
import importlib.machinery
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

_WATCHED = re.compile(
    r"transformers\.(models\.\w+\.(modeling|configuration)_\w+|activations|\w+_(utils|layers)|integrations\.\w+"
    r"|generation\.utils)|torch\.nn\.(functional|modules\.(activation|conv|dropout|linear|normalization|sparse))"
)
LIBRARIES = {"torch", "torchvision", "timm", "tokenizers", "safetensors", "huggingface_hub", "accelerate", "kernels"}
LIBRARIES |= {"einops", "numpy", "packaging", "typing_extensions", "hypothesis", *sys.stdlib_module_names}
"""Packages that work for whoever calls them."""

_TRUSTED = LIBRARIES | {"transformers"}
_ABSENT: Any = object()


@dataclass
class _Namespace:
    """A module, a class or a module's table, with a copy of its contents."""

    owner: Any
    original: dict[Any, Any]

    def now(self) -> Any:
        return self.owner if isinstance(self.owner, dict) else vars(self.owner)

    def put(self, name: Any, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[name] = value
        elif value is _ABSENT:
            delattr(self.owner, name)
        else:
            setattr(self.owner, name, value)

    def changes(self) -> Iterator[Any]:
        now = self.now()
        if len(now) == len(self.original) and all(map(lambda a, b: a is b, now.values(), self.original.values())):
            return
        for name in now.keys() | self.original.keys():
            old, new = self.original.get(name, _ABSENT), now.get(name, _ABSENT)
            if old is not new and self._is_patch(name, old, new):
                yield name
            elif new is not _ABSENT:
                self.original[name] = new

    def _is_patch(self, name: Any, old: Any, new: Any) -> bool:
        if old is _ABSENT:  # A new name changes no behaviour unless it hides an inherited method.
            bases = self.owner.__mro__[1:] if inspect.isclass(self.owner) else ()
            return _is_code(new) and any(name in vars(base) for base in bases)
        return _is_code(old) or not str(name).startswith("_")  # HF keeps its own lazy state under private names.


_NAMESPACES: dict[str, list[_Namespace]] = {}
PATCHED_EARLIER: dict[str, str] = {}
"""Module -> what in it had been replaced before we could copy it."""


def _is_code(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


def _remember(module: ModuleType) -> None:
    values = [value for name, value in vars(module).items() if not name.startswith("__")]
    classes = [v for v in values if issubclass(type(v), type) and v.__module__ == module.__name__]
    tables = [v for v in values if issubclass(type(v), dict) and v and all(map(callable, dict.values(v)))]
    _NAMESPACES[module.__name__] = [_Namespace(owner, dict(vars(owner))) for owner in (module, *classes)]
    _NAMESPACES[module.__name__] += [_Namespace(table, dict(dict.items(table))) for table in tables]


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _remember(module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if _WATCHED.fullmatch(name) else None
        if spec is None or type(spec.loader) is not importlib.machinery.SourceFileLoader:
            return None
        spec.loader = _Loader(name, str(spec.origin))
        return spec


def watch_imports() -> None:
    """From now on, copy each HF module as soon as it is imported."""
    sys.meta_path.insert(0, _Finder())
    for name in filter(_WATCHED.fullmatch, list(sys.modules)):
        _remember(sys.modules[name])
        for namespace in _NAMESPACES[name]:
            for attribute, value in namespace.original.items():
                if inspect.isfunction(value) and value.__globals__["__name__"].partition(".")[0] not in _TRUSTED:
                    PATCHED_EARLIER[name] = f"{getattr(namespace.owner, '__name__', name)}.{attribute}"


class Patches:
    """What is patched right now in the code that every model shares, and in the given modules."""

    def __init__(self, modules: frozenset[str]) -> None:
        relevant = [name for name in _NAMESPACES if name in modules or ".models." not in name]
        self._changed = [
            (space, name) for module in relevant for space in _NAMESPACES[module] for name in space.changes()
        ]

    def __len__(self) -> int:
        return len(self._changed)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        patched = [space.now().get(name, _ABSENT) for space, name in self._changed]
        self._put([space.original.get(name, _ABSENT) for space, name in self._changed])
        try:
            yield
        finally:
            self._put(patched)

    def _put(self, values: list[Any]) -> None:
        for (space, name), value in zip(self._changed, values, strict=True):
            if space.now().get(name, _ABSENT) is not value:
                space.put(name, value)

    def shield(self, model: Any) -> None:
        """Make this one model run HF's own code, while the bridge goes on running the patches."""

        @functools.wraps(model.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            with self.lifted():
                return type(model).forward(model, *args, **kwargs)

        if self._changed:
            model.forward = forward
