"""What a run produces. These models are the JSON report and the saved case, both at version 1."""

import hashlib
import json
from typing import Any, Literal

from pydantic import BaseModel, Field

from harness.core.bugs import CauseSummary, KnownBug
from harness.core.case import Case
from harness.core.outcomes import TOLERANCE, Failure, Kind, Mode, Status, Verdict


class Finding(Failure):
    """A failure shrunk to its smallest case."""

    architecture: str
    config: dict[str, Any] = {}  # Differences from the simplest case, under HF's field names.
    settings: dict[str, Any] = {}  # The same for inputs, loader and bridge options.
    boundaries: list[str] = []  # Where in a range it begins, such as "from 11 layers".
    case: Case
    requires: dict[str, str] = {}  # Options that load code or weights; a replay must be given them again.
    known: str | None = None  # The id of the ledger entry that covers it.
    change: Literal["new", "fixed", "already_there"] | None = None  # Set by the gate.
    cause: str | None = None  # The id that all findings of one root cause share. Set in a finished report.
    reproducer: str | None = None
    saved_case: str | None = None

    def is_new(self) -> bool:
        return self.known is None and self.change in (None, "new")

    def name(self) -> str:
        """Identifies the finding, also under the properties that it blocks. Safe as a file name."""
        key = json.dumps([self.signature(), self.config, self.settings], sort_keys=True)
        label = "".join(c if c.isalnum() or c in "-_" else "_" for c in f"{self.architecture}-{self.property}")
        return f"{label[:100]}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"

    def identity(self) -> tuple[str, str | None, str | None]:
        """A known bug and another wrong answer at the same place share a name, but are two findings."""
        return self.name(), self.known, self.change


class SavedCase(BaseModel):
    version: Literal[1] = 1
    finding: Finding


class SetAside(BaseModel):
    """Cases in which a comparison ended for this reason, without passing or failing."""

    kind: Kind
    reason: str
    cases: int


class Result(BaseModel):
    """One property on one architecture: a cell of the report."""

    architecture: str
    property: str
    status: Status
    reason: str | None = None
    examples: int = 0  # Distinct real models on which the comparison was really made.
    max_error: float | None = None  # The largest error among the comparisons that held.
    set_aside: list[SetAside] = []
    set_aside_cases: dict[Kind, int] = {}  # A case with several reasons of one kind counts once here.
    findings: list[Finding] = []
    blocked_by: list[Finding] = []  # Other properties' findings that blocked cases without deciding the status.
    fixed: list[Finding] = []  # From the gate: the base's findings that the head no longer has.
    planned: list[tuple[Case, Verdict]] = Field(default=[], exclude=True)  # Lets the gate see lost coverage.

    def present(self) -> list[Finding]:
        return self.findings + self.blocked_by


class HookCoverage(BaseModel):
    """Hooks are named with `N` for the layer."""

    compared: list[str] = []
    not_compared: dict[str, str] = {}  # Hook -> why.


class Coverage(BaseModel):
    """How one architecture was searched."""

    architecture: str
    drawn: int = 0
    rejected: int = 0
    rejection: str | None = None  # HF's first complaint.
    seconds: float = 0.0
    moved_knobs: list[str] = []
    unmoved_knobs: list[str] = []
    undrawn_fields: list[str] = []  # Config fields that no rule knows how to draw.
    refusals: list[str] = []  # What TL declined on purpose, in its own words.
    never_wrapped: str | None = None  # Why TL declined every case, if it did.
    unbootable: bool = False  # Its adapter comes from an entry point, where boot_transformers does not look.
    hooks: dict[str, HookCoverage] = {}  # By property.
    stale_entries: list[str] = []  # Ledger entries whose pinned case no longer fails.
    unexecuted: dict[str, list[int]] | None = None  # From `fuzz`: the adapter's files -> the lines that never ran.


class ArchitectureReport(BaseModel):
    """One architecture's results so far."""

    results: list[Result]
    coverage: Coverage
    finished: bool = True


class Environment(BaseModel):
    versions: dict[str, str] = {}  # Package name -> version.
    transformer_lens_folder: str = ""


class PropertyInfo(BaseModel):
    group: str
    claim: str


class CheckpointInfo(BaseModel):
    name: str
    stored_dtype: str | None = None  # As its config says.
    prompts: list[str] = []


