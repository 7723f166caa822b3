import contextlib
import copy
import io
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.models.specimen import Specimen
from harness.models.standalone import comparable, wave

Inputs = dict[str, Any]
Compared = tuple[Tensor, Tensor]


def weights_of(bridge: Any) -> dict[str, Tensor]:
    """Every parameter and saved buffer under the bridge, read off the modules and not from any state_dict."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, module in [*bridge.original_model.named_modules(), *nn.Module.named_modules(bridge)]:
        saved = {name: b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set}
        for name, weight in (module._parameters | saved).items():
            # Older code saves its RoPE frequencies, but keeps the tables that it once made from them.
            if weight is not None and weight.is_floating_point() and name != "inv_freq":
                found.setdefault(id(weight), (f"{path}.{name}", weight))
    return dict(found.values())


def left_out(bridge: Any) -> list[str]:
    """The weights whose memory the bridge's state_dict does not hold."""
    held = {tensor.untyped_storage().data_ptr() for tensor in bridge.state_dict().values()}
    return [name for name, weight in weights_of(bridge).items() if weight.untyped_storage().data_ptr() not in held]


def scramble(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        rows = torch.atleast_1d(weight.data)[:512]
        rows.add_(wave(rows.shape) / 4)


def restoring_weights(bridge: Any) -> contextlib.ExitStack:
    """Puts every weight back on closing: a faulty load may write to any of them."""
    undo = contextlib.ExitStack()
    for weight in weights_of(bridge).values():
        undo.callback(weight.data.copy_, weight.clone())
    return undo


def stored(state: dict[str, Tensor]) -> dict[str, Tensor]:
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def load_restores_weights(bridge: Any, x: Tensor, kw: Inputs, hf_logits: Tensor, names: list[str]) -> Compared:
    """A strict load of the bridge's state_dict undoes a change to these weights."""
    state, weights = stored(bridge.state_dict()), weights_of(bridge)
    with restoring_weights(bridge):
        scramble(weights[name] for name in names)
        bridge.load_state_dict(state)
        return comparable(bridge, bridge(x, **kw)), comparable(bridge, hf_logits)


def loaded_bridge_is_hfs(
    bridge: Any, new_bridge: Callable[[], Any], x: Tensor, kw: Inputs, hf_logits: Tensor, ways: list[str]
) -> Compared:
    """A saved state_dict, loaded strictly into a bridge with other weights, gives HF's output, with hooks on too."""
    other, outputs = new_bridge(), []
    spared = left_out(other)  # load_restores_weights judges those.
    for way in ways:
        scramble(weight for name, weight in weights_of(other).items() if name not in spared)
        other(x, **kw)  # Whatever the bridge remembers from a pass is now out of date.
        if way == "inside a module":
            nn.ModuleList([other]).load_state_dict(stored(nn.ModuleList([bridge]).state_dict()))
        else:
            other.load_state_dict(stored(bridge.state_dict()), assign=way == "assign")
        outputs.append(other(x, **kw))
    outputs.append(other.run_with_cache(x, **kw)[0])
    return comparable(bridge, torch.stack(outputs)), comparable(bridge, torch.stack([hf_logits] * len(outputs)))


def wrong_keys_are_reported(bridge: Any, pick: float) -> tuple[Tensor, Tensor]:
    """A strict load raises on a missing or an unknown key, and a lenient one lists it."""
    state = bridge.state_dict()
    dropped = list(state)[int(pick * len(state))]
    told = []
    for wrong in (state, {k: v for k, v in state.items() if k != dropped}, state | {"unknown": state[dropped]}):
        with restoring_weights(bridge):
            result, raised = bridge.load_state_dict(wrong, strict=False), False
            try:
                bridge.load_state_dict(wrong)
            except RuntimeError:
                raised = True
        told.append([bool(result.missing_keys), result.unexpected_keys == ["unknown"], raised])
    return torch.tensor(told).float(), torch.tensor([[0.0, 0, 0], [1, 0, 1], [0, 1, 1]])


def copy_stands_alone(bridge: Any, x: Tensor, kw: Inputs, hf_logits: Tensor) -> Compared:
    """A deep copy gives HF's output, with hooks on too, whatever then happens to the original."""
    twin = copy.deepcopy(bridge)
    with restoring_weights(bridge):
        scramble(weights_of(bridge).values())
        outputs = torch.stack([twin(x, **kw), twin.run_with_cache(x, **kw)[0]])
    return comparable(bridge, outputs), comparable(bridge, torch.stack([hf_logits] * 2))


def silent_in_copy(bridge: Any, x: Tensor, kw: Inputs) -> list[str]:
    ours, theirs = (model.run_with_cache(x, **kw)[1] for model in (bridge, copy.deepcopy(bridge)))
    return [hook for hook in ours if hook not in theirs]


def copy_fires_its_hooks(bridge: Any, x: Tensor, kw: Inputs) -> tuple[float, float]:
    """Every hook that fires in the bridge fires in a deep copy."""
    return 1.0 + len(silent_in_copy(bridge, x, kw)), 1.0


def kind_of(name: str) -> str:
    """How a weight hangs in the model, which decides how TL names it."""
    if not name.endswith((".weight", ".bias")):
        return "not named weight or bias"
    return "in a wrapped module" if name.split(".")[-2] == "_original_component" else "in an unwrapped module"


@claim(cases="few")
def test_save_load(specimen: Specimen, check: Check) -> None:
    """A state_dict loaded into a bridge with other weights, and a deep copy, give the same model."""
    check.require_cache()
    kinds: dict[str, list[str]] = {}
    for name in check.run(left_out):  # Harmless if the model never reads them.
        kinds.setdefault(kind_of(name), []).append(name)
    for kind, names in kinds.items():
        hint = "state_dict lacks " + ", ".join(name.replace("._original_component", "") for name in names[:3])
        check(load_restores_weights, names=names, where=f"weights {kind}", hint=hint)
    ways = ["copy"] if specimen.is_large else ["copy", "inside a module", "assign"]
    if not check.holds(loaded_bridge_is_hfs, ways=ways):
        alone = [check(loaded_bridge_is_hfs, ways=[way], where=way) for way in ways]
        if all(alone):  # Then the fault is in their sequence.
            check(loaded_bridge_is_hfs, ways=ways)
    if specimen.mode == "raw":
        check(wrong_keys_are_reported, pick=specimen.random("keys").random(), exact=True)
    if check(copy_stands_alone) and specimen.mode == "raw":
        check(copy_fires_its_hooks, exact=True, where=lambda: check.run(silent_in_copy)[0])
