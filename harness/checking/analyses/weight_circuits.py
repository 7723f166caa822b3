"""Probes of the circuits that TL builds from weights alone.

`layers` maps a block's number to the paths of its projections, as ("hf", path) or ("bridge", path). The bridge's own
running module stands in where HF has fused the projection with others, or compatibility mode has changed it.
"""

from typing import Any

import torch
from torch import Tensor

from harness.checking.analyses.in_hf import side_by_side, weight_and_bias
from harness.models.standalone import huge, wave

Layer = dict[str, Any]
Layers = dict[int, Layer]
Compared = tuple[Tensor, ...]


def layer_weights(bridge: Any, hf: Any, layer: Layer) -> dict[str, Tensor]:
    """A block's weights under TL's names and in its layout, with a key and value for each query head."""
    found = {}
    for part, (owner, path) in layer["paths"].items():
        found[f"W_{part}"], found[f"b_{part}"] = weight_and_bias((hf if owner == "hf" else bridge).get_submodule(path))
    if "O" not in layer["paths"]:
        return found
    heads = layer["heads"]
    found["W_O"] = found["W_O"].unflatten(0, (heads, -1))
    shared = found["b_V"].numel() // found["W_O"].shape[1]
    for name in ("W_Q", "b_Q", "W_K", "b_K", "W_V", "b_V"):
        count = heads if name[-1] == "Q" else shared
        found[name] = found[name].unflatten(-1, (count, -1)).movedim(-2, 0).repeat_interleave(heads // count, 0)
    # A gated query projection makes each head's query and then its gate.
    return found | {name: found[name][..., : found["b_K"].shape[-1]] for name in ("W_Q", "b_Q")}


def dense_circuits(bridge: Any, hf: Any, layers: Layers, width: int | None = None) -> dict[str, Tensor]:
    """Between the stream's first `width` dimensions, or all of them."""
    each = [layer_weights(bridge, hf, layer) for layer in layers.values()]
    q, k, v, o = (torch.stack([weights[f"W_{part}"] for weights in each]) for part in "QKVO")
    return {"QK": q[:, :, :width] @ k.mT[..., :width], "OV": v[:, :, :width] @ o[..., :width]}


def circuit_is_hfs(bridge: Any, hf: Any, layers: Layers, name: str) -> Compared:
    """QK and OV hold each query head's product of weights, for the blocks that have attention."""
    numbers, circuit = getattr(bridge, f"{name}_for_attn_layers")()
    dense = dense_circuits(bridge, hf, layers, 128)[name]
    corners = [(both.A[:, :, :128] @ both.B[..., :128], dense) for both in (getattr(bridge, name), circuit)]
    return side_by_side([*corners, (numbers == list(layers), 1)])


def factored_algebra_is_dense(bridge: Any, hf: Any, layers: Layers, name: str, row: int) -> Compared:
    """Whatever is done to a factored circuit gives what the same does to the product."""
    circuit, dense = getattr(bridge, name)[-1], dense_circuits(bridge, hf, layers)[name][-1]
    wide = wave([dense.shape[-1], 3]).to(dense)
    u, s, v = circuit.svd()
    return side_by_side(
        [
            (circuit.T.AB, dense.mT),
            ((circuit @ wide).AB, dense @ wide),
            ((wide.T @ circuit).AB, wide.T @ dense),
            ((circuit @ circuit.T).AB, dense @ dense.mT),
            (circuit @ wide[:, 0], dense @ wide[:, 0]),
            (wide[:, 0] @ circuit, wide[:, 0] @ dense),
            ((2 * circuit).AB, 2 * dense),
            (circuit[-1, row].AB, dense[-1, [row]]),
            (circuit[-1, :, row].AB, dense[-1, :, [row]]),
            (circuit.unsqueeze(1).AB, dense[:, None]),
            (circuit.get_corner(2), dense[:2, :2, :2]),
            (circuit.norm(), dense.norm(dim=(-2, -1))),
            (s, torch.linalg.svdvals(dense.float())[:, : s.shape[-1]]),
            (u * s[:, None] @ v.mT, dense),
            (circuit.U @ circuit.collapse_l(), dense),
            (circuit.collapse_r() @ circuit.V.mT, dense),
            (circuit.make_even().AB, dense),
            (circuit.eigenvalues.sum(-1).real, dense.diagonal(0, -2, -1).sum(-1)),
        ]
    )


def composition_is_hfs(bridge: Any, hf: Any, layers: Layers, mode: str) -> Compared:
    """A composition score is |OV @ M| / (|OV| |M|) for a later head's QK, transposed QK or OV, and labels name them."""
    dense, result = dense_circuits(bridge, hf, layers), bridge.all_composition_scores(mode)
    left, right = dense["OV"][:, :, None, None], {"Q": dense["QK"], "K": dense["QK"].mT, "V": dense["OV"]}[mode]
    scores = (left @ right).norm(dim=(-2, -1)) / left.norm(dim=(-2, -1)) / right.norm(dim=(-2, -1))
    later = torch.ones(len(layers), len(layers)).triu(1)[:, None, :, None]
    labels = [f"L{n}H{head}" for n, layer in layers.items() for head in range(layer["heads"])]
    named = [
        result.head_labels == bridge.attn_head_labels == labels,
        result.layer_indices == bridge.composition_layer_indices() == list(layers),
        [label for label in bridge.all_head_labels if label in labels] == labels,
    ]
    return side_by_side([(result[:], scores * later), (named, [1, 1, 1])])


def affinity_is_hfs(bridge: Any, hf: Any, layers: Layers, role: str, order: str) -> Compared:
    """The affinity of two heads is the trace of the product of the projectors onto what one writes and one reads."""
    from transformer_lens.tools.analysis import attention_head_subspace_affinity

    result = attention_head_subspace_affinity(bridge, target_role=role, layer_order=order)
    each = [layer_weights(bridge, hf, layer) for layer in layers.values()]
    writes = torch.linalg.qr(torch.stack([weights["W_O"].mT for weights in each]).double()).Q
    reads = torch.linalg.qr(torch.stack([weights[f"W_{role}"] for weights in each]).double()).Q
    scores = (writes[:, :, None, None].mT @ reads).square().sum((-2, -1))
    scores = scores * torch.ones(len(each), len(each)).triu(1 if order == "forward" else -len(each))[:, None, :, None]
    group = scores.shape[-1] // result.scores.shape[-1]  # TL lists a shared key or value once.
    scores, ranks = scores[..., ::group], writes.shape[-1] * reads.shape[-1]
    return side_by_side([(result.scores, scores), (result.normalized, scores / ranks**0.5)])


def block_params_are_hfs(bridge: Any, hf: Any, layer: Layer, number: int, names: list[str]) -> Compared:
    """get_params, tl_parameters and tl_named_parameters hold the block's weights, with grouped heads repeated."""
    weights, pairs = layer_weights(bridge, hf, layer), []
    for params in (bridge.get_params(), bridge.tl_parameters(), dict(bridge.tl_named_parameters())):
        for name in names:
            key = f"blocks.{number}.{'attn' if name[-1] in 'QKVO' else 'mlp'}.{name}"
            # Only the gate's bias is left out where there is none.
            pairs.append((params.get(key, 0 * weights[name] if name == "b_gate" else []), weights[name]))
    return side_by_side(pairs)


def stored_params_are_hfs(bridge: Any, hf: Any, stored: dict[str, str]) -> Compared:
    """get_params holds HF's embedding, norm and head parameters."""
    params, theirs = bridge.get_params(), dict(hf.named_parameters(remove_duplicate=False))
    pairs = [
        (params.get(k, torch.empty(0)), theirs[n].T if k.endswith("W_U") else theirs[n]) for k, n in stored.items()
    ]
    return side_by_side([pair for pair in pairs if not torch.equal(*pair)] or pairs[:1])


def position_table_is_hfs(bridge: Any, hf: Any, text: Tensor, path: str) -> Compared:
    """W_pos starts with what HF adds at the first positions, and W_E_pos is W_E above W_pos."""
    seen: list[Tensor] = []
    with hf.get_submodule(path).register_forward_hook(lambda _, __, added: seen.append(added)):
        hf(text[:1])
    added = seen[0].flatten(0, -2)
    return side_by_side([(bridge.W_pos[: len(added)], added), (bridge.W_E_pos, torch.cat([bridge.W_E, bridge.W_pos]))])


def gain_of(norm: Any, like: Tensor) -> Tensor:
    """What a norm multiplies each dimension by, whether it stores that or its distance from one."""
    signs = (torch.arange(like.shape[-1]) % 2 * 2 - 1).to(like)[None, None]
    return ((norm(signs * huge(signs)) - norm(signs * 0)) * signs)[0, 0]


def singular_vectors_are_hfs(
    bridge: Any, hf: Any, layer: Layer, number: int, kind: str, head_index: int | None, count: int
) -> Compared:
    """SVDInterpreter unembeds the right singular vectors of OV, W_out, or W_in with the gain of the norm before it."""
    from transformer_lens import SVDInterpreter

    actual = SVDInterpreter(bridge).get_singular_vectors(kind, number, count, head_index)
    weights = layer_weights(bridge, hf, layer)
    if kind == "OV":
        matrix = weights["W_V"][head_index] @ weights["W_O"][head_index]
    else:
        matrix = weights["W_out"] if kind == "w_out" else weights["W_in"].T
    if kind == "w_in" and layer["norm"]:
        matrix = matrix * gain_of((hf if layer["norm"][0] == "hf" else bridge).get_submodule(layer["norm"][1]), matrix)
    _, values, vectors = torch.linalg.svd(matrix.double(), full_matrices=False)
    expected = (vectors[:count] @ bridge.W_U.double()).T[:, None]
    if actual.shape != expected.shape:
        return actual, expected
    # A singular vector has no sign, and rounding turns it the further the nearer another singular value is.
    values = torch.cat([values, values.new_zeros(count + 1)])
    gaps = (values[:count, None] - values).abs().sort().values[:, 1]
    weight = (10 * gaps / values[0]).clamp(max=1)
    return actual * (actual * expected).sum(0).sign() * weight, expected * weight, expected
