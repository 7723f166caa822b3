"""The adapter that TL ships for a model, as a yardstick for another that takes its place."""

from __future__ import annotations

from typing import Any

from harness.models.registry import registered, registry
from harness.models.specimen import Specimen

# Read on import: while an architecture is checked, the adapter under test has replaced TL's own in the registry.
_SHIPPED = registry()


def has_reference(specimen: Specimen) -> bool:
    shipped = _SHIPPED.get(specimen.origin.key)
    return shipped is not None and specimen.origin.adapter_under_test not in (None, shipped)


def reference_bridge(specimen: Specimen) -> Any:
    """None where the shipped adapter cannot wrap this case, which may be why another is being written."""
    with registered(specimen.origin.key, _SHIPPED[specimen.origin.key]):
        try:
            return specimen.new_bridge()
        except Exception:
            return None
