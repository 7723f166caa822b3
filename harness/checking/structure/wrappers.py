"""Which of HF's modules the bridge has wrapped, and under which names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from harness.models.specimen import Specimen, once


@once(per_mode=True)
def wrappers(specimen: Specimen) -> dict[str, tuple[str, Any]]:
    """A module's path in HF's model -> TL's name for the component that wraps it, and that component."""
    by_module: dict[int, tuple[str, Any]] = {}
    for name, component in _components(specimen.bridge):
        by_module.setdefault(id(_unwrapped(component)), (name, component))
    modules = _hf_modules(specimen.bridge.original_model)
    return {path: by_module[id(module)] for path, module in modules if id(module) in by_module}


def is_a(component: Any, *kinds: str) -> bool:
    """By the names of TL's classes, since older releases lack some of them."""
    return any(base.__name__ in kinds for base in type(component).__mro__)


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = module._modules.get("_original_component")
    return module if inner is None else _unwrapped(inner)


def _hf_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    module = _unwrapped(module)
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _hf_modules(child, f"{path}.{name}".lstrip("."))


def _components(owner: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in owner._modules.items():
        if is_a(child, "GeneralizedComponent") or isinstance(child, nn.ModuleList):
            assert child is not None
            if name != "_original_component":
                if "_original_component" in child._modules:
                    yield prefix + name, child
                yield from _components(child, f"{prefix}{name}.")
