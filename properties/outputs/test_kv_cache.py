from typing import Any

import torch
import transformers
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import Excuse, hf_alone
from harness.checking.padding import padded_batch, unpadded_rows
from harness.models.inputs import InputKind
from harness.models.specimen import Specimen
from harness.models.standalone import comparable, output
from harness.models.tolerance import agree_easily

_HF_DIFFERS = "HF's own cached decoding differs from its full pass"


def generated(bridge: Any, ids: Tensor, **padding: Tensor) -> Any:
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "output_logits": True}
    return bridge.generate(ids, max_new_tokens=3, use_past_kv_cache=True, **options, **padding)


def generated_logits_are_full_pass(bridge: Any, hf: Any, text: Tensor) -> tuple[Tensor, Tensor]:
    """Each step of generate() with the KV cache has the logits of HF's full forward pass."""
    result = generated(bridge, text)
    full = output(hf, result.sequences[:, :-1], {})[:, -3:]
    return comparable(bridge, torch.stack(result.logits, 1)), comparable(bridge, full)


def unpadded_steps(hf: Any, sequences: Tensor, mask: Tensor) -> Tensor:
    rows = unpadded_rows(hf, sequences[:, :-1], torch.nn.functional.pad(mask, (0, 2), value=1), {})
    return torch.stack([row[-3:] for row in rows])


def padded_generation_is_full_pass(bridge: Any, hf: Any, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """From left-padded prompts, each cached step has the logits of HF's full pass over the unpadded row."""
    result = generated(bridge, ids, attention_mask=mask)
    full = unpadded_steps(hf, result.sequences, mask)
    return comparable(bridge, torch.stack(result.logits, 1)), comparable(bridge, full)


def in_two_steps(model: Any, config: Any, x: Tensor, kw: dict[str, Any]) -> Tensor:
    past = transformers.DynamicCache(config=config)
    if "decoder_input_ids" in kw:
        past = transformers.EncoderDecoderCache(past, transformers.DynamicCache(config=config))
        steps = [(x, kw | {"decoder_input_ids": part}) for part in kw["decoder_input_ids"].tensor_split(2, 1)]
    else:
        steps = [(part, kw) for part in x.tensor_split(2, 1)]
    return torch.cat([output(model, x, kw | {"past_key_values": past, "use_cache": True}) for x, kw in steps], 1)


def continuation_is_full_pass(bridge: Any, hf: Any, first: Tensor, rest: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Feeding the tokens in two parts through past_key_values gives HF's full forward pass."""
    return comparable(bridge, in_two_steps(bridge, hf.config, first, rest)), comparable(bridge, output(hf, first, rest))


def _hf_decodes_exactly(specimen: Specimen, ids: Tensor, mask: Tensor) -> bool:
    """HF's kernels can agree on the prompt and part after it."""
    options = {"do_sample": False, "eos_token_id": None, "use_cache": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    results = (hf.generate(ids, attention_mask=mask, max_new_tokens=3, **options) for hf in specimen.kernels)
    return all(agree_easily(torch.stack(r.logits, 1), unpadded_steps(specimen.hf, r.sequences, mask)) for r in results)


def _check_generation(specimen: Specimen, check: Check) -> None:
    def excuse(ids: Tensor, mask: Tensor) -> Excuse:
        return hf_alone(lambda: _hf_decodes_exactly(specimen, ids, mask), _HF_DIFFERS)

    ids, mask = padded_batch(specimen)
    padded = specimen.case.padding == "left" and not mask.all() and specimen.mode == "raw"
    if check(generated_logits_are_full_pass, unless=excuse(specimen.text, torch.ones_like(mask))) and padded:
        check(padded_generation_is_full_pass, ids=ids, mask=mask, unless=excuse(ids, mask))


@claim(cases="some")
def test_kv_cache(specimen: Specimen, check: Check) -> None:
    """Cached decoding gives the logits of a full forward pass, where the adapter claims supports_kv_cache."""
    adapter, hf, text = specimen.adapter, specimen.hf, specimen.text
    if not (specimen.head and adapter.supports_generation and getattr(adapter, "supports_kv_cache", True)):
        check.skip("the adapter claims no cached generation")
    if not hasattr(hf, "generate"):
        check.skip("the model itself has no cache")
    if not specimen.has_decoder:  # TL's generate() never caches for an encoder-decoder.
        _check_generation(specimen, check)
    first, rest = (specimen.x if specimen.input_kind is InputKind.MEDIA else text), specimen.text_kw
    if specimen.case.length > 1:
        excuse = hf_alone(
            lambda: agree_easily(in_two_steps(hf, hf.config, first, rest), output(hf, first, rest)), _HF_DIFFERS
        )
        check(continuation_is_full_pass, first=first, rest=rest, unless=excuse)
