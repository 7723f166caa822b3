"""Real bugs, in the releases that have them."""

import ast
from pathlib import Path

import pytest

from conftest import FIRST_THREE
from tools.releases import release
from tools.run_scripts import outcomes

pytestmark = pytest.mark.slow

GRANITE = "GraniteForCausalLM"
CORE = ["logit_*", "dla_sum", "residual_*", "head_sum", "compat_invariance", "hook_liveness", "hook_neutrality"]
CORE += ["kv_cache", "padding", "gradients", "config_shapes"]


def scale_triggers(result):
    return {name for f in result["findings"] for name in f["config"] if "scal" in name or "multiplier" in name}


def test_the_scale_bug_is_found_in_4_3_0_and_only_where_it_is(lenscheck):
    names = ["granite", "granitemoe", "falcon_h1", "llama", "cohere", "muse_glimmer"]
    old = release("4.3.0")
    done = lenscheck("run", "--no-known", *FIRST_THREE, *(w for name in names for w in ("--arch", name)), source=old)
    assert done.status == 1
    assert f"transformer-lens 4.3.0 ({old / 'transformer_lens'})" in done.text
    for name in ("logit_scale", "dla_sum"):
        result = done.result(GRANITE, name)
        assert result["status"] == "failed"
        assert {tuple(f["config"]) for f in result["findings"]} == {("logits_scaling",)}
        assert scale_triggers(done.result("LlamaForCausalLM", name)) == set()
        assert scale_triggers(done.result("CohereForCausalLM", name)) == set()
    for key in ("LlamaForCausalLM", "CohereForCausalLM"):
        assert done.result(key, "logit_scale")["status"] == "passed"
    assert scale_triggers(done.result("GraniteMoeForCausalLM", "logit_scale")) == {"logits_scaling"}
    assert scale_triggers(done.result("FalconH1ForCausalLM", "logit_scale")) == {"lm_head_multiplier"}
    muse = done.result("MuseGlimmerForConditionalGeneration", "logit_scale")
    assert scale_triggers(muse) == {"text_config.output_multiplier"}

    own = [f for name in ("logit_scale", "dla_sum") for f in done.result(GRANITE, name)["findings"]]
    scripts = [Path(f["reproducer"]) for f in own if f["config"].keys() == {"logits_scaling"}]
    assert set(outcomes(scripts, old)) == {"AssertionError"}
    assert set(outcomes(scripts)) == {"passed"}
    for node in (node for script in scripts for node in ast.walk(ast.parse(script.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", node.names[0].name)
            assert module.partition(".")[0] in ("torch", "transformers", "transformer_lens")


def test_llama_in_4_3_0_fails_only_the_two_core_properties_whose_bugs_it_has(lenscheck):
    options = ["--arch=llama", "--profile=smoke", "--no-known", *(f"--property={name}" for name in CORE)]
    done = lenscheck("run", *options, source=release("4.3.0"))
    at_fault = {f["property"] for result in done.report["results"] for f in result["findings"]}
    assert at_fault == {"compat_invariance", "hook_liveness"}  # A square W_U, and hooks that drop edits.


def test_unmasked_padding_of_strings_is_found_in_4_2_0(lenscheck):
    options = ["--arch", "BertForMaskedLM", "--property", "padding", "--profile", "ci", "--no-known"]
    result = lenscheck("run", *options, source=release("4.2.0")).result("BertForMaskedLM", "padding")
    (finding,) = [f for f in result["findings"] if f["property"] == "padding"]
    assert finding["symptom"] == "strings_ignore_padding: wrong values"
    script = [Path(finding["reproducer"])]
    assert outcomes(script, release("4.2.0")) + outcomes(script, release("4.3.0")) == ["AssertionError", "passed"]


def test_the_gate_calls_it_fixed_going_forward_and_new_going_back(lenscheck):
    def changes(base, head):
        options = ["--arch", "granite", "--property", "dla_sum", "--profile", "smoke"]
        done = lenscheck("gate", "--base", release(base), "--head", release(head), *options)
        assert done.result(GRANITE, "behaviour")["status"] == "failed", "each release has hooks that the other lacks"
        result = done.result(GRANITE, "dla_sum")
        return result["status"] == "failed", {
            f["change"] for f in result["findings"] + result["fixed"] if "logits_scaling" in f["config"]
        }

    assert changes("4.3.0", "4.5.0") == (False, {"fixed"})
    assert changes("4.5.0", "4.3.0") == (True, {"new"})
