import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from harness.checking.call_options import check_options, first_difference, is_plain
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import hf_raises
from harness.models.specimen import Specimen

_TOKENIZERS = ("adds_bos", "has_no_bos", "pads_with_bos", "pads_left", "adds_eos")
# With a tokenizer that adds EOS, the tokens are the question, and `tokens_are_tokenizers` asks it.
_PROMPTS: dict[str, Any] = {
    "tokenizer": _TOKENIZERS[:-1],
    "texts": ("one", "list_of_one", "ragged", "with_special_token"),
    "prepend_bos": (None, True, False),
}
_SIDES = (None, "left", "right")


def with_tokenizer(bridge: Any, kind: str, assignments: int = 2) -> Any:
    """Give the bridge a tiny tokenizer of a common kind. TL inspects only one that replaces another."""
    letters = [chr(code) for code in (*range(ord("a"), ord("z") + 1), *range(ord("A"), ord("Z") + 1))]
    vocab = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *"01234", *letters])}
    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>", "add_bos_token": True}
    unusual: dict[str, dict[str, Any]] = {
        "has_no_bos": {"bos_token": None, "add_bos_token": False},
        "pads_with_bos": {"bos_token": "</s>", "pad_token": "</s>"},
        "omits_bos": {"add_bos_token": False},
        "pads_left": {"padding_side": "left"},
        "adds_eos": {"add_eos_token": True},
    }
    tokenizer = transformers.GPT2Tokenizer(vocab=vocab, merges=[], name_or_path="", **usual | unusual.get(kind, {}))
    bridge.tokenizer = None
    for _ in range(assignments):
        bridge.tokenizer = tokenizer
    return bridge.tokenizer


def texts_of(kind: str) -> Any:
    return {"one": "fadfe", "list_of_one": ["fadfe"], "ragged": ["fad", "bcehg"]}.get(kind, ["</s>fa", "bc</s>hg"])


def own_tokens(bridge: Any, texts: Any, prepend_bos: bool | None, side: str | None) -> tuple[Tensor, Tensor]:
    """The tokenizer's tokens after one BOS or none, padded on `side`, and their mask."""
    tokenizer = bridge.tokenizer
    bos = [tokenizer.bos_token_id] if (bridge.cfg.default_prepend_bos if prepend_bos is None else prepend_bos) else []
    rows = tokenizer([texts] if isinstance(texts, str) else texts, add_special_tokens=False)["input_ids"]
    batch = tokenizer.pad({"input_ids": [bos + row for row in rows]}, padding_side=side, return_tensors="pt")
    return batch["input_ids"], batch["attention_mask"]


def recipe_tokens(tokenizer: Any, texts: str, side: str | None) -> tuple[Tensor, Tensor]:
    """With whatever special tokens the tokenizer adds itself."""
    batch = tokenizer(texts_of(texts), padding=True, padding_side=side, return_tensors="pt")
    return batch["input_ids"], batch["attention_mask"]


def as_bytes(texts: str | list[str]) -> Tensor:
    return torch.tensor(list((texts if isinstance(texts, str) else "|".join(texts)).encode()))


def tokens_are_tokenizers(
    bridge: Any, tokenizer: str, texts: str, prepend_bos: bool | None, padding_side: str | None
) -> tuple[Tensor, Tensor]:
    """to_tokens gives the tokenizer's tokens after one BOS or none, with no added EOS, padded on the side asked for."""
    with_tokenizer(bridge, tokenizer)
    ours = bridge.to_tokens(texts_of(texts), prepend_bos=prepend_bos, padding_side=padding_side)
    return ours, own_tokens(bridge, texts_of(texts), prepend_bos, padding_side)[0]


