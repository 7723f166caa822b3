import json
import math

import broken_adapters as broken
import pytest
import torch
import transformers
from transformer_lens.model_bridge import supported_architectures as shipped

from conftest import REMOTE_CODE, REMOTE_FAMILIES, triggers_of
from harness.checking.mismatch import mismatch
from harness.cli import main
from harness.core import conditions
from harness.core.case import Case
from harness.core.errors import UsageError
from harness.core.options import Options
from harness.core.outcomes import Failure, Kind
from harness.core.refusals import packaged_refusals
from harness.engine.session import Session
from harness.engine.spelling import require_known_names
from harness.findings.ledger import PACKAGED, read_ledger
from tools.audit_ledger import gather
from tools.run_scripts import outcomes

FACTS = {"heads": 4, "kv": 2, "bias": True, "cap": None, "flags": ["a or b"], "text_config.width": 8}


@pytest.mark.parametrize(
    ("clause", "expected"),
    [
        ("kv < heads", True),
        ("kv * 2 == heads", True),
        ("heads * kv != width", False),
        ("bias == TRUE", True),
        ("cap == null", True),
        ("cap < 3", False),
        ("typo != 1", False),
        ("kv == 1 or kv == 2", True),
        ("kv == 1 and heads == 4 or kv in [2, 3] and bias == false", False),
        ("kv == 1 and heads == 4 or kv in [2, 3] and bias == true", True),
        ('flags has "a or b"', True),
        ('flags lacks "a or b"', False),
        ('flags lacks "a"', True),
        ('typo lacks "a"', False),
        ("(kv == 1 or kv == 2) and (heads == 4 or typo == 1)", True),
        ("kv == 2 or (kv == 1 and heads == 5)", True),
        ("(kv == 2 or kv == 1) and heads == 5", False),
        ("heads ** 0.5 == kv and width / (kv + 2) == 2", True),
        ("heads ** 99999999 > 1", False),
    ],
)
def test_conditions(clause, expected):
    assert conditions.holds(clause, FACTS) is expected


@pytest.mark.parametrize(
    "clause",
    ["__import__('os').system('true')", "kv == open('x')", "kv = 2", "", "not kv == 2", "kv is 2", "(kv == 2", "kv"],
)
def test_a_condition_is_data_and_never_code(clause):
    with pytest.raises(ValueError, match="NAME OPERATOR VALUE"):
        conditions.validate(clause)


def test_a_ledger_with_a_bom_and_crlf_reads_the_same(tmp_path):
    saved = tmp_path / "known.toml"
    saved.write_bytes(b"\xef\xbb\xbf" + PACKAGED.read_bytes().replace(b"\n", b"\r\n"))
    assert read_ledger(saved) == read_ledger(PACKAGED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "upgrade lenscheck"),
        ("[[finding]", "does not parse"),
        ("", "has no version"),
        ("version = 1\n[[finding]]\nid = 'x'", r"finding\.0\.architectures"),
    ],
)
def test_a_broken_ledger_names_its_fault(tmp_path, text, message):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_ledger(tmp_path / "known.toml")


def test_an_entry_covers_its_bug_hides_no_other_and_is_reported_once_stale(check, tmp_path):
    from harness.api import check_architecture

    ledger, name = tmp_path / "known.toml", "compat_invariance"
    (finding,) = [f for f in check("llama", name, adapter=broken.DropsMlpBias)[name].findings if f.property == name]
    for _ in range(2):
        assert main(["accept", finding.saved_case, "--known", str(ledger), "--cause", 'says "why"\nin two lines']) == 0
    entries = read_ledger(ledger).finding
    assert (len(entries), entries[-1].when) == (len(read_ledger(PACKAGED).finding) + 1, ["mlp_bias == true"])

    assert check("llama", name, adapter=broken.DropsMlpBias, known=str(ledger))[name].status == "known"
    second = check("llama", name, adapter=broken.TwoFaults, known=str(ledger), profile="ci")[name]
    assert triggers_of(f for f in second.findings if f.is_new()) == {"square MLP"}
    mended = check_architecture("llama", properties=[name], known=str(ledger), profile="smoke", out=tmp_path)
    assert (mended.coverage[0].stale_entries, mended.exit_status()) == ([finding.name()], 0)


class T5ScaleIsAbsurd(shipped.T5ArchitectureAdapter):
    def output_logits_scale(self):
        return -1000.0


class OptWidthIsSeven(shipped.OptArchitectureAdapter):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.cfg.d_mlp = 7


class BertZIsQueries(shipped.BertArchitectureAdapter):
    def __init__(self, cfg):
        super().__init__(cfg)
        attention = self.component_mapping["blocks"].submodules["attn"]
        attention.hook_aliases = attention.hook_aliases | {"hook_z": "q.hook_out"}


