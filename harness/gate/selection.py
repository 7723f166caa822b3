"""The architectures that a change can affect, and why. In doubt it selects more."""

from pathlib import Path

from harness.gate.changes import registration_edit
from harness.gate.imports import ImportGraph, module_name
from harness.gate.sources import PACKAGE

Lineages = dict[str, list[str]]
"""Registry key -> "module:Class" of its adapter and of that adapter's bases."""

_ADAPTERS = f"{PACKAGE}.model_bridge.supported_architectures"
_COMPONENTS = f"{PACKAGE}.model_bridge.generalized_components"
_FACTORY = f"{PACKAGE}.factories.architecture_adapter_factory"
_USED_BY_ALL = [
    f"{PACKAGE}.{name}"
    for name in (
        "ActivationCache",
        "model_bridge.transformer_bridge",
        "model_bridge.sources",
        "tools.analysis",
    )
]


def select(changed: list[Path], base: Path, head: Path, before: Lineages, after: Lineages) -> dict[str, str]:
    lineages = before | after
    classes = {key: {entry.partition(":")[2] for entry in lineage[:-1]} for key, lineage in lineages.items()}
    names = set(lineages).union(*classes.values())
    reasons: dict[str, list[str]] = {key: [] for key in lineages}
    for key in lineages:
        if before.get(key, [])[:1] != after.get(key, [])[:1]:
            verb = "is new" if key not in before else "is gone" if key not in after else "names another adapter"
            reasons[key].append(f"its registry entry {verb}")
    graph = ImportGraph(head)
    for path in changed:
        module = module_name(path)
        is_adapter = module.startswith(f"{_ADAPTERS}.")
        edited = None if is_adapter or path.suffix != ".py" else registration_edit(base / path, head / path, names)
        if edited is not None:
            chosen = {key: f"{path} changes its entry" for key in lineages if edited & {key, *classes[key]}}
        elif _may_serve_only_some(path, graph):
            chosen = _users(module, path, graph, lineages)
        else:
            chosen = dict.fromkeys(lineages, f"{path} is shared code")
        for key, reason in chosen.items():
            reasons[key].append(reason)
    return {key: _brief(found) for key, found in reasons.items() if found}


def _may_serve_only_some(path: Path, graph: ImportGraph) -> bool:
    """Adapters and components are used by whoever imports them, unless the bridge itself does."""
    module = module_name(path)
    if path.suffix != ".py" or path.stem == "__init__" or not module.startswith((_ADAPTERS, _COMPONENTS)):
        return False
    return module not in graph.reach(_USED_BY_ALL, walls=[_FACTORY, _ADAPTERS])


def _users(module: str, path: Path, graph: ImportGraph, lineages: Lineages) -> dict[str, str]:
    users = {}
    for key, lineage in lineages.items():
        modules = [entry.partition(":")[0] for entry in lineage]
        if module == modules[0]:
            users[key] = f"{path} defines its adapter"
        elif module in modules:
            users[key] = f"its adapter inherits from {path}"
        elif module in graph.reach(modules, walls=[_FACTORY]):
            users[key] = f"its adapter imports {path}"
    return users


def _brief(reasons: list[str]) -> str:
    return "; ".join(reasons[:2]) + (f"; and {len(reasons) - 2} more files" if len(reasons) > 2 else "")
