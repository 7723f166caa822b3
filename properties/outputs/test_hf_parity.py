from functools import cache

from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.hook_values import first_wrong_step
from harness.models.anatomy import first_divergence
from harness.models.specimen import Specimen


def output_is_hfs(logits: Tensor, hf_logits: Tensor) -> tuple[Tensor, Tensor]:
    """The raw bridge's output is HF's."""
    return logits, hf_logits


@claim(modes=["raw"], needs=["builds"])
def test_hf_parity(specimen: Specimen, check: Check) -> None:
    """The raw bridge's output is HF's, under eager and sdpa attention and through both loaders."""
    where = cache(lambda: first_divergence(specimen))
    check(output_is_hfs, where=where, hint=lambda: first_wrong_step(specimen, where()))
