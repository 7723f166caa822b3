"""Adapters with one planted fault each, in what TL's analyses read, or in saving and training."""

import copy

import torch
from broken_adapters import mixed_into
from transformer_lens.model_bridge import supported_architectures as shipped

LLAMA, MAMBA2 = "LlamaForCausalLM", "Mamba2ForCausalLM"
Llama = shipped.LlamaArchitectureAdapter


@mixed_into(Llama, "mlp")
class NeuronsInReverse:
    @property
    def W_out(self):
        return self.out.weight.T.flip(0)


@mixed_into(Llama, "mlp")
class OutputBiasUncounted:
    @property
    def b_out(self):
        return None


@mixed_into(shipped.Mamba2ArchitectureAdapter, "mixer")
class StateOneStepLate:
    def compute_ssm_state(self, cache, layer_idx, time_step=None):
        states = super().compute_ssm_state(cache, layer_idx).roll(1, dims=2)
        return states if time_step is None else states[:, :, time_step]


class AttnOutIsMlpOut(Llama):
    def __init__(self, cfg):
        super().__init__(cfg)
        block = self.component_mapping["blocks"]
        block.hook_aliases = block.hook_aliases | {"hook_attn_out": "mlp.hook_out"}


@mixed_into(Llama, "mlp")
class MlpStopsGradients:
    def forward(self, hidden, *args, **kwargs):
        return super().forward(hidden.detach(), *args, **kwargs)


@mixed_into(Llama, "attn")
class DeclinesPatternsThatItComputes:
    def hook_fires_post_hoc(self, hook_label):
        return True


@mixed_into(shipped.Qwen3NextArchitectureAdapter, "attn")
class QueriesWithTheirGate:
    @property
    def W_Q(self):
        return self.q.weight.unflatten(0, (self.config.n_heads, -1)).mT


@mixed_into(Llama, "attn")
class SharedKeysTiled:
    @property
    def W_K(self):
        keys = super().W_K
        return keys.repeat(self.config.n_heads // len(keys), 1, 1) if len(keys) < self.config.n_heads else keys


class NormsSavedUnderOneKey(Llama):
    def convert_hf_key_to_tl_key(self, hf_key):
        return super().convert_hf_key_to_tl_key(hf_key).replace("ln2", "ln1")


@mixed_into(Llama, "ln2")
class NormIgnoresLoading:
    def set_original_component(self, norm):
        norm._load_from_state_dict = lambda *_: None
        super().set_original_component(norm)


@mixed_into(Llama, "mlp")
class CopiesShareTheMlp:
    def __deepcopy__(self, memo):
        if self.original_component is not None:
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class TrainableZeroBias(Llama):
    def prepare_model(self, hf_model):
        super().prepare_model(hf_model)
        projection = hf_model.model.layers[0].mlp.down_proj
        if projection.bias is None:
            projection.bias = torch.nn.Parameter(torch.zeros(projection.out_features))


class UntiesTheHead(Llama):
    def prepare_model(self, hf_model):
        super().prepare_model(hf_model)
        hf_model.lm_head.weight = torch.nn.Parameter(hf_model.lm_head.weight.clone())


PLANTED = [
    ("decompositions", LLAMA, NeuronsInReverse, ""),
    ("decompositions", LLAMA, OutputBiasUncounted, "mlp_bias"),
    ("decompositions", MAMBA2, StateOneStepLate, ""),
    ("patching", LLAMA, AttnOutIsMlpOut, ""),
    ("patching", LLAMA, MlpStopsGradients, ""),
    ("patching", LLAMA, DeclinesPatternsThatItComputes, ""),
    ("circuits", "Qwen3NextForCausalLM", QueriesWithTheirGate, ""),
    ("circuits", LLAMA, SharedKeysTiled, "num_key_value_heads"),
    ("save_load", LLAMA, NormIgnoresLoading, ""),
    ("save_load", LLAMA, NormsSavedUnderOneKey, ""),
    ("save_load", LLAMA, CopiesShareTheMlp, ""),
    ("training", LLAMA, TrainableZeroBias, ""),
    ("training", LLAMA, UntiesTheHead, "tie_word_embeddings"),
]
