"""Adapters as a pull request might leave them."""

import torch
from transformer_lens.model_bridge import supported_architectures as shipped

GPT2, Phi = shipped.GPT2ArchitectureAdapter, shipped.PhiArchitectureAdapter
BitNet, Llama = shipped.BitNetArchitectureAdapter, shipped.LlamaArchitectureAdapter


class RefusesEverything(GPT2):
    def __init__(self, cfg):
        raise NotImplementedError("GPT-2 is not supported")


class RefusesUnscaledAttention(GPT2):
    def prepare_model(self, hf_model):
        if not hf_model.config.scale_attn_weights:
            raise NotImplementedError("unscaled attention is not supported")


class MendsUnscaledAttention(GPT2):
    def prepare_model(self, hf_model):
        """TL divides every score by the root of the head size, so multiply the queries by it."""
        for block in hf_model.transformer.h if not hf_model.config.scale_attn_weights else ():
            for weight in (block.attn.c_attn.weight, block.attn.c_attn.bias):
                weight.data[..., : self.cfg.d_model] *= self.cfg.d_head**0.5


class RoundsDifferently(GPT2):
    def prepare_model(self, hf_model):
        for weight in hf_model.parameters():
            weight.data.copy_(weight.data / 3 * 3)


class WithoutCompatibilityMode(Phi):
    supports_compatibility_mode = False


class SecondBugInLargerModels(BitNet):
    def preprocess_weights(self, state_dict):
        state_dict = super().preprocess_weights(state_dict)
        if self.cfg.n_heads > 4:
            last = f"blocks.{self.cfg.n_layers - 1}.mlp.out.weight"
            state_dict[last] = 1.02 * state_dict[last]
        return state_dict


class DropsAnAlias(Llama):
    def __init__(self, cfg):
        super().__init__(cfg)
        mlp = self.component_mapping["blocks"].submodules["mlp"]
        mlp.hook_aliases = {name: target for name, target in mlp.hook_aliases.items() if name != "hook_pre_linear"}


class ChangesWhatNoPropertyReads(Llama):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.cfg.initializer_range = 7.0
        self.cfg.novelty = torch.float16


class StatesItsRotaryBase(Llama):
    def prepare_model(self, hf_model):
        self.cfg.rotary_base = hf_model.config.rope_parameters["rope_theta"]
