"""Every property catches at least two planted faults, and shrinks each to its trigger."""

import re
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import broken_adapters as broken
import pytest

from conftest import triggers_of
from harness.checking.claims import load_claims
from harness.core.options import Options
from harness.engine.session import Session
from tools.run_scripts import outcomes

LLAMA, GRANITE, COHERE = "LlamaForCausalLM", "GraniteForCausalLM", "CohereForCausalLM"

# property, architecture, adapter, the config fields and settings that the shrunk case must move
PLANTED = [
    ("logit_scale", GRANITE, broken.ScaleOnlyInTransform, "logits_scaling"),
    ("logit_scale", GRANITE, broken.SameWrongFactor, "logits_scaling"),
    ("logit_scale", COHERE, broken.ScaleAgainAfterFolding, "logit_scale"),
    (
        "logit_scale",
        "MuseGlimmerForConditionalGeneration",
        broken.CapsBeforeScaling,
        "text_config.output_multiplier",
    ),
    ("dla_sum", GRANITE, broken.ScaleOnlyInTransform, "logits_scaling"),
    ("dla_sum", GRANITE, broken.SameWrongFactor, "logits_scaling"),
    ("dla_sum", COHERE, broken.ScaleAgainAfterFolding, "logit_scale"),
    ("dla_sum", GRANITE, broken.ScaledDirections, "logits_scaling"),
    ("dla_sum", LLAMA, broken.HeadsInReverse, ""),
    ("residual_directions", GRANITE, broken.ScaledDirections, "logits_scaling"),
    ("residual_directions", COHERE, broken.FoldsScaleIntoRawWeights, "logit_scale"),
    ("builds", LLAMA, broken.CrashesOnGroupedHeads, "num_key_value_heads"),
    ("builds", LLAMA, broken.CrashesWhenProcessingBiases, "mlp_bias"),
    ("builds", LLAMA, broken.MistypedImport, "mlp_bias"),
    ("hf_parity", LLAMA, broken.FixedEpsilon, "rms_norm_eps"),
    ("hf_parity", LLAMA, broken.ForcesActivationWhenBooting, "hidden_act loader"),
    ("hf_parity", LLAMA, broken.ReturnsNan, ""),
    ("compat_invariance", LLAMA, broken.TransposesSquareWeights, "intermediate_size"),
    ("compat_invariance", LLAMA, broken.DropsMlpBias, "mlp_bias"),
    ("residual_sum", GRANITE, broken.EmbeddingWithoutMultiplier, "embedding_multiplier"),
    ("residual_sum", GRANITE, broken.BlocksWithoutMultiplier, "residual_multiplier"),
    ("head_sum", LLAMA, broken.HeadsInReverse, ""),
    ("head_sum", LLAMA, broken.HeadResultsDoubled, ""),
    ("logit_lens", GRANITE, broken.SameWrongFactor, "logits_scaling"),
    ("logit_lens", LLAMA, broken.ResidPostIsPre, ""),
    ("hook_liveness", LLAMA, broken.MlpInputEditsDropped, ""),
    ("hook_liveness", LLAMA, broken.InPlaceEditsDropped, "edit"),
    ("hook_neutrality", LLAMA, broken.OtherPathWhenHooked, ""),
    ("hook_neutrality", LLAMA, broken.OtherPathUnderBackwardHooks, ""),
    ("kv_cache", LLAMA, broken.ForgetsCache, ""),
    ("kv_cache", LLAMA, broken.NoRotationWhenDecoding, ""),
    ("kv_cache", LLAMA, broken.NoMaskWhenDecoding, "padding"),
    ("padding", LLAMA, broken.AttendsToPadding, "padding"),
    ("padding", LLAMA, broken.FirstRowsMaskForAll, ""),
    ("gradients", LLAMA, broken.DetachedMlp, ""),
    ("gradients", LLAMA, broken.NanGradient, ""),
    ("config_shapes", LLAMA, broken.WrongMlpWidth, ""),
    ("config_shapes", LLAMA, broken.HeadsInReverse, ""),
]
PLANTED += [
    row
    for path in sorted(Path(__file__).parent.glob("planted/[!_]*.py"))
    for row in import_module(f"planted.{path.stem}").PLANTED
]


def new_findings(result):
    return [f for f in result.findings if f.known is None and f.property == result.property]


