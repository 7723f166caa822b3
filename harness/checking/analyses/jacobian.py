"""Probes of the Jacobian lens. `outputs` holds the site of each block's output in HF."""

import tempfile
from typing import Any

import torch
from torch import Tensor

from harness.checking.analyses.in_hf import Edit, Site, edited_output, side_by_side, values_at
from harness.checking.analyses.interchange import projector
from harness.models.standalone import wave


def jacobian_in_hf(hf: Any, tokens: Tensor, source: Site, target: Site, skip: int) -> Tensor:
    """How the stream at `source` moves that at `target`, summed over later positions and averaged over its own."""
    (stream,) = values_at(hf, tokens, {}, [source])
    width = stream.shape[-1]
    zero = stream.new_zeros(width, *stream.shape[1:]).requires_grad_()
    seen: list[Tensor] = []

    def keep(value: Tensor) -> Tensor:
        seen.append(value)
        return value

    with torch.enable_grad():  # Copy n of the prompt gives row n.
        edited_output(hf, tokens.expand(width, -1), {}, [(source, zero.add), (target, keep)])
        (gradient,) = torch.autograd.grad(seen[-1][:, skip:-1].sum(1).trace(), zero)
    return gradient[:, skip:-1].mean(1)


def fitted_lens_is_hfs_jacobian(
    bridge: Any, hf: Any, outputs: list[Site], layer: int, prompts: list[str], options: dict[str, int]
) -> tuple[Tensor, Tensor]:
    """A lens that is fitted, merged, saved and loaded holds HF's Jacobian, averaged over the prompts."""
    from transformer_lens.tools.analysis import JacobianLens

    fixed = {"corpus": "test", "source_layers": [layer], "show_progress": False}
    parts = [JacobianLens.fit(bridge, some, **fixed, **options) for some in (prompts[:1], prompts[1:])]
    with tempfile.TemporaryDirectory() as folder:
        JacobianLens.merge(parts).save(f"{folder}/lens.pt", dtype=torch.float32)
        lens = JacobianLens.load(f"{folder}/lens.pt")
    rows = [bridge.to_tokens(prompt)[:, : options["max_seq_len"]] for prompt in prompts]
    each = [jacobian_in_hf(hf, row, outputs[layer], outputs[-1], options["skip_first_positions"]) for row in rows]
    return lens.jacobians[layer], torch.stack(each).mean(0)


def lens_of(bridge: Any, layer: int) -> tuple[Any, Tensor]:
    """A lens with an arbitrary matrix, which needs no fitting."""
    from transformer_lens.tools.analysis import JacobianLens

    width = bridge.cfg.d_model
    matrix = torch.eye(width) + wave([width, width]) / width**0.5
    return JacobianLens({layer: matrix}, n_prompts=1, d_model=width), matrix


def lens_readout_is_hfs(
    bridge: Any, hf: Any, tokens: Tensor, outputs: list[Site], layer: int, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The lens reads out what HF makes of the transported stream as its last block's output."""
    lens, matrix = lens_of(bridge, layer)
    readout = lens.readout(bridge, tokens, return_full_logits=True, top_k=3, **options)
    (stream,) = values_at(hf, tokens, {}, [outputs[layer]])
    stream = stream @ matrix.T.to(stream) if options["use_jacobian"] else stream
    at = options["positions"] or slice(None)
    read, own = (edited_output(hf, tokens, {}, edits)[0, at] for edits in ([(outputs[-1], lambda _: stream)], []))
    best = read.index_fill(1, torch.tensor(options.get("exclude_token_ids", [])).long(), -torch.inf).topk(3).values
    return side_by_side(
        [
            (readout.lens_logits[layer], read),
            (readout.lens_topk_values[layer], best),
            (read.gather(1, readout.lens_topk_indices[layer]), best),
            (readout.lens_logits[len(outputs) - 1], own),
            (readout.model_topk_values, own.topk(3).values),
        ]
    )


def lens_edit_is_hfs(
    bridge: Any,
    hf: Any,
    head: str,
    tokens: Tensor,
    outputs: list[Site],
    layer: int,
    kind: str,
    positions: list[int] | None,
) -> tuple[Tensor, Tensor]:
    """Steering, ablating and swapping along the lens's vectors give HF's output with the same edit of the stream."""
    lens, matrix = lens_of(bridge, layer)
    concepts: Any = {"steering": [9], "ablation": [[9, 12]], "swap": [9, 12]}[kind]
    strength = {} if kind == "ablation" else {"alpha": 0.5}
    hooks = getattr(lens, f"{kind}_hooks")(bridge, *concepts, [layer], positions=positions, **strength)
    vectors, at = hf.get_submodule(head).weight[[9, 12]].float() @ matrix, positions or slice(None)
    moves: dict[str, Edit] = {
        "steering": lambda h: 0.5 * h.norm(dim=-1).median() * vectors[0] / vectors[0].norm(),
        "ablation": lambda h: -h @ projector(vectors.T),
        "swap": lambda h: 0.5 * h @ torch.linalg.pinv(vectors) @ (vectors.flip(0) - vectors),
    }

    def edit(stream: Tensor) -> Tensor:
        stream = stream.clone()
        stream[:, at] += moves[kind](stream[:, at].float())
        return stream

    return side_by_side(
        [
            (bridge.run_with_hooks(tokens, fwd_hooks=hooks), edited_output(hf, tokens, {}, [(outputs[layer], edit)])),
            (lens.lens_vectors(bridge, [9, 12], layer), vectors),
            (lens.lens_vector_dictionary(bridge, layer)[[9, 12]], vectors),
        ]
    )


def sparse_parts_add_up(
    bridge: Any, hf: Any, head: str, tokens: Tensor, outputs: list[Site], layer: int, mode: str
) -> tuple[Tensor, Tensor]:
    """decompose splits HF's stream along the lens's vectors, best first, and coordinate_patch moves one coordinate."""
    lens, matrix = lens_of(bridge, layer)
    vectors = hf.get_submodule(head).weight.float() @ matrix
    stream = values_at(hf, tokens, {}, [outputs[layer]])[0][0, 1].float()
    parts = lens.decompose(bridge, tokens, layer, position=1, k=3)
    inside, closeness = stream @ projector(vectors[parts.selected_support].T), vectors @ stream / vectors.norm(dim=1)
    source, target = int(parts.support[0]), next(n for n in range(8, 16) if n not in parts.selected_support)
    patch = lens.coordinate_patch(bridge, tokens, layer, source, target, position=1, k=3, mode=mode, alpha=0.5)
    return side_by_side(
        [
            (closeness[parts.selected_support[0]], closeness.max()),
            (parts.j_space_component, inside),
            (parts.non_j_space_component, stream - inside),
            (parts.reconstruction, stream @ projector(vectors[parts.support].T)),
            (parts.coordinates @ vectors[parts.support], parts.reconstruction),
            (patch.patched, stream + 0.5 * parts.coordinates[0] * (vectors[target] - vectors[source])),
        ]
    )
