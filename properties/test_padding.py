from typing import Any

import torch
from torch import Tensor

from harness.checks import Check
from harness.claims import claim
from harness.padding import padded_batch
from harness.specimen import Specimen
from harness.standalone import comparable, output
from harness.tolerance import agree, hf_alone


def real_logits(logits: Tensor, mask: Tensor, kw: dict[str, Any]) -> Tensor:
    return logits.flatten(0, 1) if "decoder_input_ids" in kw else logits[mask.bool()]


def unpadded_logits(hf: Any, ids: Tensor, mask: Tensor, kw: dict[str, Any]) -> Tensor:
    rows = [(ids[n, mask[n].bool()][None], {k: v[n][None] for k, v in kw.items()}) for n in range(len(ids))]
    return torch.cat([output(hf, *row)[0] for row in rows])


def padding_is_ignored(
    bridge: Any, hf: Any, ids: Tensor, mask: Tensor, text_kw: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """In a padded batch, real tokens get HF's logits for the unpadded row."""
    padded = real_logits(bridge(ids, attention_mask=mask, **text_kw), mask, text_kw)
    return comparable(bridge, padded), comparable(bridge, unpadded_logits(hf, ids, mask, text_kw))


def padded_output_is_hfs(bridge: Any, hf: Any, ids: Tensor, mask: Tensor, kw: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Where HF itself cannot ignore the padding, real tokens get HF's padded output."""
    ours, theirs = (output(model, ids, kw | {"attention_mask": mask}) for model in (bridge, hf))
    return comparable(bridge, real_logits(ours, mask, kw)), comparable(bridge, real_logits(theirs, mask, kw))


@claim()
def test_padding(specimen: Specimen, check: Check) -> None:
    """In a padded batch, real tokens get HF's logits for the unpadded row.
    Where HF ignores the mask, they get HF's padded output."""
    if specimen.x.is_floating_point():
        check.skip("the model's input is not tokens")
    if specimen.case.length < 2:
        check.skip("one token leaves no room for padding")
    hf, text_kw = specimen.hf, specimen.text_kw
    ids, mask, positions = padded_batch(specimen)

    def hf_ignores_padding() -> bool:
        expected = unpadded_logits(hf, ids, mask, text_kw)
        calls = [text_kw | extra | {"attention_mask": mask} for extra in ({}, positions)]
        return any(agree(real_logits(output(hf, ids, kw), mask, kw), expected) for kw in calls)

    excuse = hf_alone(hf_ignores_padding, "HF itself cannot ignore the padding")
    if not check(padding_is_ignored, ids=ids, mask=mask, unless=excuse) and not check.verdict.failures:
        runs = hf_alone(lambda: output(hf, ids, text_kw | {"attention_mask": mask}).isfinite().all(), "HF fails on it")
        check(padded_output_is_hfs, ids=ids, mask=mask, kw=text_kw | positions, unless=runs)