class Survey(BaseModel):
    """What the imported TransformerLens offers, and what the options select of it."""

    environment: Environment
    selected: list[str]  # Dearest first.
    named: list[str]  # Asked for by exact name, so they must be compared.
    properties: dict[str, PropertyInfo]
    adapters: dict[str, list[str]]  # Every registry key -> "module:Class" of its adapter and the bases.
    checkpoint: CheckpointInfo | None = None


class Shard(BaseModel):
    index: int  # From 1.
    count: int


ACCEPT_FILE = "lenscheck-accept.txt"
How = Literal["appeared", "vanished", "raises", "reshaped", "changed"]
Standing = Literal["blocking", "accepted", "explained", "noted"]


class Difference(BaseModel):
    """One line of the gate's behaviour diff."""

    architecture: str
    subject: str  # KIND:NAME, such as `hook:blocks.N.attn.hook_z` or `cfg:eps`.
    how: How
    mode: Mode = "raw"  # The mode in which it first showed.
    detail: str = ""
    standing: Standing


class Gate(BaseModel):
    base: str
    head: str
    selection: dict[str, str] = {}  # Architecture -> why the change can affect it.
    left_out: list[str] = []  # Affected, but not named with --arch.
    only_properties: list[str] = []  # Those that --property chose.
    doubt: str | None = None  # Why the change might reach architectures that were not selected.
    glanced: list[str] = []  # Those of them on which one case showed no change.
    compared: list[str] = []  # The architectures that the behaviour diff covers.
    differences: list[Difference] = []
    dismissed: int = 0  # Differences that were only rounding.
    fixes: dict[str, list[str]] = {}  # Bug -> the architectures on which it is fixed.
    accepted: dict[str, list[str]] = {}  # Accept line -> what it covers.
    unaccepted: dict[str, list[str]] = {}  # Architecture -> the subjects that fail the gate.
    remarks: list[str] = []

    def joined(self, other: "Gate") -> "Gate":
        """With another shard of the same run."""

        def union(ours: list[Any], theirs: list[Any]) -> list[Any]:
            return ours + [item for item in theirs if item not in ours]

        update = {"selection": self.selection | other.selection, "dismissed": self.dismissed + other.dismissed}
        for name in ("glanced", "compared", "differences", "remarks"):
            update[name] = union(getattr(self, name), getattr(other, name))
        for name in ("fixes", "accepted", "unaccepted"):
            ours, theirs = getattr(self, name), getattr(other, name)
            update[name] = {key: union(ours.get(key, []), theirs.get(key, [])) for key in ours | theirs}
        return self.model_copy(update=update)


class Report(BaseModel):
    version: Literal[1] = 1
    environment: Environment = Environment()
    profile: str = "ci"
    seed: int = 0
    dtype: str = "float32"
    checkpoint: CheckpointInfo | None = None
    shard: Shard | None = None
    gate: Gate | None = None
    partial: bool = False
    tolerance: float = TOLERANCE
    problems: list[str] = []  # Reasons, other than the results, why the check could not be made.
    properties: dict[str, PropertyInfo] = {}
    results: list[Result]
    coverage: list[Coverage] = []
    causes: list[CauseSummary] = []  # Worst first.
    known_bugs: list[KnownBug] = []  # The ledger entries that can apply to these architectures.

    def findings(self) -> list[tuple[Finding, list[str]]]:
        """Each finding once, with the properties that it blocks."""
        unique: dict[object, tuple[Finding, list[str]]] = {}
        for result in self.results:
            for finding in result.present() + result.fixed:
                _, blocked = unique.setdefault(finding.identity(), (finding, []))
                if result.property != finding.property:
                    blocked.append(result.property)
        return list(unique.values())

    def obstacles(self) -> list[str]:
        """Why this report cannot count as a completed check."""
        reasons = list(self.problems)
        if self.partial:
            reasons.append("the run was interrupted")
        if errors := sum(result.status == "error" for result in self.results):
            reasons.append(f"a harness error in {errors} of the checks")
        nothing_to_check = self.gate is not None and not self.gate.selection
        probed = (
            r.examples or r.status == "failed" or any(f.property == r.property for f in r.findings)
            for r in self.results
        )
        if not (nothing_to_check or any(probed)):
            reasons.append("nothing was checked")
        return reasons

    def exit_status(self) -> int:
        if self.obstacles():
            return 2
        return int(any(result.status == "failed" for result in self.results))
