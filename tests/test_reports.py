import ast
import html.parser
import re
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
from broken_adapters import HOSTILE, HostileMessage
from made_up import LLAMA, crash, dead_hook, finding, report_of
from markdown_it import MarkdownIt

from harness.api import assert_consistent, check_architecture
from harness.checking.sources import source_of
from harness.cli import main
from harness.cli.export import regression_test
from harness.cli.progress import Ticker
from harness.core.bugs import KnownBug
from harness.core.files import read_model
from harness.core.outcomes import Kind
from harness.core.results import Coverage, Environment, HookCoverage, Report, Result
from harness.engine.merging import merged_reports
from harness.findings.ledger import PACKAGED, read_ledger
from harness.findings.saved import read_case
from harness.findings.scripts import presentable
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
    ((found, _),) = hostile.findings()
    for source in (found.script, regression_test(found)):
        assert HOSTILE in [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]


def test_assert_consistent_raises_with_the_summary(sample_report):
    with pytest.raises(AssertionError, match="logits_scaling="):
        assert_consistent(sample_report)


def test_live_lines_tell_apart_bugs_and_do_not_repeat_one(capsys):
    with Ticker(1) as ticker:
        ticker.found([dead_hook(hook) for hook in ("blocks.0.hook_q", "blocks.0.hook_k", "encoder_blocks.0.hook_k")])
    first, second = capsys.readouterr().err.splitlines()
    assert "blocks.N.hook_q" in first
    assert "blocks.N.hook_k" in second


def known_everywhere(count):
    """A clean report with more of everything than a summary can hold."""
    keys, bugs = [f"Model{n}ForCausalLM" for n in range(count)], []
    for n in range(count):
        words = {"title": f"Title {n} " + "long " * 40, "cause": f"Cause {n}.", "condition": f"flag{n} == true"}
        bugs.append(KnownBug(id=f"bug{n}", kind="crash", architectures=["*"], properties=["builds"], **words))
    report = report_of(*(crash(architecture=key, known=f"bug{n}") for n, key in enumerate(keys)), known_bugs=bugs)
    hooks = {"hook_values": HookCoverage(compared=["hook_q"], not_compared={"hook_odd": "no rule knows it"})}
    for key in keys:
        aside = {Kind.REFUSED: 3, Kind.EXCUSED: 2, Kind.DISMISSED: 1, Kind.REJECTED: 4}
        report.results += [
            Result(architecture=key, property="loss", status="passed", examples=9, set_aside_cases=aside),
            Result(architecture=key, property="strings", status="not_applicable", reason=f"{key} has no tokenizer"),
        ]
        report.coverage.append(Coverage(architecture=key, undrawn_fields=["odd"], hooks=hooks))
    return report


def test_a_clean_summary_is_short_and_says_how_to_see_more():
    report = known_everywhere(150)
    lines = terminal.summary(report).splitlines()
    assert len(lines) <= 23, "with the two lines of the header, it fits in 25"
    assert max(map(len, lines)) <= 120
    assert lines[-1] == "Nothing new."
    assert "--verbose" in lines[-3]
    everything = terminal.summary(report, verbose=True)
    assert all(f"Cause {n}." in everything and f"Model{n}ForCausalLM: loss (3" in everything for n in range(150))


FORMATS = [partial(terminal.summary, verbose=True), markdown.render, junit.render, render_html]


@pytest.mark.parametrize("render", [terminal.summary, *FORMATS])
def test_a_pass_says_how_many_cases_were_set_aside(render):
    assert "3 refused, 2 excused, 1 dismissed, 4 rejected" in render(known_everywhere(1))


@pytest.mark.parametrize("render", FORMATS)
def test_a_known_bug_shows_its_title_cause_and_condition(render):
    text = render(known_everywhere(1))
    assert [words for words in ("Title 0", "Cause 0.", "flag0 == true") if words not in text] == []


@pytest.mark.parametrize("render", FORMATS)
def test_hooks_that_were_not_compared_are_named_with_the_reason(render):
    text = render(known_everywhere(1))
    assert "hook_odd" in text
    assert "no rule knows it" in text


@pytest.mark.parametrize("render", FORMATS)
def test_many_dead_hooks_are_one_cause_in_plain_words(render):
    hooks = [dead_hook(f"blocks.0.ln{n}.hook_scale", script="the_script()") for n in (1, 2)]
    text = render(report_of(*hooks, dead_hook("ln_final.hook_scale", architecture=LLAMA, script="the_script()")))
    assert "1 new cause (3 findings)." in text
    assert "is silently dropped" in text
    assert text.count("the_script()") <= 1
    assert "wrong values" not in text
    assert "relative error" not in text


