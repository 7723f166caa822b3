"""A custom-code model for the tests: Llama's body under a head that scales its logits."""

from transformers import LlamaConfig, LlamaForCausalLM


class ToyConfig(LlamaConfig):
    model_type = "toy"

    def __init__(self, output_multiplier=0.5, **kwargs):
        super().__init__(**kwargs)
        self.output_multiplier = output_multiplier


class ToyForCausalLM(LlamaForCausalLM):
    config_class = ToyConfig

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        result = super().forward(input_ids, attention_mask=attention_mask, position_ids=position_ids, **kwargs)
        result.logits = result.logits * self.config.output_multiplier
        return result
