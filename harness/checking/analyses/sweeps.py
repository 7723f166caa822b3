"""Probes of `transformer_lens.patching`. The same patches are made in HF, all in one batch."""

import contextlib
import io
import itertools
from typing import Any

import torch
from torch import Tensor

from harness.checking.analyses.in_hf import Edit, Site, edited_output, side_by_side, values_at, weight_and_bias

# TL's name for an activation -> layer -> where HF has it, and in how many heads.
Sites = dict[str, dict[int, tuple[Site, int]]]
# An activation, and the "layer", "pos", "head" and "src" (the attended position) to patch. What is left out is all.
Cell = tuple[str, dict[str, int]]
Compared = tuple[Tensor, ...]


def score(logits: Tensor) -> Tensor:
    """A number for each example. It depends on every position, and not on a shift of all logits."""
    return logits.log_softmax(-1)[..., 9] @ torch.linspace(1, 2, logits.shape[1]).to(logits)


def scores_patched_in_hf(hf: Any, base: Tensor, sources: list[Tensor], sites: Sites, runs: list[list[Cell]]) -> Tensor:
    """[run, example]: the score of `base` when a run's cells take their mean value on `sources`."""
    groups, (batch, length) = len(sources) + len(runs), base.shape

    def patching(run: int, activation: str, at: dict[str, int]) -> tuple[Site, Edit]:
        site, heads = sites[activation][at["layer"]]
        is_pattern = activation == "pattern"
        axes = ("head", "pos", "src") if is_pattern else ("pos", "head")
        index = (slice(None), *(at.get(axis, slice(None)) for axis in axes))

        def patch(value: Tensor) -> Tensor:
            split = value.reshape(groups, batch, *((heads, length) if is_pattern else (length, heads)), -1).clone()
            part = split.chunk(2, -1)[0] if site[1] == "output before its gate" else split
            part[len(sources) + run][index] = part[: len(sources)].mean(0)[index]
            return split.reshape(value.shape)

        return site, patch

    edits = [patching(run, *cell) for run, cells in enumerate(runs) for cell in cells]
    logits = edited_output(hf, torch.cat([*sources, *[base] * len(runs)]), {}, edits)
    return score(logits).reshape(groups, batch)[len(sources) :]


def clean_cache(bridge: Any, clean: Tensor, activations: list[str]) -> Any:
    from transformer_lens.utilities import get_act_name

    names = [get_act_name(activation, layer) for activation in activations for layer in range(bridge.cfg.n_layers)]
    return bridge.run_with_cache(clean, names_filter=names)[1]


def quietly(call: Any, *arguments: Any, **options: Any) -> Any:
    """A sweep always draws a progress bar."""
    with contextlib.redirect_stderr(io.StringIO()):
        return call(*arguments, **options)


def chosen_cells_are_hfs(
    bridge: Any, hf: Any, clean: Tensor, corrupt: Tensor, sites: Sites, cells: dict[str, Cell], autograd: bool
) -> Compared:
    """Given an index_df, each named sweep scores the cell as HF does with the same patch."""
    import pandas  # type: ignore[import-untyped]
    from transformer_lens import patching

    cache, actual = clean_cache(bridge, clean, [activation for activation, _ in cells.values()]), []
    for name, (_, at) in cells.items():
        sweep, only = getattr(patching, name), {"index_axis_names": None, "index_df": pandas.DataFrame([at])}
        with torch.set_grad_enabled(autograd):
            actual.append(quietly(sweep, bridge, corrupt, cache, lambda logits: score(logits).mean(), **only))
    expected = scores_patched_in_hf(hf, corrupt, [clean], sites, [[cell] for cell in cells.values()])
    return torch.cat(actual), expected.mean(-1)


def axis_sizes(sites: Sites, activation: str, axes: list[str], length: int) -> list[int]:
    named = {"layer": len(sites[activation]), "head": sites[activation][0][1]}
    return [named.get(axis, length) for axis in axes]


def sweep_in_hf(hf: Any, clean: Tensor, corrupt: Tensor, sites: Sites, parts: list[str], axes: list[str]) -> Tensor:
    """[activation, *axes, example]. Where an activation has fewer heads than the others, the rest is NaN."""
    sizes = [axis_sizes(sites, part, axes, clean.shape[1]) for part in parts]
    places = [(n, *at) for n in range(len(parts)) for at in itertools.product(*map(range, sizes[n]))]
    runs = [[(parts[n], dict(zip(axes, at, strict=True)))] for n, *at in places]
    grid = torch.full([len(parts), *sizes[0], len(clean)], torch.nan)
    grid[tuple(torch.tensor(places).T)] = scores_patched_in_hf(hf, corrupt, [clean], sites, runs).float()
    return grid


