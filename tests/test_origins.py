"""Custom code, released configs and real checkpoints."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import transformers
from broken_adapters import Llama, MiniCPMCrashes, MiniCPMReadsCustomField, MiniCPMScaleOnlyInTransform, SameWrongFactor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from harness.api import check_architecture
from harness.core.errors import UsageError
from harness.core.options import Options
from harness.engine.session import Session
from harness.space.plan import plan
from harness.space.rows import Choice
from tools.run_scripts import outcomes

CUSTOM_CODE = str(Path(__file__).parent / "data" / "custom_code")


class Toy(Llama):
    def output_logits_scale(self):
        return self.cfg.output_multiplier


def test_custom_code_builds_real_models_through_both_loaders(check):
    def scale(adapter):
        return check("ToyForCausalLM", "logit_scale", adapter=adapter, remote_code=CUSTOM_CODE)["logit_scale"]

    sound = scale(Toy)
    assert (sound.status, sound.examples) == ("passed", 4)
    assert {case.loader for case, verdict in sound.planned if verdict.compared} == {"module", "boot"}
    (finding,) = [finding for finding in scale(Llama).findings if finding.is_new()]
    assert list(finding.config) == ["output_multiplier"]
    assert outcomes([Path(finding.reproducer)]) == ["AssertionError"]


class CrashesInPreparing(Toy):
    def prepare_loading(self, name, options):
        raise KeyError("rope_scaling")


class PatchBreaksOneValue(Toy):
    def prepare_loading(self, name, options):
        model_class = get_class_from_dynamic_module("modeling_toy.ToyForCausalLM", name)

        def post_init(model):
            assert model.config.hidden_act == "silu"
            transformers.LlamaForCausalLM.post_init(model)

        model_class.post_init = post_init


@pytest.mark.parametrize("adapter", [CrashesInPreparing, PatchBreaksOneValue])
def test_an_adapter_that_breaks_the_custom_code_is_blamed(tmp_path, adapter):
    code = shutil.copytree(CUSTOM_CODE, tmp_path / adapter.__name__)
    report = check_architecture("ToyForCausalLM", adapter=adapter, properties=["builds"], remote_code=str(code))
    assert report.exit_status() == 2
    assert "the adapter's prepare_loading fails" in report.results[0].reason


def test_a_key_whose_code_is_given_counts_as_named():
    options = Options(arch=("mini*",), remote_code=(f"MiniCPMForCausalLM={CUSTOM_CODE}",))
    assert Session(options).survey().named == ["MiniCPMForCausalLM"]


def test_custom_code_runs_only_when_asked(tmp_path):
    (tmp_path / "config.json").write_text((Path(CUSTOM_CODE) / "config.json").read_text())
    (tmp_path / "modeling_toy.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    for option in ("config", "checkpoint"):
        with pytest.raises(UsageError, match="does not support"):
            Session(Options(**{option: str(tmp_path)}))
    assert not (tmp_path / "ran").exists()


def test_without_its_code_an_adapter_is_still_checked_alone(check):
    result = check("MiniCPMForCausalLM", "logit_scale", adapter=MiniCPMScaleOnlyInTransform)["logit_scale"]
    assert (result.status, result.examples) == ("failed", 0)


def test_an_adapter_that_crashes_alone_fails_but_one_that_wants_its_own_config_does_not(check):
    crashed, wanting = (
        check("MiniCPMForCausalLM", "logit_scale", adapter=adapter)["logit_scale"]
        for adapter in (MiniCPMCrashes, MiniCPMReadsCustomField)
    )
    assert crashed.status == "failed"
    assert outcomes([Path(crashed.findings[0].reproducer)]) == ["KeyError"]
    assert wanting.status == "unavailable"
    assert "needs a real config" in wanting.reason


@pytest.fixture
def released():
    config = transformers.GraniteConfig(logits_scaling=8.0, hidden_act="gelu", architectures=["GraniteForCausalLM"])
    return config.to_json_string()


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_released_config_keeps_its_flags_and_loses_its_sizes(tmp_path, released, encode):
    (tmp_path / "config.json").write_bytes(encode(released))
    session = Session(Options(config=str(tmp_path)))
    space = session.architectures.space(session.architectures.origin(*session.architectures.selected), 0)
    configs = [space.case(row).config for row in plan(space, "ci", 0)["all"]]
    assert {(config["logits_scaling"], config["hidden_act"]) for config in configs} == {(8.0, "gelu")}
    assert max(config["hidden_size"] for config in configs) <= 128


def test_a_finding_under_a_released_config_names_the_released_value(tmp_path, released):
    (tmp_path / "config.json").write_text(released)
    options = Options(arch=("granite",), config=str(tmp_path), property=("logit_scale",), profile="smoke")
    *_, outcome = Session(options, adapter=SameWrongFactor).check("GraniteForCausalLM")
    assert [finding.config for finding in outcome.results[0].findings] == [{"logits_scaling": 8.0}]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:50], "does not parse"),
        (lambda text: json.dumps(json.loads(text) | {"hidden_size": "wide"}), "hidden_size"),
        (lambda text: "{}", "name one with --arch"),
    ],
)
def test_a_broken_config_gets_a_one_line_cause(tmp_path, released, damage, message):
    (tmp_path / "config.json").write_text(damage(released))
    with pytest.raises(UsageError, match=message) as caught:
        list(Session(Options(config=str(tmp_path / "config.json"))).check("GraniteForCausalLM"))
    assert "\n" not in str(caught.value)


def test_a_checkpoint_is_checked_with_its_own_weights(tmp_path):
    origin = Session(Options()).architectures.origin("GraniteForCausalLM")
    origin.build(origin.space(0).case({"logits_scaling": Choice(1)})).save_pretrained(tmp_path)
    options = Options(arch=("granite",), checkpoint=str(tmp_path), property=("dla_sum",), profile="smoke")
    for adapter, status in ((None, "passed"), (SameWrongFactor, "failed")):
        *_, outcome = Session(options, adapter=adapter).check("GraniteForCausalLM")
        assert (outcome.results[0].status, outcome.results[0].examples) == (status, 1)


@pytest.mark.skipif(importlib.util.find_spec("torchvision") is not None, reason="the vision extra is installed")
def test_a_missing_extra_says_what_to_install(check):
    result = check("Qwen3VLForConditionalGeneration", "builds")["builds"]
    assert result.status == "unavailable"
    assert "needs the optional torchvision" in result.reason
    assert "pip install '.[vision]'" in result.reason
