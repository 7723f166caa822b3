from typing import Any

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.structure.facts import facts_of
from harness.checking.structure.layout import LENGTH
from harness.models.specimen import Specimen

_NUMBERS = (
    "eps",
    "rotary_base",
    "rotary_dim",
    "window_size",
    "attn_scores_soft_cap",
    "output_logits_soft_cap",
    "num_experts",
    "experts_per_token",
)


def cfg_states_real_number(bridge: Any, name: str, real: list[float], longest: int) -> tuple[float, float]:
    """cfg states the number that HF's model works with (one of them, where layers differ). Zero stands for none."""
    cfg = bridge.cfg
    stated = max(getattr(cfg, name) or 0, 0)
    if name == "rotary_dim" and not stated and cfg.d_head in real:  # Left unset, it means the whole head.
        stated = cfg.d_head
    if name == "window_size":  # A window was measured on `longest` positions, and cannot be seen if it is wider.
        stated, real = stated * (cfg.use_local_attn and stated < longest), [n * (n < longest) for n in real]
    return float(stated), float(min(real, key=lambda number: abs(number - stated)))


def cfg_states_real_kind(bridge: Any, name: str, real: list[Any]) -> tuple[float, float]:
    """cfg names what HF's model does (in one of its layers, where they differ)."""
    return float(getattr(bridge.cfg, name) in real), 1.0


@claim(needs=["builds"], takes_dtype=False)
def test_config_values(specimen: Specimen, check: Check) -> None:
    """What cfg says of norms, MLPs, positions, attention, caps and experts is true of HF's model."""
    cfg = specimen.bridge.cfg
    for name, real in facts_of(specimen).items():
        if name in _NUMBERS:
            check(cfg_states_real_number, name=name, real=real, longest=LENGTH, where=f"cfg.{name}")
        else:
            stated, hint = getattr(cfg, name, None), f"HF's model has {' or '.join(map(repr, real))}"
            check(cfg_states_real_kind, name=name, real=real, where=f"cfg.{name} = {stated!r}", hint=hint, exact=True)
