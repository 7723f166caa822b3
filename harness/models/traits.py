"""Facts about an adapter, so that the ledger can know a bug in TL's shared code in whichever adapter has it."""

from collections.abc import Iterable, Iterator
from typing import Any

from harness.models.specimen import Specimen

_FLAGS = ("supports_fold_ln", "supports_fold_value_biases", "supports_center_writing_weights")
_MOVED_ALIASES = ("hook_resid_mid", "hook_attn_out", "hook_mlp_in")
TRAITS = ("classes", "components", "parts", "aliases", "converts_weights", *_FLAGS)


def adapter_traits(specimen: Specimen) -> dict[str, Any]:
    """Empty until TL has wrapped the model."""
    if specimen.wrapped_so_far is None:
        return {}
    adapter = specimen.wrapped_so_far.adapter
    parts = dict(_walk(adapter.component_mapping or {}))
    return {
        "classes": [cls.__name__ for cls in type(adapter).__mro__[:-2]],
        "components": sorted({cls.__name__ for part in parts.values() for cls in type(part).__mro__[:-3]}),
        "parts": sorted(parts),
        "aliases": sorted(_overrides(parts.values())),
        "converts_weights": bool(getattr(adapter, "weight_processing_conversions", None)),
        **{flag: bool(getattr(adapter, flag, True)) for flag in _FLAGS},
    }


def _overrides(parts: Iterable[Any]) -> set[str]:
    """What the blocks' three most often moved aliases point at."""
    aliases = [(name, getattr(part, "hook_aliases", {}).get(name)) for part in parts for name in _MOVED_ALIASES]
    return {f"{name} = {target}" for name, target in aliases if target}


def _walk(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, part in mapping.items():
        yield prefix + name, part
        yield from _walk(getattr(part, "submodules", None) or {}, f"{prefix}{name}.")
