"""No refusal, excuse or dismissal is wider than its reason, and each is counted."""

import ast
import errno
import types
from collections import Counter

import pytest
import torch
import transformers
from broken_adapters import Llama, llama_with
from transformer_lens.conversion_utils.conversion_steps.base_tensor_conversion import BaseTensorConversion
from transformer_lens.model_bridge import supported_architectures as shipped

from conftest import BROKEN
from harness.api import check_architecture, claim
from harness.checking import blame, dismissal
from harness.checking.excuses import excuse_for_crash, hf_alone, hf_raises
from harness.core.options import Options
from harness.core.outcomes import Kind, status_of
from harness.core.refusals import packaged_refusals
from harness.engine.session import Session
from harness.models import inputs, specimen
from harness.space.rows import Choice
from tools.run_scripts import outcomes


def new(result):
    return [finding for finding in result.findings if finding.is_new()]


@pytest.mark.parametrize(
    ("cases", "findings", "status"),
    [
        ({Kind.HELD: 3, Kind.ERROR: 1}, (1, 0), "error"),
        ({Kind.HELD: 3}, (1, 1), "failed"),
        ({Kind.HELD: 3}, (0, 1), "known"),
        ({Kind.HELD: 1, Kind.REFUSED: 3}, (0, 0), "passed"),
        ({Kind.REFUSED: 3, Kind.REJECTED: 1}, (0, 0), "not_applicable"),
        ({Kind.DISMISSED: 3}, (0, 0), "not_applicable"),
        ({Kind.REJECTED: 3}, (0, 0), "unavailable"),
        ({}, (0, 0), "error"),
    ],
)
def test_counts_decide_the_status(cases, findings, status):
    assert status_of(cases, *findings) == status


class SoundsLikeARefusal(Llama):
    def preprocess_weights(self, state_dict):
        if (self.cfg.n_key_value_heads or self.cfg.n_heads) < self.cfg.n_heads:
            raise RuntimeError("incompatible shapes for W_K and W_Q")
        return state_dict


class Misspelt(BaseTensorConversion):
    def handle_convertion(self, value, *context):
        return value


class ConversionIsMisspelt(Llama):
    def __init__(self, cfg):
        super().__init__(cfg)
        for conversion in self.weight_processing_conversions.values():
            conversion.tensor_conversion = Misspelt()


class LosesAFile(Llama):
    def prepare_model(self, hf_model):
        open("/no/such/table.json")  # noqa: SIM115


class ClaimsALibraryIsMissing(Llama):
    def prepare_loading(self, model_name, model_kwargs):
        raise ImportError("loading needs the optional package fancy")


@pytest.mark.parametrize(
    ("adapter", "exception"),
    [
        (SoundsLikeARefusal, "RuntimeError"),
        (ConversionIsMisspelt, "NotImplementedError"),
        (LosesAFile, "FileNotFoundError"),
        (ClaimsALibraryIsMissing, "ImportError"),
    ],
)
def test_an_exception_that_is_not_listed_is_a_finding(tmp_path, adapter, exception):
    report = check_architecture("llama", adapter=adapter, properties=["builds"], profile="smoke", out=tmp_path)
    assert (report.exit_status(), {finding.exception for finding in new(report.results[0])}) == (1, {exception})


def raised_in(module, function, exception, message, file="code.py"):
    code = compile(f"def {function}():\n    raise kind(message)", file, "exec")
    scope = {"__name__": module, "kind": type(exception, (Exception,), {}), "message": message}
    exec(code, scope)
    with pytest.raises(Exception) as caught:
        scope[function]()
    return caught.value


@pytest.mark.parametrize("refusal", packaged_refusals(), ids=lambda refusal: refusal.id)
def test_no_adapter_can_borrow_a_listed_refusal(refusal):
    module, function = refusal.raised_in[0].replace("*", "x").split(":")
    message = refusal.messages[0].replace("*", "x")

    def listed(*how, applies=True):
        return blame.listed_refusal(raised_in(*how), [refusal], lambda _: applies)

    assert listed(module, function, refusal.exception, message) is refusal
    assert listed("my_adapter", function, refusal.exception, message) is None
    assert listed(module, function, "OtherError", message) is None
    assert listed(module, function, refusal.exception, "something else went wrong") is None
    assert listed(module, function, refusal.exception, message, applies=False) is None


class DeclaresNoCompatibilityMode(Llama):
    supports_compatibility_mode = False


class SaysItIsAsymmetric(shipped.BartArchitectureAdapter):
    def __init__(self, cfg):
        cfg.decoder_layers = cfg.encoder_layers + 1
        super().__init__(cfg)


@pytest.mark.parametrize(
    ("key", "adapter"), [("llama", DeclaresNoCompatibilityMode), ("BartForConditionalGeneration", SaysItIsAsymmetric)]
)
def test_tls_own_refusal_counts_only_under_its_conditions(check, key, adapter):
    assert check(key, "builds", adapter=adapter)["builds"].status == "failed"


