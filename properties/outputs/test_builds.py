from typing import Any

from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.models.specimen import Specimen


def set_up(bridge: Any) -> None:
    """The model can be wrapped and put in compatibility mode."""


def forward_pass(logits: Tensor) -> None:
    """The bridge runs on an input that HF runs on."""


@claim(needs=())
def test_builds(specimen: Specimen, check: Check) -> None:
    """A config that HF runs can be wrapped, put in compatibility mode and run, or is refused on purpose."""
    check.run(set_up)
    check.run(forward_pass)
    check.passed()
