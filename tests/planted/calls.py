"""Adapters whose bridge gets one option of one call wrong."""

import torch
from transformer_lens.model_bridge import supported_architectures as shipped

LLAMA, GPT2 = "LlamaForCausalLM", "GPT2LMHeadModel"
Llama, Gpt2 = shipped.LlamaArchitectureAdapter, shipped.GPT2ArchitectureAdapter


def bridge_of(adapter):
    """An adapter whose bridge has the decorated class mixed in."""

    def decorate(mixin):
        def setup_hook_compatibility(self, bridge):
            getattr(super(planted, self), "setup_hook_compatibility", lambda _: None)(bridge)
            if not isinstance(bridge, mixin):
                object.__setattr__(bridge, "__class__", type(type(bridge).__name__, (mixin, type(bridge)), {}))

        members = {"setup_hook_compatibility": setup_hook_compatibility, "__module__": __name__}
        planted = type(mixin.__name__, (adapter,), members)
        return planted

    return decorate


@bridge_of(Llama)
class ResumesWithoutMaskPositions:
    def forward(self, input, **options):
        if options.get("start_at_layer") is not None:
            options["position_ids"] = torch.arange(input.shape[1])[None]
        return super().forward(input, **options)


@bridge_of(Llama)
class StopsBeforeLastBlock:
    def forward(self, input, stop_at_layer=None, **options):
        layer = -1 if stop_at_layer == len(self.blocks) else stop_at_layer
        return super().forward(input, stop_at_layer=layer, **options)


@bridge_of(Gpt2)
class LossAveragesOverPadding:
    def loss_fn(self, logits, tokens, attention_mask=None, per_token=False):
        return super().loss_fn(logits, tokens, per_token=per_token)


class LossInvertsBooleanMask(Llama):
    bool_4d_mask_is_keep = False


@bridge_of(Llama)
class GapCountsAsContext:
    def forward(self, input, attention_mask=None, **options):
        if attention_mask is not None and attention_mask.ndim == 2:
            attention_mask = attention_mask.cummax(1).values
        return super().forward(input, attention_mask=attention_mask, **options)


@bridge_of(Llama)
class GeneratesFromRightPadding:
    def generate(self, input, attention_mask=None, **options):
        if attention_mask is not None and not attention_mask[:, -1].all():
            attention_mask = None
        return super().generate(input, attention_mask=attention_mask, **options)


@bridge_of(Llama)
class StreamDropsLastChunk:
    def generate_stream(self, input, **options):
        chunks = list(super().generate_stream(input, **options))
        yield from chunks[:-1] or chunks


@bridge_of(Llama)
class PiecesAlwaysHaveBos:
    def to_str_tokens(self, input, prepend_bos=None, padding_side=None):
        return super().to_str_tokens(input, True, padding_side)


@bridge_of(Llama)
class AlwaysPadsRight:
    def to_tokens(self, input, prepend_bos=None, padding_side=None, **options):
        return super().to_tokens(input, prepend_bos, "right", **options)


class SlicesKeysOfPattern(Llama):
    def setup_hook_compatibility(self, bridge):
        for block in bridge.blocks:
            block.attn.hook_pattern.pos_dim = -1


@bridge_of(Llama)
class CachingHooksIgnoreFilter:
    def get_caching_hooks(self, names_filter=None, **options):
        return super().get_caching_hooks(names_filter and (lambda name: name.endswith("hook_out")), **options)


class GateOnCfgStaysShut(Gpt2):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.cfg.__class__ = type(type(self.cfg).__name__, (type(self.cfg),), {"_bind_bridge": lambda *_: None})


@bridge_of(Llama)
class ResetRemovesPermanentHooks:
    def reset_hooks(self, **options):
        super().reset_hooks(**options | {"including_permanent": True})


@bridge_of(Llama)
class FailedRunLeaksHooks:
    def run_with_hooks(self, input, fwd_hooks=(), **options):
        try:
            return super().run_with_hooks(input, fwd_hooks=list(fwd_hooks), **options)
        except KeyError:
            self.add_hook(*fwd_hooks[0])
            raise


class ClaimsToBeLikeOthers(Llama):
    """It makes TL refuse what TL rightly refuses on MPT, RWKV and BERT."""

    alibi_from_column_index = True
    supports_batched_generation = False
    supports_causal_loss = False


@bridge_of(shipped.MambaArchitectureAdapter)
class StateReadsLeftPadding:
    def generate(self, input, attention_mask=None, **options):
        return super().generate(input, **options)


@bridge_of(shipped.Mamba2ArchitectureAdapter)
class GeneratesFromReversedPrompt:
    def generate(self, input, **options):
        return super().generate(input.flip(1), **options)


@bridge_of(shipped.LEDArchitectureAdapter)
class HfGenerateSamplesHot:
    def hf_generate(self, input, **options):
        return super().hf_generate(input, **options | ({"temperature": 5.0} if options.get("do_sample") else {}))


@bridge_of(shipped.LEDArchitectureAdapter)
class EncodesReversedPrompt:
    def generate(self, input, **options):
        return super().generate(input.flip(1), **options)


@bridge_of(shipped.T5Gemma2ArchitectureAdapter)
class EncoderReadsLeftPadding:
    def generate(self, input, attention_mask=None, **options):
        return super().generate(input, **options)


@bridge_of(shipped.JambaArchitectureAdapter)
class StringsRunReversed:
    def forward(self, input, **options):
        return super().forward(input[::-1] if isinstance(input, str) else input, **options)


PLANTED = [
    ("partial_forward", LLAMA, ResumesWithoutMaskPositions, ""),
    ("partial_forward", LLAMA, StopsBeforeLastBlock, ""),
    ("loss", GPT2, LossAveragesOverPadding, ""),
    ("loss", LLAMA, LossInvertsBooleanMask, ""),
    ("loss", LLAMA, GapCountsAsContext, ""),
    ("generation", LLAMA, GeneratesFromRightPadding, ""),
    ("generation", LLAMA, StreamDropsLastChunk, ""),
    ("strings", LLAMA, PiecesAlwaysHaveBos, ""),
    ("strings", LLAMA, AlwaysPadsRight, ""),
    ("cache_options", LLAMA, SlicesKeysOfPattern, ""),
    ("cache_options", LLAMA, CachingHooksIgnoreFilter, ""),
    ("lifecycle", GPT2, GateOnCfgStaysShut, ""),
    ("lifecycle", LLAMA, ResetRemovesPermanentHooks, ""),
    ("lifecycle", LLAMA, FailedRunLeaksHooks, ""),
]
