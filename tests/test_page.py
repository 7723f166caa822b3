"""The HTML report, in a real browser."""

import os
import re
import shutil
from pathlib import Path

import pytest
from made_up import crash, dead_hook, finding, report_of
from playwright.sync_api import expect, sync_playwright

from harness.core.bugs import KnownBug
from harness.core.outcomes import Kind
from harness.core.results import Coverage, Gate, HookCoverage, PropertyInfo, Report, Result, SetAside
from harness.findings.symptoms import FAULTS
from harness.models.registry import registry
from harness.reports import html
from tools.run_scripts import outcomes

GPT2, GEMMA2, GRANITE = "GPT2LMHeadModel", "Gemma2ForCausalLM", "GraniteForCausalLM"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report. The page must raise nothing and fetch nothing."""
    file, errors, requests = tmp_path / "report.html", [], set()

    def visit(report, address="", **options):
        file.write_text(report if isinstance(report, str) else html.render(report), encoding="utf-8")
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"], **options)
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
        page.goto(file.as_uri() + address)
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert (errors, requests) == ([], {file.as_uri()})


def known_bug(name, architectures, kind="wrong_numbers"):
    words = {"title": f"Title of {name}", "cause": f"Cause of {name}", "condition": f"{name}_flag == true"}
    return KnownBug(id=name, kind=kind, architectures=architectures, properties=["hf_parity"], **words)


@pytest.fixture(scope="module")
def full():
    """Every architecture and property, with one new bug, twelve known ones and one that the run did not hit."""
    keys = sorted(registry())
    new = finding("compat_invariance", GRANITE, config={"vocab_size": 48})
    found = [new, *(dead_hook("ln1.hook_out", architecture=key, known="everywhere") for key in keys)]
    found += [finding(architecture=GPT2, known=f"bug{n}", config={f"field{n}": 1}) for n in range(11)]
    cells = {
        (key, name): Result(architecture=key, property=name, status="passed", examples=20, max_error=1e-6)
        for key in keys
        for name in FAULTS
    }
    cells |= {(result.architecture, result.property): result for result in report_of(*found).results}
    cells[GRANITE, "loss"] = Result(architecture=GRANITE, property="loss", status="failed", findings=[new])
    cells[GPT2, "loss"] = Result(architecture=GPT2, property="loss", status="not_applicable", reason="it has no head")
    cells[GEMMA2, "loss"].set_aside = [SetAside(kind=Kind.REFUSED, reason="labels are not supported", cases=3)]
    cells[GEMMA2, "loss"].set_aside_cases = {Kind.REFUSED: 3}
    hooks = HookCoverage(compared=["blocks.N.hook_q"], not_compared={"blocks.N.hook_odd": "no rule knows it"})
    bugs = [known_bug("everywhere", ["*"], "missing_warning"), known_bug("unhit", [GEMMA2])]
    report = Report(
        results=list(cells.values()),
        properties={
            name: PropertyInfo(group=f"group{n % 4}", claim=f"Claim of {name}.") for n, name in enumerate(FAULTS)
        },
        coverage=[Coverage(architecture=GEMMA2, hooks={"hook_values": hooks})],
        known_bugs=bugs + [known_bug(f"bug{n}", [GPT2]) for n in range(11)],
    )
    return html.render(report)


def test_a_maintainer_sees_the_worst_bug_first_and_can_send_a_link(visit, full):
    page = visit(full)
    expect(page.locator("h1")).to_contain_text("1 new cause")
    bugs = page.locator(".cause:visible")
    expect(bugs.first).to_contain_text("vocab_size=48 (equal to hidden_size)")
    expect(bugs.first.locator("pre")).to_be_visible()
    expect(bugs).to_have_count(8)
    page.click("#more")
    expect(bugs).to_have_count(13)
    bugs.last.locator("summary").click()
    bugs.last.get_by_text("Link to this bug").click()

    sent = visit(full, "#" + page.url.partition("#")[2]).locator(".cause[open]")
    expect(sent).to_be_in_viewport()
    for words in ("Title of everywhere", "Cause of everywhere", "everywhere_flag == true"):
        expect(sent).to_contain_text(words)


def test_a_researcher_finds_a_model_by_its_everyday_name(visit, full):
    page = visit(full)
    page.fill("[name=architecture]", "Gemma 2")
    page.locator("#matches").get_by_text(GEMMA2, exact=True).click()
    model = page.locator("#model")
    for words in ("at most 20 tiny random models", "Claim of loss.", "3 refused: labels are not supported"):
        expect(model).to_contain_text(words)
    model.get_by_text("1 known bug of this architecture that this run did not hit").click()
    expect(model.get_by_text("Title of unhit")).to_be_visible()
    model.get_by_text("Which hooks were compared").click()
    expect(model.get_by_text("no rule knows it")).to_contain_text("blocks.N.hook_odd")
    page.fill("[name=architecture]", "GPT-2")
    expect(page.locator(f"tr[data-architecture={GPT2}]")).to_be_visible()
    page.fill("[name=architecture]", "no such model")
    expect(page.locator("#matches")).to_contain_text("No architecture in this report matches")


def test_filters_reach_every_section_and_follow_the_back_button(visit, full):
    page = visit(full, f"#architecture={GPT2}")
    rows, gaps = page.locator("tbody tr:visible"), page.locator("#gaps")
    expect(gaps).to_contain_text("it has no head")
    page.select_option("[name=property]", "hf_parity")
    expect(page.locator("#count")).to_have_text("11 of 13")
    expect(page.locator("td:visible")).to_have_count(1)
    expect(page.locator("circle")).to_have_count(1)
    expect(gaps).not_to_contain_text("it has no head")
    page.click("#clear")
    page.select_option("[name=status]", "failed")
    expect(rows).to_have_count(1)
    page.go_back()
    expect(rows).to_have_count(len(registry()))
    page.go_back()
    expect(page.locator("[name=property]")).to_have_value("hf_parity")
    expect(page.locator("[name=status]")).to_have_value("")
    expect(rows).to_have_count(1)


def test_a_blocked_cell_points_at_the_bug_that_blocks_it(visit, full):
    page = visit(full)
    assert page.locator("td.failed").count() == 1
    assert page.locator("td[tabindex]").count() == 0
    page.click("td.blocked")
    expect(page.locator("[name=architecture]")).to_have_value(GRANITE)
    expect(page.locator(".chosen")).to_be_in_viewport()
    expect(page.locator(".chosen")).to_contain_text("Blocked by: Compatibility mode changes")


def test_on_a_phone_in_the_dark(visit, full):
    page = visit(full, viewport={"width": 375, "height": 700}, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    name = page.locator("tbody th").first
    before = name.bounding_box()["x"]
    assert page.locator("#matrix").evaluate("matrix => (matrix.scrollLeft = 400, matrix.scrollLeft)") == 400
    assert name.bounding_box()["x"] == before
    assert page.locator("svg text").first.bounding_box()["height"] >= 12
    assert max(map(int, re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor")))) < 50


def test_a_gate_shows_what_is_new_fixed_and_already_there(visit):
    report = report_of(finding("gradients", change="already_there"), crash(change="new"))
    report.results[0].fixed = [finding("gradients", config={"mlp_bias": True}, change="fixed")]
    report.gate = Gate(base="main", head="my-branch", selection={"LlamaForCausalLM": "llama.py changed"})
    page = visit(report)
    expect(page.locator("header")).to_contain_text("Head: my-branch")
    expect(page.locator("header")).to_contain_text("llama.py changed")
    expect(page.locator(".cause .chip:not(.kind)")).to_have_text(["new", "fixed", "already there"])


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (report_of(finding(), partial=True), "the run was interrupted"),
        (Report(results=[Result(architecture="A", property="loss", status="error", reason="Boom <b>")]), "Boom <b>"),
        (Report(results=[], problems=["--base x is no git ref"]), "--base x is no git ref"),
    ],
    ids=["interrupted", "harness error", "never began"],
)
def test_an_unfinished_run_says_so_at_the_top(visit, report, words):
    page = visit(report)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator("header")).to_contain_text(words)
    expect(page.locator("h1")).to_contain_text("could not be completed")


def test_a_script_copied_from_the_page_runs(visit, sample_report, tmp_path):
    page = visit(sample_report)
    bug = page.locator(".cause[open]")
    bug.get_by_text("Copy script").click()
    expect(bug.get_by_role("status")).to_have_text("Copied.")
    copied = page.evaluate("navigator.clipboard.readText()")
    with page.expect_download() as download:
        bug.get_by_text("Download script").click()
    assert Path(download.value.path()).read_text() == copied
    assert not any(found.reproducer in page.content() for found, _ in sample_report.findings())
    (tmp_path / "copied.py").write_text(copied)
    assert outcomes([tmp_path / "copied.py"]) == ["AssertionError"]
