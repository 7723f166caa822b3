"""Findings become causes: one for each bug, worst first."""

import random

import broken_adapters as broken
import pytest
from made_up import LLAMA, crash, dead_hook, finding, report_of

from harness.api import check_architecture
from harness.checking.claims import load_claims
from harness.core.bugs import KnownBug
from harness.engine.merging import merged_reports
from harness.findings.causes import causes_of, with_causes
from harness.findings.symptoms import FAULTS
from tools.releases import release

BIAS, SCALE = {"mlp_bias": True}, {"logits_scaling": 2.5}
HEAD_ROWS = {"name": "dla_sum", "probe": "heads_sum_to_attention_row"}

TOGETHER = {
    "one trigger, two properties": (finding("logit_scale", config=SCALE), finding("kv_cache", config=SCALE)),
    "two architectures": (finding(config={"vocab_size": 48}), finding(architecture="Other", config={"vocab_size": 24})),
    "a multimodal twin": (finding(config=BIAS), finding(architecture="Other", config={"text_config.mlp_bias": True})),
    "one hook in every norm": (dead_hook("blocks.0.ln1.hook_scale"), dead_hook("ln_final.hook_scale")),
    "one setting": (
        dead_hook("a.hook_x", settings={"edit": "in_place"}),
        dead_hook("hook_y", settings={"edit": "in_place"}),
    ),
    "one exception": (crash("dla_sum"), crash("logit_lens")),
    "one factor": (finding("dla_sum", where="head", ratio=2.0), finding("dla_sum", where="layer", ratio=2.0)),
    "a consequence": (finding("head_sum"), finding(**HEAD_ROWS, settings={"final_norm": "identity"})),
    "one ledger entry": (finding(known="a", config=BIAS), crash(known="a")),
}
APART = {
    "two triggers": (finding(config=BIAS), finding(config=SCALE)),
    "a trigger and a larger one": (finding(config=BIAS), finding(config=BIAS | SCALE)),
    "a flag on and off": (finding(config=BIAS), finding(architecture="Other", config={"mlp_bias": False})),
    "a crash and wrong numbers": (finding(config=BIAS), crash(config=BIAS)),
    "no trigger, two properties": (finding("gradients"), finding("kv_cache")),
    "no trigger, two sublayers": (dead_hook("blocks.0.attn.hook_in"), dead_hook("blocks.0.mlp.hook_in")),
    "one loader, two properties": (
        finding(settings={"loader": "boot"}),
        finding("padding", settings={"loader": "boot"}),
    ),
    "two exceptions": (crash("dla_sum"), crash("logit_lens", detail="KeyError: 'k' (b.py:2)")),
    "raw and compatibility mode": (finding(), finding(architecture="Other", mode="compat")),
    "a consequence under another trigger": (finding("head_sum", config=BIAS), finding(**HEAD_ROWS)),
    "known and new at one place": (finding(known="a"), finding()),
    "fixed and new": (finding(change="fixed"), finding(change="new")),
}


def ids_of(report):
    return [found.cause for found, _ in with_causes(report).findings()]


@pytest.mark.parametrize("pair", TOGETHER.values(), ids=TOGETHER)
def test_symptoms_of_one_bug_share_a_cause(pair):
    first, second = ids_of(report_of(*pair))
    assert first == second is not None


@pytest.mark.parametrize("pair", APART.values(), ids=APART)
def test_different_bugs_stay_apart(pair):
    first, second = ids_of(report_of(*pair))
    assert first != second


def test_a_shared_victim_does_not_join_two_bugs():
    victims = [finding("logit_lens", architecture=key) for key in ("A", "B")]
    report = report_of(finding("logit_scale", architecture="A"), finding("residual_sum", architecture="B"), *victims)
    assert sorted(cause.properties for cause in causes_of(report)) == [
        ["logit_scale", "logit_lens"],
        ["residual_sum", "logit_lens"],
    ]


def test_causes_are_ranked_by_harm_in_any_order_of_findings():
    entry = {"title": "t", "cause": "c", "condition": "always", "architectures": ["*"], "properties": []}
    bugs = [KnownBug(id="rare", kind="wrong_numbers", by_default=False, **entry)]
    bugs += [KnownBug(id="usual", kind="wrong_numbers", by_default=True, **entry)]
    worst_first = [
        finding("gradients"),
        finding(config=BIAS),
        crash(),
        dead_hook("hook_embed"),
        finding("padding", known="usual", config=SCALE),
        finding("kv_cache", known="rare"),
    ]
    for seed in range(5):
        shuffled = random.Random(seed).sample(worst_first, len(worst_first))
        assert [cause.example for cause in causes_of(report_of(*shuffled, known_bugs=bugs))] == worst_first


def test_merged_shards_have_the_causes_of_one_run():
    findings = [finding(architecture=key, config=BIAS) for key in "AB"]
    whole = with_causes(report_of(*(found.model_copy() for found in findings)))
    merged = merged_reports([with_causes(report_of(found)) for found in reversed(findings)])
    assert (merged.causes, merged.results) == (whole.causes, whole.results)
    assert merged.causes[0].architectures == ["A", "B"]


def test_every_packaged_property_has_plain_words():
    assert set(load_claims()) <= set(FAULTS)


class DeadInputAndLostGradient(broken.MlpInputEditsDropped):
    """Neither fault needs a trigger."""

    def __init__(self, cfg):
        super().__init__(cfg)
        attention = self.component_mapping["blocks"].submodules["attn"]
        detached = {"forward": lambda self, *args, **kw: _detached(plain.forward(self, *args, **kw))}
        plain = type(attention)
        attention.__class__ = type(plain.__name__, (plain,), detached)


def _detached(output):
    return (output[0].detach(), *output[1:])


@pytest.mark.parametrize(
    ("adapter", "properties"),
    [(broken.TwoFaults, ["compat_invariance"]), (DeadInputAndLostGradient, ["gradients", "hook_liveness"])],
)
def test_a_planted_pair_gives_two_causes(tmp_path, adapter, properties):
    report = check_architecture(LLAMA, adapter=adapter, properties=properties, profile="smoke", out=tmp_path)
    assert len([cause for cause in report.causes if cause.state == "new"]) == 2


@pytest.mark.slow
def test_granite_and_olmo_2_on_an_old_release_have_few_causes(lenscheck):
    of_0_2 = "builds hf_parity compat_invariance gradients kv_cache padding hook_liveness hook_neutrality"
    of_0_2 += " config_shapes logit_scale dla_sum logit_lens residual_directions residual_sum head_sum"
    options = ["--arch=granite", "--arch=olmo2", "--profile=smoke", *(f"--property={name}" for name in of_0_2.split())]
    done = lenscheck("run", *options, "-n", "1", source=release("4.3.0"))
    findings = [found for result in done.report["results"] for found in result["findings"]]
    assert len({found["cause"] for found in findings}) <= 12 < 40 < len(findings)
    (scale,) = {found["cause"] for found in findings if "logits_scaling" in found["config"]}
    assert all("logits_scaling" in found["config"] for found in findings if found["cause"] == scale)
    new = [cause for cause in done.report["causes"] if cause["state"] == "new"]
    assert scale in [cause["id"] for cause in new[:2]]
    assert f"{len(new)} new causes" in done.text