class BitNetLosesLaterOutputs(shipped.BitNetArchitectureAdapter):
    def preprocess_weights(self, state_dict):
        later = [key for key in state_dict if key.endswith("attn.o.weight") and not key.startswith("blocks.0.")]
        return state_dict | {key: torch.zeros_like(state_dict[key]) for key in later}


@pytest.mark.parametrize(
    ("key", "name", "adapter"),
    [
        ("T5ForConditionalGeneration", "logit_scale", T5ScaleIsAbsurd),
        ("OPTForCausalLM", "config_shapes", OptWidthIsSeven),
        ("BertForMaskedLM", "head_sum", BertZIsQueries),
        ("BitNetForCausalLM", "compat_invariance", BitNetLosesLaterOutputs),
    ],
)
def test_another_wrong_answer_with_a_known_symptom_is_new(check, key, name, adapter):
    assert check(key, name, seed=9)[name].status == "known"
    assert check(key, name, seed=9, adapter=adapter)[name].status == "failed"


def test_a_known_bug_is_known_to_the_properties_that_it_blocks(check):
    assert check("NanoChatForCausalLM", "decompositions")["decompositions"].status == "known"


def test_another_wrong_answer_is_new_to_the_properties_that_it_blocks(check):
    result = check("BitNetForCausalLM", "logit_lens", seed=9, adapter=BitNetLosesLaterOutputs)["logit_lens"]
    assert result.status == "failed"


def test_an_accepted_entry_knows_its_own_wrong_answer(check, tmp_path):
    def scaled(factor):
        return type("Scaled", (broken.Llama,), {"output_logits_scale": lambda _: factor, "__module__": __name__})

    ledger, name = str(tmp_path / "known.toml"), "logit_scale"
    for finding in check("llama", name, adapter=scaled(2.0))[name].findings:
        assert main(["accept", finding.saved_case, "--known", ledger, "--cause", "x"]) == 0
    statuses = [
        check("llama", name, adapter=scaled(factor), known=ledger, seed=3)[name].status for factor in (2.0, 3.0)
    ]
    assert statuses == ["known", "failed"]


def test_a_checkpoint_has_the_known_bugs_of_its_config(tmp_path):
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=20, num_layers=1, num_heads=4, vocab_size=40)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    options = Options(checkpoint=str(tmp_path), property=("logit_scale",), profile="smoke")
    *_, report = Session(options).check("T5ForConditionalGeneration")
    assert {finding.known for finding in report.results[0].findings} == {"t5-output-scale"}


@pytest.mark.parametrize("key", ["when", "unless"])
def test_a_misspelt_field_is_an_error(tmp_path, key):
    pinned = json.dumps({"architecture": "LlamaForCausalLM", "config": {}})
    entry = "id = 'x'\ntitle = ''\ncause = ''\narchitectures = ['Llama*LM']\nproperties = ['builds']\nsymptoms = ['*']"
    ledger = tmp_path / "known.toml"
    ledger.write_text(f"version = 1\n[[finding]]\n{entry}\npinned = '{pinned}'\n{key} = ['mlp_bais == true']\n")
    with pytest.raises(UsageError, match=r"names mlp_bais, .* nearest: mlp_bias"):
        Session(Options(known=str(ledger)))
    ledger.write_text(ledger.read_text().replace("bais", "bias"))
    assert Session(Options(known=str(ledger))).ledger.finding[0].id == "x"


@pytest.mark.slow
def test_the_packaged_entries_are_described_and_spelt_right():
    entries = read_ledger(PACKAGED).finding
    assert [entry.id for entry in entries if entry.kind is None or entry.by_default is None] == []
    only_in_remote_code = {"pretraining_tp", "adaln"}
    require_known_names([*entries, *packaged_refusals()], Session(Options()).architectures, only_in_remote_code)


def test_an_entry_can_be_for_some_versions_of_transformers():
    entry = next(entry for entry in read_ledger(PACKAGED).finding if entry.id == "t5-output-scale")
    for clause, fits in (("versions.transformers < [5, 9]", False), ("versions.transformers >= [5, 9]", True)):
        limited = entry.model_copy(update={"when": [*entry.when, clause]})
        assert limited.fits_installed_versions() == limited.expects(entry.pinned, "raw", {}) == fits


