import functools
from typing import Any

import torch
import transformers
from torch import Tensor

from harness.checking.call_options import Options, Row, check_options, is_plain
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import Excuse, hf_alone, hf_raises
from harness.checking.masks import SHORTEST, hf_arguments, real_tokens
from harness.checking.reproducer import Probe
from harness.models.specimen import Specimen
from harness.models.standalone import input_of, logits_in, output
from harness.models.tolerance import agree_easily

_MASKS = ("none", "left", "right", "gap")
_SAMPLING = ("greedy", "temperature", "top_k", "top_p", "penalties", "top_k_and_p")
_CALLS = ("generate", "generate_stream", "hf_generate")
_STOPS = ("never", "eos", "one_row", "criterion")
_SETTINGS = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "min_length",
    "no_repeat_ngram_size",
    "forced_bos_token_id",
    "forced_eos_token_id",
)


def prompts(text: Tensor, mask: str) -> tuple[Tensor, Tensor]:
    real = real_tokens(text, mask)
    return text * real, real.long()


def left_padded(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The same prompts in the only layout from which HF's decoders generate."""
    order = mask.argsort(dim=1, stable=True)
    return ids.gather(1, order), mask.gather(1, order)


def hf_generates(hf: Any, x: Tensor, mask: Tensor | None, **options: Any) -> Any:
    if mask is not None and not hf.config.is_encoder_decoder:
        x, mask = left_padded(x, mask)
    defaults: dict[str, Any] = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    defaults |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True, "attention_mask": mask}
    torch.manual_seed(0)
    return transformers.GenerationMixin.generate(hf, x, **defaults | options)  # Whisper's own would add a prompt.


def steps_have_hfs_logits(
    bridge: Any, hf: Any, text: Tensor, prompt: str, mask: str, cached: bool
) -> tuple[Tensor, Tensor]:
    """Each step of generate() has the logits that HF's has, wherever the prompt's padding is."""
    ids, real = prompts(text, mask)
    given: dict[str, Any] = {} if mask == "none" else {"attention_mask": real}
    if prompt == "positions":
        given["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "output_logits": True}
    x = hf.get_input_embeddings()(ids) if prompt == "embeddings" else ids
    ours = bridge.generate(x, max_new_tokens=3, use_past_kv_cache=cached, **options, **given)
    return torch.stack(ours.logits), torch.stack(hf_generates(hf, ids, real).logits)


def steps_by_every_way(hf: Any, eager_hf: Any, text: Tensor, mask: str) -> list[Tensor]:
    """HF's logits at each step: under each kernel, with and without its cache, and from the unpadded rows."""
    ids, real = prompts(text, mask)
    ways = [(model, cached) for model in dict.fromkeys([hf, eager_hf]) for cached in (True, False)]
    answers = [torch.stack(hf_generates(model, ids, real, use_cache=cached).logits) for model, cached in ways]
    rows = [row[kept.bool()][None] for row, kept in zip(ids, real, strict=True)]
    unpadded = [torch.stack(hf_generates(hf, row, torch.ones_like(row)).logits) for row in rows]
    return [*answers, torch.cat(unpadded, 1)]


def steps_are_one_of_hfs_answers(
    bridge: Any, hf: Any, eager_hf: Any, text: Tensor, mask: str, cached: bool
) -> tuple[Tensor, Tensor]:
    """Where HF's ways of decoding disagree, generate() has the logits of one of them."""
    ours = steps_have_hfs_logits(bridge, hf, text, "tokens", mask, cached)[0]
    return ours, min(steps_by_every_way(hf, eager_hf, text, mask), key=lambda theirs: (ours - theirs).abs().max())


def first_step_follows_last_real_token(bridge: Any, hf: Any, text: Tensor, cached: bool) -> tuple[Tensor, Tensor]:
    """Even a model that cannot ignore right padding starts from the logits at the prompt's last real token."""
    ids, real = prompts(text[:1], "right")
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "output_logits": True}
    ours = bridge.generate(ids, attention_mask=real, max_new_tokens=1, use_past_kv_cache=cached, **options)
    return ours.logits[0], output(hf, ids, {"attention_mask": real})[real.bool()][-1:]


