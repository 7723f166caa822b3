import functools
from typing import Any

import torch
from torch import Tensor
from transformer_lens.tools.analysis import direct_logit_attribution

from harness.checking.analyses.in_hf import side_by_side
from harness.checking.analyses.stacks import numbered, places_of
from harness.checking.call_options import is_plain
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.heads import attention_bias
from harness.core.outcomes import Kind
from harness.models.specimen import Specimen

Compared = tuple[Tensor, Tensor, Tensor]


def logit_difference(bridge: Any, hf_precap: Tensor, right: Any, wrong: Any, pos: int | None) -> Tensor:
    logits = hf_precap - getattr(bridge.adapter, "output_logits_scale", lambda: 1.0)() * bridge.b_U
    logits = logits if pos is None else logits[:, pos]
    ids = [torch.as_tensor(bridge.to_single_token(t) if isinstance(t, str) else t) for t in (right, wrong)]
    ids = [t.reshape(*t.shape, *[1] * (logits.ndim - t.ndim)).expand(*logits.shape[:-1], 1) for t in ids]
    return (logits.gather(-1, ids[0]) - logits.gather(-1, ids[1]))[..., 0]


def dla_sums_to_difference(
    bridge: Any, cache: Any, hf_precap: Tensor, right: Any, wrong: Any, unit: str, pos: int | None
) -> Compared:
    """Direct logit attribution sums to HF's logit difference before any soft cap, less the b_U difference."""
    rows = direct_logit_attribution(bridge, None, right, wrong, unit=unit, pos=pos, cache=cache).attribution
    total = rows[-1] if unit == "layer" else rows.sum(0)
    return total, logit_difference(bridge, hf_precap, right, wrong, pos), rows.abs().sum(0) + hf_precap.std()


def logit_attrs_sum_to_difference(
    bridge: Any, cache: Any, hf_precap: Tensor, right: Any, wrong: Any, pos: int | None
) -> Compared:
    """logit_attrs of the final residual is HF's logit difference before any soft cap, less the b_U difference."""
    total = cache.logit_attrs(cache.accumulated_resid(pos_slice=pos)[-1:], right, wrong, pos_slice=pos)[0]
    return total, logit_difference(bridge, hf_precap, right, wrong, pos), hf_precap


def heads_sum_to_attention_row(bridge: Any, cache: Any, right: Any, wrong: Any) -> Compared:
    """Each layer's head attributions and output bias sum to the attribution of its attention."""
    heads, parts = (
        direct_logit_attribution(bridge, None, right, wrong, unit=unit, pos=None, cache=cache)
        for unit in ("head", "component")
    )
    vectors, actual, expected = (
        cache.stack_head_results(),
        [heads.attribution[0] * 0],
        [heads.attribution[0] * 0],
    )
    for layer in sorted({label[1:].split("H")[0] for label in heads.labels[:-1]}):
        own = [index for index, label in enumerate(heads.labels) if label.startswith(f"L{layer}H")]
        rest = cache[f"blocks.{layer}.hook_attn_out"] - vectors[own].sum(0)
        bias = cache.logit_attrs(attention_bias(bridge, cache, f"blocks.{layer}", "attn", rest)[None], right, wrong)
        actual.append(heads.attribution[own].sum(0) + bias[0])
        expected.append(parts.attribution[parts.labels.index(f"{layer}_attn_out")])
    return torch.stack(actual), torch.stack(expected), heads.attribution.abs().sum(0)


def dla_rows_are_their_parts(bridge: Any, cache: Any, x: Tensor, unit: str) -> tuple[Tensor, ...]:
    """Run from the input, each row is the attribution of the part that its label names, and top() ranks the rows."""
    result = direct_logit_attribution(bridge, x, 9, unit=unit)
    stacks = {
        "component": cache.decompose_resid,
        "layer": functools.partial(cache.accumulated_resid, incl_mid=True),
        "head": functools.partial(cache.stack_head_results, incl_remainder=True),
    }
    rows, labels = stacks[unit](pos_slice=-1, return_labels=True)
    if result.labels != labels:
        return numbered(result.labels, labels)
    expected = cache.logit_attrs(rows, 9, pos_slice=-1)
    means, (named, values) = expected.mean(-1), zip(*result.top(2), strict=True)
    pairs = [
        (result.attribution, expected),
        (values, means.topk(min(2, len(means))).values),
        (values, means[places_of(named, labels)]),
    ]
    return side_by_side(pairs)


@claim(modes=["compat"])
def test_dla_sum(specimen: Specimen, check: Check) -> None:
    """direct_logit_attribution and logit_attrs sum to HF's logit difference, taken before any soft cap."""
    case = specimen.case
    if not specimen.head:
        check.skip("the model has no vocabulary head")
    if case.processing.get("no_processing") or case.processing.get("fold_ln") is False:
        check.skip("TL defines attribution on weights with the norms folded")
    pos = max(case.position, -case.length)
    grid = 8 + torch.arange(specimen.hf_logits.shape[:2].numel()).reshape(specimen.hf_logits.shape[:2]) % 7
    plain: dict[str, Any] = {"right": 9, "wrong": 12, "pos": pos}
    held = check(dla_sums_to_difference, unit="component", where="component", **plain)
    if held.refusal == "unfolded-final-norm":
        # logit_attrs reads the same unfolded norm and does not refuse.
        check(logit_attrs_sum_to_difference, where="unfolded final norm", **plain)
        return
    if held.kind in (Kind.HELD, Kind.FAILED):
        check(logit_attrs_sum_to_difference, where="logit_attrs", **plain)
    adding_up = ["component"] * bool(held)
    adding_up += [unit for unit in ("layer", "head") if check(dla_sums_to_difference, unit=unit, where=unit, **plain)]
    if "head" in adding_up:
        check(heads_sum_to_attention_row, right=9, wrong=12)
    if is_plain(case) and not specimen.kw:  # The rows are picked by the same code whatever the model.
        for unit in adding_up:
            check(dla_rows_are_their_parts, unit=unit, where=unit)
    if held:
        forms: list[tuple[Any, Any, int | None]] = [
            (grid[0, 0], grid[0, 0] + 1, None),
            (grid[:, 0], grid[:, 0] + 1, pos),
            (grid[:, 0], grid[:, 0] + 1, None),
            (grid, grid + 1, None),
        ]
        for right, wrong, at in forms + [("b", "e", pos)] * (case.loader == "boot"):
            check(dla_sums_to_difference, unit="component", where="answer form", right=right, wrong=wrong, pos=at)
