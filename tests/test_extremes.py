"""Faults that only the far end of a range shows are found, and shrunk to where they begin."""

import pytest
from broken_adapters import Granite, Llama, llama_with


class MatchesLayerNumberAsPrefix(Llama):
    def prepare_model(self, hf_model):
        for name, weight in hf_model.named_parameters():
            if name.startswith("model.layers.1") and not name.startswith("model.layers.1."):
                weight.data.mul_(0.5)


@llama_with("mlp")
class ForgetsLateTokens:
    def forward(self, *args, **kwargs):
        result = super().forward(*args, **kwargs).clone()
        result[:, 39:] = 0
        return result


class ClampsTheScale(Granite):
    def output_logits_scale(self):
        return 1 / min(self.cfg.logits_scaling, 10)


class AssumesSmallGroups(Llama):
    def prepare_model(self, hf_model):
        if self.cfg.n_heads >= 7 * (self.cfg.n_key_value_heads or self.cfg.n_heads):
            hf_model.model.layers[0].self_attn.v_proj.weight.data.mul_(0.5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(
    ("key", "name", "adapter", "boundary"),
    [
        ("llama", "hf_parity", MatchesLayerNumberAsPrefix, "from 11 layers"),
        ("llama", "hf_parity", ForgetsLateTokens, "from 40 tokens"),
        ("granite", "logit_scale", ClampsTheScale, "from logits_scaling=10.1"),
        ("llama", "hf_parity", AssumesSmallGroups, "from 7 query heads for each KV head"),
    ],
)
def test_a_fault_at_an_extreme_is_shrunk_to_its_boundary(check, key, name, adapter, boundary, seed):
    result = check(key, name, adapter=adapter, profile="ci", seed=seed)[name]
    assert [finding.boundaries for finding in result.findings if finding.is_new()] == [[boundary]]
