import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from harness.checking.call_options import trial
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.excuses import Excuse
from harness.checking.structure.layout import layout_of
from harness.checking.structure.norms import centres, unit_vector
from harness.checking.structure.notices import announcement
from harness.checking.structure.promises import named_blocks
from harness.checking.structure.recording import Call
from harness.checking.structure.wrappers import wrappers
from harness.core.case import ProcessingFlag
from harness.models.specimen import Specimen
from harness.models.standalone import centred, input_of, output_of

Pair = tuple[Tensor, Tensor]
Scaled = tuple[Tensor, Tensor, Tensor]

_DEFAULTS: dict[ProcessingFlag, bool] = {
    "fold_ln": True,
    "center_writing_weights": True,
    "center_unembed": True,
    "fold_value_biases": True,
    "refactor_factored_attn_matrices": False,
}
_OPTIONAL = ("fold_ln", "center_writing_weights", "fold_value_biases")  # An adapter can switch these off.
_ATTENTION = ("attn", "self_attn", "cross_attn")
# Sublayer -> its weights that read the norm before it. HookedTransformer never centred W_gate.
_READING = {"attn": "W_Q W_K W_V", "self_attn": "W_Q W_K W_V", "cross_attn": "W_Q", "mlp": "W_in", "unembed": "W_U"}


def folded_norm_is_plain(bridge: Any, path: str, width: int) -> Pair:
    """After fold_ln, a norm that only projections read has unit gain and no bias, or TL says that it skipped it."""
    vector = unit_vector(width, next(bridge.original_model.parameters()))
    return bridge.original_model.get_submodule(path)(1e4 * vector), vector  # Large, so that eps plays no part.


def unfolded_norm_is_hfs(bridge: Any, hf: Any, path: str, width: int) -> Pair:
    """Without fold_ln, a norm keeps HF's gain and bias."""
    vector = unit_vector(width, next(hf.parameters()))
    return bridge.original_model.get_submodule(path)(vector), hf.get_submodule(path)(vector)


def reading_weight_is_centred(bridge: Any, owner: str, name: str) -> Scaled:
    """Folding a LayerNorm also folds its centring: a weight that reads it has mean zero along d_model."""
    weight = getattr(bridge.get_submodule(owner), name)
    return weight.mean(-2), torch.zeros_like(weight.mean(-2)), weight


def what_is_written_is_centred(cache: Any, hook: str) -> Pair:
    """After center_writing_weights, all that is added to the stream has mean zero, or TL says that it skipped it."""
    return cache[hook], centred(cache[hook])


def rms_stream_is_said_uncentred(cache: Any, hook: str) -> Pair:
    """TL says so when it skips center_writing_weights because an RMS norm would notice the change."""
    return cache[hook], centred(cache[hook])


def uncentred_stream_is_hfs(cache: Any, hf: Any, x: Tensor, kw: dict[str, Any], hook: str, block: str) -> Pair:
    """Without center_writing_weights, the stream is HF's."""
    return cache[hook].flatten(), output_of(hf, block, x, kw).flatten()


def unembedding_is_centred(bridge: Any, name: str) -> Pair:
    """After center_unembed, W_U and b_U have mean zero over the vocabulary, or TL says that it skipped it."""
    return getattr(bridge, name), centred(getattr(bridge, name))


def uncentred_logits_are_hfs(logits: Tensor, hf_logits: Tensor) -> Pair:
    """Without center_unembed, the logits themselves are HF's."""
    return logits, hf_logits


def value_bias_is_zero(bridge: Any, cache: Any, attn: str) -> Scaled:
    """After fold_value_biases, the value projection adds no bias, or TL says that it skipped it."""
    bias = bridge.get_submodule(f"{attn}.v")(torch.zeros_like(cache[f"{attn}.v.hook_in"]))
    return bias, torch.zeros_like(bias), cache[f"{attn}.v.hook_out"]


def unfolded_z_is_hfs(cache: Any, hf: Any, x: Tensor, kw: dict[str, Any], attn: str, path: str) -> Pair:
    """Without fold_value_biases and refactoring, the output projection reads what it reads in HF."""
    return cache[f"{attn}.o.hook_in"].flatten(), input_of(hf, path, x, kw).flatten()


def refactored_qk_is_even(bridge: Any, attn: str) -> Pair:
    """After refactoring, each head's W_Q and W_K, with their biases, have orthogonal columns of equal lengths."""
    module = bridge.get_submodule(attn)
    q, k = (torch.cat([w, b[:, None]], 1) for w, b in ((module.W_Q, module.b_Q), (module.W_K, module.b_K)))
    return q.mT @ q, (k.mT @ k).diagonal(dim1=1, dim2=2).diag_embed()


def refactored_w_o_is_orthonormal(bridge: Any, attn: str) -> Pair:
    """After refactoring, each head's W_O has orthonormal rows, or TL says that it skipped it."""
    w = bridge.get_submodule(attn).W_O
    return w @ w.mT, torch.eye(w.shape[1]).to(w).expand(len(w), -1, -1)


def _said(specimen: Specimen, flag: str, place: str, is_done_anyway: Callable[[], bool] = lambda: False) -> Excuse:
    """`is_done_anyway` says whether TL has taken the step somewhere, whatever the adapter declares."""

    def supports() -> bool:
        return flag in _OPTIONAL and (getattr(specimen.adapter, f"supports_{flag}", True) or is_done_anyway())

    return lambda: announcement(specimen.notices, flag, place, supports)


def _attentions(specimen: Specimen) -> Iterator[str]:
    for name, _ in named_blocks(specimen):
        yield from (f"{name}.{kind}" for kind in _ATTENTION if f"{name}.{kind}.hook_out" in specimen.cache.cache_dict)


