"""The tensors that a case feeds to both models."""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from harness.core.case import Case
from harness.core.errors import RejectedError
from harness.models.standalone import wave
from harness.space.fields import FIRST_TEXT_TOKEN, IMAGE


class InputKind(Enum):
    TOKENS = "tokens"
    TOKENS_AND_MEDIA = "tokens with pixels or audio"
    MEDIA = "pixels or audio"


@dataclass(frozen=True)
class Inputs:
    kind: InputKind
    x: Tensor  # The first argument: tokens, pixels or audio.
    kw: dict[str, Tensor]  # The other arguments.
    text: Tensor  # The same tokens without any media,
    text_kw: dict[str, Tensor]  # and what goes with them.


def inputs_for(case: Case, main_input: str, vocab: int, has_decoder: bool) -> Inputs:
    generator = torch.Generator().manual_seed(case.weight_seed)

    def tokens(length: int) -> Tensor:
        return torch.randint(FIRST_TEXT_TOKEN, vocab, (case.batch, length), generator=generator)

    text = torch.tensor([case.tokens] * case.batch) if case.tokens else tokens(case.length)
    named = {"input_ids": text} if main_input == "input_ids" else {}
    if has_decoder and case.tokens:  # As if the model repeated its prompt.
        named["decoder_input_ids"] = text.roll(1, 1)
    elif has_decoder:  # The two sides are equally long only when every input size coincides.
        named["decoder_input_ids"] = tokens(case.length + (case.batch != case.length))
    if media := case.media:
        named |= {name: wave(shape) for name, shape in media.noise.items()}
        named |= {name: torch.tensor(value) for name, value in media.exact.items()}
        if media.prompt:
            prompt = torch.tensor([media.prompt] * case.batch)
            named["input_ids"] = torch.cat([text[:, :1], prompt, text[:, 1:]], dim=1)
        if media.token_types:
            named[media.token_types] = (named["input_ids"] == IMAGE).long()
    if main_input not in named:
        raise RejectedError(f"no recipe says what `{main_input}` looks like for this model")
    dtype = getattr(torch, case.dtype)
    named = {name: value.to(dtype) if value.is_floating_point() else value for name, value in named.items()}
    text_kw = {name: value for name, value in named.items() if name == "decoder_input_ids"}
    with_tokens = InputKind.TOKENS_AND_MEDIA if case.media else InputKind.TOKENS
    return Inputs(
        with_tokens if main_input == "input_ids" else InputKind.MEDIA, named.pop(main_input), named, text, text_kw
    )
