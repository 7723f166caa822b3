import ast
import html.parser
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from broken_adapters import HOSTILE, HostileMessage
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from harness.api import assert_consistent, check_architecture
from harness.cli.export import regression_test
from harness.cli.progress import Ticker
from harness.core.files import read_model
from harness.core.results import Report, Result
from harness.findings.ledger import read_ledger
from harness.findings.saved import read_case
from harness.models.registry import registry
from harness.reports import junit, markdown, terminal
from harness.reports.html import render as render_html

STORED = Path(__file__).parent / "data" / "version_1"


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    adapter = type(HOSTILE, (HostileMessage,), {"__module__": HostileMessage.__module__})
    folder = tmp_path_factory.mktemp("hostile")
    return check_architecture("llama", adapter=adapter, properties=["builds"], profile="smoke", out=folder)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_hostile_text_stays_text(hostile):
    visible = "<script>alert('x')</script> | \"quoted\" ```"
    page = Page(render_html(hostile))
    assert page.tags.count("script") == 1
    assert visible in page.text
    comment = Page(MarkdownIt("commonmark").enable("table").render(markdown.render(hostile)))
    assert "script" not in comment.tags
    assert comment.tags.count("pre") == 1
    assert visible in comment.text
    assert visible in ElementTree.fromstring(junit.render(hostile)).find(".//failure").text
    assert "\x1b" not in terminal.summary(hostile)
    ((finding, _),) = hostile.findings()
    for source in (finding.script, regression_test(finding)):
        assert HOSTILE in [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]


def test_assert_consistent_raises_with_the_summary(sample_report):
    with pytest.raises(AssertionError, match="logits_scaling="):
        assert_consistent(sample_report)


def test_live_lines_tell_apart_findings_that_differ_only_in_place(sample_report, capsys):
    finding = next(finding for finding, _ in sample_report.findings() if finding.is_new())
    with Ticker(1) as ticker:
        ticker.found([finding.model_copy(update={"where": f"blocks.0.{hook}"}) for hook in ("hook_q", "hook_k")])
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith(" at blocks.0.hook_q)")
    assert second.endswith(" at blocks.0.hook_k)")


def widened(report):
    """The report's results under every registry key, the findings only under the Granites."""
    results = []
    for key in registry():
        for result in report.results:
            findings = [f.model_copy(update={"architecture": key}) for f in result.findings if f.is_new()]
            failed = bool(findings) and "Granite" in key
            status = "failed" if failed else "passed"
            results.append(
                Result(
                    architecture=key,
                    property=result.property,
                    status=status,
                    examples=4,
                    max_error=1e-7,
                    findings=findings * failed,
                )
            )
    return Report(results=results)


def test_a_long_markdown_report_fits_a_pr_comment(sample_report):
    finding = sample_report.findings()[-1][0]
    findings = [finding.model_copy(update={"architecture": f"A{n}"}) for n in range(300)]
    text = markdown.render(
        Report(results=[Result(architecture="A", property=finding.property, status="failed", findings=findings)])
    )
    assert len(text) < 65_536
    assert "more new findings" in text


def test_the_page_works_in_a_browser(sample_report, tmp_path):
    browser_path = shutil.which("chromium") or shutil.which("google-chrome")
    if browser_path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    (tmp_path / "report.html").write_text(render_html(widened(sample_report)))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        events = []
        page.on("pageerror", events.append)
        page.on("request", lambda request: events.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        rows, findings = page.locator("tbody tr:visible"), page.locator("details:visible")
        assert (rows.count(), findings.count()) == (165, 3)
        assert page.locator("circle").count() == 333
        page.select_option("[name=status]", "failed")
        assert rows.count() == 3
        page.fill("[name=architecture]", "MOE")
        assert (rows.count(), findings.count()) == (2, 2)
        page.locator("td.failed:visible").first.click()
        findings.locator("summary").click()
        assert "assert_close" in findings.locator("pre").inner_text()
        assert events == [(tmp_path / "report.html").as_uri()]


def test_files_stored_at_version_1_open_whole():
    """These files are never regenerated: a later format must still read them."""
    report = read_model(STORED / "report.json", Report, "JSON report")
    finding = read_case(STORED / "case.json")
    assert (report.exit_status(), report.findings()[0][0].case) == (1, finding.case)
    assert read_ledger(STORED / "known.toml").entry_for(finding.case, finding) == finding.name()
