from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformer_lens import SVDInterpreter

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.half import half_dtype, half_specimen
from harness.models.specimen import Specimen
from harness.models.standalone import comparable, output
from harness.models.tolerance import HALF_PRECISION_MARGIN

Bounded = tuple[float, float]


def typical_error(values: Tensor, exact: Tensor) -> float:
    """The median over positions, since rounding can send a single token to another expert."""
    errors = (values.double() - exact).square().mean(-1).sqrt()
    return float(errors.median()) if errors.isfinite().all() else float("inf")


def error_and_bound(
    bridge: Any, result: Tensor, new_hf: Callable[[], Any], hf_logits: Tensor, x: Tensor, kw: dict[str, Any]
) -> Bounded:
    """Two equal numbers if the result is within the bound."""
    widened = {name: value.float() if value.is_floating_point() else value for name, value in kw.items()}
    exact = output(new_hf().float(), x.float() if x.is_floating_point() else x, widened).double()
    hfs_error = max(typical_error(hf_logits, exact), typical_error(exact.to(hf_logits.dtype), exact))
    error = typical_error(comparable(bridge, result.double()), comparable(bridge, exact))
    return max(error, HALF_PRECISION_MARGIN * hfs_error), HALF_PRECISION_MARGIN * hfs_error


def output_is_as_close_as_hfs(
    bridge: Any, new_hf: Callable[[], Any], hf_logits: Tensor, x: Tensor, kw: dict[str, Any], options: dict[str, Any]
) -> Bounded:
    """In half precision the bridge's output is about as close to float32 as HF's is."""
    return error_and_bound(bridge, bridge(x, **kw, **options), new_hf, hf_logits, x, kw)


def cached_output_is_as_close_as_hfs(
    bridge: Any, new_hf: Callable[[], Any], hf_logits: Tensor, x: Tensor, kw: dict[str, Any]
) -> Bounded:
    """In half precision run_with_cache's output is about as close to float32 as HF's is."""
    return error_and_bound(bridge, bridge.run_with_cache(x, **kw)[0], new_hf, hf_logits, x, kw)


def output_without_cache_is_finite(bridge: Any, x: Tensor, kw: dict[str, Any]) -> Bounded:
    return float(bridge(x, **kw, use_cache=False).isfinite().all()), 1.0


def analysis_is_finite(bridge: Any, cache: Any, x: Tensor, analysis: Callable[[Any, Any, Tensor], Tensor]) -> Bounded:
    """An analysis that runs in float32 also runs in half precision, and gives finite numbers."""
    return float(analysis(bridge, cache, x).isfinite().all()), 1.0


def decomposition(bridge: Any, cache: Any, x: Tensor) -> Tensor:
    return cache.decompose_resid(apply_ln=True)


def accumulation(bridge: Any, cache: Any, x: Tensor) -> Tensor:
    return cache.accumulated_resid(apply_ln=True)


def head_results(bridge: Any, cache: Any, x: Tensor) -> Tensor:
    return cache.stack_head_results()


def neuron_results(bridge: Any, cache: Any, x: Tensor) -> Tensor:
    return cache.stack_neuron_results(-1, pos_slice=-1)


def attribution(bridge: Any, cache: Any, x: Tensor) -> Tensor:
    return cache.logit_attrs(cache.decompose_resid(), x)


def ov_singular_vectors(bridge: Any, cache: Any, x: Tensor) -> Tensor:
    return SVDInterpreter(bridge).get_singular_vectors("OV", 0, num_vectors=2, head_index=0)


def mlp_singular_vectors(bridge: Any, cache: Any, x: Tensor) -> Tensor:
    interpreter = SVDInterpreter(bridge)
    return torch.cat([interpreter.get_singular_vectors(kind, 0, num_vectors=2) for kind in ("w_in", "w_out")])


def ov_eigenvalues(bridge: Any, cache: Any, x: Tensor) -> Tensor:
    return bridge.OV.eigenvalues


def composition_scores(bridge: Any, cache: Any, x: Tensor) -> Tensor:
    scores = bridge.all_composition_scores("Q")
    return getattr(scores, "scores", scores)


def loss(bridge: Any, cache: Any, x: Tensor) -> Tensor:
    return bridge(x, return_type="loss")


_ANALYSES = (
    decomposition,
    accumulation,
    head_results,
    neuron_results,
    attribution,
    ov_singular_vectors,
    mlp_singular_vectors,
    loss,
)
_OVER_ALL_HEADS = (ov_eigenvalues, composition_scores)


@claim(cases="few", takes_dtype=False)
def test_precision(specimen: Specimen, check: Check) -> None:
    """In bfloat16 and float16 the bridge and its analyses run wherever HF does, about as close to float32 as HF is."""
    half, dtype = half_specimen(specimen), half_dtype(specimen)
    if half is None:
        check.skip(f"HF itself does not run this model in {dtype}")
    if half.mode != specimen.mode:
        half.enter_compatibility_mode()
    if not check.on(half, output_is_as_close_as_hfs, options={}, where=dtype):
        return
    uncached = {"options": {"use_cache": False}, "where": f"{dtype}, use_cache=False"}
    check.on(half, output_is_as_close_as_hfs, control=output_without_cache_is_finite, **uncached)
    check.require_cache()
    if check.on(half, cached_output_is_as_close_as_hfs, where=dtype) and specimen.mode == "compat":
        if specimen.is_large:
            check.note("the model is too large for the circuits of all heads in half precision")
        for analysis in _ANALYSES + _OVER_ALL_HEADS * (not specimen.is_large):
            check.on(half, analysis_is_finite, control=analysis_is_finite, analysis=analysis, where=analysis.__name__)