def whole_sweep_is_hfs(
    bridge: Any,
    hf: Any,
    clean: Tensor,
    corrupt: Tensor,
    sites: Sites,
    name: str,
    parts: list[str],
    axes: list[str],
    options: dict[str, Any],
) -> Compared:
    """A sweep has the documented axes, and each cell is HF's score with that one patch."""
    from transformer_lens import patching

    metric = score if "reduce" in options else lambda logits: score(logits).mean()
    result = quietly(getattr(patching, name), bridge, corrupt, clean_cache(bridge, clean, parts), metric, **options)
    grid = sweep_in_hf(hf, clean, corrupt, sites, parts, axes)
    grid = grid if len(parts) > 1 else grid[0]
    baseline = score(edited_output(hf, corrupt, {}, []))
    if options.get("reduce") != "none":
        grid, baseline = grid.mean(-1), baseline.mean()
    if not options.get("baseline"):
        return result if torch.is_tensor(result) else result.values, grid.nan_to_num()
    actual, expected = (
        [result.values, result.effect().nan_to_num(1)],
        [grid.nan_to_num(), (grid - baseline).nan_to_num(1)],
    )
    return torch.stack(actual), torch.stack(expected)


def statistics_follow_from_hfs_scores(bridge: Any, hf: Any, clean: Tensor, corrupt: Tensor, sites: Sites) -> Compared:
    """With two metrics, all that a PatchingResult reports follows from HF's patched, clean and corrupt scores."""
    from transformer_lens import patching

    metrics = {"plain": score, "other": lambda logits: 1 - 2 * score(logits)}
    cache = clean_cache(bridge, clean, ["resid_pre"])
    both = quietly(patching.get_act_patch_resid_pre, bridge, corrupt, cache, metrics, reduce="none", baseline=True)
    values = 1 - 2 * sweep_in_hf(hf, clean, corrupt, sites, ["resid_pre"], ["layer", "pos"])[0]
    baseline = 1 - 2 * scores_patched_in_hf(hf, corrupt, [clean], sites, [[]])[0]
    result, frame = both["other"], both.to_dataframe().query("metric == 'other'")
    # Of two examples, resampling gives each extreme a quarter of the time. Of four sign flips, two or all are as large.
    low, high = result.bootstrap_ci(of_effect=True, n_resamples=200)
    clear = (values - baseline).abs().amin(-1) > 1e-2
    listed = tuple(frame[axis].tolist() for axis in ("layer", "pos", "example"))
    pairs = [
        (both.values, torch.stack([(1 - values) / 2, values])),
        (result.mean(), values.mean(-1)),
        (result.stderr(), values.std(-1) / 2**0.5),
        (result.normalized(baseline + 4), (values - baseline) / 4),
        (torch.stack([low, high], -1), (values - baseline).sort().values),
        (result.permutation_pvalue()[clear], 1 - ((values - baseline).prod(-1) > 0)[clear] / 2),
        (torch.tensor(frame["value"].tolist()), values[listed]),
    ]
    return side_by_side(pairs)


def direct_paths_are_hfs(
    bridge: Any, hf: Any, clean: Tensor, corrupt: Tensor, sites: Sites, source: tuple[int, int], into: str, every: bool
) -> Compared:
    """A direct path adds the change in the source head's write to what one later head reads, and to nothing else."""
    from transformer_lens import patching

    (layer, head), caches = source, [clean_cache(bridge, tokens, ["z"]) for tokens in (clean, corrupt)]
    arguments = (bridge, corrupt, *caches, lambda logits: score(logits).mean())
    if every:
        actual = patching.get_act_patch_direct_path_all_sources(*arguments, into, verbose=False)[layer, head]
    else:
        actual = patching.get_act_patch_direct_path(*arguments, layer, head, into, verbose=False)
    z_site, heads = sites["z"][layer]
    change = values_at(hf, clean, {}, [z_site])[0] - values_at(hf, corrupt, {}, [z_site])[0]
    weight = weight_and_bias(hf.get_submodule(z_site[0]))[0].unflatten(0, (heads, -1))[head]
    write = change.reshape(*clean.shape, heads, -1)[:, :, head] @ weight
    expected = torch.zeros(len(sites["z"]), sites[into][layer][1])
    for later in range(layer + 1, len(expected)):
        (site, readers), norm = sites[into][later], sites["norm"][later][0]
        stream = values_at(hf, corrupt, {}, [norm])[0] + write
        read = hf.get_submodule(site[0])(hf.get_submodule(norm[0])(stream))
        # Each copy of the batch lets one head read the changed stream.
        chosen = torch.eye(readers).repeat_interleave(read.shape[-1] // readers, 1)[:, None, None] > 0

        def edit(value: Tensor, chosen: Tensor = chosen, read: Tensor = read) -> Tensor:
            return read.where(chosen, value.reshape(-1, *read.shape)).reshape(value.shape)

        logits = edited_output(hf, corrupt.repeat(readers, 1), {}, [(site, edit)])
        expected[later] = score(logits).reshape(readers, -1).mean(-1)
    return actual, expected
