from typing import Any

from torch import Tensor
from transformer_lens.tools import analysis

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.models.specimen import Specimen
from harness.models.standalone import comparable


def last_entry_is_hfs_output(bridge: Any, cache: Any, hf_logits: Tensor, pos: int | None) -> tuple[Tensor, Tensor]:
    """The last entry of logit_lens is HF's logits; in compatibility mode, its log-probs."""
    from transformer_lens.tools.analysis import logit_lens

    last = logit_lens(bridge, cache=cache, positions=pos).values[-1]
    return comparable(bridge, last), comparable(bridge, hf_logits if pos is None else hf_logits[:, pos])


@claim()
def test_logit_lens(specimen: Specimen, check: Check) -> None:
    """The last entry of logit_lens is HF's output: logits raw, log-probs in compatibility mode."""
    if not specimen.head:
        check.skip("the model has no vocabulary head")
    if not hasattr(analysis, "logit_lens"):
        check.skip("this TransformerLens has no logit_lens")
    for pos in (None, max(specimen.case.position, -specimen.case.length)):
        check(last_entry_is_hfs_output, pos=pos)
