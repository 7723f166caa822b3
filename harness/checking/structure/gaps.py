"""The parts of HF's model that the bridge leaves without hooks, and what the adapter has said about them."""

from __future__ import annotations

import fnmatch
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from harness.checking.structure.layout import count_experts, layout_of, within
from harness.checking.structure.wrappers import is_a, wrappers
from harness.core.outcomes import without_layers
from harness.models.specimen import Specimen

# Components that TL defines as standing for a whole module, and that hook its intermediate values themselves.
_WHOLE = (
    "AudioFeatureExtractorBridge",
    "BertPoolerBridge",
    "ConvPosEmbedBridge",
    "GatedDeltaNetBridge",
    "MoERouterBridge",
    "VisionEmbeddingsBridge",
    "VisionProjectionBridge",
)
# A fused projection is mapped by these parts, which TL cuts from it.
_CUTS = (("q", "k", "v"), ("gate", "in"))


def modules_with_weights(hf: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in hf.named_modules(remove_duplicate=False) if _own_weights(module)}


def unmapped(specimen: Specimen) -> list[str]:
    """The paths of HF's modules that have weights and that no component stands for."""
    modules, wrapped = modules_with_weights(specimen.hf), wrappers(specimen)
    mapped = {path for path in modules if path in wrapped or _is_stood_for(specimen, path)}
    reached = {id(weight) for path in mapped for weight in _own_weights(modules[path])}
    return [path for path, module in modules.items() if not all(id(w) in reached for w in _own_weights(module))]


def _own_weights(module: nn.Module) -> list[nn.Parameter]:
    return list(module.parameters(recurse=False))


def _ancestors(path: str) -> list[str]:
    """Nearest first."""
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) - 1, 0, -1)]


def _is_stood_for(specimen: Specimen, path: str) -> bool:
    hf, wrapped = specimen.hf, wrappers(specimen)
    above = [wrapped[outer][1] for outer in _ancestors(path) if outer in wrapped]
    if not above:
        return False
    if any(is_a(component, *_WHOLE) for component in above):
        return True
    if any("Router" in type(hf.get_submodule(outer)).__name__ for outer in _ancestors(path) if outer in wrapped):
        return True
    if any(n.function is specimen.exact_hf.get_submodule(path) for b in layout_of(specimen).blocks for n in b.neurons):
        return is_a(above[0], "MLPBridge")  # An activation with weights lies between hook_pre and hook_post.
    if any(count_experts(hf.get_submodule(part)) for part in [path, *_ancestors(path)]):
        return is_a(above[0], "MoEBridge")  # TL hooks what the routed experts compute together, not one by one.
    return _is_cut_up(hf.get_submodule(path), above[0], [component for _, component in wrapped.values()])


def _is_cut_up(module: nn.Module, owner: Any, wrapping_hf: list[Any]) -> bool:
    """Whether the owner has parts that wrap no module of HF's, and that are as large together as this projection."""
    if not isinstance(module, (nn.Linear, Conv1D)):
        return False
    for names in _CUTS:
        parts = [owner._modules.get(name) for name in names]
        weights = [getattr(part, "weight", None) for part in parts if part not in wrapping_hf]
        if len(weights) == len(names) and None not in weights:
            return sum(weight.numel() for weight in weights if weight is not None) >= module.weight.numel()
    return False


def unread(specimen: Specimen, path: str) -> str | None:
    """An excuse for a table or a loose weight that HF passes over, such as one that only training uses."""
    recording, module = layout_of(specimen).recording, specimen.exact_hf.get_submodule(path)
    is_table = isinstance(module, nn.Embedding)
    owner = path.rpartition(".")[0] if is_table else path
    owner_ran = any(call.path == owner for call in recording.calls)
    weights = {id(weight) for weight in _own_weights(module)}
    read = any(id(tensor) in weights for step in recording.steps for tensor in step.inputs)
    return "HF's forward pass never reads these weights" if owner_ran and not read else None


def extent(specimen: Specimen, path: str) -> str:
    """The largest part of the model around an unmapped module in which nothing is mapped."""
    wrapped, place = wrappers(specimen), path or "the model's own weights"
    for outer in _ancestors(path):
        if any(inner != outer and within(inner, outer) for inner in wrapped):
            break
        place = f"inside {outer}" if outer in wrapped else outer
    return place


def declaration_for(adapter: Any, place: str) -> str | None:
    """The adapter's reason for leaving out a module or a hook, by the patterns of `declared_coverage_gaps`."""
    declared = getattr(adapter, "declared_coverage_gaps", None)
    place = without_layers(place)
    for written, reason in declared.items() if isinstance(declared, dict) else ():
        pattern = without_layers(str(written).replace("{i}", "N"))
        if (pattern and within(place, pattern)) or place.endswith(f".{pattern}") or fnmatch.fnmatchcase(place, pattern):
            return f"the adapter declares the gap {written}: {reason}"
    return None
