"""An adapter for HyperCLOVA X, which TransformerLens 4.5.0 lacks: a first draft, and the draft mended."""

from typing import Any

from transformer_lens.model_bridge.generalized_components import RMSNormalizationBridge
from transformer_lens.model_bridge.supported_architectures.granite import GraniteArchitectureAdapter


class Draft(GraniteArchitectureAdapter):
    """The config has Granite's multipliers, so Granite's adapter looks right."""


class Mended(Draft):
    def output_logits_scale(self) -> float:
        return float(self.cfg.logits_scaling)  # Granite divides by it; this model multiplies.

    def prepare_model(self, hf_model: Any) -> None:
        super().prepare_model(hf_model)
        if hf_model.config.use_post_norm:  # Each sublayer's output is normalised before it is added.
            block = self.component_mapping["blocks"]
            posts = {
                "ln1_post": RMSNormalizationBridge(name="post_norm1", config=self.cfg),
                "ln2_post": RMSNormalizationBridge(name="post_norm2", config=self.cfg),
            }
            self.component_mapping["blocks"] = type(block)(
                name=block.name,
                submodules=block.submodules | posts,
                residual_contribution_scale=self.cfg.residual_multiplier,
                scaled_attn_submodule="ln1_post",
                scaled_mlp_submodule="ln2_post",
            )
