"""The architectures that the options select, and where each one's models come from."""

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path

import transformers
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter

from harness.core.errors import UnavailableError, UsageError
from harness.core.modules import file_of, import_file
from harness.core.options import Options
from harness.core.results import CheckpointInfo
from harness.models import catalog, released
from harness.models.checkpoint import Checkpoint
from harness.models.origins import AdapterOnly, ModelOrigin, Native, Origin
from harness.models.registry import registered, registry
from harness.models.remote import RemoteCode
from harness.space.knobs import Space


class Architectures:
    def __init__(self, options: Options, adapter: type | None = None) -> None:
        """`adapter` stands in for --adapter."""
        self._options = options
        self._adapter = adapter or (_load_adapter(options.adapter) if options.adapter else None)
        self.adapters = registry()
        self._remote = dict(map(self._parse_remote, options.remote_code))
        self._prompts = options.prompts()
        self._start = options.checkpoint or options.config
        self._released = released.read_config(self._start) if self._start else None
        self.selected, self.named = self._select()

    def _parse_remote(self, text: str) -> tuple[str, str]:
        key, _, source = text.partition("=")
        if not key or not source:
            raise UsageError(f"--remote-code {text}: expected KEY=FOLDER_OR_REPO[@REVISION]")
        return (key if self._adapter else catalog.select([key], self.adapters)[0][0]), source

    def _select(self) -> tuple[list[str], list[str]]:
        """The selected keys, and those of them that the user named. These must not go unchecked."""
        patterns = list(self._options.arch)
        known = [*self.adapters, *self._remote]
        if self._released is not None and not patterns:
            patterns = [released.key_for(self._released, known, str(self._start))]
        if self._adapter:
            if len(patterns) != 1:
                raise UsageError("--adapter needs exactly one --arch: the HF class that the adapter wraps")
            key = catalog.select_one(patterns[0], known)
            self.adapters[key] = self._adapter
            return [key], [key]
        selected, named = catalog.select(patterns or ["*"], self.adapters)
        return selected, [key for key in selected if key in named or key in self._remote]

    @contextlib.contextmanager
    def opened(self, key: str) -> Iterator[Origin]:
        """Its origin, with its adapter in TL's table meanwhile."""
        if key not in self.adapters:
            raise UnavailableError(f"this TransformerLens has no adapter for {key}")
        with registered(key, self.adapters[key]):
            yield self.origin(key)

    def origin(self, key: str) -> Origin:
        origin = self._plain_origin(key)
        if self._options.checkpoint and isinstance(origin, ModelOrigin):
            origin = Checkpoint(origin, self._options.checkpoint, self._prompts)
        origin.adapter_under_test = self._adapter
        return origin

    def _plain_origin(self, key: str) -> Origin:
        if key in self._remote:
            return self._remote_origin(key)
        if key == catalog.NATIVE:
            return Native(key)
        if name := catalog.class_name_for(key, self.adapters):
            try:
                model_class = catalog.model_class_for(name, self._adapter is None)
            except (ImportError, AttributeError) as error:
                raise UnavailableError(f"transformers cannot import {name}: {error}") from error
            return ModelOrigin(key, model_class)
        reason = (
            f"no real model: transformers {transformers.__version__} has no class for this key;"
            " give its code with --remote-code KEY=FOLDER_OR_REPO"
        )
        return AdapterOnly(key, self.adapters[key], reason)

    def _remote_origin(self, key: str) -> Origin:
        text = self._remote[key]
        source, _, revision = (str(Path(text).resolve()), "", "") if Path(text).exists() else text.partition("@")
        return RemoteCode(key, source, revision or None, self.adapters[key])

    def space(self, origin: Origin, seed: int) -> Space:
        space = origin.space(seed)
        if self._released is not None and isinstance(origin, ModelOrigin) and origin.has_drawn_weights:
            released.pin_flags(space, origin.config_class, self._released, str(self._start))
        if self._options.dtype != "float32" and origin.has_model:
            space.pin_dtype(self._options.dtype)
        return space

    def checkpoint(self) -> CheckpointInfo | None:
        if not (self._options.checkpoint and self._released):
            return None
        stored = self._released.get("dtype") or self._released.get("torch_dtype")
        return CheckpointInfo(name=self._options.checkpoint, stored_dtype=stored, prompts=self._prompts)

    def requires(self, key: str) -> dict[str, str]:
        """The options that load code or weights for it. A replay must be given them again."""
        adapter = self._adapter and f"{file_of(self._adapter)}:{self._adapter.__name__}"
        given = {
            "--adapter": self._options.adapter or adapter,
            "--remote-code": f"{key}={self._remote[key]}" if key in self._remote else None,
            "--checkpoint": self._options.checkpoint,
        }
        return {flag: value for flag, value in given.items() if value}


def _load_adapter(text: str) -> type:
    file, _, name = text.rpartition(":")
    if not file or not name:
        raise UsageError(f"--adapter {text}: expected FILE.py:Class")
    module = import_file(Path(file), "adapter")
    offered = {
        found: value
        for found, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, ArchitectureAdapter) and value is not ArchitectureAdapter
    }
    if name not in offered:
        raise UsageError(f"{file} has no adapter class {name}; it has: {', '.join(offered) or 'none'}")
    return offered[name]
