"""What is measured on HF's models, and that no way out of the properties about structure lets a wrong adapter by."""

import sys
import warnings

import pytest
import torch
from planted.structure import GPT2, LLAMA, MIXTRAL, Gpt2, Llama, RouterLeftOut, sublayer
from transformer_lens.model_bridge import supported_architectures as shipped
from transformer_lens.weight_processing import ProcessWeights

from harness.checking.structure.facts import facts_of
from harness.checking.structure.notices import announcement
from harness.core.options import Options
from harness.core.outcomes import Kind, without_layers
from harness.engine.session import Session
from harness.models.specimen import Specimen


def case_of(origin, config=None, **settings):
    case = origin.space(0).case({})
    return case.model_copy(update={"config": case.config | (config or {}), **settings})


def verdict(architecture, name, adapter=None, **changes):
    session = Session(Options(arch=(architecture,), no_known=True), adapter=adapter)
    with session.sandbox(architecture) as (origin, sandbox):
        found = sandbox(case_of(origin, **changes), [name])[name]
    assert found.ran and not found.has(Kind.BLOCKED)
    return found


def faults(architecture, name, adapter=None, **changes):
    return {(f.probe, without_layers(f.where or "")) for f in verdict(architecture, name, adapter, **changes).failures}


@pytest.mark.parametrize(
    ("architecture", "config", "expected"),
    [
        (
            "Gemma2ForCausalLM",
            {
                "rms_norm_eps": 0.003,
                "attn_logit_softcapping": 0.7,
                "final_logit_softcapping": 3.0,
                "sliding_window": 4,
                "layer_types": ["sliding_attention", "full_attention"],
            },
            {
                "eps": [0.003],
                "rmsnorm_uses_offset": [True],
                "gated_mlp": [True],
                "attn_scores_soft_cap": [0.7],
                "output_logits_soft_cap": [3.0],
                "window_size": [4],
            },
        ),
        (
            "GPTJForCausalLM",
            {"rotary_dim": 6, "activation_function": "relu"},
            {"rotary_dim": [6], "rotary_adjacent_pairs": [True], "parallel_attn_mlp": [True], "act_fn": ["relu"]},
        ),
        (MIXTRAL, {}, {"num_experts": [4], "experts_per_token": [2], "rotary_adjacent_pairs": [False]}),
        ("BloomForCausalLM", {}, {"positional_embedding_type": ["alibi"], "attention_dir": ["causal"]}),
        ("BertForMaskedLM", {}, {"positional_embedding_type": ["standard"], "attention_dir": ["bidirectional"]}),
        ("T5ForConditionalGeneration", {}, {"positional_embedding_type": ["relative_positional_bias"]}),
        ("MambaForCausalLM", {}, {"positional_embedding_type": ["none"], "act_fn": None, "attention_dir": None}),
    ],
)
def test_facts_are_read_off_hfs_behaviour(architecture, config, expected):
    origin = Session(Options(arch=(architecture,), no_known=True)).architectures.origin(architecture)
    with torch.no_grad():
        facts = facts_of(Specimen(origin, case_of(origin, config)))
    assert {name: facts.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("pattern", "is_excused"), [("model.layers.{i}.mlp.gate", True), ("model.layers.{i}.ml", False)]
)
def test_a_declared_gap_excuses_only_what_it_names(pattern, is_excused):
    class Declares(RouterLeftOut):
        declared_coverage_gaps = {pattern: "not yet"}

    found = verdict(MIXTRAL, "hook_surface", Declares)
    assert ("module_is_mapped" not in {failure.probe for failure in found.failures}) == is_excused
    assert found.has(Kind.EXCUSED) == is_excused


def test_a_table_is_excused_only_if_hf_never_reads_it():
    class NoTokenTypes(shipped.BertArchitectureAdapter):
        def prepare_model(self, hf_model):
            super().prepare_model(hf_model)
            del self.component_mapping["token_type_embed"]

    untied = {"tie_word_embeddings": False}  # This leaves HF's head with a bias that it does not use.
    assert faults("BertForMaskedLM", "hook_surface", config=untied) == set()
    found = faults("BertForMaskedLM", "hook_surface", NoTokenTypes, config=untied)
    assert ("module_is_mapped", "bert.embeddings.token_type_embeddings") in found


def test_a_gated_hook_may_be_missing_only_if_its_flag_is_refused():
    class NoAttnIn(Llama):
        def __init__(self, cfg):
            super().__init__(cfg)
            blocks = self.component_mapping["blocks"]
            blocks.hook_aliases = {k: v for k, v in blocks.hook_aliases.items() if k != "hook_attn_in"}

    known = {("promised_hook_fires", f"blocks.N.mlp.shared_experts.{part}.hook_in") for part in ("gate", "in")}
    assert faults("DeepseekV3ForCausalLM", "hook_surface") == known
    assert ("flag_has_its_hook", "blocks.N.hook_attn_in") in faults(LLAMA, "hook_surface", NoAttnIn)