def findings_as_they_come(name, architecture, adapter, profile="smoke"):
    """So that a test need not wait for the rest of the search."""
    for so_far in Session(Options(arch=(architecture,), profile=profile), adapter=adapter).check(architecture, [name]):
        assert so_far.results[0].status == "failed" or not new_findings(so_far.results[0])
        yield from new_findings(so_far.results[0])


def test_every_property_has_two_planted_faults():
    counts = Counter(name for name, *_ in PLANTED)
    assert {name: min(counts[name], 2) for name in load_claims()} == dict.fromkeys(load_claims(), 2)


@pytest.mark.parametrize(
    ("name", "architecture", "adapter", "trigger"), PLANTED, ids=[f"{p[0]}-{p[2].__name__}" for p in PLANTED]
)
def test_planted_fault_is_caught_and_shrunk(name, architecture, adapter, trigger):
    findings = findings_as_they_come(name, architecture, adapter, "ci" if " " in trigger else "smoke")
    assert set(trigger.split()) in ({*finding.config, *finding.settings} for finding in findings)


@pytest.mark.slow
def test_each_propertys_script_fails_without_the_harness_and_passes_on_a_sound_adapter(tmp_path):
    first_of_each = {name: (architecture, adapter) for name, architecture, adapter, _ in reversed(PLANTED)}
    scripts, sound = [], []
    for name, (architecture, adapter) in first_of_each.items():
        finding = next(findings_as_they_come(name, architecture, adapter))
        scripts.append(tmp_path / f"broken_{name}.py")
        scripts[-1].write_text(finding.script)
        sound.append(tmp_path / f"sound_{name}.py")
        sound[-1].write_text(re.sub(r".*SUPPORTED_ARCHITECTURES.*\n", "", finding.script))
    results = outcomes(scripts + sound, Path(__file__).parent)  # Some planted files import broken_adapters.
    expected = {name: "KeyError" if name == "builds" else "AssertionError" for name in first_of_each}
    assert dict(zip(first_of_each, results, strict=False)) == expected
    assert results[len(scripts) :] == ["passed"] * len(sound)


def test_the_report_gives_the_constant_ratio(check):
    (finding,) = new_findings(check(GRANITE, "logit_scale", adapter=broken.SameWrongFactor)["logit_scale"])
    assert finding.ratio == pytest.approx(finding.config["logits_scaling"] ** 2, rel=1e-4)


@pytest.mark.slow
def test_a_wrong_forward_pass_is_reported_once_with_its_first_hook(tmp_path):
    from harness.api import check_architecture

    report = check_architecture(LLAMA, adapter=broken.FixedEpsilon, profile="smoke", out=tmp_path)
    ((finding, blocked),) = [pair for pair in report.findings() if pair[0].is_new()]
    assert (finding.property, finding.where) == ("hf_parity", "ln_final.hook_out")
    assert {"dla_sum", "compat_invariance", "gradients"} <= set(blocked)
    assert all(result.examples for result in report.results), "the search must step around the fault"


def test_one_fault_does_not_mask_another_with_the_same_symptom(check):
    result = check(LLAMA, "compat_invariance", adapter=broken.TwoFaults, profile="ci")["compat_invariance"]
    assert triggers_of(new_findings(result)) == {"mlp_bias", "square MLP"}


def test_a_refusal_is_not_a_pass(tmp_path):
    from harness.api import check_architecture

    report = check_architecture(LLAMA, adapter=broken.RefusesEverything, profile="smoke", out=tmp_path)
    assert {(result.status, result.examples) for result in report.results} == {("failed", 0)}
    assert report.exit_status() == 2


@pytest.mark.skipif(find_spec("timm") is not None, reason="the vision extra is installed")
def test_a_library_that_only_some_cases_need_is_named_in_the_summary(tmp_path):
    from harness.api import check_architecture

    options = {"adapter": broken.NeedsLibraryWhenBooting, "properties": ["hf_parity"], "profile": "smoke"}
    report = check_architecture(LLAMA, **options, out=tmp_path)
    assert [(r.status, r.set_aside_cases) for r in report.results] == [("passed", {"unavailable": 1})]
    assert "pip install '.[vision]'" in report.results[0].reason


def test_a_crash_fails_the_run_even_if_builds_was_not_selected(check):
    results = check(LLAMA, "logit_scale", adapter=broken.CrashesOnGroupedHeads)
    assert {name: result.status for name, result in results.items()} == {"logit_scale": "passed", "builds": "failed"}
    assert results["logit_scale"].reason == "partly blocked by builds"
