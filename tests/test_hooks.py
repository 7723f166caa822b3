"""A finding about a hook names the hook and what it holds, and the report says which hooks were compared."""

from pathlib import Path

import pytest
import torch
from broken_adapters import llama_with
from planted import hooks as planted
from transformer_lens.hook_points import HookPoint

from conftest import ROOT
from harness.api import check_architecture
from harness.checking.hook_values import best_reading
from harness.core.modules import import_file
from harness.core.options import Options
from harness.core.outcomes import NEAR_MISS
from harness.engine.session import Session
from harness.models.specimen import Specimen
from harness.models.tolerance import relative_error
from tools.run_scripts import outcomes

EXAONE = ROOT.parent / "shared" / "cases" / "exaone_moe.py"
needs_exaone = pytest.mark.skipif(not EXAONE.exists(), reason="needs ../shared/cases")


def new(result):
    return [finding for finding in result.findings if finding.is_new()]


@pytest.mark.parametrize(
    ("adapter", "hint"),
    [
        (planted.QueriesAndKeysSwapped, "`blocks.0.attn.hook_q` holds HF's keys, not the queries."),
        (planted.PatternTransposed, "`blocks.0.attn.hook_pattern` holds HF's attention pattern, transposed."),
    ],
)
def test_a_finding_says_what_the_hook_holds_instead(check, adapter, hint):
    assert hint in [finding.hint for finding in new(check("llama", "hook_values", adapter=adapter)["hook_values"])]


def test_hf_parity_names_the_first_wrong_step(check):
    findings = new(check("SmolLM3ForCausalLM", "hf_parity", adapter=planted.RotatesEveryLayer)["hf_parity"])
    assert findings
    assert all("attn.hook_rot_q`" in finding.hint for finding in findings)


@llama_with("mlp")
class HasAnUnknownHook:
    def set_original_component(self, module):
        super().set_original_component(module)
        self.hook_mystery = HookPoint()

    def forward(self, hidden):
        return super().forward(self.hook_mystery(hidden))


def test_a_hook_that_no_rule_knows_is_listed_and_never_passed(tmp_path):
    names = ["hook_values", "hook_edits"]
    report = check_architecture("llama", adapter=HasAnUnknownHook, properties=names, profile="smoke", out=tmp_path)
    values, edits = (report.coverage[0].hooks[name] for name in names)
    assert values.not_compared == {"blocks.N.mlp.hook_mystery": "no rule finds its tensor in HF's pass"}
    assert "blocks.N.mlp.hook_mystery" in edits.not_compared
    gated = ["hook_result", "hook_attn_in", "hook_q_input", "hook_k_input", "hook_v_input"]
    documented = [f"attn.{hook}" for hook in (*gated, "hook_rot_k", "hook_attn_scores", "hook_z")] + ["hook_mlp_in"]
    assert {f"blocks.N.{hook}" for hook in documented} <= set(values.compared) & set(edits.compared)


@pytest.mark.slow
def test_patching_resid_mid_fails_by_script_and_an_edit_in_place_does_not(check):
    result = check("gpt2", "hook_edits", known=False)["hook_edits"]
    (finding,) = [finding for finding in result.findings if finding.where == "blocks.0.hook_resid_mid"]
    assert (finding.config, finding.case.edit) == ({}, "returned")
    in_place = Path(finding.reproducer).with_name("in_place.py")
    in_place.write_text(finding.script.replace("in_place=False", "in_place=True"))
    assert outcomes([Path(finding.reproducer), in_place]) == ["AssertionError", "passed"]


@pytest.mark.slow
@needs_exaone
def test_a_sound_new_adapter_has_only_known_findings(tmp_path):
    sound = import_file(EXAONE, "adapter").Sound
    report = check_architecture("exaone_moe", adapter=sound, profile="smoke", out=tmp_path)
    square = check_architecture("exaone_moe", adapter=sound, properties=["compat_invariance"], out=tmp_path)
    assert (report.exit_status(), square.exit_status()) == (0, 0)
    assert "shared-expert-square-fold" in {finding.known for finding, _ in square.findings()}


@pytest.mark.slow
@needs_exaone
@pytest.mark.parametrize(
    ("mistake", "name", "words"),
    [
        ("GateAndInSwapped", "hook_values", "mlp.hook_pre` holds HF's linear branch"),
        ("QueriesAreKeys", "hook_values", "hook_q` holds HF's keys"),
        ("PostIsPre", "hook_values", "mlp.hook_post` holds HF's input of the activation"),
        ("PreIsUp", "hook_values", "mlp.hook_pre` holds HF's linear branch"),
        ("NoDenseProjections", "hook_surface", "mlp.gate_proj"),
        ("NoRouter", "hook_surface", "mlp.gate"),
        ("NoSharedExpert", "hook_surface", "shared_experts"),
        ("WrongEps", "config_values", "cfg.eps"),
        ("WrongActivation", "config_values", "cfg.act_fn"),
        ("WrongRotary", "config_values", "cfg.rotary_"),
        ("WrongPositions", "config_values", "cfg.positional_embedding_type"),
    ],
)
def test_each_mistake_in_a_new_adapter_is_named(check, mistake, name, words):
    adapter = getattr(import_file(EXAONE, "adapter"), mistake)
    findings = new(check("exaone_moe", name, adapter=adapter)[name])
    assert any(words in f"{finding.where} {finding.hint} {finding.detail}" for finding in findings)


@pytest.mark.parametrize(("factor", "is_near"), [(1.001, True), (2.0, False)])
def test_a_hook_that_nearly_holds_its_tensor_is_judged_in_that_layout(factor, is_near):
    """Otherwise rounding reads as a gross error, and is never put to HF."""
    origin, name = Session(Options()).architectures.origin("Qwen3NextForCausalLM"), "blocks.1.attn.q_norm.hook_in"
    with torch.no_grad():
        specimen = Specimen(origin, origin.space(0).case({}))
        for value in (specimen.hooked[name], specimen.hooked[name].transpose(1, 2)):
            hooked = {name: value * factor}
            reading, holds = best_reading(specimen, hooked, name)
            error = relative_error(*reading.probe(hooked, specimen.hf_tensors, **reading.arguments))
            assert (holds, error < NEAR_MISS) == (False, is_near)
