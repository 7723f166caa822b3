"""Probes of interchange interventions."""

from typing import Any

import torch
from torch import Tensor

from harness.checking.analyses.in_hf import Site, edited_output, side_by_side, values_at
from harness.models.standalone import centred, wave

Spans = list[list[int]]  # For each example, its positions.


def as_positions(spans: Spans, form: str) -> Tensor:
    from transformer_lens.tools import analysis

    if form == "one":
        return torch.tensor([span[0] for span in spans])
    width = max(map(len, spans))
    return torch.tensor([span + [analysis.PAD_POSITION] * (width - len(span)) for span in spans])


def projector(columns: Tensor) -> Tensor:
    return columns @ torch.linalg.pinv(columns, rtol=1e-4)


def interchanged_in_hf(
    hf: Any, base: Tensor, source: Tensor, site: Site, spans: tuple[Spans, Spans], pooled: bool, move: Any
) -> Tensor:
    """HF's last log-probs when the base's stream at its spans gains `move` of its distance to the source's."""
    (theirs,) = values_at(hf, source, {}, [site])

    def edit(stream: Tensor) -> Tensor:
        stream = stream.clone()
        for row, (here, there) in enumerate(zip(*spans, strict=True)):
            target, start = theirs[row, there], stream[row, here]
            stream[row, here] += move(target.mean(0) - start.mean(0) if pooled else target - start)
        return stream

    return edited_output(hf, base, {}, [(site, edit)]).log_softmax(-1).sum(1)


def interchange_is_hfs(
    bridge: Any, hf: Any, base: Tensor, source: Tensor, layer: int, site: Site, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """An interchange, or its placebo, gives HF's output with the stream moved inside the subspace."""
    from transformer_lens.tools import analysis

    def task(tokens: Tensor) -> Tensor:
        return bridge(tokens).log_softmax(-1).sum(1)

    hook, pooled = f"blocks.{layer}.hook_resid_post", options["form"] == "mean"
    basis, other = (torch.linalg.qr(m).Q for m in wave([2, bridge.cfg.d_model, 3]))
    intervention = analysis.SubspaceInterchange(basis, options["strength"])
    if options["placebo"]:
        intervention = analysis.NormMatchedPlacebo(intervention, other)

    def move(distance: Tensor) -> Tensor:
        step, aside = (distance @ projector(b).to(distance) for b in (basis, other))
        aside = aside * step.norm(dim=-1, keepdim=True) / aside.norm(dim=-1, keepdim=True)
        return options["strength"] * (aside if options["placebo"] else step)

    here, there = (as_positions(spans, options["form"]) for spans in options["spans"])
    shared = {"batch_size": options["batch_size"]} | ({"pool": "mean"} if pooled else {})
    theirs = analysis.collect_activations(bridge, hook, source, task, positions=there, **shared)
    actual = analysis.intervened_logits(bridge, hook, intervention, base, theirs, task, positions=here, **shared)
    return actual, interchanged_in_hf(hf, base, source, site, options["spans"], pooled, move)


def das_loss_is_hfs(
    bridge: Any, hf: Any, base: Tensor, source: Tensor, layer: int, site: Site, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Of full rank, fit_das has nothing to learn: its loss is HF's cross-entropy with the whole stream moved."""
    from transformer_lens.tools.analysis import fit_das

    targets, pooled = torch.arange(len(base)) + 9, options["form"] == "mean"
    here, there = (as_positions(spans, options["form"]) for spans in options["spans"])
    with torch.enable_grad():
        result = fit_das(
            *(bridge, f"blocks.{layer}.hook_resid_post", base, source, targets),
            lambda tokens: bridge(tokens).log_softmax(-1).sum(1),
            rank=bridge.cfg.d_model,
            base_positions=here,
            source_positions=there,
            epochs=1,
            strength=options["strength"],
            micro_batch_size=options["batch_size"],
            **({"pool": "mean"} if pooled else {}),
        )
    logits = interchanged_in_hf(hf, base, source, site, options["spans"], pooled, lambda d: d * options["strength"])
    return torch.tensor(result.losses), torch.nn.functional.cross_entropy(logits, targets)[None]


def bases_span_their_directions(neurons: list[int]) -> tuple[Tensor, Tensor]:
    """Each kind of basis is orthonormal and spans the directions that its name says."""
    from transformer_lens.tools import analysis

    rows = wave([6, 8])
    spans = [
        (analysis.mean_difference_basis(rows, [0, 1, 2] * 2), centred(rows.reshape(2, 3, 8).mean(0).T)),
        (analysis.probe_basis(rows[:1]), rows[:1].T),
        (analysis.probe_basis(rows[:3]), centred(rows[:3].T)),
        (drawn := analysis.random_basis(8, 3, seed=0), drawn[:, :3]),
    ]
    if hasattr(analysis, "neuron_basis"):
        others = [n for n in range(8) if n not in neurons]
        spans.append((analysis.neuron_basis(8, neurons), torch.eye(8)[:, neurons]))
        spans.append((analysis.random_neuron_basis(8, len(others), 0, exclude=neurons), torch.eye(8)[:, others]))
    return side_by_side([(basis @ basis.T, projector(columns)) for basis, columns in spans])