def media_steps_have_hfs_logits(
    bridge: Any, hf: Any, x: Tensor, kw: dict[str, Any], cached: bool
) -> tuple[Tensor, Tensor]:
    """From pixels or audio, each step of generate() has the logits that HF's has."""
    given = {name: value for name, value in kw.items() if x.is_floating_point() or name != "decoder_input_ids"}
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "output_logits": True}
    ours = bridge.generate(x, max_new_tokens=3, use_past_kv_cache=cached, **options, **given)
    theirs = hf_generates(hf, x, None if x.is_floating_point() else torch.ones_like(x), **given)
    return torch.stack(ours.logits), torch.stack(theirs.logits)


def sampling_options(sampling: str, call: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """As TL takes them, and as HF does."""
    ways: dict[str, dict[str, Any]] = {
        "temperature": {"temperature": 0.3},
        "top_k": {"top_k": 3},
        "top_p": {"top_p": 0.3, "temperature": 0.7},
        "top_k_and_p": {"top_k": 9, "top_p": 0.2},
        "penalties": {"repetition_penalty": 0.2, "temperature": 0.5},
    }
    ours = {"do_sample": sampling != "greedy", **ways.get(sampling, {})}
    if call == "hf_generate":
        return ours, dict(ours)
    theirs = ({"top_k": 0} if ours["do_sample"] else {}) | ours
    if sampling == "penalties":  # TL subtracts its frequency penalty after the temperature, and HF has none.
        ours["freq_penalty"] = 3.0
        theirs["logits_processor"] = [lambda ids, scores: scores.scatter_add(1, ids, -1.5 * scores.new_ones(ids.shape))]
    return ours, theirs


class EndsWith(transformers.StoppingCriteria):
    def __init__(self, token: int) -> None:
        self.token = token

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return input_ids[:, -1] == self.token


def tokens_are_hfs(
    bridge: Any, hf: Any, text: Tensor, call: str, sampling: str, stop: str, mask: str, cached: bool
) -> tuple[Tensor, Tensor]:
    """From one seed, generate(), generate_stream() and hf_generate() give the tokens of HF's generate()."""
    mask = "none" if sampling == "penalties" else mask  # `padding_is_not_penalised` looks at that pair more sharply.
    ids, real = prompts(text[:1] if stop == "one_row" else text.repeat(8, 1)[:8], mask)
    if call == "hf_generate" and not hf.config.is_encoder_decoder:
        ids, real = left_padded(ids, real)
    ours, theirs = sampling_options(sampling, call)
    ours |= {"max_new_tokens": 3, "stop_at_eos": stop != "never", "use_past_kv_cache": cached}
    ours |= {} if mask == "none" else {"attention_mask": real}
    ours |= {"max_tokens_per_yield": 2} if call == "generate_stream" else {}
    expected = hf_generates(hf, ids, real, **theirs).sequences
    start, last = expected.shape[1] - 3, int(expected[0, -2])
    if stop != "never":  # A token that the first row does reach.
        ending: dict[str, Any] = {"eos_token_id": last if stop == "one_row" else [2, last]}
        if stop == "criterion":
            ending = {"eos_token_id": 2, "stopping_criteria": [EndsWith(last)]}
        ours |= ending
        expected = hf_generates(hf, ids, real, **theirs, **ending).sequences
    if not hf.config.is_encoder_decoder:
        expected[:, :start] = ids
    torch.manual_seed(0)
    result = getattr(bridge, call)(ids, **ours | ({} if call == "hf_generate" else {"verbose": False}))
    result = torch.cat(list(result), 1) if call == "generate_stream" else result
    return result.where(result != 0, 2), expected.where(expected != 0, 2)  # A finished row may hold pads or EOS.


def padding_is_not_penalised(bridge: Any, hf: Any, text: Tensor) -> tuple[Tensor, Tensor]:
    """A repetition penalty counts no masked token, even if the padding is the token that would come next."""
    ids, real = prompts(text[:1], "left")
    options = {"max_new_tokens": 1, "do_sample": False, "repetition_penalty": 100.0}
    expected = hf_generates(hf, ids, real, **options).sequences[:, -1:]
    padded = torch.where(real.bool(), ids, expected)
    return bridge.generate(padded, attention_mask=real, stop_at_eos=False, verbose=False, **options)[:, -1:], expected


def decoder_follows_generation_config(
    bridge: Any, hf: Any, text: Tensor, setting: str, call: str
) -> tuple[Tensor, Tensor]:
    """An encoder-decoder obeys its checkpoint's generation config as HF does."""
    first = int(hf_generates(hf, text, torch.ones_like(text)).sequences[0, 1])
    values = {"min_length": 3, "no_repeat_ngram_size": 1, "forced_eos_token_id": 9, "forced_bos_token_id": 9}
    saved = [(model, model.generation_config) for model in (hf, bridge.original_model)]
    stop = {"eos_token_id": first} if setting == "min_length" else {}
    try:
        for model, config in saved:
            model.generation_config = type(config).from_dict(config.to_dict() | {setting: values.get(setting, [first])})
        options = {"max_new_tokens": 3, "do_sample": False, "stop_at_eos": bool(stop), "verbose": False} | stop
        ours = getattr(bridge, call)(text[:1], **options)
        ours = ours if call == "generate" else torch.cat(list(ours), 1)
        steps = 3 + (setting == "forced_bos_token_id")  # TL counts a forced first token as part of the prompt.
        theirs = hf_generates(hf, text[:1], torch.ones_like(text[:1]), max_new_tokens=steps, **stop).sequences
    finally:
        for model, config in saved:
            model.generation_config = config
    return ours, theirs


def returned_cache_is_hfs(bridge: Any, hf: Any, head: str, text: Tensor, mask: str) -> tuple[Tensor, Tensor]:
    """generate(return_cache=True) holds what HF's head reads over the unpadded prompt and what was generated."""
    ids, real = prompts(text[:1], mask)
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "attention_mask": real}
    tokens, cache = bridge.generate(ids, max_new_tokens=2, return_cache=True, names_filter="unembed.hook_in", **options)
    kept = torch.nn.functional.pad(real[0], (0, 2), value=1).bool()
    return cache["unembed.hook_in"][:, kept], input_of(hf, head, tokens[:, kept], {})


