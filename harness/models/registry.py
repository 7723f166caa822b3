"""TL's tables of adapters. Import them from here: in TL 4.0 the factory imports only after the bridge."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from unittest.mock import patch

import transformer_lens.model_bridge  # noqa: F401
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES, ArchitectureAdapterFactory
from transformer_lens.model_bridge.sources.transformers import determine_architecture_from_hf_config


def registry() -> dict[str, type]:
    """The built-in adapters and those from entry points."""
    ArchitectureAdapterFactory.discover_entry_points()
    return dict(ArchitectureAdapterFactory._adapters)


def is_unbootable(key: str) -> bool:
    """Whether TL has an adapter for the key that boot_transformers would not find. `registered` hides that."""
    try:
        determine_architecture_from_hf_config(SimpleNamespace(architectures=[key], model_type=""))
    except ValueError:
        return key in registry()
    return False


@contextlib.contextmanager
def registered(key: str, adapter: type) -> Iterator[None]:
    """List the adapter where a PR would. register_adapter is not enough: boot_transformers reads the built-in table."""
    with (
        patch.dict(SUPPORTED_ARCHITECTURES, {key: adapter}),
        patch.dict(ArchitectureAdapterFactory._adapters, {key: adapter}),
    ):
        yield
