from typing import Any

import torch
from torch import Tensor

from harness.checks import Check
from harness.claims import claim
from harness.padding import padded_batch
from harness.specimen import Specimen
from harness.standalone import comparable, output
from harness.tolerance import agree_easily, hf_alone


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

    plain = text_kw | {"attention_mask": mask}

    def on_real_tokens(model: Any, kw: dict[str, Any]) -> Tensor:
        return real_logits(output(model, ids, kw), mask, kw)

    def hf_ignores_padding() -> bool:
        expected = unpadded_logits(hf, ids, mask, text_kw)
        return all(
            any(agree_easily(on_real_tokens(model, kw), expected) for kw in (plain, plain | positions))
            for model in {hf, specimen.eager_hf}
        )

    def hf_has_one_answer() -> bool:
        return agree_easily(*(on_real_tokens(model, plain | positions) for model in (hf, specimen.eager_hf)))

    excuse = hf_alone(hf_ignores_padding, "HF itself cannot ignore the padding")
    if not check(padding_is_ignored, ids=ids, mask=mask, unless=excuse) and not check.verdict.failures:
        excuse = hf_alone(hf_has_one_answer, "HF's attention kernels disagree on a padded batch")
        check(padded_output_is_hfs, ids=ids, mask=mask, kw=text_kw | positions, unless=excuse)