def conversions_are_tokenizers(bridge: Any, tokenizer: str, prepend_bos: bool | None) -> tuple[Tensor, Tensor]:
    """to_str_tokens, to_string, the single-token calls and get_token_position agree with the tokenizer."""
    own = with_tokenizer(bridge, tokenizer)
    ids = own_tokens(bridge, "fadfe", prepend_bos, None)[0][0]
    pieces, f = own.convert_ids_to_tokens(ids), own.convert_tokens_to_ids("f")
    first, last = (ids == f).nonzero().flatten().tolist()
    agreements = {
        "pieces of text": bridge.to_str_tokens("fadfe", prepend_bos=prepend_bos) == pieces,
        "pieces of a list": bridge.to_str_tokens(["fadfe"], prepend_bos=prepend_bos) == [pieces],
        "pieces of tokens": bridge.to_str_tokens(ids[None]) == bridge.to_str_tokens(ids.numpy()) == pieces,
        "string": [bridge.to_string(ids.tolist())] == bridge.to_string(ids[None]) == ["".join(pieces)],
        "single token": (bridge.to_single_token("f"), bridge.to_single_str_token(f)) == (f, "f"),
        "first position": bridge.get_token_position("f", "fadfe", prepend_bos=prepend_bos) == first,
        "last position": bridge.get_token_position(f, ids[None], mode="last") == last,
    }
    return torch.tensor(list(agreements.values())).float(), torch.ones(len(agreements))


def long_text_is_cut_at_context(bridge: Any, tokenizer: str, prepend_bos: bool | None) -> tuple[Tensor, Tensor]:
    """to_tokens keeps the first n_ctx tokens, or all with truncate=False."""
    with_tokenizer(bridge, tokenizer)
    bridge.cfg.n_ctx = 4
    ids = own_tokens(bridge, "abcdefgh", prepend_bos, None)[0]
    cut, whole = (bridge.to_tokens("abcdefgh", prepend_bos=prepend_bos, truncate=flag) for flag in (True, False))
    return torch.cat([cut, whole], 1), torch.cat([ids[:, :4], ids], 1)


def first_tokenizer_adds_one_bos(bridge: Any) -> tuple[Tensor, Tensor]:
    """A tokenizer that is given to a bridge without one gives a single BOS, also if it adds none itself."""
    with_tokenizer(bridge, "omits_bos", assignments=1)
    return bridge.to_tokens("fadfe", prepend_bos=True), own_tokens(bridge, "fadfe", True, None)[0]


def strings_run_as_tokens(
    bridge: Any,
    decoder: bool,
    tokenizer: str,
    texts: str,
    prepend_bos: bool | None,
    padding_side: str | None,
    call: str,
) -> tuple[Tensor, Tensor]:
    """A call on strings gives what it gives on the tokenizer's tokens and their mask."""
    with_tokenizer(bridge, tokenizer)
    ids, mask = own_tokens(bridge, texts_of(texts), prepend_bos, padding_side)
    kw = {"decoder_input_ids": ids.flip(0) % 8 + 8} if decoder else {}
    options = kw | {"prepend_bos": prepend_bos, "padding_side": padding_side}
    if call == "loss":
        ours = bridge(texts_of(texts), return_type="loss", **options)
        return ours, bridge(ids, attention_mask=mask, return_type="loss")
    if call == "input_to_embed":
        stream, _, _, found = bridge.input_to_embed(texts_of(texts), **options)
        found = torch.ones_like(mask) if found is None else found
        expected = bridge(ids, attention_mask=mask, stop_at_layer=0)
        return first_difference({"mask": found, "stream": stream}, {"mask": mask, "stream": expected})
    if call == "run_with_cache":
        ours = bridge.run_with_cache(texts_of(texts), names_filter=lambda name: False, **options)[0]
    else:
        ours = getattr(bridge, call)(texts_of(texts), **options)
    expected = bridge(ids, attention_mask=mask, **kw)
    return (ours, expected) if ours.shape != expected.shape else (ours[mask.bool()], expected[mask.bool()])


