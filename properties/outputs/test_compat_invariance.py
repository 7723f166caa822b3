from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.models.anatomy import first_divergence
from harness.models.specimen import Specimen
from harness.models.standalone import centred


def log_probs_are_kept(logits: Tensor, hf_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Compatibility mode keeps HF's log-probs, so it keeps the centred logits."""
    return centred(logits), centred(hf_logits)


@claim(modes=["compat"], needs=["hf_parity"])
def test_compat_invariance(specimen: Specimen, check: Check) -> None:
    """Compatibility mode keeps the log-probs, whatever its processing flags, or refuses on purpose."""
    check(log_probs_are_kept, where=lambda: first_divergence(specimen))
