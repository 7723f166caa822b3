"""The architectures that a change can affect, and why. In doubt it selects more."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

from harness.engine.checkout import PACKAGE
from harness.gate.changes import parse, registration_edit
from harness.gate.imports import ImportGraph, module_name
from harness.gate.side_effects import acts_on_import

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
        "patching",
        "tools.analysis",
    )
]


@dataclass
class Selection:
    reasons: dict[str, str] = field(default_factory=dict)  # Key -> why it gets the full check.
    doubt: str | None = None  # Why the change might reach the other keys all the same.
    remarks: list[str] = field(default_factory=list)


def select(changed: list[Path], base: Path, head: Path, before: Lineages, after: Lineages) -> Selection:
    lineages = before | after
    classes = {key: {entry.partition(":")[2] for entry in lineage[:-1]} for key, lineage in lineages.items()}
    unregistered = {path: _unregistered_adapters(path, base, head, after) for path in changed}
    names = set(lineages).union(*classes.values(), *unregistered.values())
    reasons: dict[str, list[str]] = {key: [] for key in lineages}
    for key in lineages:
        if before.get(key, [])[:1] != after.get(key, [])[:1]:
            verb = "is new" if key not in before else "is gone" if key not in after else "names another adapter"
            reasons[key].append(f"its registry entry {verb}")
    graph, doubts = ImportGraph(head, base), []
    for path in changed:
        is_table = path.suffix == ".py" and not _is_adapter_file(path)
        edited = registration_edit(base / path, head / path, names) if is_table else None
        if edited is not None:
            chosen = {key: f"{path} changes its entry" for key in lineages if edited & {key, *classes[key]}}
        elif _may_serve_only_some(path, graph):
            chosen = _users(path, graph, lineages)
            if any(acts_on_import(parse(root / path)) for root in (base, head)):
                doubts.append(f"{path} runs code when it is imported")
            elif not chosen and not unregistered[path]:
                doubts.append(f"no import shows who uses {path}")
        else:
            chosen = dict.fromkeys(lineages, f"{path} is shared code")
        for key, reason in chosen.items():
            reasons[key].append(reason)
    return Selection(
        reasons={key: _brief(found) for key, found in reasons.items() if found},
        doubt=_brief(doubts) or None,
        remarks=[
            f"{name} in {path} is not in SUPPORTED_ARCHITECTURES, so it was not checked and TL will not use it."
            for path, found in unregistered.items()
            for name in found
        ],
    )


def _is_adapter_file(path: Path) -> bool:
    return path.suffix == ".py" and module_name(path).startswith(f"{_ADAPTERS}.")


def _unregistered_adapters(path: Path, base: Path, head: Path, after: Lineages) -> list[str]:
    """New adapter classes in this file that no key uses, itself or as a base."""
    if not _is_adapter_file(path):
        return []
    used = {entry for lineage in after.values() for entry in lineage}
    old = _adapter_classes(base / path)
    return [n for n in _adapter_classes(head / path) if n not in old and f"{module_name(path)}:{n}" not in used]


def _adapter_classes(file: Path) -> list[str]:
    classes = [node for node in parse(file).body if isinstance(node, ast.ClassDef)]
    return [node.name for node in classes if any(ast.unparse(parent).endswith("Adapter") for parent in node.bases)]


def _may_serve_only_some(path: Path, graph: ImportGraph) -> bool:
    """Adapters and components are used by whoever imports them, unless the bridge itself does."""
    module = module_name(path)
    if path.suffix != ".py" or path.stem == "__init__" or not module.startswith((_ADAPTERS, _COMPONENTS)):
        return False
    return module not in graph.reach(_USED_BY_ALL, walls=[_FACTORY, _ADAPTERS])


def _users(path: Path, graph: ImportGraph, lineages: Lineages) -> dict[str, str]:
    module, users = module_name(path), {}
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
