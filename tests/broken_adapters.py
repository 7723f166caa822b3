"""Adapters with one planted fault each."""

import ctypes
import os
import time

import torch
from transformer_lens.model_bridge import supported_architectures as shipped
from transformer_lens.model_bridge.generalized_components import BlockBridge, EmbeddingBridge

Llama, Granite = shipped.LlamaArchitectureAdapter, shipped.GraniteArchitectureAdapter
Cohere, Muse = shipped.CohereArchitectureAdapter, shipped.MuseGlimmerArchitectureAdapter
MiniCPM = shipped.MiniCPMArchitectureAdapter


def mixed_into(adapter, sublayer):
    """The adapter, with the decorated class mixed into one part of its blocks."""

    def decorate(mixin):
        def __init__(self, cfg):
            adapter.__init__(self, cfg)
            part = self.component_mapping["blocks"].submodules[sublayer]
            part.__class__ = type(type(part).__name__, (mixin, type(part)), {})

        return type(mixin.__name__, (adapter,), {"__init__": __init__, "__module__": mixin.__module__})

    return decorate


def llama_with(sublayer):
    return mixed_into(Llama, sublayer)


class ScaleOnlyInTransform(Granite):
    def output_logits_scale(self):
        return 1.0

    def apply_output_logits_transform(self, logits):
        return logits / self.cfg.logits_scaling


class SameWrongFactor(Granite):
    def output_logits_scale(self):
        return float(self.cfg.logits_scaling)


class ScaleAgainAfterFolding(Cohere):
    def output_logits_scale(self):
        return self.cfg.logit_scale


class CapsBeforeScaling(Muse):
    def apply_output_logits_transform(self, logits):
        cap = self.cfg.output_logits_soft_cap
        return cap * torch.tanh(logits / cap) * self.output_logits_scale()


class ScaledDirections(Granite):
    def postprocess_weights(self, bridge):
        plain = bridge.tokens_to_residual_directions
        vars(bridge)["tokens_to_residual_directions"] = lambda tokens: plain(tokens) * self.output_logits_scale()


class FoldsScaleIntoRawWeights(Cohere):
    def prepare_model(self, hf_model):
        hf_model.lm_head.weight = torch.nn.Parameter(hf_model.lm_head.weight * hf_model.logit_scale)
        hf_model.logit_scale = self.cfg.logit_scale = 1.0


class MiniCPMScaleOnlyInTransform(MiniCPM):
    def apply_output_logits_transform(self, logits):
        return logits * self.cfg.d_model / self.cfg.dim_model_base


class MiniCPMCrashes(MiniCPM):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.component_mapping["block"].submodules.clear()


class MiniCPMReadsCustomField(MiniCPM):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.window = cfg.custom_window


class CrashesOnGroupedHeads(Llama):
    def prepare_model(self, hf_model):
        {hf_model.config.num_attention_heads: "fine"}[hf_model.config.num_key_value_heads]


class CrashesWhenProcessingBiases(Llama):
    def preprocess_weights(self, state_dict):
        for key in [key for key in state_dict if key.endswith("mlp.out.bias")]:
            state_dict[key] = state_dict[key].reshape(7, -1)
        return state_dict


class MistypedImport(Llama):
    def prepare_model(self, hf_model):
        if hf_model.config.mlp_bias:
            import einopps  # noqa: F401


class NeedsLibraryWhenBooting(Llama):
    def prepare_loading(self, model_name, model_kwargs):
        raise ImportError("loading needs the optional package timm")


class FixedEpsilon(Llama):
    def prepare_model(self, hf_model):
        hf_model.model.norm.variance_epsilon = 1e-6


class ForcesActivationWhenBooting(Llama):
    def prepare_loading(self, model_name, model_kwargs):
        model_kwargs["config"].hidden_act = "silu"


class TransposesSquareWeights(Llama):
    def preprocess_weights(self, state_dict):
        square = [key for key, w in state_dict.items() if key.endswith("mlp.out.weight") and len(set(w.shape)) == 1]
        return state_dict | {key: state_dict[key].T.contiguous() for key in square}


class DropsMlpBias(Llama):
    def preprocess_weights(self, state_dict):
        return {key: w * 0 if key.endswith("mlp.out.bias") else w for key, w in state_dict.items()}


class TwoFaults(TransposesSquareWeights, DropsMlpBias):
    """Both have the same symptom at the same hook."""

    def preprocess_weights(self, state_dict):
        return DropsMlpBias.preprocess_weights(self, super().preprocess_weights(state_dict))


class EmbeddingWithoutMultiplier(Granite):
    def _build_embedding_bridge(self):
        return EmbeddingBridge(name="model.embed_tokens")


