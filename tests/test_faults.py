import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import broken_adapters as broken
import psutil
import pytest

from conftest import BROKEN, ROOT, environment
from harness.cli import main
from harness.core.errors import UsageError
from harness.core.files import write_text
from harness.core.options import Options
from harness.core.results import ArchitectureReport, Coverage
from harness.engine.recorder import Recorder
from harness.engine.session import Session
from harness.findings.ledger import PACKAGED, read_ledger


@pytest.mark.parametrize(
    ("adapter", "how"),
    [
        (broken.Hangs, "hung"),
        (broken.Exits, "exited with status 0"),
        (broken.Segfaults, "died of SIGSEGV"),
        (broken.EatsMemory, "ran out of memory"),
    ],
)
def test_a_dying_adapter_is_a_finding_and_the_search_goes_on(adapter, how):
    timeout = 2.0 if adapter is broken.Hangs else 30.0
    options = Options(arch=("llama",), property=("builds",), profile="smoke", case_timeout=timeout, no_known=True)
    *_, outcome = Session(options, adapter=adapter).check("LlamaForCausalLM")
    (result,) = outcome.results
    assert [(f.symptom, f.config) for f in result.findings if f.fatal] == [(f"survives: {how}", {"mlp_bias": True})]
    assert result.status == "failed"
    assert result.examples >= 3


def test_other_architectures_are_checked_after_a_crash(lenscheck, tmp_path):
    (tmp_path / "crash.py").write_text(
        "import os\nfrom transformer_lens.model_bridge import supported_architectures as shipped\n"
        "shipped.ArceeArchitectureAdapter.prepare_model = lambda *_: os._exit(3)\n"
    )
    options = ["--property", "builds", "--profile", "smoke", "-n", "1", "--plugin", "crash.py"]
    done = lenscheck("run", "--arch", "arcee", "--arch", "gptj", *options)
    assert done.status == 1
    assert done.result("ArceeForCausalLM", "builds")["findings"][0]["symptom"] == "survives: exited with status 3"
    assert done.result("GPTJForCausalLM", "builds")["examples"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "interrupt"),
    [
        (["harness", "run"], signal.SIGINT),
        (["harness", "fuzz", "--time", "600", "--seed", "1"], signal.SIGTERM),
        (["pytest", str(ROOT / "properties"), "-n", "1", "-p", "no:cacheprovider"], signal.SIGTERM),
    ],
)
def test_an_interrupt_keeps_the_findings_and_leaves_no_process(tmp_path, command, interrupt):
    options = [
        "--arch=granite",
        f"--adapter={BROKEN}:SameWrongFactor",
        "--property=logit_scale",
        "--property=hook_edits",  # It keeps the run going long after the finding.
        "--profile=deep",
        "--json=report.json",
    ]
    process = psutil.Popen(
        [sys.executable, "-m", *command, *options],
        cwd=tmp_path,
        env=environment(),
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background job ignores it.
    )
    deadline = time.monotonic() + 180
    while not list(tmp_path.glob(".lenscheck/findings/*.json")):
        assert time.monotonic() < deadline and process.poll() is None
        time.sleep(0.1)
    time.sleep(0.5)
    family = process.children(recursive=True)
    process.send_signal(interrupt)
    assert process.wait(60) == 2
    _, alive = psutil.wait_procs(family, timeout=5)
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["partial"]
    assert any(result["status"] == "failed" and result["findings"] for result in report["results"])


def test_a_full_disk_is_a_clear_error_and_leaves_the_ledger_whole(tmp_path, run, sample_report):
    ledger = tmp_path / "known.toml"
    ledger.write_bytes(PACKAGED.read_bytes())
    limited = "import resource, sys; from harness.cli import main; resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9));"
    case = sample_report.findings()[-1][0].saved_case
    done = run("-B", "-c", f"{limited} sys.exit(main())", "accept", case, "--known", ledger, "--cause", "x")
    assert done.status == 2
    assert f"cannot write {ledger}" in done.text
    assert ledger.read_bytes() == PACKAGED.read_bytes()
    with pytest.raises(UsageError, match="No space left"):
        write_text(Path("/dev/full"), "text")


def test_an_unwritable_folder_is_a_clear_error_and_loses_no_finding(tmp_path, capsys, sample_report):
    (tmp_path / "file").touch()
    assert main(["run", "--json", str(tmp_path / "file" / "report.json")]) == 2
    assert "cannot write" in capsys.readouterr().err
    recorder = Recorder(Options(out=str(tmp_path / "file")))
    results = sample_report.model_copy(deep=True).results
    recorder.add(ArchitectureReport(results=results, coverage=Coverage(architecture="GraniteForCausalLM")))
    report = recorder.report()
    assert (report.exit_status(), len(report.findings())) == (2, len(sample_report.findings()))


def test_writers_in_one_folder_never_leave_a_mixed_file(tmp_path):
    texts = [letter * 200_000 for letter in "abcd"]

    def write_and_read(text):
        write_text(tmp_path / "shared.json", text)
        return (tmp_path / "shared.json").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, texts * 20)) <= set(texts)
    assert [path.name for path in tmp_path.iterdir()] == ["shared.json"]


def test_two_accepts_at_once_both_land(tmp_path, sample_report):
    saved = json.loads(Path(sample_report.findings()[-1][0].saved_case).read_text())
    processes = []
    for name in "AB":
        saved["finding"]["architecture"] = saved["finding"]["case"]["architecture"] = name
        (tmp_path / f"{name}.json").write_text(json.dumps(saved))
        command = [
            sys.executable,
            "-m",
            "harness",
            "accept",
            f"{name}.json",
            "--known",
            "known.toml",
            "--cause",
            "x",
        ]
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=environment()))
    assert [process.wait() for process in processes] == [0, 0]
    assert {entry.architectures[0] for entry in read_ledger(tmp_path / "known.toml").finding[-2:]} == {
        "A",
        "B",
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda finding: None, "if you trust that, add it to the command"),
        (
            lambda finding: finding["case"]["config"].update(_attn_implementation="someone/kernel"),
            "load code",
        ),
        (lambda finding: finding["case"].update(batch=10**9), "case.batch"),
        (lambda finding: finding.pop("case"), "not a valid saved case"),
    ],
)
def test_a_saved_case_is_data(tmp_path, capsys, sample_report, change, message):
    saved = json.loads(Path(sample_report.findings()[-1][0].saved_case).read_text())
    change(saved["finding"])
    (tmp_path / "case.json").write_text(json.dumps(saved))
    assert main(["replay", str(tmp_path / "case.json")]) == 2
    assert message in capsys.readouterr().err