def test_a_ledger_can_add_a_refusal(check, tmp_path):
    (tmp_path / "known.toml").write_text(
        'version = 1\n[[refusal]]\nid = "grouped"\narchitectures = ["Llama*"]\nexception = "RuntimeError"\n'
        'when = ["num_key_value_heads < num_attention_heads"]\nraised_in = ["*:preprocess_weights"]\n'
        'messages = ["incompatible *"]\nreason = "grouped heads are not processed"\n'
    )
    result = check("llama", "builds", adapter=SoundsLikeARefusal, known=str(tmp_path / "known.toml"))["builds"]
    assert (result.status, result.set_aside_cases) == ("passed", {Kind.REFUSED: 2})


def test_code_is_blamed_by_its_module_and_not_by_its_path():
    error = raised_in("torch.nn", "forward", "Error", "is not supported", "/envs/transformer_lens/torch/nn.py")
    assert blame.crash_site(error).module == __name__
    assert not blame.is_deliberate(error)


def test_only_the_machines_own_faults_are_not_the_adapters():
    assert blame.is_machine_fault(OSError(errno.ENOSPC, "No space left on device"))
    assert not blame.is_machine_fault(FileNotFoundError(errno.ENOENT, "No such file"))


def test_a_named_architecture_that_declines_every_case_exits_2(lenscheck, tmp_path):
    (tmp_path / "decline.py").write_text(
        "from transformer_lens.model_bridge import supported_architectures as shipped\n"
        "def decline(self, cfg):\n    raise NotImplementedError('no model is supported yet')\n"
        "shipped.ArceeArchitectureAdapter.__init__ = decline\n"
    )
    options = ["--property=hf_parity", "--profile=smoke", "-n", "1", "--plugin=decline.py"]
    done = lenscheck("run", "--arch=arcee", "--arch=gptj", *options)
    assert done.status == 2
    assert done.report["problems"][0].startswith("ArceeForCausalLM was never compared")


@pytest.mark.parametrize(
    ("key", "name", "entry"),
    [
        ("switch_transformers", "head_sum", "switch-d-head"),
        ("openai-gpt", "logit_lens", "no-final-norm-component"),
        ("hrm_text", "logit_lens", "no-final-norm-component"),
    ],
)
def test_a_defect_that_explains_itself_is_still_a_finding(check, key, name, entry):
    assert entry in {finding.known for finding in check(key, name)[name].findings}


def test_no_case_is_spent_on_a_known_refusal(tmp_path):
    report = check_architecture("BartForConditionalGeneration", properties=["hf_parity"], profile="smoke", out=tmp_path)
    ((result,), (coverage,)) = report.results, report.coverage
    assert (result.status, result.examples, result.set_aside_cases) == ("passed", 4, {Kind.REFUSED: 3})
    assert coverage.unmoved_knobs == ["decoder_attention_heads", "decoder_ffn_dim", "decoder_layers"]


@llama_with("mlp")
class MlpUnderAutocast:
    def forward(self, hidden):
        with torch.autocast("cpu", dtype=torch.float16):
            return super().forward(hidden).to(hidden.dtype)


def test_an_error_that_fades_in_float64_counts_unless_hf_rounds_as_badly(check):
    result = check("llama", "hf_parity", adapter=MlpUnderAutocast)["hf_parity"]
    assert (result.status, result.set_aside) == ("failed", [])


def ill_conditioned(hf, x):
    """A difference that float32 cannot hold, computed in two orders."""
    logits = hf(x).logits
    return (logits + 6000) - 6000, (logits - 10000) + 10000


def test_rounding_that_hf_shares_is_dismissed_and_counted(check):
    @claim(modes=["raw"], needs=[])
    def test_rounding(specimen, check):
        check(ill_conditioned)
        check.passed()

    @claim(modes=["raw"], needs=[])
    def test_coarse(specimen, check):
        check(coarse_on_one_side)

    results = check("llama", "rounding", "coarse", extra_properties=[test_rounding, test_coarse])
    assert results["rounding"].status == "passed"
    assert results["rounding"].set_aside_cases[Kind.DISMISSED] > 0
    assert results["coarse"].status == "failed"


def coarse_on_one_side(hf, x):
    """It fades in float64 too, but HF's own side is precise."""
    logits = hf(x).logits
    return (logits + 30000) - 30000, logits


@pytest.mark.parametrize(("logits", "tie"), [([3.0, 2.0, 2.0, 0.0], True), ([3.0, 3.0, 2.0, 0.0], False)])
def test_a_tie_is_one_at_the_edge_of_hfs_own_choice(logits, tie):
    def choose_in(module):
        choose = types.FunctionType((lambda values: values.topk(2)).__code__, {"__name__": module})
        with dismissal._TieWatcher() as watcher:
            choose(torch.tensor(logits))
        return watcher.saw_tie

    assert (choose_in("transformers.models.x"), choose_in("my_adapter")) == (tie, False)


class WrongUnderSdpa(shipped.FalconArchitectureAdapter):
    def prepare_model(self, hf_model):
        if hf_model.config._attn_implementation == "sdpa":
            hf_model.transformer.ln_f.bias.data += 1


