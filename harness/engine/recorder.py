"""Collects outcomes into a report, saving each finding as soon as it arrives."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.files import require_apart, require_writable, write_text
from harness.core.options import Options
from harness.core.results import (
    ArchitectureReport,
    CheckpointInfo,
    Environment,
    Finding,
    Gate,
    PropertyInfo,
    Report,
    SavedCase,
    Shard,
    Survey,
)
from harness.findings.causes import with_causes
from harness.findings.known_bugs import known_bugs
from harness.findings.ledger import Ledger, ledger_for
from harness.findings.scripts import presentable


class Recorder:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._outcomes: dict[str, ArchitectureReport] = {}
        self._saved: dict[object, Finding] = {}
        self._ledger = Ledger()
        self.environment = Environment()
        self.named: list[str] = []  # Architectures that must turn out to be available.
        self.problems: list[str] = []
        self.partial = False
        self.gate: Gate | None = None
        self.properties: dict[str, PropertyInfo] = {}
        self.checkpoint: CheckpointInfo | None = None
        self.begun = False
        if options.json:
            require_apart(options.input_files(), [options.json])
            require_writable(Path(options.json))

    def begin(self, survey: Survey) -> None:
        """The options have been accepted. From here on, an older report must not be mistaken for this run's."""
        self.environment, self.named, self.properties = survey.environment, survey.named, survey.properties
        self.checkpoint = survey.checkpoint
        if not self.begun:
            self._ledger, self.begun = ledger_for(self._options), True
            self.write(self.report().model_copy(update={"partial": True}))

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Ctrl-C, SIGTERM or a dead worker ends the block and leaves a partial report."""
        try:
            yield
        except KeyboardInterrupt:
            self.partial = True
        except UsageError as error:
            if not self._outcomes:
                raise
            self.partial = True
            self.problems.append(str(error))

    def add(self, outcome: ArchitectureReport) -> list[Finding]:
        """Replaces what was recorded for the same results. Returns the findings seen for the first time."""
        key = outcome.coverage.architecture
        earlier = self._outcomes[key].results if key in self._outcomes else []
        results = {result.property: result for result in [*earlier, *outcome.results]}
        self._outcomes[key] = outcome.model_copy(update={"results": list(results.values())})
        fresh = []
        for finding in (finding for result in outcome.results for finding in result.present()):
            if finding.identity() not in self._saved:
                self._save(finding)
                fresh.append(finding)
            saved = self._saved[finding.identity()]
            finding.script, finding.reproducer, finding.saved_case = saved.script, saved.reproducer, saved.saved_case
        return fresh

    def _save(self, finding: Finding) -> None:
        self._saved[finding.identity()] = finding
        finding.script = presentable(finding, self.environment)
        stem = self._options.output_folder() / ("findings" if finding.is_new() else "known") / finding.name()
        script, case = (Path(os.path.abspath(f"{stem}{suffix}")) for suffix in (".py", ".json"))
        try:
            if finding.script:
                write_text(script, finding.script)
                finding.reproducer = str(script)
            write_text(case, SavedCase(finding=finding).model_dump_json(indent=1))
            finding.saved_case = str(case)
        except UsageError as error:  # The run goes on: the report and the terminal still hold the finding.
            if not any(problem.startswith("cannot write") for problem in self.problems):
                self.problems.append(f"{error}; choose another folder with --out")

    def report(self) -> Report:
        options = self._options
        outcomes = [self._outcomes[key] for key in sorted(self._outcomes)]
        problems = list(self.problems)
        for outcome in outcomes:
            key, results = outcome.coverage.architecture, outcome.results
            if key in self.named and results and all(result.status == "unavailable" for result in results):
                problems.append(f"{key} is unavailable: {results[0].reason}")
            elif key in self.named and outcome.coverage.never_wrapped:
                problems.append(
                    f"{key} was never compared, as TL declined every case: {outcome.coverage.never_wrapped}"
                )
        report = Report(
            environment=self.environment,
            profile=options.profile,
            seed=options.seed,
            dtype=options.dtype,
            checkpoint=self.checkpoint,
            shard=Shard(index=options.shard[0], count=options.shard[1]) if options.shard else None,
            gate=self.gate,
            partial=self.partial,
            problems=problems,
            properties=self.properties,
            results=[result for outcome in outcomes for result in sorted(outcome.results, key=lambda r: r.property)],
            coverage=[outcome.coverage for outcome in outcomes],
            known_bugs=known_bugs(self._ledger, self._outcomes),
        )
        return with_causes(report)

    def write(self, report: Report) -> None:
        """A run that never began leaves the last report alone."""
        if self._options.json and (self.begun or (self.gate and not self.partial)):
            write_text(Path(self._options.json), report.model_dump_json(indent=1) + "\n")