class BlocksWithoutMultiplier(Granite):
    def __init__(self, cfg):
        super().__init__(cfg)
        block = self.component_mapping["blocks"]
        self.component_mapping["blocks"] = BlockBridge(name=block.name, submodules=block.submodules)


class ResidPostIsPre(Llama):
    def __init__(self, cfg):
        super().__init__(cfg)
        block = self.component_mapping["blocks"]
        block.hook_aliases = block.hook_aliases | {"hook_resid_post": "hook_in"}


class WrongMlpWidth(Llama):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.cfg.d_mlp = 4 * cfg.d_model


@llama_with("attn")
class HeadsInReverse:
    @property
    def W_O(self):
        return super().W_O.flip(0)


@llama_with("attn")
class HeadResultsDoubled:
    _result_contribution_scale = 2.0


@llama_with("mlp")
class MlpInputEditsDropped:
    def forward(self, hidden):
        self.hook_in(hidden.clone())
        return self.hook_out(self.original_component(hidden))


@llama_with("mlp")
class InPlaceEditsDropped:
    def forward(self, hidden):
        result = self.original_component(self.hook_in(hidden))
        copy = result.clone()
        hooked = self.hook_out(copy)
        return result if hooked is copy else hooked


@llama_with("mlp")
class OtherPathWhenHooked:
    def forward(self, hidden):
        return super().forward(hidden) * (1.1 if self.hook_out.fwd_hooks else 1)


@llama_with("mlp")
class OtherPathUnderBackwardHooks:
    def forward(self, hidden):
        return super().forward(hidden) * (1.1 if self.hook_in.bwd_hooks else 1)


@llama_with("attn")
class ForgetsCache:
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs | {"past_key_values": None})


@llama_with("attn")
class NoRotationWhenDecoding:
    def forward(self, *args, **kwargs):
        cos, sin = kwargs["position_embeddings"]
        if cos.shape[1] == 1:
            kwargs["position_embeddings"] = (torch.ones_like(cos), torch.zeros_like(sin))
        return super().forward(*args, **kwargs)


@llama_with("attn")
class NoMaskWhenDecoding:
    def forward(self, *args, **kwargs):
        decoding = kwargs["position_embeddings"][0].shape[1] == 1
        return super().forward(*args, **kwargs | ({"attention_mask": None} if decoding else {}))


@mixed_into(shipped.Qwen3NextArchitectureAdapter, "linear_attn")
class MixerIgnoresMask:
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs | {"attention_mask": None})


@llama_with("attn")
class AttendsToPadding:
    def forward(self, *args, **kwargs):
        mask = kwargs.get("attention_mask")
        if mask is not None and mask.is_floating_point() and mask.shape[-1] == mask.shape[-2]:
            kwargs["attention_mask"] = torch.full_like(mask, -1e9).triu(1)
        return super().forward(*args, **kwargs)


@llama_with("attn")
class FirstRowsMaskForAll:
    def forward(self, *args, **kwargs):
        if (mask := kwargs.get("attention_mask")) is not None:
            kwargs["attention_mask"] = mask[:1].expand_as(mask)
        return super().forward(*args, **kwargs)


@llama_with("mlp")
class DetachedMlp:
    def forward(self, hidden):
        return super().forward(hidden.detach())


@llama_with("mlp")
class NanGradient:
    def forward(self, hidden):
        return super().forward(hidden) + (hidden * 0).sqrt()


@llama_with("mlp")
class OverwritesWhatBackwardNeeds:
    def forward(self, hidden):
        one = (hidden * 0).exp()
        return super().forward(hidden) * one.mul_(1)


@llama_with("mlp")
class ReturnsNan:
    def forward(self, hidden):
        return super().forward(hidden) * float("nan")


class RefusesEverything(Llama):
    def prepare_model(self, hf_model):
        raise NotImplementedError("this adapter supports no model yet")


class FatalWithMlpBias(Llama):
    """Subclasses say how the process ends."""

    def prepare_model(self, hf_model):
        if hf_model.config.mlp_bias:
            self.die()


class Hangs(FatalWithMlpBias):
    def die(self):
        time.sleep(600)


class Exits(FatalWithMlpBias):
    def die(self):
        os._exit(0)


class Segfaults(FatalWithMlpBias):
    def die(self):
        ctypes.string_at(0)


class EatsMemory(FatalWithMlpBias):
    def die(self):
        self.hoard = [torch.ones(2**25) for _ in range(24)]
        time.sleep(5)


HOSTILE = "<script>alert('x')</script> | \"quoted\" ``` \x1b[31m ]]> @team"


class HostileMessage(Llama):
    def prepare_model(self, hf_model):
        raise IndexError(HOSTILE)
