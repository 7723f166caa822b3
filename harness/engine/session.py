"""The options made real inside a process that has imported TransformerLens."""

from __future__ import annotations

import contextlib
import inspect
import math
import platform
import random
import traceback
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import transformer_lens
import transformers
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter

from harness.checking.claims import Claim, import_file, load_claims, select_claims
from harness.core.case import Case
from harness.core.errors import UsageError, one_line
from harness.core.options import Options
from harness.core.results import ArchitectureReport, Environment, Verdict
from harness.engine.campaign import Campaign, unchecked
from harness.engine.sandbox import Sandbox
from harness.engine.search import Asking, Driver, confirm
from harness.engine.shards import dearest_first, share
from harness.engine.tasks import Survey, Turn
from harness.findings.ledger import Ledger, ledger_for
from harness.models import catalog, released
from harness.models.limits import TooLargeError, require_small
from harness.models.origins import AdapterOnly, Checkpoint, Native, Origin, RemoteCode
from harness.models.registry import registered, registry
from harness.models.standalone import remote_classes
from harness.space.knobs import Space
from harness.space.plan import plan


class UnavailableError(Exception):
    """No model of this architecture can be made here."""


class Session:
    def __init__(
        self,
        options: Options,
        ledger: Ledger | None = None,
        adapter: type | None = None,
        extra_claims: Sequence[Claim] = (),
    ) -> None:
        self.options = options
        self.ledger = ledger or ledger_for(options)
        self._adapter = adapter or (_load_adapter(options.adapter) if options.adapter else None)
        self.claims = load_claims(options.plugin) | {claim.name: claim for claim in extra_claims}
        self.properties = select_claims(options.property, self.claims)
        self.adapters = registry()
        self._remote = dict(map(self._parse_remote, options.remote_code))
        self._start = options.checkpoint or options.config
        self._released = released.read_config(self._start) if self._start else None
        self.selected, self.named = self._select()

    def add_claim(self, claim: Claim) -> None:
        self.claims[claim.name] = claim
        self.properties = select_claims(self.options.property, self.claims)

    def _parse_remote(self, text: str) -> tuple[str, str]:
        key, _, source = text.partition("=")
        if not key or not source:
            raise UsageError(f"--remote-code {text}: expected KEY=FOLDER_OR_REPO[@REVISION]")
        return (key if self._adapter else catalog.select([key], self.adapters)[0][0]), source

    def _select(self) -> tuple[list[str], list[str]]:
        patterns = list(self.options.arch)
        known = [*self.adapters, *self._remote]
        if self._released is not None and not patterns:
            patterns = [released.key_for(self._released, known, str(self._start))]
        if self._adapter:
            if len(patterns) != 1:
                raise UsageError("--adapter needs exactly one --arch: the HF class that the adapter wraps")
            key = catalog.select_one(patterns[0], known)
            self.adapters[key] = self._adapter
            return [key], [key]
        return catalog.select(patterns or ["*"], self.adapters)

    def survey(self) -> Survey:
        selected = dearest_first(self.selected)
        if self.options.shard:
            selected = share(selected, *self.options.shard)
        lineage = {
            key: [f"{base.__module__}:{base.__name__}" for base in adapter.__mro__[:-1]]
            for key, adapter in self.adapters.items()
        }
        named = [key for key in self.named if key in selected]
        return Survey(
            environment=environment(),
            selected=selected,
            named=named,
            properties=self.properties,
            adapters=lineage,
        )

    def origin(self, key: str) -> Origin:
        origin = self._plain_origin(key)
        return Checkpoint(origin, self.options.checkpoint) if self.options.checkpoint and origin.has_model else origin

    def _plain_origin(self, key: str) -> Origin:
        if key in self._remote:
            return self._remote_origin(key)
        if key == catalog.NATIVE:
            return Native(key)
        if name := catalog.class_name_for(key, self.adapters):
            try:
                return Origin(key, catalog.model_class_for(name, self._adapter is None))
            except (ImportError, AttributeError) as error:
                raise UnavailableError(f"transformers cannot import {name}: {error}") from error
        reason = (
            f"no real model: transformers {transformers.__version__} has no class for this key;"
            " give its code with --remote-code KEY=FOLDER_OR_REPO"
        )
        return AdapterOnly(key, self.adapters[key], reason)

    def _remote_origin(self, key: str) -> Origin:
        text = self._remote[key]
        source, _, revision = (str(Path(text).resolve()), "", "") if Path(text).exists() else text.partition("@")
        try:
            return RemoteCode(key, remote_classes(key, source, revision or None), source, revision or None)
        except Exception as error:  # It is someone else's code, and can raise anything.
            raise UnavailableError(f"cannot load the model code in {text}: {one_line(error)}") from error

    def space(self, origin: Origin, seed: int) -> Space:
        space = origin.space(seed)
        if self._released is not None and origin.has_model and origin.has_drawn_weights:
            released.pin_flags(space, origin.config_class, self._released, str(self._start))
        return space

    @contextlib.contextmanager
    def sandbox(self, key: str) -> Iterator[tuple[Origin, Sandbox]]:
        if key not in self.adapters:
            raise UnavailableError(f"this TransformerLens has no adapter for {key}")
        with registered(key, self.adapters[key]):
            origin = self.origin(key)
            origin.adapter_under_test = self._adapter
            with Sandbox(origin, self.claims, self.options.case_timeout) as sandbox:
                yield origin, sandbox

    @contextlib.contextmanager
    def campaign(self, key: str, names: Sequence[str], seed: int) -> Iterator[tuple[Campaign, Space]]:
        with self.sandbox(key) as (origin, sandbox):
            space = self.space(origin, seed)
            try:
                require_small(origin, space.case(space.pinned))
            except TooLargeError as error:
                raise UnavailableError(f"{error}; a recipe must shrink it") from error
            checkable = [name for name in names if origin.has_model or not self.claims[name].needs_model]
            yield Campaign(origin, space, names, checkable, sandbox, self.ledger, self._requires(key)), space

    def check(
        self, key: str, names: Sequence[str] | None = None, turn: Turn | None = None
    ) -> Iterator[ArchitectureReport]:
        """The profile's search, or with `turn` one slice of an open-ended one."""
        names, options = names or self.properties, self.options
        seed = turn.seed if turn else options.seed
        try:
            with self.campaign(key, names, seed) as (campaign, space):
                rows = plan(space, options.profile, seed)
                if turn:  # A short turn reaches only the first rows, which would otherwise always be the same.
                    random.Random(seed).shuffle(rows)
                yield from campaign.explore(rows, turn.seconds if turn else math.inf)
                if not (turn or options.checkpoint):
                    campaign.try_pinned_cases()
                yield campaign.outcome()
        except UnavailableError as error:
            yield unchecked(key, names, "unavailable", str(error))
        except (UsageError, OSError):
            raise
        except Exception:  # Such as a recipe that does not fit this transformers. Other architectures go on.
            yield unchecked(key, names, "error", traceback.format_exc(limit=-4))

    def _requires(self, key: str) -> dict[str, str]:
        options = self.options
        given = {
            "--adapter": options.adapter
            or (self._adapter and f"{inspect.getfile(self._adapter)}:{self._adapter.__name__}"),
            "--remote-code": f"{key}={self._remote[key]}" if key in self._remote else None,
            "--checkpoint": options.checkpoint,
        }
        return {flag: value for flag, value in given.items() if value}

    def run_cases(self, cases: list[tuple[Case, str]]) -> list[Verdict]:
        verdicts: dict[int, Verdict] = {}
        for key in dict.fromkeys(case.architecture for case, _ in cases):
            mine = {index: pair for index, pair in enumerate(cases) if pair[0].architecture == key}
            try:
                with self.sandbox(key) as (origin, sandbox):
                    driver = Driver(sandbox)
                    for index, (case, name) in mine.items():
                        verdicts[index] = self._run_case(driver, origin, case, name)
            except UnavailableError as error:
                verdicts |= dict.fromkeys(mine, Verdict(unavailable=str(error)))
        return [verdicts[index] for index in range(len(cases))]

    def _run_case(self, driver: Driver, origin: Origin, case: Case, name: str) -> Verdict:
        if name not in self.claims:
            return Verdict(unavailable=f"there is no property {name!r}; give its file with --plugin")
        if origin.has_model == (case.loader == "adapter"):
            return Verdict(unavailable="the case was made with other model code than is given now")
        try:
            require_small(origin, case)
        except TooLargeError as error:
            return Verdict(rejected=str(error))

        def confirmed() -> Asking[Verdict]:
            verdict = yield case, name
            failures = []
            for failure in verdict.failures:
                failures += [failure] if (yield from confirm(case, failure)) else []
            return verdict.model_copy(update={"failures": failures})

        return driver.run({name: confirmed()})[name]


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


def environment() -> Environment:
    folder = Path(transformer_lens.__file__).parent
    # A checkout on PYTHONPATH must not borrow the version of an installed copy.
    beside = metadata.distributions(name="transformer-lens", path=[str(folder.parent)])
    versions = {"transformer-lens": next((found.version for found in beside), "source checkout")}
    versions |= {name: metadata.version(name) for name in ("transformers", "torch", "hypothesis")}
    return Environment(versions=versions | {"python": platform.python_version()}, transformer_lens_folder=str(folder))
