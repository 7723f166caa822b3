"""A case's model in half precision."""

from __future__ import annotations

import re

from harness.checking.blame import is_our_fault
from harness.core.case import HALF_PRECISIONS, flatten
from harness.models.specimen import Specimen, once
from harness.space.fields import EXPERTS


def half_dtype(specimen: Specimen) -> str:
    """A search meets both, since its first two cases have an even and an odd seed."""
    return HALF_PRECISIONS[specimen.case.weight_seed % 2]


@once(per_mode=False)
def half_specimen(specimen: Specimen) -> Specimen | None:
    """None if HF alone cannot run the case in that dtype, or overflows."""
    changes = {"dtype": half_dtype(specimen)}
    # HF's grouped expert kernel cannot take tiny sizes, and booting can switch it off only in the outermost config.
    if any(re.fullmatch(rf".+\.({EXPERTS})", name) for name in flatten(specimen.case.config)):
        changes["loader"] = "module"
    try:
        return Specimen(specimen.origin, specimen.case.model_copy(update=changes))
    except Exception as error:
        if is_our_fault(error):
            raise
        return None
