from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import hf_alone
from harness.models.specimen import Specimen
from harness.models.standalone import output, wave
from harness.models.tolerance import agree_easily

Inputs = dict[str, Any]
Compared = tuple[Tensor, Tensor]


def gradients_of(model: Any, x: Tensor, kw: Inputs) -> dict[str, Tensor]:
    """By parameter, without the names of TL's wrappers. A parameter that the loss does not reach is left out."""
    trainable = {n.replace("._original_component", ""): p for n, p in model.named_parameters() if p.requires_grad}
    with torch.enable_grad():
        result = output(model, x, kw)
        found = torch.autograd.grad((result * wave(result.shape)).sum(), list(trainable.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(trainable, found, strict=True) if gradient is not None}


def same_number_is_trained(bridge: Any, hf: Any, x: Tensor, kw: Inputs) -> Compared:
    """As many weights are trained as in HF, and n_params_total counts HF's."""
    ours, theirs = (sum(g.numel() for g in gradients_of(model, x, kw).values()) for model in (bridge, hf))
    total = sum(parameter.numel() for parameter in hf.parameters())
    return torch.tensor([ours, bridge.n_params_total]).double(), torch.tensor([theirs, total]).double()


def gradients_are_hfs(bridge: Any, hf: Any, x: Tensor, kw: Inputs) -> Compared:
    """The parameters' gradients are HF's. TL renames and splits parameters, so the values are sorted."""
    ours, theirs = (torch.cat([g.flatten() for g in gradients_of(model, x, kw).values()]) for model in (bridge, hf))
    if len(theirs) > 2**22:  # Sorting them all would take minutes.
        return ours.topk(2**16).values, theirs.topk(2**16).values
    return ours.sort().values, theirs.sort().values


def take_step(model: Any, x: Tensor, kw: Inputs, rate: float) -> Any:
    optimiser = torch.optim.SGD(model.parameters(), lr=rate, weight_decay=0.05 / rate)
    with torch.enable_grad():
        result = output(model, x, kw)
        (result * wave(result.shape)).sum().backward()
    optimiser.step()
    return model


def stepped_model_is_hfs(
    new_bridge: Callable[[], Any], new_hf: Callable[[], Any], x: Tensor, kw: Inputs, rate: float
) -> Compared:
    """After a step of SGD with weight decay the bridge gives HF's output, with hooks on too."""
    expected, bridge = output(take_step(new_hf(), x, kw, rate), x, kw), take_step(new_bridge(), x, kw, rate)
    return torch.stack([bridge(x, **kw), bridge.run_with_cache(x, **kw)[0]]), torch.stack([expected] * 2)


def switches_reach_the_model(bridge: Any) -> Compared:
    """train, eval and requires_grad_ reach every module and parameter that the bridge runs."""
    modules = [*bridge.modules(), *bridge.original_model.modules()]
    flags = {parameter: parameter.requires_grad for parameter in bridge.original_model.parameters()}
    try:
        bridge.train().requires_grad_(False)
        obeyed = [all(module.training for module in modules), not any(p.requires_grad for p in flags)]
    finally:
        bridge.eval()
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)
    return torch.tensor([*obeyed, not any(module.training for module in modules)]).float(), torch.ones(3)


def frozen(model: Any) -> set[str]:
    return {name for name, parameter in model.named_parameters() if not parameter.requires_grad}


@claim(modes=["raw"], needs=["hf_parity"], cases="few")
def test_training(specimen: Specimen, check: Check) -> None:
    """The trainable parameters and their gradients are HF's, and so is the model after an optimiser step."""
    check.require_cache()
    x, kw = specimen.x, specimen.kw

    def gradient(model: Any) -> Tensor:
        return torch.cat([g.flatten() for g in gradients_of(model, x, kw).values()])

    def trains_alike_when_reloaded() -> bool:
        gradient(specimen.hf)  # If HF's own backward pass raises, so must the probe.
        return specimen.case.loader != "boot" or frozen(specimen.hf) == frozen(specimen.reloaded_hf())

    excuse = hf_alone(
        lambda: agree_easily(gradient(specimen.hf), gradient(specimen.eager_hf)),
        "HF's own gradient is not finite, or depends on the attention kernel",
    )
    reloading = hf_alone(trains_alike_when_reloaded, "HF cannot train, or its from_pretrained unfreezes a parameter")
    check(switches_reach_the_model, exact=True)
    if check(same_number_is_trained, exact=True, unless=reloading) and check(gradients_are_hfs, unless=excuse):
        check(stepped_model_is_hfs, rate=0.5 / float(gradient(specimen.hf).norm()))