def test_a_long_markdown_report_fits_a_pr_comment():
    report = known_everywhere(150)
    report.results += report_of(*(finding(config={f"field{n}": 1}, script="x = 1\n" * 500) for n in range(99))).results
    text = markdown.render(report)
    assert len(text) < 65_536
    assert "more new causes" in text
    assert "more known bugs" in text


def test_a_script_reads_like_a_bug_report(sample_report):
    found = next(found for found, _ in sample_report.findings() if found.is_new())
    script = Path(found.reproducer).read_text()
    comment = " ".join(line.lstrip("# ") for line in script.partition("\n\n")[0].splitlines())
    version = sample_report.environment.versions["transformer-lens"]
    for words in (found.claim, f"transformer-lens {version}", "logits_scaling=", str(found.expected[0])):
        assert words in comment
    assert "\n\n\ndef new_hf():" in script
    assert max(map(len, script.splitlines())) <= 120
    assert script == found.script == read_case(Path(found.saved_case)).script


def test_no_message_can_break_out_of_a_scripts_comment():
    found = crash(architecture="coding=nonsense", detail="a\rraise SystemExit\x00\nraise SystemExit", script="x = 1\n")
    assert ast.unparse(ast.parse(presentable(found, Environment()).encode())) == "x = 1"


def test_a_probe_keeps_its_comments_and_loses_its_annotations():
    def probe(größe: "dict[str, int]", hook: None = None) -> tuple[int, int]:
        total: int = größe["a: b"]  # Why it is so.
        return total, len(hook)  # type: ignore[arg-type]

    assert source_of(probe)[0].splitlines() == [
        "def probe(größe, hook = None):",
        '    total = größe["a: b"]  # Why it is so.',
        "    return total, len(hook)",
    ]


def test_explain_needs_no_torch(run):
    entry = next(entry for entry in read_ledger(PACKAGED).finding if entry.when and entry.unless)
    done = run("-X", "importtime", "-m", "harness", "explain", entry.id)
    text = " ".join(done.text.split())
    assert done.status == 0
    assert all(" ".join(words.split()) in text for words in (entry.title, entry.cause, *entry.when, *entry.unless))
    assert not re.search(r"\| +torch$", done.text, re.MULTILINE)


@pytest.mark.parametrize("name", ["gpt2", "GPT-2", "GPT2LMHeadModel", "--arch=gpt2*"])
def test_explain_lists_the_bugs_that_touch_an_architecture(capsys, name):
    assert main(["explain", name]) == 0
    shown = set(re.findall(r"^  id +(.+)", capsys.readouterr().out, re.MULTILINE))
    assert {"unscaled-attention-scaled", "ln1-hooks-bypassed"} <= shown
    assert "t5-output-scale" not in shown


def test_explain_suggests_a_name_for_a_typo(capsys):
    assert main(["explain", "t5-output-scal"]) == 2
    assert "nearest: t5-output-scale" in capsys.readouterr().err


def test_run_writes_every_format(lenscheck, tmp_path):
    files = {"--html": "a.html", "--markdown": "a.md", "--junit": "a.xml"}
    options = ["--arch=gpt2", "--property=builds", "--profile=smoke", "-n1"]
    assert lenscheck("run", *options, *(f"{flag}={name}" for flag, name in files.items())).status == 0
    assert all("Nothing new." in (tmp_path / name).read_text() for name in files.values())


@pytest.mark.parametrize("command", ["run", "fuzz"])
@pytest.mark.parametrize("options", [["--known=keep"], ["--junit=keep"], ["--markdown=."]])
def test_a_refused_output_loses_nothing(tmp_path, monkeypatch, command, options):
    monkeypatch.chdir(tmp_path)
    Path("keep").write_text("version = 1\n")
    assert main([command, "--html=keep", *options]) == 2
    assert Path("keep").read_text() == "version = 1\n"


@pytest.mark.parametrize("render", FORMATS)
def test_a_report_from_0_2_gets_causes(render):
    report = merged_reports([read_model(STORED / "report.json", Report, "JSON report")])
    assert report.findings()[0][0].cause == report.causes[0].id
    assert report.causes[0].id in render(report)


def test_files_stored_at_version_1_open_whole():
    """These files are never regenerated: a later format must still read them."""
    report = read_model(STORED / "report.json", Report, "JSON report")
    found = read_case(STORED / "case.json")
    assert (report.exit_status(), report.findings()[0][0].case) == (1, found.case)
    assert read_ledger(STORED / "known.toml").entry_for(found.case, found) == found.name()