def test_a_hook_that_only_tls_own_adapter_has_is_missed():
    class NoStepSize(shipped.MambaArchitectureAdapter):
        def __init__(self, cfg):
            super().__init__(cfg)
            mixer = sublayer(self, "mixer")
            mixer.hook_aliases = {k: v for k, v in mixer.hook_aliases.items() if k != "hook_ssm_dt"}

    found = faults("MambaForCausalLM", "hook_surface", NoStepSize)
    assert found == {("reference_name_exists", "blocks.N.mixer.hook_ssm_dt")}


def test_an_alias_must_lead_somewhere():
    class Mistyped(Llama):
        def __init__(self, cfg):
            super().__init__(cfg)
            mlp = sublayer(self, "mlp")
            mlp.hook_aliases = mlp.hook_aliases | {"hook_neurons": "outt.hook_in"}

    known = {("promised_hook_fires", f"blocks.N.mlp.{part}.hook_in") for part in ("gate", "in")}
    assert faults(LLAMA, "hook_surface", Mistyped) == {("alias_resolves", "blocks.N.mlp.hook_neurons"), *known}


@pytest.mark.parametrize(
    ("step", "processing", "fault"),
    [
        ("fold_layer_norm", {}, ("folded_norm_is_plain", "blocks.N.ln1")),
        ("_fold_mlp_layer_norm", {}, ("folded_norm_is_plain", "blocks.N.ln2")),
        ("center_weight_single", {}, ("reading_weight_is_centred", "blocks.N.attn.W_Q")),
        ("center_writing_weights", {}, ("what_is_written_is_centred", "blocks.N.attn.o.hook_out")),
        ("center_unembed", {}, ("unembedding_is_centred", "W_U")),
        ("fold_value_biases", {}, ("value_bias_is_zero", "blocks.N.attn.b_V")),
        (
            "refactor_factored_attn_matrices",
            {"refactor_factored_attn_matrices": True},
            ("refactored_w_o_is_orthonormal", "blocks.N.attn.W_O"),
        ),
    ],
)
def test_a_step_that_tl_skips_in_silence_is_named(monkeypatch, step, processing, fault):
    def unchanged(state_dict, *_, **__):
        return state_dict

    monkeypatch.setattr(ProcessWeights, step, staticmethod(unchanged))
    assert fault in faults(GPT2, "weight_processing", processing=processing)


@pytest.mark.parametrize(
    ("flag", "probe"),
    [
        ("fold_ln", "unfolded_norm_is_hfs"),
        ("center_writing_weights", "uncentred_stream_is_hfs"),
        ("center_unembed", "uncentred_logits_are_hfs"),
        ("fold_value_biases", "unfolded_z_is_hfs"),
    ],
)
def test_a_step_that_tl_takes_unasked_is_named(monkeypatch, flag, probe):
    assert faults(GPT2, "weight_processing", processing={flag: False}) == set()
    process = ProcessWeights.process_weights
    monkeypatch.setattr(ProcessWeights, "process_weights", lambda *args, **kw: process(*args, **kw | {flag: True}))
    assert probe in {found for found, _ in faults(GPT2, "weight_processing", processing={flag: False})}


@pytest.mark.parametrize(("flag", "is_excused"), [("fold_value_biases", True), ("center_unembed", False)])
def test_a_warning_excuses_only_the_step_that_it_names(monkeypatch, flag, is_excused):
    class Warns(Gpt2):
        def postprocess_weights(self, bridge):
            warnings.warn(f"skipping {flag}", stacklevel=1)

    monkeypatch.setattr(ProcessWeights, "fold_value_biases", staticmethod(lambda weights, *_, **__: weights))
    assert (faults(GPT2, "weight_processing", Warns) == set()) == is_excused


@pytest.mark.parametrize("is_true", [True, False])
def test_a_warning_that_blames_the_adapter_must_be_true_of_it(monkeypatch, is_true):
    class Warns(Gpt2):
        supports_fold_value_biases = not is_true

        def postprocess_weights(self, bridge):
            warnings.warn("Warns does not support fold_value_biases", stacklevel=1)

    monkeypatch.setattr(ProcessWeights, "fold_value_biases", staticmethod(lambda weights, *_, **__: weights))
    assert (faults(GPT2, "weight_processing", Warns) == set()) == is_true


def test_a_warning_that_names_places_excuses_no_others():
    heard = ["Adapter does not fold blocks.N.ln1: no way in.", "fold_ln could not reach the experts of blocks.1, so"]
    places = ["blocks.0.ln1", "blocks.1.ln2", "blocks.0.ln2", "blocks.10.ln2", "ln_final"]
    assert [bool(announcement(heard, "fold_ln", place, lambda: True)) for place in places] == [
        True,
        True,
        False,
        False,
        False,
    ]


def test_an_analysis_that_fails_only_in_half_precision_is_not_excused(monkeypatch):
    assert faults(GPT2, "precision") == set()
    monkeypatch.setattr(sys.modules["transformer_lens.SVDInterpreter"], "upcast_for_linalg", lambda matrix: matrix)
    assert faults(GPT2, "precision") == {("analysis_is_finite", "mlp_singular_vectors")}