@pytest.mark.parametrize(
    ("activation", "mode", "error", "is_known"),
    [
        ("gelu", "compat", 2e-4, True),
        ("gelu", "compat", 0.05, False),
        ("gelu", "raw", 2e-4, False),
        ("gelu_new", "compat", 2e-4, False),
    ],
)
def test_a_forward_bug_explains_only_a_faint_error_on_its_own_cases(activation, mode, error, is_known):
    sides = {side: {"hidden_activation": activation} for side in ("encoder", "decoder")}
    case = Case(architecture="T5GemmaForConditionalGeneration", config=sides)
    failure = Failure(property="circuits", symptom="circuit_is_hfs: wrong values", mode=mode, error=error)
    assert read_ledger(PACKAGED).entry_for(case, failure) == ("t5gemma-fixed-activation" if is_known else None)


@pytest.mark.parametrize(
    ("scaled", "length", "hook", "is_known"),
    [
        (False, 1, "hook_attn_scores", True),
        (True, 1, "hook_attn_scores", False),
        (False, 2, "hook_attn_scores", False),
        (False, 1, "hook_z", False),
    ],
)
def test_a_forward_bug_explains_wrong_scores_only_for_one_token_of_its_own_cases(scaled, length, hook, is_known):
    config = {"scale_attn_weights": scaled, "scale_attn_by_inverse_layer_idx": False}
    case = Case(architecture="GPT2LMHeadModel", config=config, length=length)
    place = {"where": f"blocks.0.attn.{hook}", "adapter": {"components": ["JointQKVAttentionBridge"]}}
    failure = Failure(property="hook_values", symptom="holds: wrong values", error=0.5, **place)
    assert bool(read_ledger(PACKAGED).entry_for(case, failure)) == is_known


def test_the_audit_notices_an_entry_that_lacks_a_condition():
    (entry,) = [entry for entry in read_ledger(PACKAGED).finding if entry.id == "neox-no-bias"]
    *_, outcome = Session(Options(profile="smoke")).check("GPTNeoXForCausalLM", ["builds"])
    wide, exact = (
        gather(entry.model_copy(update={"when": [], "unless": unless}), [outcome])
        for unless in ([], ["attention_bias == true"])
    )
    assert (bool(exact.failing), exact.passing) == (True, [])
    assert {case.config["attention_bias"] for case in wide.passing} == {True}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "vision"])
def test_every_packaged_entry_reproduces_without_the_harness(tmp_path, kind):
    entries = [entry for entry in read_ledger(PACKAGED).finding if entry.fits_installed_versions()]
    entries = [entry for entry in entries if ("vision_config" in entry.pinned.config) == (kind == "vision")]
    remote = tuple(f"{key}={REMOTE_CODE / key}" for key in REMOTE_FAMILIES if (REMOTE_CODE / key).is_dir())
    verdicts = iter(
        Session(Options(remote_code=remote)).run_cases([(e.pinned, name) for e in entries for name in e.properties])
    )
    scripts, expected = [], {}
    for entry in entries:
        own = [next(verdicts) for _ in entry.properties]
        if "vision extra" in "".join(own[0].reasons(Kind.UNAVAILABLE)):  # CI runs this test with the extra too.
            continue
        if entry.pinned.architecture in REMOTE_FAMILIES and not (REMOTE_CODE / entry.pinned.architecture).is_dir():
            continue
        failures = [f for verdict in own for f in verdict.failures if entry.covers(entry.pinned, f)]
        assert failures, f"{entry.id}: {[v.reasons(*Kind) for v in own]}"
        scripts.append(tmp_path / f"{entry.id}.py")
        scripts[-1].write_text(failures[0].script)
        expected[entry.id] = failures[0].exception or "AssertionError"
        if failures[0].fingerprint is not None:
            moved = failures[0].model_copy(update={"fingerprint": failures[0].fingerprint * 1.01 + 0.01})
            assert not entry.covers(entry.pinned, moved), f"{entry.id} would cover another wrong answer"
    assert dict(zip(expected, outcomes(scripts), strict=True)) == expected


def test_a_wrong_answer_that_holds_masked_scores_still_has_a_fingerprint():
    masked = torch.full([8, 8], torch.finfo(torch.float32).min)
    assert math.isfinite(mismatch(masked, torch.ones(8, 8), 3e38, 1.0)[1]["fingerprint"])


@pytest.mark.parametrize(
    ("error", "cap", "is_covered"), [(1.2e-4, 28.9, True), (1e-3, 28.9, False), (1.2e-4, None, False)]
)
def test_a_known_bug_at_the_edge_of_the_tolerance_may_first_show_at_a_later_hook(error, cap, is_covered):
    (entry,) = [entry for entry in read_ledger(PACKAGED).finding if entry.id == "gemma3-attention-cap"]
    case = entry.pinned.model_copy(update={"config": entry.pinned.config | {"attn_logit_softcapping": cap}})
    where = "blocks.1.ln1_post.hook_out"
    failure = Failure(property="hf_parity", symptom="output_is_hfs: wrong values", where=where, error=error)
    assert entry.covers(case, failure) == is_covered
