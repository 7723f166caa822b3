import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checking.checks import Check, Hint
from harness.checking.claims import claim
from harness.checking.edit_screen import edit_gradients
from harness.checking.excuses import hf_alone
from harness.checking.hooks import by_kind, caching_runs, offered_hooks
from harness.checking.meanings import meanings
from harness.models.anatomy import hf_responds
from harness.models.specimen import Specimen
from harness.models.standalone import wave
from harness.models.tapping import run_tapped
from harness.models.tolerance import agree


def edited(value: Tensor) -> Tensor:
    if value.is_floating_point():
        return value + 3 * wave(value.shape).to(value)
    return torch.cat([value[..., :-1], (value[..., -1:] == 0).to(value)], -1)  # Still a valid index.


def edit_reaches_output(
    bridge: Any, x: Tensor, kw: dict[str, Any], logits: Tensor, name: str, in_place: bool
) -> tuple[float, float]:
    """An edit at the hook changes the output or TL warns (1); it is not silently dropped (0)."""
    undo = []

    def edit(value: Tensor, hook: Any) -> Tensor | None:
        if not in_place or 0 in value.stride():  # torch itself refuses to edit an expanded tensor.
            return edited(value)
        undo.append((value, value.clone()))
        value.copy_(edited(value))
        return None

    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            result = bridge.run_with_hooks(x, fwd_hooks=[(name, edit)], **kw).clone()
    finally:
        for value, before in reversed(undo):  # The edit may have landed in an input or a buffer.
            value.copy_(before)
    told = any(word in str(w.message) for w in warned or [] for word in (name, "no effect", "not affect"))
    return float(told or not (result - logits).abs().max() <= 1e-5 * logits.abs().max()), 1.0


def silently_unfired(bridge: Any, x: Tensor, kw: dict[str, Any], names: list[str]) -> list[str]:
    """Hooks that do nothing can be attached."""
    if not names:
        return []
    fired: list[str] = []
    idle = [(name, lambda value, hook: fired.append(hook.name)) for name in names]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        bridge.run_with_hooks(x, fwd_hooks=idle, **kw)
    text = " ".join(str(warning.message) for warning in warned)
    return [name for name in names if name not in fired and repr(name) not in text]


def _gently_edited(value: Tensor) -> Tensor:
    return value + (edited(value) - value) / 100 if value.is_floating_point() else edited(value)


def _hf_heeds(specimen: Specimen, name: str) -> bool:
    """Whether one edit flips a top-k choice is luck, in HF as in TL. So a small and a large one must both matter."""
    places = meanings(specimen).get(name)
    # HF may return a copy of a tensor beside its result, and drop that copy, though it has used the tensor itself.
    if places is None or (":out+" in places[0].node.name and not places[0].node.children):
        return all(hf_responds(specimen, name, specimen.hooked.get(name), edit) for edit in (_gently_edited, edited))
    step = places[0].node.name

    def result(edit: Callable[[Tensor], Tensor]) -> Tensor:
        return run_tapped(
            specimen.eager_hf, specimen.x, specimen.kw, lambda at, t, _: edit(t) if at == step else t, [step]
        )

    def unedited() -> Iterator[Tensor]:
        yield specimen.trace.output.detach()
        yield result(lambda value: value)  # The trace rounds differently, which an ill-conditioned model magnifies.

    def changes_output(edit: Callable[[Tensor], Tensor]) -> bool:
        return not any(map(partial(agree, result(edit)), unedited()))

    return changes_output(_gently_edited) and changes_output(edited)


def _ignored_by_hf(specimen: Specimen, name: str) -> str | None:
    """An edit that makes HF raise is not ignored."""
    objection = hf_alone(lambda: not _hf_heeds(specimen, name), "HF heeds the value")()
    return None if objection else "HF ignores the value"


def _indexes_one_row(specimen: Specimen, name: str) -> bool:
    nodes = (place.node for place in meanings(specimen).get(name, []))
    return any(node.operation == "in" and getattr(node.module, "num_embeddings", None) == 1 for node in nodes)


def _role(specimen: Specimen, name: str) -> Hint | None:
    roles = (place.role for place in meanings(specimen).get(name, []))
    return next((Hint(f"The edit should act on HF's {role}.", role) for role in roles), None)


def _doubtful(specimen: Specimen, fired: list[str]) -> list[str]:
    """A gradient at a hook proves that an edit there reaches the output.

    A kind of hook that spoils the screen has no gradient in any layer. Each then costs a pass, so in a deep model the
    first and the last layers stand for the rest.
    """
    gradients = edit_gradients(specimen)
    unscreened = by_kind([name for name in fired if name not in gradients])
    stood_for = {name for names in unscreened.values() for name in names[2:-2]}
    return [name for name in fired if name not in stood_for and not (name in gradients and gradients[name].any())]


@claim(cases="some")
def test_hook_liveness(specimen: Specimen, check: Check) -> None:
    """An edit at a hook that TL offers, returned or made in place, reaches the output or TL warns,
    unless HF itself ignores that value."""
    if specimen.case.length < 2:
        check.skip("with one position, attention ignores queries and keys")
    offered, in_place = offered_hooks(specimen, check), specimen.case.edit == "in_place"
    hooked = check.run(caching_runs)
    doubtful = _doubtful(specimen, [name for name in offered if name in hooked])
    # Of a hook that never fires TL must warn.
    doubtful += check.run(silently_unfired, names=[name for name in offered if name not in hooked])
    check.passed()
    for name in doubtful:
        if _indexes_one_row(specimen, name):
            check.note("an embedding with one row has no other valid index")
        elif not check.has_blamed(edit_reaches_output, name):
            excuse, hint = partial(_ignored_by_hf, specimen, name), partial(_role, specimen, name)
            check(edit_reaches_output, name=name, in_place=in_place, where=name, unless=excuse, hint=hint)
