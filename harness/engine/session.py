"""The one way in for every front: check an architecture, or run given cases. It needs TransformerLens imported."""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Iterator, Sequence

from harness.checking.claims import Claim, add_claim, load_claims, select_claims
from harness.core.case import Case
from harness.core.errors import UnavailableError, UsageError
from harness.core.options import Options
from harness.core.outcomes import Kind, Verdict
from harness.core.results import ArchitectureReport, PropertyInfo, Survey
from harness.engine.adapter_lines import AdapterLines
from harness.engine.campaign import Campaign
from harness.engine.cells import unchecked
from harness.engine.fuzzing import Turn
from harness.engine.sandbox import Sandbox
from harness.engine.shards import dearest_first, share
from harness.engine.spelling import names_of, require_known_names
from harness.engine.steering import Planned, Steering
from harness.findings.ledger import PACKAGED, Ledger, ledger_for, read_ledger
from harness.models.architectures import Architectures
from harness.models.environment import environment
from harness.models.limits import TooLargeError, require_small
from harness.models.origins import Origin
from harness.models.registry import is_unbootable
from harness.space.knobs import DTYPE, Space
from harness.space.plan import checkpoint_plan, plan
from harness.space.rows import Choice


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
        self.claims = load_claims(options.plugin, extra_claims)
        self.properties = select_claims(options.property, self.claims)
        self.architectures = Architectures(options, adapter)
        if options.known:  # The packaged ledger's names are checked by lenscheck's own tests.
            trusted = {name for entry in read_ledger(PACKAGED).finding for name in names_of(entry)}
            require_known_names([*self.ledger.finding, *self.ledger.refusal], self.architectures, trusted)

    def add_claim(self, claim: Claim) -> None:
        add_claim(self.claims, claim)
        self.properties = select_claims(self.options.property, self.claims)

    def survey(self) -> Survey:
        selected = dearest_first(self.architectures.selected)
        if self.options.shard:
            selected = share(selected, *self.options.shard)
        claims = [self.claims[name] for name in self.properties]
        return Survey(
            environment=environment(),
            selected=selected,
            named=[key for key in self.architectures.named if key in selected],
            properties={claim.name: PropertyInfo(group=claim.group, claim=claim.text) for claim in claims},
            checkpoint=self.architectures.checkpoint(),
            adapters={
                key: [f"{base.__module__}:{base.__name__}" for base in adapter.__mro__[:-1]]
                for key, adapter in self.architectures.adapters.items()
            },
        )

    @contextlib.contextmanager
    def sandbox(self, key: str) -> Iterator[tuple[Origin, Sandbox]]:
        with (
            self.architectures.opened(key) as origin,
            Sandbox(origin, self.claims, self.ledger.refusals(), self.options.case_timeout) as sandbox,
        ):
            yield origin, sandbox

    def check(
        self, key: str, names: Sequence[str] | None = None, turn: Turn | None = None
    ) -> Iterator[ArchitectureReport]:
        """The profile's search, or with `turn` one slice of an open-ended one."""
        names, seed = names or self.properties, turn.seed if turn else self.options.seed
        unbootable = is_unbootable(key)
        try:
            with self.sandbox(key) as (origin, sandbox):
                space = self.architectures.space(origin, seed)
                require_small(origin, space.case(space.pinned))
                campaign = Campaign(origin, space, names, sandbox, self.ledger, self.architectures.requires(key))
                checkable = [name for name in names if origin.has_model or not self.claims[name].needs_model]
                rows = self._plan(space, checkable, seed)
                if turn:
                    sandbox.lines = AdapterLines(self.architectures.adapters[key], turn.unexecuted)
                    yield from campaign.explore(Steering(space, sandbox.lines, seed).rows(rows), turn.seconds)
                else:
                    yield from campaign.explore(rows, math.inf)
                    if origin.has_model and not self.options.checkpoint:
                        campaign.try_pinned_cases()
                report = campaign.report()
                if sandbox.lines:
                    report.coverage.unexecuted = {file: sorted(n) for file, n in sandbox.lines.unexecuted.items()}
                report.coverage.unbootable = unbootable
                yield report
        except UnavailableError as error:
            yield unchecked(key, names, "unavailable", str(error))
        except TooLargeError as error:
            yield unchecked(key, names, "unavailable", f"{error}; a recipe must shrink it")
        except (UsageError, OSError):
            raise
        except Exception:  # Such as a recipe that does not fit this transformers. Other architectures go on.
            yield unchecked(key, names, "error", traceback.format_exc(limit=-4))

    def _plan(self, space: Space, names: Sequence[str], seed: int) -> list[Planned]:
        """Each row, with the properties that run on it."""
        shares = checkpoint_plan(space) if self.options.checkpoint else plan(space, self.options.profile, seed)
        rows: dict[frozenset[tuple[str, Choice]], list[str]] = {frozenset(row.items()): [] for row in shares["all"]}
        for claim in (self.claims[name] for name in names):
            for row in shares[claim.cases]:
                choices = frozenset(item for item in row.items() if claim.takes_dtype or item[0] != DTYPE)
                rows.setdefault(choices, []).append(claim.name)
        return [(dict(sorted(row)), list(dict.fromkeys(takers))) for row, takers in rows.items() if takers]

    def run_cases(self, cases: list[tuple[Case, str]]) -> list[Verdict]:
        """One verdict for each (case, property), with its failures scrutinised as the search's are."""
        verdicts: dict[int, Verdict] = {}
        for key in dict.fromkeys(case.architecture for case, _ in cases):
            mine = {index: pair for index, pair in enumerate(cases) if pair[0].architecture == key}
            try:
                with self.sandbox(key) as (origin, sandbox):
                    for index, (case, name) in mine.items():
                        verdicts[index] = self._run_case(sandbox, origin, case, name)
            except UnavailableError as error:
                verdicts |= dict.fromkeys(mine, Verdict.of(Kind.UNAVAILABLE, str(error)))
        return [verdicts[index] for index in range(len(cases))]

    def _run_case(self, sandbox: Sandbox, origin: Origin, case: Case, name: str) -> Verdict:
        if name not in self.claims:
            return Verdict.of(Kind.UNAVAILABLE, f"there is no property {name!r}; give its file with --plugin")
        if origin.has_model == (case.loader == "adapter"):
            return Verdict.of(Kind.UNAVAILABLE, "the case was made with other model code than is given now")
        try:
            require_small(origin, case)
        except TooLargeError as error:
            return Verdict.of(Kind.REJECTED, str(error))
        verdict = sandbox(case, [name])[name]
        in_doubt = any(f.error is not None and not self.ledger.entry_for(case, f) for f in verdict.failures)
        return sandbox(case, [name], scrutinise=True)[name] if in_doubt else verdict
