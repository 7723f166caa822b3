"""The commands and the pytest plugin, run as a user runs them."""

import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import BROKEN, ROOT, environment
from harness.cli import main
from harness.core.errors import UsageError
from harness.core.options import Options
from harness.engine.session import Session

SOME = ["--arch=gpt2", "--arch=granite", "--arch=mamba", "--property=hf_parity", "--property=dla_sum"]
SMALL_RUN = [*SOME, "--profile=smoke", "--seed=4", "--no-known"]
PYTEST = ["-m", "pytest", ROOT / "properties", "-p", "no:cacheprovider", "--json=report.json"]


@pytest.mark.slow
def test_every_way_of_running_gives_the_same_results(lenscheck, run, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (tmp_path / "conftest.py").write_text("raise SystemExit('must not be read')\n")
    alone = lenscheck("run", *SMALL_RUN, "-n", "1")
    assert alone.status == 1
    assert {path.name for path in tmp_path.iterdir()} == {
        "pytest.ini",
        "conftest.py",
        "report.json",
        ".lenscheck",
    }
    assert alone.result("GPT2LMHeadModel", "hf_parity")["findings"][0]["config"] == {"scale_attn_weights": False}

    under_xdist = run(*PYTEST, *SMALL_RUN, "-n", "2", "--junitxml=junit.xml")
    assert (under_xdist.status, under_xdist.report["results"]) == (1, alone.report["results"])
    assert (tmp_path / "junit.xml").read_text().count("<testcase ") == 6

    for index in (1, 2):
        shard = lenscheck("run", *SMALL_RUN, "--shard", f"{index}/2", "-n", "1")
        (tmp_path / f"shard{index}.json").write_text(json.dumps(shard.report))
    merged = lenscheck("report", "shard1.json", "shard2.json", "--json", "report.json")
    assert (merged.status, merged.report["results"]) == (1, alone.report["results"])
    incomplete = lenscheck("report", "shard1.json")
    assert incomplete.status == 2
    assert "shard 2/2 (profile smoke, seed 4) is missing" in incomplete.text

    elsewhere = tmp_path / "other-host"
    elsewhere.mkdir()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(command, cwd=elsewhere, env=environment(), stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            remote = run(*PYTEST, *SMALL_RUN, "--dist=load", f"--tx=socket={address}", f"--rsyncdir={ROOT}")
        finally:
            server.kill()
    assert remote.report["results"] == alone.report["results"]
    assert list(elsewhere.rglob(".lenscheck")) == [], "findings are saved by the controller"


@pytest.mark.slow
def test_pytest_selects_with_k_and_its_controller_imports_no_torch(run, tmp_path):
    spy = "import sys\ndef pytest_terminal_summary(): print('controller has torch:', 'torch' in sys.modules)\n"
    (tmp_path / "spy.py").write_text(spy)
    done = run(
        *PYTEST,
        "-k",
        "test_logit_scale and Cohere2",
        "--profile=smoke",
        "-n",
        "1",
        "-p",
        "spy",
        source=tmp_path,
    )
    assert done.status == 0
    assert [(r["architecture"], r["property"]) for r in done.report["results"]] == [
        ("Cohere2ForCausalLM", "logit_scale")
    ]
    assert "controller has torch: False" in done.text


def test_help_imports_no_torch(run):
    done = run("-X", "importtime", "-m", "harness", "run", "--help")
    assert "--profile" in done.text
    assert not re.search(r"\| +torch$", done.text, re.MULTILINE)


@pytest.mark.slow
def test_an_unknown_architecture_exits_2(lenscheck, run):
    for done in (lenscheck("run", "--arch", "granit", "-n", "1"), run(*PYTEST, "--arch=granit", "-n", "1")):
        assert done.status == 2
        assert done.text.count("nearest: GraniteForCausalLM") >= 1
    assert lenscheck("list", "--arch", "granit").status == 2


@pytest.mark.slow
def test_a_run_that_checked_nothing_never_exits_0(lenscheck, run):
    options = ["--arch=minicpmf*", "--profile=smoke"]
    for done in (lenscheck("run", *options, "-n", "1"), run(*PYTEST, *options)):
        result = done.result("MiniCPMForCausalLM", "logit_scale")
        assert (done.status, result["status"], result["examples"]) == (2, "unavailable", 0)
        assert "no real model" in result["reason"]
        assert "the adapter-only half held" in result["reason"]


def test_list_shows_drawn_and_held_fields(capsys):
    assert main(["list", "--arch", "granite"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"logits_scaling +1.0 \| 1.3 to 4.0 \| 0.25 to 0.8", text)
    assert re.search(r"initializer_range +only sets initial weights", text)


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        ("absent.py:Adapter", "does not exist"),
        ("typo.py:Adapter", "does not import: NameError"),
        (f"{BROKEN}:Absent", "has no adapter class Absent"),
        (str(BROKEN), "expected FILE.py:Class"),
    ],
)
def test_a_bad_adapter_is_a_usage_error(tmp_path, monkeypatch, adapter, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.py").write_text("undefined_name\n")
    with pytest.raises(UsageError, match=message):
        Session(Options(arch=("llama",), adapter=adapter))


@pytest.mark.parametrize("content", [b'{"version": 1, "fin', b"[]", b"\xff\xfe", b'{"version": 7}'])
def test_a_corrupt_saved_case_exits_2(tmp_path, capsys, content):
    (tmp_path / "case.json").write_bytes(content)
    assert main(["replay", str(tmp_path / "case.json")]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.slow
def test_the_worked_example_in_the_docs(lenscheck, run, tmp_path):
    """Its commands are run as written, except that the search is given less time and one property."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs" / "new-adapter.md").read_text().replace("\\\n", "")
    fuzz, replay, rerun = (shlex.split(line)[1:] for line in re.findall(r"^lenscheck .*hyperclovax.*", page, re.M))

    found = lenscheck(*fuzz, "--time", "5", "--seed", "1", "--profile", "smoke", "--property", "logit_scale")
    finding = found.result("HyperCLOVAXForCausalLM", "logit_scale")["findings"][0]
    assert (found.status, list(finding["config"])) == (1, ["logits_scaling"])
    assert "never moved:" in found.text
    again = lenscheck(*fuzz, "--time", "0.01", "--property", "logit_scale", "-n", "1")
    assert again.status == 1
    assert re.search(r"saved failures: (\d+) of \1 still fail", again.text)

    assert lenscheck("export", finding["saved_case"], "-o", "test_scale.py").status == 0
    assert "harness" not in (tmp_path / "test_scale.py").read_text()
    assert "1 failed" in run("-m", "pytest", "test_scale.py", "-p", "no:cacheprovider").text

    replay[1] = finding["saved_case"]
    still = lenscheck(*[word.replace(":Mended", ":Draft") for word in replay])
    assert (still.status, "still failing" in still.text) == (1, True)
    fixed = lenscheck(*replay)
    assert (fixed.status, "fixed:" in fixed.text) == (0, True)
    assert lenscheck(*rerun).status == 0


def test_a_users_own_property_and_recipe(check):
    from harness.api import add_recipe, claim, draw

    add_recipe("biogpt", layer_norm_eps=draw(1e-12, 0.75))

    def epsilon_is_small(hf):
        """The epsilon is small."""
        return float(hf.config.layer_norm_eps < 0.5), 1.0

    @claim(modes=["raw"], needs=[])
    def test_small_epsilon(specimen, check):
        check(epsilon_is_small)

    from broken_adapters import Llama

    result = check("BioGptForCausalLM", "small_epsilon", adapter=Llama, extra_properties=[test_small_epsilon])
    assert [finding.config for finding in result["small_epsilon"].findings] == [{"layer_norm_eps": 0.75}]


def test_entry_point_adapters_are_picked_up(lenscheck, tmp_path):
    info = tmp_path / "extra-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
    target = "transformer_lens.model_bridge.supported_architectures:MistralArchitectureAdapter"
    (info / "entry_points.txt").write_text(f"[transformer_lens.architectures]\nMinistralForCausalLM = {target}\n")
    done = lenscheck("run", "--arch=ministral", "--property=hf_parity", "--profile=smoke", "-n", "1", source=tmp_path)
    assert done.result("MinistralForCausalLM", "hf_parity")["examples"] == 4
    assert "MinistralForCausalLM: boot_transformers cannot find an adapter" in done.text


@pytest.mark.slow
def test_the_wheel_claims_one_name_and_works_from_another_folder(run, tmp_path):
    install = ["-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", "site", ROOT]
    assert run(*install).status == 0
    assert {path.name for path in (tmp_path / "site").iterdir()} == {
        "bin",
        "harness",
        "lenscheck-0.3.0.dist-info",
    }
    command = [
        Path("site/bin/lenscheck"),
        "run",
        "--arch=granite",
        "--profile=smoke",
        "--json=report.json",
        "-n",
        "1",
    ]
    done = run(*command, PYTHONPATH=str(tmp_path / "site"))
    assert (done.status, len(done.report["results"])) == (0, 32)
