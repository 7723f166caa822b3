"""`lenscheck export`: the tests that it writes are run here, before and after a fix."""

import ast
import runpy
from pathlib import Path

import black
import isort
import pytest

from harness.findings import saved
from harness.findings.exporting import regression_test


def exported(finding, tmp_path):
    """The test function, from a file that TL's formatters would leave alone."""
    source = regression_test(finding)
    assert black.format_str(source, mode=black.Mode(line_length=100)) == source
    assert isort.check_code(source, profile="black", known_first_party=["transformer_lens"])
    assert "harness" not in source
    ast.parse(source, feature_version=(3, 10))
    (tmp_path / "exported.py").write_text(source)
    (test,) = [value for name, value in runpy.run_path(tmp_path / "exported.py").items() if name.startswith("test_")]
    return test


def test_a_crash_in_set_up_becomes_a_comparison_with_hf(check, tmp_path, monkeypatch):
    from transformer_lens.model_bridge import TransformerBridge

    findings = check("GPTNeoXForCausalLM", "builds")["builds"].findings
    (finding,) = [finding for finding in findings if finding.config == {"attention_bias": False}]
    test = exported(finding, tmp_path)
    assert test.__name__ == "test_gptneox_builds_with_attention_bias_false"
    assert "set_up" not in regression_test(finding)
    with pytest.raises(AssertionError):
        test()

    builds = finding.model_copy(
        update={"script": finding.script.replace("attention_bias=False", "attention_bias=True")}
    )
    exported(builds, tmp_path)()
    forward = TransformerBridge.forward
    monkeypatch.setattr(TransformerBridge, "forward", lambda *arguments: 1.01 * forward(*arguments))
    with pytest.raises(AssertionError, match="not close"):
        exported(builds, tmp_path)()


@pytest.fixture
def old_finding():
    return saved.read_case(Path(__file__).parent / "data" / "version_1" / "case.json")


def test_a_case_saved_by_an_earlier_release_passes_once_it_is_fixed(old_finding, tmp_path):
    test = exported(old_finding, tmp_path)
    assert test.__name__ == "test_granite_transform_is_stated_scale_with_logits_scaling"
    test()


def test_a_probe_that_crashed_has_its_two_sides_compared(old_finding, tmp_path):
    script = "import torch\nSCALE = 2.0\ndef doubles(x):\n    return SCALE * x, {} * x\nx = torch.ones(2)\ndoubles(x)\n"
    exported(old_finding.model_copy(update={"script": script.format(2)}), tmp_path)()
    with pytest.raises(AssertionError, match="not close"):
        exported(old_finding.model_copy(update={"script": script.format(3)}), tmp_path)()


def test_an_earlier_scripts_catch_warnings_is_spelt_for_python_3_10(old_finding, tmp_path):
    script = """import torch, warnings
with warnings.catch_warnings(record=True, action='always') as warned:
    for _ in range(2):
        warnings.warn('twice')
assert len(warned) == 2
"""
    finding = old_finding.model_copy(update={"script": script})
    assert "action=" not in regression_test(finding)
    exported(finding, tmp_path)()
