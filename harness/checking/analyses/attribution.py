"""Probes of attribution patching and faithfulness."""

from typing import Any

import torch
from torch import Tensor

from harness.checking.analyses.in_hf import Edit, Site, edited_output, side_by_side, values_at
from harness.checking.analyses.sweeps import Cell, Compared, Sites, score, scores_patched_in_hf


def changes_and_gradients(hf: Any, clean: Tensor, corrupt: Tensor, sites: list[Site]) -> dict[Site, Compared]:
    """At each site of HF: clean less corrupt, and the gradient of the corrupt run's mean score."""
    changes = [a - b for a, b in zip(*(values_at(hf, t, {}, sites) for t in (clean, corrupt)), strict=True)]
    zeros = [torch.zeros_like(change, requires_grad=True) for change in changes]
    with torch.enable_grad():
        edits: list[tuple[Site, Edit]] = [(site, zero.add) for site, zero in zip(sites, zeros, strict=True)]
        gradients = torch.autograd.grad(score(edited_output(hf, corrupt, {}, edits)).mean(), zeros)
    return dict(zip(sites, zip(changes, gradients, strict=True), strict=True))


def attributed(bridge: Any, clean: Tensor, corrupt: Tensor, granularity: str) -> Any:
    from transformer_lens.tools.analysis import EdgeAttributionConfig, attribution_patch

    with torch.enable_grad():
        config = EdgeAttributionConfig(granularity=granularity)
        return attribution_patch(bridge, clean, corrupt, lambda logits: score(logits)[0], config)


def node_scores_are_first_order(
    bridge: Any, hf: Any, clean: Tensor, corrupt: Tensor, sites: Sites, granularity: str
) -> Compared:
    """Each node's score, or the sum over its edges, is (clean - corrupt) times HF's gradient there."""
    result = attributed(bridge, clean, corrupt, granularity)
    kinds = {"embed": "embed", "attn_head_out": "z", "mlp_out": "mlp_out"}
    found = changes_and_gradients(hf, clean, corrupt, [site for k in kinds.values() for site, _ in sites[k].values()])
    scores = {(n.kind, n.layer or 0, n.position, n.head or 0): value for n, value in result.node_scores.items()}
    pairs: list[tuple[Any, Any]] = []
    for kind, activation in kinds.items():
        for layer, (site, heads) in sites[activation].items():
            effects = torch.mul(*found[site]).reshape(*clean.shape, heads, -1).sum((0, 3))
            own = [[scores[kind, layer, pos, head] for head in range(heads)] for pos in range(len(effects))]
            pairs.append((own, effects))
    pairs.append((len(scores) / 100, sum(effects.numel() for _, effects in pairs) / 100))
    for top, all_scores in ((result.top_nodes, result.node_scores), (result.top_edges, result.edge_scores)):
        if all_scores:
            pairs.append(([entry[-1] for entry in top(3)], sorted(all_scores.values(), key=abs, reverse=True)[:3]))
    return *side_by_side(pairs), torch.stack([torch.mul(*pair).abs().sum(-1).max() for pair in found.values()])


def edges_into_head_are_first_order(
    bridge: Any, hf: Any, clean: Tensor, corrupt: Tensor, sites: Sites, layer: int, head: int
) -> Compared:
    """The edges into a head's query, key or value sum to the stream's change times HF's gradient along that way."""
    edges, norm = attributed(bridge, clean, corrupt, "edge").edge_scores, sites["norm"][layer][0]
    found = changes_and_gradients(hf, clean, corrupt, [norm, *(sites[kind][layer][0] for kind in "qkv")])
    stream = values_at(hf, corrupt, {}, [norm])[0].requires_grad_()
    actual, terms = torch.zeros(3, clean.shape[1]), []
    for (_, reader), value in edges.items():
        if (reader.layer, reader.head) == (layer, head):
            actual["qkv".index(reader.kind[0]), reader.position] += value
    for site, heads in (sites[kind][layer] for kind in "qkv"):
        with torch.enable_grad():
            read = hf.get_submodule(site[0])(hf.get_submodule(norm[0])(stream)) * found[site][1]
            (gradient,) = torch.autograd.grad(read.unflatten(-1, (heads, -1))[:, :, head].sum(), stream)
        terms.append(found[norm][0] * gradient)
    return actual, torch.stack(terms).sum((1, 3)), torch.stack(terms).abs().sum((1, 3))


def faithfulness_is_hfs_ablation(
    bridge: Any, hf: Any, clean: Tensor, corrupt: Tensor, sites: Sites, without: list[Cell], means: Tensor | None
) -> Compared:
    """A complete circuit is fully faithful. One without some writers' edges recovers what HF does with them ablated."""
    from transformer_lens.tools.analysis import FaithfulnessConfig, Node, faithfulness

    kinds = {"z": "attn_head_out", "mlp_out": "mlp_out"}
    ablated = [Node(kinds[name], at["pos"], at["layer"], at.get("head")) for name, at in without]
    edges = attributed(bridge, clean, corrupt, "edge").edge_scores
    circuit = [edge for edge in edges if edge[0] not in ablated]
    config = FaithfulnessConfig("corrupt" if means is None else "mean")
    result = faithfulness(bridge, clean, corrupt, lambda logits: score(logits)[0], circuit, config, mean_tokens=means)
    # Without the edges of one class too, those readers see the corrupt stream.
    classes = {"into_logits": ["resid_post"], "into_mlp": ["mlp_out"], "into_v": ["v"], "into_qk": ["q", "k"]}
    classes = {c: parts for c, parts in classes.items() if means is None and all(sites[part] for part in parts)}
    runs = [without + [(part, {"layer": n}) for part in parts for n in sites[part]] for parts in classes.values()]
    sources = [corrupt] if means is None else list(means[:, None])
    full, *patched = scores_patched_in_hf(hf, clean, sources, sites, [[], without, *runs])[:, 0]
    recovered = torch.tensor([result.recovered, *(result.edge_class_recovered[name] for name in classes)])
    return side_by_side(
        [
            (result.corrupt_metric + recovered * (result.full_metric - result.corrupt_metric), patched),
            ([result.full_metric, result.corrupt_metric], [full, score(edited_output(hf, corrupt, {}, []))[0]]),
            ([result.circuit_size / len(circuit), result.total_edges / len(edges)], [1, 1]),
            (sum(result.edge_class_counts.values()) / len(edges), 1),
        ]
    )
