from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checking.call_options import Row, check_options, first_difference
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import Excuse, hf_raises
from harness.checking.masks import SHORTEST, hf_arguments, mask_argument, real_tokens, sound_masks
from harness.models.specimen import Specimen
from harness.models.standalone import output

_MASKS = ("right", "left", "gap", "float", "shared", "additive_4d", "boolean_4d")
_CALLS = ("forward", "both", "run_with_hooks", "run_with_cache")


def labels_for(ids: Tensor, kind: str) -> Tensor:
    labels = ids.clone() if kind == "none" else ids.roll(1, 1)
    if kind == "some_ignored":
        labels[-1, -2] = -100
    return labels


def loss_through(bridge: Any, call: str, x: Tensor, **options: Any) -> Tensor:
    if call == "both":
        return bridge(x, return_type="both", **options)[1]
    if call == "run_with_cache":
        return bridge.run_with_cache(x, return_type="loss", names_filter=lambda name: False, **options)[0]
    return getattr(bridge, call)(x, return_type="loss", **options)


def cross_entropy(logits: Tensor, targets: Tensor, per_token: bool) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.mT.float(), targets, reduction="none" if per_token else "mean")


def loss_is_hfs(
    bridge: Any, hf: Any, text: Tensor, mask: str, labels: str, per_token: bool, call: str
) -> tuple[Tensor, Tensor]:
    """The loss is the cross-entropy of HF's logits, over the steps from one kept token to the next."""
    given, real, targets = mask_argument(text, mask), real_tokens(text, mask), labels_for(text, labels)
    if call == "loss_fn":  # It takes tokens, not labels, and a row of the mask for each row of them.
        targets = targets.clamp(min=0)
        rows = {name: value.expand(len(text), *value.shape[1:]) for name, value in given.items()}
        loss = bridge.loss_fn(bridge(text, **given), targets, per_token=per_token, **rows)
    else:
        given |= {} if labels == "none" else {"labels": targets.clone()}
        loss = loss_through(bridge, call, text, loss_per_token=per_token, **given)
    logits = output(hf, text, hf_arguments(hf, text, mask))[:, :-1]
    return loss, cross_entropy(logits, targets[:, 1:].masked_fill(~(real[:, :-1] & real[:, 1:]), -100), per_token)


def decoder_loss_is_hfs(
    bridge: Any, hf: Any, x: Tensor, targets: Tensor, mask: str, labels: str, per_token: bool, call: str
) -> tuple[Tensor, Tensor]:
    """In an encoder-decoder, the loss is HF's on the same labels, and they are not shifted again."""
    given = mask_argument(x, mask) | {"labels": labels_for(targets, labels)}
    theirs = hf(x, **given | hf_arguments(hf, x, mask))
    expected = cross_entropy(theirs.logits, given["labels"], True) if per_token else theirs.loss
    return loss_through(bridge, call, x, loss_per_token=per_token, **given), expected


def other_returns_are_hfs(bridge: Any, hf: Any, text: Tensor) -> tuple[Tensor, Tensor]:
    """With labels, the logits are still HF's. One row of tokens needs no batch axis. return_type=None gives None."""
    logits = output(hf, text, {}).log_softmax(-1)
    actual = {
        "with labels": bridge(text, labels=text, return_type="both")[0].log_softmax(-1),
        "none": bridge(text, return_type=None) is None,
        "one row": bridge(text[0], return_type="loss"),
    }
    one_row = cross_entropy(output(hf, text[:1], {})[:, :-1], text[:1, 1:], False)
    return first_difference(actual, {"with labels": logits, "none": True, "one row": one_row})


def decoder_defaults_to_shifted_input(bridge: Any, hf: Any, text: Tensor) -> tuple[Tensor, Tensor]:
    """Given no decoder input, the decoder reads its start token and then the input."""
    shifted = torch.nn.functional.pad(text[:, :-1], (1, 0), value=hf.config.decoder_start_token_id)
    return bridge(text), output(hf, text, {"decoder_input_ids": shifted})


def _hf_rejects_labels(specimen: Specimen, x: Tensor, targets: Tensor, row: Row) -> Excuse:
    def call() -> None:
        if row["labels"] != "none":
            specimen.hf(x, **mask_argument(x, row["mask"]), labels=labels_for(targets, row["labels"]))

    return hf_raises(call, "HF does not take these labels with this mask")


def _check_encoder_decoder(specimen: Specimen, check: Check) -> None:
    x, targets = specimen.x if specimen.x.is_floating_point() else specimen.text, specimen.kw["decoder_input_ids"]
    masks = ["none"] if x.is_floating_point() else ["none", "left", "gap"]
    options = {"mask": masks, "labels": ("other", "some_ignored"), "per_token": (False, True), "call": _CALLS}

    excuse = partial(_hf_rejects_labels, specimen, x, targets)
    check_options(specimen, check, decoder_loss_is_hfs, options, unless=excuse, x=x, targets=targets)
    if not x.is_floating_point() and getattr(specimen.hf.config, "decoder_start_token_id", None) is not None:
        check(decoder_defaults_to_shifted_input)


@claim(modes=["raw"], needs=["hf_parity"], cases="few")
def test_loss(specimen: Specimen, check: Check) -> None:
    """Every form of loss is HF's, with each kind of mask and labels."""
    if not specimen.head or (specimen.x.is_floating_point() and not specimen.has_decoder):
        check.skip("the model predicts no tokens")
    if specimen.case.length < SHORTEST:
        check.skip("the input is too short for a mask with a gap")
    if specimen.has_decoder:
        return _check_encoder_decoder(specimen, check)
    options = {
        "mask": sound_masks(specimen, check, _MASKS),
        "labels": ("none", "other", "some_ignored"),
        "per_token": (False, True),
        "call": (*_CALLS, "loss_fn"),
    }
    excuse = partial(_hf_rejects_labels, specimen, specimen.text, specimen.text)
    check_options(specimen, check, loss_is_hfs, options, unless=excuse)
    check(other_returns_are_hfs)
