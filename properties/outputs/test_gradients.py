from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import hf_alone
from harness.checking.padding import padded_batch, positions_for
from harness.models.inputs import InputKind
from harness.models.specimen import Specimen
from harness.models.standalone import output
from harness.models.tolerance import agree_easily


def embedding_gradient(model: Any, root: Any, embeddings: list[str], ids: Tensor, kw: dict[str, Any]) -> Tensor:
    zeros: list[Tensor] = []

    def perturb(_: Any, __: Any, out: Tensor) -> Tensor:
        zeros.append(torch.zeros_like(out, requires_grad=True))
        return out + zeros[-1]

    handles = [root.get_submodule(path).register_forward_hook(perturb) for path in embeddings]
    try:
        with torch.enable_grad():
            log_probs = output(model, perturb(0, 0, ids) if ids.is_floating_point() else ids, kw).log_softmax(-1)
            masked = "attention_mask" in kw and "decoder_input_ids" not in kw
            loss = (log_probs[kw["attention_mask"].bool()] if masked else log_probs)[..., -1].sum()
            gradients = list(torch.autograd.grad(loss, zeros, allow_unused=True, materialize_grads=True))
    finally:
        for handle in handles:
            handle.remove()
    if "attention_mask" in kw:  # A product, so that NaN at a masked position still shows.
        gradients[0] = gradients[0][:, : ids.shape[1]] * kw["attention_mask"][..., None]
    return torch.cat([gradient.flatten() for gradient in gradients])


def gradient_is_hfs(
    bridge: Any, hf: Any, embeddings: list[str], ids: Tensor, kw: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The gradient of a log-prob loss at the embedding output is finite, and HF's at unmasked positions."""
    ours = embedding_gradient(bridge, bridge.original_model, embeddings, ids, kw)
    return ours, embedding_gradient(hf, hf, embeddings, ids, kw)


@claim(needs=["padding"], cases="some")
def test_gradients(specimen: Specimen, check: Check) -> None:
    """The gradient of a log-prob loss at the embedding output is finite everywhere
    and equals HF's at unmasked positions."""
    hf, ids, kw = specimen.hf, specimen.x, specimen.kw
    if specimen.input_kind is InputKind.TOKENS and specimen.case.length > 1:
        ids, mask = padded_batch(specimen)
        kw = kw | positions_for(hf, mask) | {"attention_mask": mask}

    def hf_has_one_gradient() -> bool:
        return agree_easily(*(embedding_gradient(m, m, specimen.embeddings, ids, kw) for m in (hf, specimen.eager_hf)))

    excuse = hf_alone(hf_has_one_gradient, "HF's own gradient is not finite, or depends on the attention kernel")
    check(gradient_is_hfs, ids=ids, kw=kw, unless=excuse)