def test_where_hfs_kernels_disagree_the_bridge_must_still_match_one():
    def verdict(adapter):
        session = Session(Options(arch=("falcon",)), adapter=adapter)
        case = (
            session.architectures.origin("FalconForCausalLM").space(0).case({"alibi": Choice(1), "loader": Choice(2)})
        )
        return session.run_cases([(case, "hf_parity")])[0]

    assert (verdict(None).failures, verdict(None).has(Kind.DISMISSED)) == ([], True)
    assert verdict(WrongUnderSdpa).failures


def tripling(rotary):
    plain = rotary.forward
    rotary.forward = lambda self, x, position_ids: plain(self, x, position_ids * 3)


class PatchesHfWhenWrapping(shipped.StableLmArchitectureAdapter):
    def prepare_model(self, hf_model):
        rotary = type(hf_model.model.rotary_emb)
        if not hasattr(rotary, "is_patched"):
            rotary.is_patched = True
            tripling(rotary)


def test_the_oracle_runs_no_patch_that_an_adapter_makes(check):
    (finding,) = new(check("stablelm", "hf_parity", adapter=PatchesHfWhenWrapping)["hf_parity"])
    assert (finding.config, finding.settings) == ({}, {})
    assert not hasattr(transformers.models.stablelm.modeling_stablelm.StableLmRotaryEmbedding, "is_patched")


def test_the_oracle_runs_no_patch_that_an_adapters_file_makes_on_import(lenscheck, tmp_path):
    (tmp_path / "adapter.py").write_text(
        "from transformer_lens.model_bridge.supported_architectures import StableLmArchitectureAdapter\n"
        "from transformers.models.stablelm.modeling_stablelm import StableLmRotaryEmbedding as Rotary\n"
        "plain = Rotary.forward\n"
        "Rotary.forward = lambda self, x, position_ids: plain(self, x, position_ids * 3)\n"
        "class Patching(StableLmArchitectureAdapter): pass\n"
    )
    options = ["--adapter=adapter.py:Patching", "--property=hf_parity", "--profile=smoke", "-n", "1"]
    done = lenscheck("run", "--arch=stablelm", *options)
    assert done.status == 1
    assert outcomes([done.result("StableLmForCausalLM", "hf_parity")["findings"][0]["reproducer"]]) == [
        "AssertionError"
    ]


def test_our_own_exception_is_an_error_and_no_rejection(check, monkeypatch):
    monkeypatch.setattr(inputs, "FIRST_TEXT_TOKEN", None)
    assert check("llama", "builds")["builds"].status == "error"


def test_our_own_exception_excuses_nothing(check, monkeypatch):
    monkeypatch.setattr(specimen.Specimen, "reloaded_hf", None)
    monkeypatch.setattr(specimen.Specimen, "kernels", None)
    from broken_adapters import AttendsToPadding, ForcesActivationWhenBooting

    assert check("llama", "padding", adapter=AttendsToPadding)["padding"].status == "error"
    assert check("llama", "hf_parity", adapter=ForcesActivationWhenBooting, profile="ci")["hf_parity"].status == "error"


def test_other_numbers_from_hf_excuse_no_crash():
    assert hf_alone(lambda: False, "HF differs")() == "HF differs"
    assert excuse_for_crash(hf_alone(lambda: False, "HF differs")) is None
    assert excuse_for_crash(hf_alone(lambda: transformers.LlamaConfig(hidden_size="wide"), "HF raises"))


def test_a_call_that_hf_cannot_make_excuses_a_crash_and_no_wrong_value():
    excuse = hf_raises(lambda: transformers.LlamaConfig(hidden_size="wide"), "HF raises")
    assert excuse_for_crash(excuse) and excuse() is None
    assert excuse_for_crash(hf_raises(lambda: None, "HF raises")) is None


def scaled_by(bridge, x, weights, factors):
    """A float tensor is the same in the script."""
    return weights.sum() * factors[0], torch.tensor(1.0)


def test_a_float_tensor_reaches_the_script_as_it_was(check):
    @claim(modes=["raw"], needs=[])
    def test_floats(specimen, check):
        check(scaled_by, weights=torch.tensor([0.25, 0.5]), factors=[torch.tensor(2.0, dtype=torch.float64)])

    (finding,) = check("llama", "floats", extra_properties=[test_floats])["floats"].findings
    mended = finding.reproducer.replace(".py", "_mended.py")
    with open(mended, "w") as file:
        file.write(finding.script.replace("[0.25, 0.5]", "[0.25, 0.25]"))
    assert outcomes([finding.reproducer, mended]) == ["AssertionError", "passed"]


def test_no_property_reaches_into_a_verdict_or_the_specimens_memory():
    used = Counter(
        node.attr
        for path in (BROKEN.parents[1] / "properties").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
    )
    assert used["skip"] and not {"verdict", "record", "_memo", "_outcomes"} & used.keys()


class BreaksTorchForEveryone(Llama):
    def prepare_model(self, hf_model):
        torch.rsqrt = None


def test_an_adapter_that_breaks_hf_too_is_not_taken_for_a_model_that_cannot_run_twice(check):
    assert check("LlamaForCausalLM", "builds", adapter=BreaksTorchForEveryone)["builds"].status == "failed"
