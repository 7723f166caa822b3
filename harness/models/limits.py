"""Refusing a model that is too large before any of it is allocated."""

import torch

from harness.core.case import Case
from harness.models.origins import ModelOrigin, Origin
from harness.models.steps import perform

MAX_PARAMETERS = 20_000_000
MAX_TENSORS = 5_000


class TooLargeError(ValueError):
    pass


def require_small(origin: Origin, case: Case) -> None:
    """Build on the meta device, and stop as soon as a limit is passed."""
    if not (isinstance(origin, ModelOrigin) and origin.has_drawn_weights):
        return
    sizes: list[int] = []

    def count(_module: object, _name: str, tensor: torch.Tensor | None) -> None:
        sizes.append(0 if tensor is None else tensor.numel())
        if sum(sizes) > MAX_PARAMETERS or len(sizes) > MAX_TENSORS:
            raise TooLargeError(f"the model is past the limit of {MAX_PARAMETERS:,} values in {MAX_TENSORS:,} tensors")

    hooks = torch.nn.modules.module
    with (
        torch.device("meta"),
        hooks.register_module_parameter_registration_hook(count),
        hooks.register_module_buffer_registration_hook(count),
    ):
        try:
            origin.model_class(perform([origin.config_step(case)]))
        except TooLargeError:
            raise
        except Exception:  # Building it for real will raise again, and whose fault it is gets decided there.
            return
