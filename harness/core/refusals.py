"""The reviewed list of what TL declines on purpose. An exception that is not on it is a finding."""

from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field

from harness.core.case import Frozen
from harness.core.conditions import Conditional
from harness.core.files import parse_toml, read_model

PACKAGED_REFUSALS = Path(__file__).parent.with_name("refusals.toml")


class Refusal(Conditional):
    exception: str  # The name of its type.
    raised_in: list[str] = Field(min_length=1)  # Globs for "module:function" of the `raise` statement.
    messages: list[str] = Field(min_length=1)  # Globs.
    whole_model: bool = False  # TL declines to wrap the model, so the search steps around these cases.
    reason: str  # Why declining is right. Reports show it.


class _RefusalFile(Frozen):
    version: Literal[1]
    refusal: list[Refusal]


@cache
def packaged_refusals() -> list[Refusal]:
    return read_model(PACKAGED_REFUSALS, _RefusalFile, "list of refusals", parse_toml).refusal
