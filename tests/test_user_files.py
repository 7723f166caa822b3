"""Nothing of the user's is lost or changed."""

import importlib.util
import os
import re

import pytest

from harness.api import check_architecture, claim
from harness.cli import main
from harness.core.errors import UsageError
from harness.findings.ledger import PACKAGED, read_ledger
from tools.run_scripts import outcomes


@pytest.fixture
def saved_case(sample_report):
    return next(finding for finding, _ in sample_report.findings() if finding.is_new()).saved_case


@pytest.mark.parametrize(
    "text",
    [
        b"version = 1",
        b"# Ours.\nversion = 1  # no newline",
        b"\xef\xbb\xbf" + PACKAGED.read_bytes().replace(b"\n", b"\r\n").rstrip(),
    ],
    ids=["bare", "comment", "windows"],
)
def test_accept_only_appends(tmp_path, saved_case, text):
    ledger = tmp_path / "known.toml"
    ledger.write_bytes(text)
    ledger.chmod(0o640)
    assert main(["accept", saved_case, "--known", str(ledger), "--cause", "two\nlines"]) == 0
    after = ledger.read_bytes()
    assert (after[: len(text)], ledger.stat().st_mode & 0o777) == (text, 0o640)
    assert after.count(b"\r\n") == (after.count(b"\n") if b"\r\n" in text else 0)
    assert read_ledger(ledger).finding[-1].cause == "two\nlines"


def test_accept_leaves_alone_a_ledger_that_it_cannot_extend(tmp_path, saved_case):
    (tmp_path / "known.toml").write_text("version = 1\nfinding = []\n")
    assert main(["accept", saved_case, "--known", str(tmp_path / "known.toml"), "--cause", "x"]) == 2
    assert (tmp_path / "known.toml").read_text() == "version = 1\nfinding = []\n"


def test_bad_usage_leaves_the_last_report(tmp_path):
    (tmp_path / "keep.json").write_text("the last report")
    assert main(["run", "--arch", "gtpj", "-n", "1", "--json", str(tmp_path / "keep.json")]) == 2
    assert (tmp_path / "keep.json").read_text() == "the last report"


@pytest.mark.parametrize(
    "command",
    [
        "report X --html X",
        "report X --json ./X",
        "report X --markdown link",
        "run --known X --json X",
        "gate --known X --html X",
    ],
)
def test_no_output_replaces_an_input(tmp_path, monkeypatch, capsys, sample_report, command):
    monkeypatch.chdir(tmp_path)
    content = sample_report.model_dump_json() if command.startswith("report") else "version = 1\n"
    (tmp_path / "X").write_text(content)
    (tmp_path / "link").symlink_to("X")
    assert main(command.split()) == 2
    assert "is an input of this command" in capsys.readouterr().err
    assert (tmp_path / "X").read_text() == content


def test_a_gate_that_cannot_run_replaces_its_last_green_comment(tmp_path):
    (tmp_path / "comment.md").write_text("Nothing new.")
    assert main(["gate", "--base", "absent", "--head", "absent", "--markdown", str(tmp_path / "comment.md")]) == 2
    assert "could not be completed" in (tmp_path / "comment.md").read_text()


def always_false(bridge):
    """It fails, so that there is a script."""
    return 0.0, 1.0


@pytest.mark.skipif(importlib.util.find_spec("torchvision") is not None, reason="TL has nothing to install")
def test_neither_a_run_nor_its_script_installs_anything(tmp_path, monkeypatch, check):
    """TL tries `uv` first, so a stand-in for it on the path shows any attempt."""
    (tmp_path / "uv").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path / "attempts"}\nexit 1\n')
    (tmp_path / "uv").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    @claim(modes=["raw"], needs=[])
    def test_booted(specimen, check):
        check(always_false) if specimen.case.loader == "boot" else check.passed()

    (finding,) = check("llava", "booted", extra_properties=[test_booted])["booted"].findings
    assert outcomes([finding.reproducer]) == ["AssertionError"]
    assert not (tmp_path / "attempts").exists()

    unguarded = tmp_path / "unguarded.py"
    unguarded.write_text(re.sub(r".pip. in args", "False", finding.script))
    assert outcomes([unguarded]) == ["AssertionError"]
    assert "install torchvision" in (tmp_path / "attempts").read_text(), "without the guard TL does try"


@pytest.mark.parametrize("through", ["plugin", "api"])
def test_a_property_cannot_take_a_built_in_name(tmp_path, capsys, through):
    def test_hf_parity(specimen, check):
        check.passed()

    if through == "api":
        with pytest.raises(UsageError, match="defines the property hf_parity"):
            check_architecture("llama", extra_properties=[claim()(test_hf_parity)], out=tmp_path)
    else:
        source = "from harness.api import claim\n@claim()\ndef test_hf_parity(specimen, check): check.passed()\n"
        (tmp_path / "plugin.py").write_text(source)
        assert main(["list", "--plugin", str(tmp_path / "plugin.py")]) == 2
        assert "defines the property hf_parity" in capsys.readouterr().err
