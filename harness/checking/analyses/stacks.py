"""Probes of the calls of ActivationCache that return a labelled stack of rows."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.checking.analyses.in_hf import Site, streams_at, values_at, weight_and_bias
from harness.models.standalone import centred, comparable, huge, wave

Options = dict[str, Any]
Compared = tuple[Tensor, ...]


def as_index(cut: Any) -> Any:
    """The index that one of TL's slices stands for."""
    return slice(None) if cut is None else slice(*cut) if isinstance(cut, tuple) else cut


def own_copy(cache: Any) -> Any:
    """Some calls add entries to a cache."""
    cache = copy.copy(cache)
    cache.cache_dict = dict(cache.cache_dict)
    return cache


def labelled(cache: Any, call: str, options: Options) -> tuple[Tensor, list[str]]:
    return getattr(own_copy(cache), call)(**options, return_labels=True)


def places_of(labels: Sequence[str], among: list[str]) -> list[int]:
    places = {label: place for place, label in enumerate(among)}
    return [places.get(label, -1) for label in labels]


def numbered(labels: list[str], right: list[str]) -> Compared:
    """Labels as their places in the right list, counted from one, and that list's own."""
    return torch.tensor(places_of(labels, right)) + 1.0, torch.arange(len(right)) + 1.0


def rows_sum_to_stream(
    bridge: Any, cache: Any, hf: Any, x: Tensor, kw: Options, call: str, options: Options, site: Site
) -> Compared:
    """The rows sum to HF's residual stream at the place that the options name."""
    rows, ((stream, _),) = labelled(cache, call, options)[0], streams_at(hf, x, kw, [site])
    return comparable(bridge, rows.sum(0)), comparable(bridge, stream), rows.abs().sum(0)


def accumulated_rows_are_hfs_streams(
    bridge: Any, cache: Any, hf: Any, x: Tensor, kw: Options, options: Options, sites: dict[str, Site]
) -> Compared:
    """accumulated_resid holds the streams that its options name, and each is HF's."""
    rows, labels = labelled(cache, "accumulated_resid", options)
    if labels != list(sites):
        return numbered(labels, list(sites))
    streams = torch.stack([stream for stream, _ in streams_at(hf, x, kw, list(sites.values()))])
    return comparable(bridge, rows), comparable(bridge, streams)


def rows_are_hfs_units(
    cache: Any, hf: Any, x: Tensor, kw: Options, call: str, prefix: str, projection: str
) -> Compared:
    """The row of each head or neuron is what that one sends through HF's output projection.

    A multiplier or a norm may follow the projection. So all rows may share a factor, which their sum pins down.
    """
    if prefix.endswith("H"):
        (cache := own_copy(cache)).compute_head_results()
    rows, labels = labelled(cache, call, {"layer": -1})
    rows = rows[places_of([f"{prefix}{n}" for n in range(sum(label.startswith(prefix) for label in labels))], labels)]
    (active,) = values_at(hf, x, kw, [(projection, "input")])
    weight = weight_and_bias(hf.get_submodule(projection))[0].unflatten(0, (len(rows), -1))
    units = torch.einsum("bpue,ued->ubpd", active.reshape(*rows.shape[1:3], len(rows), -1), weight)
    fits = [
        u * (u * rows).sum(0) / u.square().sum(0).clamp(min=torch.finfo(u.dtype).tiny) for u in (units, centred(units))
    ]
    return rows, min(fits, key=lambda fit: float((fit - rows).abs().max()))


def neurons_sum_to_mlp_out(bridge: Any, cache: Any, layer: int) -> Compared:
    """A layer's neuron results and its share of accumulated_bias sum to hook_mlp_out."""
    neurons = cache.get_neuron_results(layer)
    biases = [
        bridge.accumulated_bias(n) - bridge.accumulated_bias(n, include_mlp_biases=False) for n in (layer, layer + 1)
    ]
    return neurons.sum(-2) + biases[1] - biases[0], cache["mlp_out", layer], neurons.abs().sum(-2)


def rows_are_their_hooks(cache: Any, call: str, options: Options, hooks: dict[str, str]) -> Compared:
    """A row that is labelled as an embedding or a sublayer's output holds that hook's value."""
    rows, labels = labelled(cache, call, options)
    named = [label for label in labels if label in hooks]
    expected = [cache[hooks[label]].expand_as(rows[0]) for label in named]
    return rows[[labels.index(label) for label in named]], torch.stack(expected) if named else rows[:0]


def is_selected(label: str, options: Options, depth: int, neurons: list[int]) -> bool:
    """Whether the options ask for this row. `depth` counts the sublayers that have run, two for each block."""
    layer = int(number[0]) if (number := re.search(r"\d+", label)) else 0
    if label.endswith("embed"):
        return options.get("incl_embeds", True) and 2 * layer <= depth
    if re.fullmatch(r"L\d+N\d+", label):
        return 2 * layer + 2 <= depth and (not neurons or int(label.partition("N")[2]) in neurons)
    if label.endswith("mlp_out"):
        return 2 * layer + 2 <= depth and options.get("mode") != "attn"
    return 2 * layer + 1 <= depth and options.get("mode") != "mlp"