def strings_generate_as_tokens(
    bridge: Any, decoder: bool, tokenizer: str, texts: str, prepend_bos: bool | None, call: str
) -> tuple[Tensor, Tensor]:
    """Generating from strings gives the tokens, and the text, that generating from their left-padded tokens gives."""
    own = with_tokenizer(bridge, tokenizer)
    options: dict[str, Any] = {"max_new_tokens": 2, "do_sample": False, "stop_at_eos": False}
    ids, mask = recipe_tokens(own, texts, None) if decoder else own_tokens(bridge, texts_of(texts), prepend_bos, "left")
    expected = bridge.generate(ids, attention_mask=mask, verbose=False, output_logits=True, **options)
    options |= {"prepend_bos": prepend_bos, "verbose": False}
    if call == "logits":
        ours = bridge.generate(texts_of(texts), output_logits=True, **options)
        return torch.stack(ours.logits), torch.stack(expected.logits)
    if call == "generate_stream":
        chunks = bridge.generate_stream(texts_of(texts), max_tokens_per_yield=1, **options)
        ours = list(map("".join, zip(*([chunk] if isinstance(chunk, str) else chunk for chunk in chunks), strict=True)))
    else:
        ours = bridge.generate(texts_of(texts), **options)
    return as_bytes(ours), as_bytes(own.batch_decode(expected.sequences, skip_special_tokens=True))


def hf_generate_takes_strings(bridge: Any, decoder: bool, tokenizer: str, texts: str) -> tuple[Tensor, Tensor]:
    """hf_generate on strings has the logits and the text that it has on the tokenizer's tokens and mask."""
    own = with_tokenizer(bridge, tokenizer)
    ids, mask = recipe_tokens(own, texts, None if decoder else "left")
    options = {"max_new_tokens": 1, "do_sample": False, "stop_at_eos": False, "output_logits": True}
    theirs = bridge.hf_generate(ids, attention_mask=mask, **options)
    logits = bridge.hf_generate(texts_of(texts), return_type="tokens", **options).logits[0]
    text = as_bytes(bridge.hf_generate(texts_of(texts), **options))
    expected = as_bytes(own.batch_decode(theirs.sequences, skip_special_tokens=True))
    return first_difference({"logits": logits, "text": text}, {"logits": theirs.logits[0], "text": expected})


def padding_side_finds_mask(bridge: Any, tokenizer: str, side: str, call: str) -> tuple[Tensor, Tensor]:
    """For padded tokens, padding_side gives what their attention mask gives."""
    with_tokenizer(bridge, tokenizer)
    ids, mask = own_tokens(bridge, ["fad", "bcehg"], True, side)

    def result(**padding: Any) -> Tensor:
        if call == "loss":
            return bridge(ids, return_type="loss", **padding)
        options = {"max_new_tokens": 2, "do_sample": False, "stop_at_eos": False, "verbose": False} | padding
        if call == "generate_stream":
            return torch.cat(list(bridge.generate_stream(ids, **options)), 1)
        return torch.stack(bridge.generate(ids, output_logits=True, **options).logits)

    return result(padding_side=side, prepend_bos=True), result(attention_mask=mask)


def stop_string_ends_generation(bridge: Any) -> tuple[Tensor, Tensor]:
    """generate() ends at the first new token that completes a stop string. return_input_tokens gives the prompt."""
    own = with_tokenizer(bridge, "adds_bos")
    options = {"max_new_tokens": 3, "do_sample": False, "stop_at_eos": False, "verbose": False, "prepend_bos": True}
    ids = own_tokens(bridge, "fad", True, None)[0]
    free = bridge.generate(ids, **options)
    pieces = own.convert_ids_to_tokens(free[0, ids.shape[1] :])
    letter = next((piece for piece in pieces if piece and piece.isalpha()), "fadfad")
    steps = next((n + 1 for n, piece in enumerate(pieces) if letter in (piece or "")), 3)
    ours, prompt = bridge.generate(
        "fad", stop_strings=letter, return_type="tokens", return_input_tokens=True, **options
    )
    return torch.cat([prompt, ours], 1), torch.cat([ids, free[:, : ids.shape[1] + steps]], 1)


