"""Adapters that misdescribe a model, leave part of it out, or process its weights by halves."""

import torch
from transformer_lens.model_bridge import supported_architectures as shipped
from transformer_lens.model_bridge.generalized_components import ParallelBlockBridge

LLAMA, GPT2, NEOX = "LlamaForCausalLM", "GPT2LMHeadModel", "GPTNeoXForCausalLM"
MIXTRAL, QWEN3_NEXT = "MixtralForCausalLM", "Qwen3NextForCausalLM"
Llama, Gpt2, Neox = shipped.LlamaArchitectureAdapter, shipped.GPT2ArchitectureAdapter, shipped.NeoxArchitectureAdapter
Mixtral, Qwen3Next = shipped.MixtralArchitectureAdapter, shipped.Qwen3NextArchitectureAdapter


def sublayer(adapter, name):
    return adapter.component_mapping["blocks"].submodules[name]


def mix_in(part, mixin):
    part.__class__ = type(type(part).__name__, (mixin, type(part)), {})


class NoValueHook(Llama):
    def __init__(self, cfg):
        super().__init__(cfg)
        attn = sublayer(self, "attn")
        attn.hook_aliases = {alias: target for alias, target in attn.hook_aliases.items() if alias != "hook_v"}


class AlwaysParallel(Neox):
    """As TL 3.7.1 had it."""

    def __init__(self, cfg):
        super().__init__(cfg)
        blocks = self.component_mapping["blocks"]
        self.component_mapping["blocks"] = ParallelBlockBridge(name=blocks.name, submodules=blocks.submodules)


class RouterLeftOut(Mixtral):
    def __init__(self, cfg):
        super().__init__(cfg)
        mlp = sublayer(self, "mlp")
        self.component_mapping["blocks"].submodules["mlp"] = type(mlp)(name=mlp.name, config=self.cfg)


class NoExpertWeights(Mixtral):
    def __init__(self, cfg):
        super().__init__(cfg)
        mlp = sublayer(self, "mlp")
        mlp.hook_aliases = {k: v for k, v in mlp.hook_aliases.items() if k != "hook_expert_weights"}


class TokensAreNotShown(Llama):
    class Mixin:
        def forward(self, ids):
            return self.hook_out(self.original_component(ids))

    def __init__(self, cfg):
        super().__init__(cfg)
        mix_in(self.component_mapping["embed"], self.Mixin)


class MlpGateOpensNothing(Llama):
    class Mixin:
        def _capture_mlp_in(self, module, args):
            return None

    def __init__(self, cfg):
        super().__init__(cfg)
        mix_in(self.component_mapping["blocks"], self.Mixin)


class ConvolutionHasNoPositionAxis(shipped.Mamba2ArchitectureAdapter):
    def __init__(self, cfg):
        super().__init__(cfg)
        sublayer(self, "mixer").submodules["conv1d"].hook_out.pos_dim = 1


class FoldsHalfAndSaysNone(Llama):
    supports_fold_ln = False

    def postprocess_weights(self, bridge):
        bridge.unembed.weight.data *= bridge.ln_final.weight.data
        bridge.ln_final.weight.data.fill_(1)


class UsualEpsilon(Llama):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.cfg.eps = 1e-6


class UsualActivation(Llama):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.cfg.act_fn = "silu"


class ParallelInNameOnly(Neox):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.cfg.parallel_attn_mlp = True


class GainLeftInFinalNorm(Llama):
    def postprocess_weights(self, bridge):
        bridge.ln_final.weight.data *= 2
        bridge.unembed.weight.data /= 2


class MlpWritesAMean(Gpt2):
    def postprocess_weights(self, bridge):
        bridge.blocks[-1].mlp.out.weight.data += 0.1


class GateInQueryWeight(Qwen3Next):
    """As TL 3.7.1 had it."""

    class Mixin:
        @property
        def W_Q(self):
            return self.q.weight.unflatten(0, (self.config.n_heads, -1)).mT

    def __init__(self, cfg):
        super().__init__(cfg)
        mix_in(sublayer(self, "attn"), self.Mixin)


class MlpWidensHalfPrecision(Llama):
    class Mixin:
        def forward(self, hidden):
            result = super().forward(hidden)
            return result.to(torch.promote_types(result.dtype, torch.float32))

    def __init__(self, cfg):
        super().__init__(cfg)
        mix_in(sublayer(self, "mlp"), self.Mixin)


class MlpLosesBitsInHalfPrecision(Llama):
    class Mixin:
        def forward(self, hidden):
            result = super().forward(hidden)
            return result + 64 - 64 if result.element_size() == 2 else result

    def __init__(self, cfg):
        super().__init__(cfg)
        mix_in(sublayer(self, "mlp"), self.Mixin)


PLANTED = [
    ("hook_surface", LLAMA, NoValueHook, ""),
    ("hook_surface", NEOX, AlwaysParallel, "use_parallel_residual"),
    ("hook_surface", MIXTRAL, RouterLeftOut, ""),
    ("hook_surface", MIXTRAL, NoExpertWeights, ""),
    ("hook_surface", LLAMA, TokensAreNotShown, ""),
    ("hook_values", LLAMA, MlpGateOpensNothing, "hook_flags"),
    ("cache_options", "Mamba2ForCausalLM", ConvolutionHasNoPositionAxis, ""),
    ("weight_processing", LLAMA, FoldsHalfAndSaysNone, ""),
    ("config_values", LLAMA, UsualEpsilon, "rms_norm_eps"),
    ("config_values", LLAMA, UsualActivation, "hidden_act"),
    ("config_values", NEOX, ParallelInNameOnly, "use_parallel_residual"),
    ("weight_processing", LLAMA, GainLeftInFinalNorm, ""),
    ("weight_processing", GPT2, MlpWritesAMean, ""),
    ("config_shapes", QWEN3_NEXT, GateInQueryWeight, ""),
    ("precision", LLAMA, MlpLosesBitsInHalfPrecision, ""),
    ("precision", LLAMA, MlpWidensHalfPrecision, ""),
]