def options_select_rows(cache: Any, call: str, options: Options, depth: int) -> Compared:
    """Options that choose layers or kinds of row give just those rows of the whole stack, under the same labels."""
    form = {name: value for name, value in options.items() if name == "expand_neurons"}
    whole, names = labelled(cache, call, {"layer": -1, **form})
    rows, labels = labelled(cache, call, options)
    neurons = []
    if options.get("neuron_slice") is not None:
        neurons = torch.arange(cache.model.cfg.d_mlp)[as_index(options["neuron_slice"])].flatten().tolist()
    wanted = [n for n in names if n != "bias" and is_selected(n, options, depth, neurons)]
    rest = ["bias"] * ("bias" in names) + ["remainder"] * options.get("incl_remainder", False)
    lists = [labels]
    if call == "decompose_resid" and hasattr(cache, "decompose_resid_labels"):
        lists.append(cache.decompose_resid_labels(**options))
    for given in lists:
        if given != wanted + rest:
            return numbered(given, wanted + rest)
    return rows[: len(rows) - len(rest)], whole[places_of(wanted, names)]


def through_norm(rows: Tensor, stream: Tensor, norm: Any) -> Tensor:
    """Each row's share of what HF's norm makes of the stream, before its gain and bias."""
    shift, size = norm(stream * 0), stream.square().mean(-1, keepdim=True).sqrt()
    if torch.allclose(norm(stream + size), norm(stream), atol=1e-3):
        rows, stream = centred(rows), centred(stream)
    # At this size eps is lost, so the ratio of the two outputs says how much eps adds to the scale.
    lengths = [(norm(s) - shift).norm(dim=-1, keepdim=True) for s in (stream, stream * huge(stream))]
    return rows / stream.square().mean(-1, keepdim=True).sqrt() * lengths[0] / lengths[1]


def cut_cache(cache: Any, batch: Any) -> Any:
    """`batch` is a slice, or "only" for the first example with remove_batch_dim."""
    if batch == "only":
        return cache.apply_slice_to_batch_dim([0]).remove_batch_dim()
    return cache if batch is None else cache.apply_slice_to_batch_dim(batch)


def options_only_change_the_view(
    cache: Any, hf: Any, x: Tensor, kw: Options, call: str, options: Options, view: Options, site: Site
) -> Compared:
    """Slicing the batch or positions, apply_ln and a projection give the same of the plain rows, with HF's norm."""
    whole = labelled(cache, call, options)[0]
    view = dict(view)
    batch, outputs = view.pop("batch", None), view.pop("projection", None)
    if view.get("apply_ln"):
        ((stream, norm),) = streams_at(hf, x, kw, [site])
        each_on_its_own = call == "accumulated_resid" and site[1] == "output"
        whole = torch.stack([norm(row) for row in whole]) if each_on_its_own else through_norm(whole, stream, norm)
    size = whole.abs().sum(0)
    whole = whole[:, :, as_index(view.get("pos_slice"))][:, as_index(0 if batch == "only" else batch)]
    if outputs is not None:
        view["project_output_onto"] = wave([whole.shape[-1], *outputs]).to(whole)
        whole = whole @ view["project_output_onto"]
    return labelled(cut_cache(cache, batch), call, options | view)[0], whole, size


def neuron_results_are_the_stack(cache: Any, layer: int, neurons: Any, pos: Any, outputs: Any) -> Compared:
    """get_neuron_results gives that layer's rows of stack_neuron_results, cut and projected as it is told."""
    rows, labels = labelled(cache, "stack_neuron_results", {"layer": layer + 1})
    rows = rows[[label.startswith(f"L{layer}N") for label in labels]].permute(1, 2, 0, 3)
    cut = rows[:, :, as_index(neurons)][:, as_index(pos)]
    onto = None if outputs is None else wave([rows.shape[-1], *outputs]).to(rows)
    return cache.get_neuron_results(layer, neurons, pos, onto), cut if onto is None else cut @ onto, rows


def activations_are_stacked(cache: Any, layer: int, hooks: list[str]) -> Compared:
    """stack_activation, and a negative layer in a key, give the layers that they name."""
    expected = torch.stack([cache.cache_dict[hook] for hook in hooks])
    actual = [*cache.stack_activation("resid_post", layer), cache["resid_post", -1]]
    return torch.stack(actual), torch.cat([expected[: len(hooks) if layer == -1 else layer], expected[-1:]])


def slices_cut_the_result(cache: Any, call: str, tokens: list[int], batch: Any, pos: Any) -> Compared:
    """With batch_slice and pos_slice, apply_ln_to_stack and logit_attrs give that cut of their whole result."""
    whole = getattr(cache, call)(cache.decompose_resid(), *tokens)
    cut = getattr(cache, call)(cache.decompose_resid(pos_slice=pos), *tokens, batch_slice=batch, pos_slice=pos)
    return cut, whole[:, :, as_index(pos)][:, as_index(batch)], whole