def returned_past_continues(bridge: Any, hf: Any, text: Tensor) -> tuple[Tensor, Tensor]:
    """The past that return_type="logits_and_cache" returns continues to HF's logits."""
    _, past = bridge(text[:, :-1], return_type="logits_and_cache", use_cache=True)
    return bridge(text[:, -1:], past_key_values=past), output(hf, text, {})[:, -1:]


def _hf_is_consistent(specimen: Specimen, kind: str, rows: int | None) -> bool:
    """Whether HF's generate() gives its full pass, under each kernel and however the prompt is padded."""
    ids, real = prompts(specimen.text[:rows], kind)
    results = [hf_generates(hf, ids, real) for hf in specimen.kernels]
    hf, steps = specimen.hf, torch.stack(results[0].logits, 1)
    answers = [torch.stack(result.logits, 1) for result in results]
    if specimen.has_decoder:
        decoded = {"decoder_input_ids": results[0].sequences[:, :-1]}
        # HF's generate() lets an encoder number the pads, though its pass can be told to skip them.
        answers += [output(hf, ids, decoded | way) for way in ({"attention_mask": real}, hf_arguments(hf, ids, kind))]
        return all(agree_easily(answer, steps) for answer in answers)
    tokens = torch.cat([ids, results[0].sequences[:, -3:-1]], 1)
    mask = torch.nn.functional.pad(real, (0, 2), value=1)
    given = {"attention_mask": mask}
    if "position_ids" in hf_arguments(hf, ids, "gap"):
        given["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    full = output(hf, tokens, given)
    answers.append(torch.stack([row[kept.bool()][-3:] for row, kept in zip(full, mask, strict=True)]))
    unpadded = output(hf, tokens[:1, mask[0].bool()], {})[:, -3:]
    return all(agree_easily(answer, steps) for answer in answers) and agree_easily(unpadded, steps[:1])


def _hf_media_is_consistent(specimen: Specimen) -> bool:
    x, kw = specimen.x, specimen.kw
    given = {name: value for name, value in kw.items() if x.is_floating_point() or name != "decoder_input_ids"}
    mask = None if x.is_floating_point() else torch.ones_like(x)
    runs = [hf_generates(hf, x, mask, use_cache=cached, **given) for hf in specimen.kernels for cached in (True, False)]
    return all(agree_easily(torch.stack(run.logits), torch.stack(runs[0].logits)) for run in runs)


def _hf_continues(specimen: Specimen) -> bool:
    text = specimen.text
    for hf in specimen.kernels:
        first = hf(text[:, :-1], use_cache=True)
        past = {name: first[name] for name in ("past_key_values", "cache_params") if name in first}
        if not agree_easily(output(hf, text[:, -1:], past), output(hf, text, {})[:, -1:]):
            return False
    return True


def _hf_leaves_seed_alone(specimen: Specimen) -> bool:
    """If a pass draws random numbers, the sampled tokens depend on how many passes are made."""
    before = torch.get_rng_state()
    output(specimen.hf, specimen.text, specimen.text_kw)
    return torch.equal(before, torch.get_rng_state())


def _disagrees(mask: str) -> str:
    return f"with mask={mask}, HF's own decoding differs from its unpadded pass"


def _check_text(specimen: Specimen, check: Check) -> None:
    consistent = functools.cache(functools.partial(_hf_is_consistent, specimen))

    @functools.cache
    def reads_embeddings() -> bool:
        hf, text = specimen.hf, specimen.text
        return agree_easily(logits_in(hf(inputs_embeds=hf.get_input_embeddings()(text))), output(hf, text, {}))

    def excuse(row: Row, rows: int | None = None) -> Excuse:
        """`rows` is how many of the prompts the probe takes. Some mixers heed a mask only in a batch of several."""
        mask = row.get("mask", "none")
        if row.get("prompt") == "embeddings" and (needs_tokens := hf_alone(reads_embeddings, "HF needs the tokens"))():
            return needs_tokens
        samples_in_tl = row.get("sampling", "greedy") != "greedy" and row.get("call") != "hf_generate"
        if samples_in_tl and (draws := hf_alone(lambda: _hf_leaves_seed_alone(specimen), "HF's pass uses the seed"))():
            return draws
        return hf_alone(lambda: consistent(mask, rows), _disagrees(mask))

    def vary(probe: Probe, options: Options, **fixed: Any) -> None:
        check_options(specimen, check, probe, options, unless=excuse, **fixed)

    masks = _MASKS[:-1] if specimen.has_decoder else _MASKS  # HF's generate() cannot give an encoder positions.
    vary(steps_have_hfs_logits, {"cached": (True, False), "mask": masks}, prompt="tokens")
    # The excuse must not let every answer through. From these two layouts HF does generate.
    for mask in (mask for mask in _MASKS[:2] if check.has_excused(_disagrees(mask))):
        every_way = functools.partial(steps_by_every_way, specimen.hf, specimen.eager_hf, specimen.text, mask)
        runs = hf_raises(every_way, "HF cannot decode in every way")
        for cached in (True, False):
            check(steps_are_one_of_hfs_answers, mask=mask, cached=cached, where=f"mask={mask}", unless=runs)
    if not specimen.has_decoder and getattr(specimen.adapter, "supports_kv_cache", True):
        continues = hf_alone(lambda: _hf_continues(specimen), "HF's own past does not continue its pass")
        check(returned_past_continues, unless=continues)
    if not is_plain(specimen.case):  # What follows is the loop around the model.
        return
    loop: dict[str, Any] = {"call": _CALLS, "cached": (True, False), "mask": _MASKS[:2], "stop": _STOPS}
    vary(tokens_are_hfs, loop | {"sampling": _SAMPLING[:-1]})
    both: Row = {name: values[0] for name, values in loop.items()} | {"sampling": "top_k_and_p"}
    check(tokens_are_hfs, where="sampling=top_k_and_p", unless=excuse(both), **both)
    if specimen.has_decoder:
        vary(decoder_follows_generation_config, {"setting": _SETTINGS, "call": _CALLS[:2]})
        return
    forms = {"prompt": ("tokens", "embeddings", "positions"), "mask": _MASKS[:2]}
    vary(steps_have_hfs_logits, forms, exhaustive=True, cached=True)
    check_options(specimen, check, first_step_follows_last_real_token, {"cached": (True, False)})
    check(padding_is_not_penalised, unless=excuse({"mask": "left"}, 1))
    check_options(specimen, check, returned_cache_is_hfs, {"mask": _MASKS[:2]}, unless=lambda row: excuse(row, 1))


@claim(modes=["raw"], needs=["hf_parity"], cases="few")
def test_generation(specimen: Specimen, check: Check) -> None:
    """Greedy and sampled generation, streaming and hf_generate agree with HF under each option and padding side.
    So does a returned cache."""
    if not (specimen.head and specimen.adapter.supports_generation and hasattr(specimen.hf, "generate")):
        check.skip("the model does not generate")
    if specimen.case.length < SHORTEST:
        check.skip("the input is too short for a mask with a gap")
    if specimen.case.media:
        excuse = hf_alone(lambda: _hf_media_is_consistent(specimen), "HF's own decoding changes with its cache")
        check_options(specimen, check, media_steps_have_hfs_logits, {"cached": (True, False)}, unless=lambda _: excuse)
    else:
        _check_text(specimen, check)
