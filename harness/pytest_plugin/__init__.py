"""The pytest plugin: one item for each architecture and property.

The first item of an architecture runs the search for all of its selected properties, so they share models.
Outcomes travel as JSON in test reports, so the controller needs neither torch nor the workers' disk.
"""

from __future__ import annotations

import signal
from collections.abc import Generator, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from harness.checking.claims import Claim
from harness.core.errors import UsageError
from harness.core.options import Options, add_options
from harness.core.outcomes import WORST_FIRST
from harness.core.results import ArchitectureReport, Survey
from harness.engine.checkout import prefer_checkout, require_usable
from harness.engine.pool import prepare_for_forking
from harness.engine.recorder import Recorder
from harness.findings.ledger import Ledger, ledger_for
from harness.findings.scripts import presentable
from harness.pytest_plugin.identity import SUITE, EveryProperty, architecture_of
from harness.reports import terminal, wording

if TYPE_CHECKING:
    from harness.engine.session import Session

_USAGE = "lenscheck: "


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("lenscheck").addoption)


def pytest_configure(config: pytest.Config) -> None:
    prefer_checkout()
    prepare_for_forking()
    try:
        options = Options.parsed(config.option)
        if hasattr(config, "workerinput"):
            ledger = Ledger.model_validate_json(config.workerinput["lenscheck_ledger"])
        else:
            ledger = ledger_for(options)
            config.pluginmanager.register(Reporter(options, ledger), "lenscheck-reporter")
    except UsageError as error:
        raise pytest.UsageError(str(error)) from error
    config.pluginmanager.register(Runner(config, options, ledger), "lenscheck-runner")


class PropertyItem(pytest.Item):
    def __init__(self, *, runner: Runner, key: str, property_name: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.runner, self.key, self.property_name = runner, key, property_name
        self.outcome: ArchitectureReport | None = None

    def runtest(self) -> None:
        self.outcome = self.runner.outcome_of(self)
        result = min(self.outcome.results, key=lambda result: WORST_FIRST.index(result.status))
        own = [f for f in result.findings if f.is_new() and f.property == result.property]
        if result.status in ("failed", "error"):
            environment = self.runner.survey.environment
            text = "\n\n".join(f"{terminal.finding_text(f, [])}\n\n{presentable(f, environment)}" for f in own)
            pytest.fail(text or str(result.reason), pytrace=False)
        if result.status == "known":
            pytest.xfail(", ".join(sorted({str(finding.known) for finding in result.findings})))
        if result.status != "passed":
            pytest.skip(f"{result.status}: {result.reason}")

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


class Runner:
    """Collects and runs, in whichever process has TransformerLens."""

    def __init__(self, config: pytest.Config, options: Options, ledger: Ledger) -> None:
        self._config, self._options, self._ledger = config, options, ledger
        self._outcomes: dict[str, ArchitectureReport] = {}
        self._refused = False

    @cached_property
    def _session(self) -> Session:
        require_usable()
        from harness.engine.session import Session

        return Session(self._options, self._ledger)

    @cached_property
    def survey(self) -> Survey:
        return self._session.survey()

    def _items(self, collector: pytest.Collector, name: str, in_suite: bool) -> Iterator[PropertyItem]:
        for key in self.survey.selected if name in self.survey.properties else ():
            label = f"test_{name}[{key}]"
            # xdist wants equal ids from all workers, and each host may have the package in another folder.
            nodeid = f"{SUITE}::{label}" if in_suite else None
            yield PropertyItem.from_parent(
                collector, name=label, nodeid=nodeid, runner=self, key=key, property_name=name
            )

    def pytest_pycollect_makeitem(self, collector: pytest.Collector, obj: object) -> list[PropertyItem] | None:
        if not isinstance(obj, Claim | EveryProperty):
            return None
        if self._refused:  # Said once, not for every property.
            return []
        try:
            if isinstance(obj, EveryProperty):
                return [item for name in self.survey.properties for item in self._items(collector, name, True)]
            is_new = obj.name not in self._session.claims
            self._session.add_claim(obj)
            if is_new:  # A user's own property file, given to pytest directly.
                vars(self).pop("survey", None)
            return list(self._items(collector, obj.name, False))
        except UsageError as error:
            self._refused = True
            raise pytest.Collector.CollectError(f"{_USAGE}{error}") from error

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if any(isinstance(item, PropertyItem) for item in items):
            rank = {key: index for index, key in enumerate(self.survey.selected)}
            items.sort(key=lambda item: rank[item.key] if isinstance(item, PropertyItem) else -1)

    def outcome_of(self, item: PropertyItem) -> ArchitectureReport:
        """The item's own result. An architecture's first item also carries any that no item asked for."""
        mine = {item.property_name}
        if item.key not in self._outcomes:
            names = [i.property_name for i in item.session.items if isinstance(i, PropertyItem) and i.key == item.key]
            for outcome in self._session.check(item.key, names):
                if not outcome.finished:  # Sent ahead, so that an interrupt keeps the findings so far.
                    early = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "setup")
                    item.ihook.pytest_runtest_logreport(report=self._carrying(early, outcome))
            self._outcomes = {item.key: outcome}
            mine |= {result.property for result in outcome.results} - set(names)
        outcome = self._outcomes[item.key]
        return outcome.model_copy(update={"results": [r for r in outcome.results if r.property in mine]})

    def _carrying(self, report: pytest.TestReport, outcome: ArchitectureReport) -> pytest.TestReport:
        brief = self.survey.model_copy(update={"adapters": {}})
        vars(report)["lenscheck"] = [outcome.model_dump_json(), brief.model_dump_json()]
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, PropertyItem) and item.outcome and report.when == "call":
            return self._carrying(report, item.outcome)
        return report


class Reporter:
    """Records and reports, in the controller."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self._options, self._ledger = options, ledger
        self._recorder = Recorder(options)
        self._heard = False

    def pytest_sessionstart(self) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["lenscheck_ledger"] = self._ledger.model_dump_json()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from harness.pytest_plugin.scheduling import ByArchitecture

        return ByArchitecture(config, log) if config.getvalue("dist") == "load" else None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and report.longreprtext.startswith(_USAGE):
            self._recorder.problems.append(report.longreprtext.removeprefix(_USAGE))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if carried := vars(report).get("lenscheck"):
            self._heard = True
            self._recorder.begin(Survey.model_validate_json(carried[1]))
            self._recorder.add(ArchitectureReport.model_validate_json(carried[0]))
        elif report.failed and architecture_of(report.nodeid):
            self._recorder.problems.append(f"{report.nodeid} ended without a result")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        cut_short = exitstatus == pytest.ExitCode.INTERRUPTED or session.shouldfail or session.shouldstop
        self._recorder.partial = bool(cut_short)
        try:
            self._recorder.write(self._recorder.report())
        except UsageError as error:
            self._recorder.problems.append(str(error))
        if self._heard or self._recorder.problems:
            session.exitstatus = max(exitstatus, self._recorder.report().exit_status()) if self._heard else 2

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._heard:
            report = self._recorder.report()
            terminalreporter.section("lenscheck")
            terminalreporter.line(f"{wording.header(report.environment)}\n\n{terminal.summary(report)}")