def _check_norms(specimen: Specimen, check: Check, folds: bool) -> None:
    layout, wrapped = layout_of(specimen), wrappers(specimen)

    def sized(norm: Call) -> dict[str, Any]:
        assert norm.input is not None
        return {"path": norm.path, "width": norm.input.shape[-1]}

    @functools.cache
    def folds_some() -> bool:
        """Then a notice that no norm is folded is false, and misleads about those that are."""
        return any(
            trial(specimen, folded_norm_is_plain, **sized(norm))
            and not trial(specimen, unfolded_norm_is_hfs, **sized(norm))
            for norm in layout.stream_norms
        )

    for norm in layout.stream_norms:
        place = wrapped[norm.path][0] if norm.path in wrapped else norm.path
        facts: dict[str, Any] = sized(norm) | {"where": place}
        if not folds:
            check(unfolded_norm_is_hfs, **facts)
        elif not layout.feeds_stream(norm):
            said = _said(specimen, "fold_ln", place, folds_some)
            if check(folded_norm_is_plain, unless=said, **facts) and centres(norm) and list(norm.module.parameters()):
                for owner, name in _readers(specimen, norm):
                    check(reading_weight_is_centred, owner=owner, name=name, where=f"{owner}.{name}", unless=said)


def _readers(specimen: Specimen, norm: Call) -> Iterator[tuple[str, str]]:
    """The accessors of the sublayers that HF feeds with this norm's output."""
    layout, wrapped = layout_of(specimen), wrappers(specimen)
    for call in layout.recording.calls:
        if call.path in wrapped and layout.recording.flows(norm.output, call.input, directly=True):
            name, component = wrapped[call.path]
            for accessor in _READING.get(name.rpartition(".")[2], "").split():
                if _has_weight(component, accessor):
                    yield name, accessor


def _has_weight(component: Any, accessor: str) -> bool:
    try:
        return torch.is_tensor(getattr(component, accessor))
    except Exception:  # Experts have no single W_in, and an accessor that breaks is config_shapes' finding.
        return False


def _check_stream(specimen: Specimen, check: Check, asked: bool) -> None:
    layout, blocks, cached = layout_of(specimen), named_blocks(specimen), specimen.cache.cache_dict
    if not blocks:
        check.note("no block of HF's is mapped, so the stream has no hook")
        return
    last = f"{blocks[-1][0]}.hook_out"
    can_be_centred = bool(layout.stream_norms) and all(map(centres, layout.stream_norms))
    said = _said(specimen, "center_writing_weights", "")
    if not (asked and can_be_centred):
        check(uncentred_stream_is_hfs, hook=last, block=blocks[-1][1].path, where=last)
        if asked and layout.stream_norms:
            check(rms_stream_is_said_uncentred, hook=last, unless=said)
        return
    tables = [f"{side}{table}.hook_out" for side in ("", "decoder_") for table in ("embed", "pos_embed")]
    written = [_output_hook(specimen, writer.path, block.path) for _, block in blocks for writer in block.writers]
    for hook in dict.fromkeys(tables + written):
        if hook in cached:
            check(what_is_written_is_centred, hook=hook, where=hook, unless=said)


def _output_hook(specimen: Specimen, path: str, block: str) -> str:
    """The hook on this module's output, or else on that of the sublayer around it. Empty if neither fires."""
    wrapped = wrappers(specimen)
    while path != block:
        if path in wrapped and (hook := f"{wrapped[path][0]}.hook_out") in specimen.cache.cache_dict:
            return hook
        path = path.rpartition(".")[0]
    return ""


def _check_unembedding(specimen: Specimen, check: Check, asked: bool) -> None:
    if not asked:
        check(uncentred_logits_are_hfs)
    elif specimen.head:
        for name in ("W_U", "b_U"):
            check(unembedding_is_centred, name=name, where=name, unless=_said(specimen, "center_unembed", ""))


def _check_attention(specimen: Specimen, check: Check, folds: bool, refactors: bool) -> None:
    cached = specimen.cache.cache_dict
    paths = {name: path for path, (name, _) in wrappers(specimen).items()}
    for attn in _attentions(specimen):
        if folds and f"{attn}.v.hook_in" in cached:
            check(value_bias_is_zero, attn=attn, where=f"{attn}.b_V", unless=_said(specimen, "fold_value_biases", attn))
        if refactors and f"{attn}.q.hook_out" in cached and _has_weight(specimen.bridge.get_submodule(attn), "W_O"):
            said = _said(specimen, "refactor_factored_attn_matrices", attn)
            if check(refactored_w_o_is_orthonormal, attn=attn, where=f"{attn}.W_O", unless=said):
                check(refactored_qk_is_even, attn=attn, where=f"{attn}.W_Q", unless=said)
        if not (folds or refactors) and f"{attn}.o.hook_in" in cached and f"{attn}.o" in paths:
            check(unfolded_z_is_hfs, attn=attn, path=paths[f"{attn}.o"], where=f"{attn}.hook_z")


@claim(modes=["compat"])
def test_weight_processing(specimen: Specimen, check: Check) -> None:
    """Each flag of compatibility mode does what it says and no more, or TL says that it skipped the step."""
    check.require_cache()
    given = specimen.case.processing
    on = {flag for flag, default in _DEFAULTS.items() if given.get(flag, default) and not given.get("no_processing")}
    _check_norms(specimen, check, "fold_ln" in on)
    _check_stream(specimen, check, "center_writing_weights" in on)
    _check_unembedding(specimen, check, "center_unembed" in on)
    _check_attention(specimen, check, "fold_value_biases" in on, "refactor_factored_attn_matrices" in on)
