"""Live progress: a bar on a terminal, and a line for each event that a log should keep."""

from collections.abc import Hashable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from typing_extensions import Self

from harness.core.outcomes import WORST_FIRST
from harness.core.results import ArchitectureReport, Finding
from harness.findings.grouping import evidence
from harness.reports import wording
from harness.reports.terminal import printable


class Ticker:
    def __init__(self, total: int | None) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, emoji=False)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("", total=total)
        self._total, self._done = total, 0
        self._seen: set[Hashable] = set()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def found(self, findings: list[Finding]) -> None:
        """One line for each new cause. Further symptoms of it wait for the summary."""
        for finding in filter(Finding.is_new, findings):
            signs = set(evidence(finding))
            if not signs & self._seen:
                self._console.print(printable(f"found: {wording.in_a_line(finding)}"))
            self._seen |= signs

    def finished(self, outcome: ArchitectureReport) -> None:
        self._done += 1
        self._bar.update(self._task, completed=self._done)
        status = min((result.status for result in outcome.results), key=WORST_FIRST.index)
        if self._console.is_terminal and status != "error":
            return  # The bar says it.
        coverage = outcome.coverage
        count = f"{self._done}/{self._total}" if self._total else self._done
        figures = f"{coverage.drawn} cases, {coverage.seconds:.1f} s"
        self._console.print(printable(f"[{count}] {coverage.architecture}: {status}, {figures}"))
