"""What one property's cases came to: the counts behind its status."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from harness.core.case import Case
from harness.core.outcomes import WAYS_OUT, Kind, Verdict, add_accounts
from harness.core.results import HookCoverage, SetAside


@dataclass
class Tally:
    cases: Counter[Kind] = field(default_factory=Counter)  # Those with at least one outcome of each kind.
    reasons: Counter[tuple[Kind, str]] = field(default_factory=Counter)
    models: set[int] = field(default_factory=set)  # Those on which a comparison was made.
    worst_error: float = 0.0
    _hooks: dict[str, str | None] = field(default_factory=dict)
    _counted: set[int] = field(default_factory=set)

    def add(self, case: Case, verdict: Verdict) -> None:
        if (name := hash(case.model_dump_json())) in self._counted:  # Two detours can meet.
            return
        self._counted.add(name)
        self.cases.update({outcome.kind for outcome in verdict.outcomes})
        self.reasons.update(list(dict.fromkeys((o.kind, o.reason) for o in verdict.outcomes if o.reason)))
        self.worst_error = max(self.worst_error, verdict.error)
        add_accounts(self._hooks, verdict.hooks)
        if verdict.compared:
            self.models.add(hash((repr(case.plainly_loaded().config), case.weight_seed, case.final_norm)))

    def first_reason(self, *kinds: Kind) -> str | None:
        return next((reason for kind in kinds for found, reason in self.reasons if found is kind), None)

    def set_aside(self) -> list[SetAside]:
        counts = self.reasons.items()
        return [SetAside(kind=kind, reason=why, cases=cases) for (kind, why), cases in counts if kind in WAYS_OUT]

    def hooks(self) -> HookCoverage | None:
        named = sorted(self._hooks.items())
        compared = [hook for hook, why in named if why is None]
        return HookCoverage(compared=compared, not_compared={h: why for h, why in named if why}) if named else None
