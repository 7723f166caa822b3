from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import hf_alone
from harness.checking.padding import padded_batch, positions_for, unpadded_rows
from harness.core.outcomes import Kind
from harness.models.inputs import InputKind
from harness.models.specimen import Specimen
from harness.models.standalone import comparable, output
from harness.models.tolerance import agree_easily


def real_logits(logits: Tensor, mask: Tensor, kw: dict[str, Any]) -> Tensor:
    return logits.flatten(0, 1) if "decoder_input_ids" in kw else logits[mask.bool()]


def padding_is_ignored(
    bridge: Any, hf: Any, ids: Tensor, mask: Tensor, text_kw: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """In a padded batch, real tokens get HF's logits for the unpadded row."""
    padded = real_logits(bridge(ids, attention_mask=mask, **text_kw), mask, text_kw)
    return comparable(bridge, padded), comparable(bridge, torch.cat(unpadded_rows(hf, ids, mask, text_kw)))


def padded_strings(bridge: Any, texts: list[str], side: str) -> tuple[Tensor, Tensor]:
    ids = bridge.to_tokens(texts, padding_side=side)
    return ids, (ids != bridge.tokenizer.pad_token_id).long()


def strings_ignore_padding(
    bridge: Any, hf: Any, texts: list[str], side: str, text_kw: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """In a list of strings, which TL pads itself, each gets HF's logits for its own tokens."""
    ids, mask = padded_strings(bridge, texts, side)
    padded = real_logits(bridge(texts, padding_side=side, **text_kw), mask, text_kw)
    return padded, torch.cat(unpadded_rows(hf, ids, mask, text_kw))


def padded_output_is_hfs(bridge: Any, hf: Any, ids: Tensor, mask: Tensor, kw: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Where HF itself cannot ignore the padding, real tokens get HF's padded output."""
    ours, theirs = (output(model, ids, kw | {"attention_mask": mask}) for model in (bridge, hf))
    return comparable(bridge, real_logits(ours, mask, kw)), comparable(bridge, real_logits(theirs, mask, kw))


def _hf_answers(specimen: Specimen, ids: Tensor, kw: dict[str, Any]) -> list[Tensor]:
    return [real_logits(output(hf, ids, kw), kw["attention_mask"], kw) for hf in specimen.kernels]


def _hf_ignores_padding(specimen: Specimen, ids: Tensor, mask: Tensor) -> bool:
    expected = torch.cat(unpadded_rows(specimen.hf, ids, mask, specimen.text_kw))
    plain = specimen.text_kw | {"attention_mask": mask}
    # Only left padding moves the positions of real tokens, so only then must TL work them out.
    positions = {} if mask[:, 0].all() else positions_for(specimen.hf, mask)
    return any(
        all(agree_easily(answer, expected) for answer in _hf_answers(specimen, ids, kw))
        for kw in (plain, plain | positions)
    )


@claim()
def test_padding(specimen: Specimen, check: Check) -> None:
    """In a padded batch, real tokens get HF's logits for the unpadded row.
    Where HF ignores the mask, they get HF's padded output."""
    if specimen.input_kind is InputKind.MEDIA:
        check.skip("the model's input is not tokens")
    if specimen.case.length < 2:
        check.skip("one token leaves no room for padding")
    case, reason = specimen.case, "HF itself cannot ignore the padding"
    ids, mask = padded_batch(specimen)
    excuse = hf_alone(lambda: _hf_ignores_padding(specimen, ids, mask), reason)
    if outcome := check(padding_is_ignored, ids=ids, mask=mask, unless=excuse):
        if case.loader == "boot" and specimen.mode == "raw":  # Only that loader has a tokenizer.
            count = case.batch if specimen.has_decoder else 2
            strings: dict[str, Any] = {"texts": (["fad", "bcehg"] * count)[:count], "side": case.padding}
            batch = check.run(padded_strings, **strings)
            excuse = hf_alone(lambda: _hf_ignores_padding(specimen, *batch), reason)
            check(strings_ignore_padding, unless=excuse, **strings)
    elif outcome.kind is Kind.EXCUSED:
        kw = specimen.text_kw | positions_for(specimen.hf, mask)

        def hf_has_one_answer() -> bool:
            answers = _hf_answers(specimen, ids, kw | {"attention_mask": mask})
            return agree_easily(answers[0], answers[-1])

        excuse = hf_alone(hf_has_one_answer, "HF's attention kernels disagree on a padded batch")
        check(padded_output_is_hfs, ids=ids, mask=mask, kw=kw, unless=excuse)
