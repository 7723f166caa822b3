"""Prompts on a checkpoint, half precision, and copies of real Hub code."""

from pathlib import Path

import broken_adapters as broken
import pytest
import torch

from conftest import REMOTE_CODE, REMOTE_FAMILIES
from harness.api import claim
from harness.core.errors import UsageError
from harness.core.options import Options
from harness.engine.recorder import Recorder
from harness.engine.session import Session
from harness.models.building import tiny_tokenizer
from harness.reports import html, junit, markdown, terminal
from harness.space.rows import Choice

GRANITE = "GraniteForCausalLM"


def report_of(folder, adapter=None, **options):
    options = Options(out=str(folder / "out"), profile="smoke", **options)
    session, recorder = Session(options, adapter=adapter), Recorder(options)
    recorder.begin(session.survey())
    for so_far in session.check(*session.architectures.selected):
        recorder.add(so_far)
    return recorder.report()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my-granite")
    origin = Session(Options()).architectures.origin(GRANITE)
    origin.build(origin.space(0).case({"logits_scaling": Choice(1)})).to(torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def test_every_report_names_the_checkpoint_and_says_what_holds(checkpoint, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_bytes("hgfedcba\r\n\r\ncafe<b>\r\n".encode("utf-8-sig"))
    chosen = {"property": ("hf_parity", "hook_edits"), "prompt": ("abcdefgh",), "prompt_file": str(prompts)}
    report = report_of(tmp_path, checkpoint=checkpoint, **chosen)
    assert report.exit_status() == 0
    assert report.checkpoint.prompts == ["abcdefgh", "hgfedcba", "cafe<b>"]
    parity = next(result for result in report.results if result.property == "hf_parity")
    assert {case.prompt for case, verdict in parity.planned if verdict.compared} >= set(report.checkpoint.prompts)
    for text in (terminal.summary(report), markdown.render(report), html.render(report), junit.render(report)):
        assert Path(checkpoint).name in text
        assert "were upcast to float32" in text
    sound, bugs = terminal.summary(report).split("These agree with HF")[1].split("These bugs touch this model")
    assert "hf_parity" in sound
    assert "hook_edits" not in sound
    assert "hook_resid_mid" in bugs


def test_a_wrong_adapter_fails_on_a_prompt(checkpoint, tmp_path):
    chosen = {"arch": (GRANITE,), "property": ("dla_sum",), "prompt": ("abcdefgh",)}
    assert report_of(tmp_path, broken.SameWrongFactor, checkpoint=checkpoint, **chosen).exit_status() == 1


def test_a_checkpoint_uses_several_threads_though_the_parent_has_used_them(checkpoint):
    def threads_after_much_work():
        return float(torch.ones(2**22).exp().isfinite().all()) * torch.get_num_threads(), 2.0

    @claim(modes=["raw"], needs=[])
    def test_threads(specimen, check):
        check(threads_after_much_work)

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        threads_after_much_work()
        session = Session(Options(checkpoint=checkpoint, case_timeout=1), extra_claims=[test_threads])
        *_, report = session.check(GRANITE, ["threads"])
    finally:
        torch.set_num_threads(before)
    assert report.results[0].status == "passed"


def test_a_prompt_past_the_limit_is_refused(checkpoint, tmp_path):
    with pytest.raises(UsageError, match="has 301 tokens; give one of 1 to 124"):
        report_of(tmp_path, checkpoint=checkpoint, prompt=("abc" * 100,))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_has_no_false_alarm_and_still_sees_a_fault(tmp_path, dtype):
    sound = report_of(tmp_path, arch=("qwen2",), dtype=dtype)
    assert sound.exit_status() == 0, terminal.summary(sound)
    parity = next(result for result in sound.results if result.property == "hf_parity")
    assert {case.dtype for case, _ in parity.planned} == {dtype}
    wrong = report_of(tmp_path, broken.SameWrongFactor, arch=(GRANITE,), property=("logit_scale",), dtype=dtype)
    assert wrong.exit_status() == 1


@pytest.mark.parametrize("key", REMOTE_FAMILIES)
def test_real_hub_code_is_checked_on_real_models(check, key):
    if not (REMOTE_CODE / key).is_dir():
        pytest.skip("set LENSCHECK_REMOTE_CODE to a folder that holds a copy of this code")
    results = check(key, "hf_parity", "logit_scale", "dla_sum", remote_code=str(REMOTE_CODE / key))
    assert {result.status for result in results.values()} <= {"passed", "known", "not_applicable"}
    compared = [name for name, result in results.items() if result.examples]
    assert "hf_parity" in compared
    assert key != "MiniCPMForCausalLM" or len(compared) == 3


def test_code_that_needs_a_package_names_it(check):
    key = "BaiChuanForCausalLM"
    if not (REMOTE_CODE / key).is_dir():
        pytest.skip("set LENSCHECK_REMOTE_CODE to a folder that holds a copy of this code")
    result = check(key, "builds", remote_code=str(REMOTE_CODE / key))["builds"]
    assert (result.status, "xformers" in result.reason) == ("unavailable", True)