@contextlib.contextmanager
def _keeping_tokenizer(bridge: Any) -> Iterator[None]:
    """Assigning a tokenizer also rewrites the config."""
    tokenizer, settings = bridge.tokenizer, dict(vars(bridge.cfg))
    try:
        yield
    finally:
        bridge.tokenizer = None
        bridge.tokenizer = tokenizer
        vars(bridge.cfg).clear()
        vars(bridge.cfg).update(settings)


def _check_tokens(specimen: Specimen, check: Check) -> None:
    kinds: dict[str, Any] = {"tokenizer": _TOKENIZERS, "prepend_bos": (True, False, None)}
    check_options(specimen, check, tokens_are_tokenizers, kinds | {"padding_side": _SIDES}, texts="one")
    for texts in ("ragged", "with_special_token"):
        sides = {"tokenizer": _TOKENIZERS, "prepend_bos": (True, False), "padding_side": ("right", "left")}
        check_options(specimen, check, tokens_are_tokenizers, sides, exhaustive=True, texts=texts)
    check_options(specimen, check, conversions_are_tokenizers, kinds)
    cuts = {"tokenizer": ("adds_bos", "has_no_bos", "adds_eos"), "prepend_bos": (True, False)}
    check_options(specimen, check, long_text_is_cut_at_context, cuts, exhaustive=True)


def _check_generation(specimen: Specimen, check: Check) -> None:
    decoder = specimen.has_decoder
    calls = _PROMPTS | {"call": ("logits", "generate", "generate_stream")}
    check_options(specimen, check, strings_generate_as_tokens, calls, decoder=decoder)
    prompts = {"tokenizer": ("adds_bos", "pads_with_bos"), "texts": ("one", "ragged")}
    one_step = partial(specimen.hf.generate, specimen.text, max_new_tokens=1, use_cache=True)
    excuse = hf_raises(one_step, "HF's own generate() does not run")
    check_options(
        specimen, check, hf_generate_takes_strings, prompts, unless=lambda _: excuse, exhaustive=True, decoder=decoder
    )
    if not decoder:
        sides = {"side": ("left", "right"), "call": ("loss", "generate", "generate_stream")}
        check_options(specimen, check, padding_side_finds_mask, {"tokenizer": _TOKENIZERS[:3]} | sides)
        check(stop_string_ends_generation)


@claim(modes=["raw"], needs=["hf_parity"], cases="few")
def test_strings(specimen: Specimen, check: Check) -> None:
    """Strings give what the tokenizer's own tokens give, under prepend_bos and padding_side,
    through every call that takes them."""
    if specimen.x.is_floating_point():
        check.skip("the model's input is not text")
    bridge, decoder, plain = specimen.bridge, specimen.has_decoder, is_plain(specimen.case)
    with _keeping_tokenizer(bridge):
        if plain and bridge.tokenizer is None:
            check(first_tokenizer_adds_one_bos)
        calls = ("forward", "run_with_cache", "run_with_hooks") + (() if decoder else ("loss", "input_to_embed"))
        running = _PROMPTS | {"padding_side": _SIDES, "call": calls}
        masked = specimen.text_kw | {"attention_mask": torch.ones_like(specimen.text)}
        excuse = hf_raises(partial(specimen.hf, specimen.text, **masked), "HF itself takes no mask here")
        check_options(specimen, check, strings_run_as_tokens, running, unless=lambda _: excuse, decoder=decoder)
        if plain and specimen.head and specimen.adapter.supports_generation and hasattr(specimen.hf, "generate"):
            _check_generation(specimen, check)
        if plain:
            _check_tokens(specimen, check)
