"""Hooks that hold the wrong tensor, and edits that have the wrong effect."""

import torch
from broken_adapters import InPlaceEditsDropped, Llama, llama_with
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import supported_architectures as shipped

LLAMA = "LlamaForCausalLM"


def llama_aliasing(sublayer, **aliases):
    def __init__(self, cfg):
        Llama.__init__(self, cfg)
        part = self.component_mapping["blocks"].submodules[sublayer]
        part.hook_aliases = part.hook_aliases | aliases

    return __init__


class QueriesAndKeysSwapped(Llama):
    __init__ = llama_aliasing("attn", hook_q="k.hook_out", hook_k="q.hook_out")


class BranchesSwapped(Llama):
    __init__ = llama_aliasing("mlp", hook_pre="in.hook_out", hook_pre_linear="gate.hook_out")


class NormsMappedCrosswise(Llama):
    """The mapping itself is wrong, so an oracle that trusted it would agree."""

    def __init__(self, cfg):
        super().__init__(cfg)
        block = self.component_mapping["blocks"].submodules
        block["ln1"].name, block["ln2"].name = block["ln2"].name, block["ln1"].name


class TransposingHook(HookPoint):
    def __call__(self, value):
        return super().__call__(value.mT).mT


@llama_with("attn")
class PatternTransposed:
    def forward(self, *args, **kwargs):
        self.hook_pattern.__class__ = TransposingHook
        return super().forward(*args, **kwargs)


class PatternIsPositionBias(shipped.T5ArchitectureAdapter):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.component_mapping["encoder_blocks"].submodules["attn"].requires_relative_position_bias = False


@llama_with("mlp")
class EditAppliedTwice:
    def forward(self, hidden):
        result = self.original_component(self.hook_in(hidden))
        return 2 * self.hook_out(result.clone()) - result


@llama_with("mlp")
class EqualEditLosesItsGraph:
    def forward(self, hidden):
        result = self.original_component(self.hook_in(hidden))
        hooked = self.hook_out(result)
        return result if torch.equal(hooked, result) else hooked


@llama_with("mlp")
class ChangedValuesTakeAnotherPath:
    def forward(self, hidden):
        hooked = self.hook_in(hidden.clone())
        return self.hook_out(self.original_component(hooked) * (1 if torch.equal(hooked, hidden) else 1.1))


@llama_with("mlp")
class BackwardHookSeesHalf:
    def forward(self, hidden):
        result = self.original_component(self.hook_in(hidden))
        return (self.hook_out(result) + result) / 2 if self.hook_out.bwd_hooks else self.hook_out(result)


class DeafHook(HookPoint):
    def __call__(self, value):
        super().__call__(value.clone())
        return value


@llama_with("attn")
class PatternEditsDroppedInSilence:
    def forward(self, *args, **kwargs):
        self.hook_pattern.__class__ = DeafHook
        return super().forward(*args, **kwargs)


class RotatesEveryLayer(shipped.SmolLM3ArchitectureAdapter):
    def __init__(self, cfg):
        super().__init__(cfg)
        attention = self.component_mapping["blocks"].submodules["attn"]
        attention.__class__ = type(attention).__mro__[1]


PLANTED = [
    ("hook_values", LLAMA, QueriesAndKeysSwapped, ""),
    ("hook_values", LLAMA, BranchesSwapped, ""),
    ("hook_values", LLAMA, NormsMappedCrosswise, ""),
    ("hook_values", "T5ForConditionalGeneration", PatternIsPositionBias, ""),
    ("hook_edits", LLAMA, EditAppliedTwice, ""),
    ("hook_edits", LLAMA, InPlaceEditsDropped, "edit"),
    ("hook_edits", LLAMA, EqualEditLosesItsGraph, ""),
    ("hook_edits", LLAMA, ChangedValuesTakeAnotherPath, ""),
    ("hook_edits", LLAMA, BackwardHookSeesHalf, ""),
    ("hook_liveness", LLAMA, PatternEditsDroppedInSilence, ""),
]
