from torch import Tensor

from harness.anatomy import first_divergence
from harness.checks import Check
from harness.claims import claim
from harness.specimen import Specimen


def output_is_hfs(logits: Tensor, hf_logits: Tensor) -> tuple[Tensor, Tensor]:
    """The raw bridge's output is HF's."""
    return logits, hf_logits


@claim(modes=["raw"], needs=["builds"])
def test_hf_parity(specimen: Specimen, check: Check) -> None:
    """The raw bridge's output is HF's, under eager and sdpa attention and through both loaders."""
    check(output_is_hfs, where=lambda: first_divergence(specimen))
