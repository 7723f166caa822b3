"""What a user can see of one bridge, recorded without judging it. This runs in the sandbox."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformer_lens
from torch import Tensor
from transformer_lens.tools import analysis

from harness.checking import blame
from harness.gate.behaviour import WRAPPING, Idle, Raises, Snapshot, Value
from harness.models.specimen import Specimen
from harness.models.standalone import wave

_WEIGHT = re.compile(r"[Wb]_\w+|QK|OV")
_BLOCK_WEIGHTS = {
    "attn": ("W_Q", "W_K", "W_V", "W_O", "b_Q", "b_K", "b_V", "b_O"),
    "mlp": ("W_in", "W_gate", "W_out", "b_in", "b_out"),
}


def snapshot(specimen: Specimen) -> Snapshot:
    """Of the specimen's present mode."""
    wrapping = _attempt(lambda: specimen.adapter is not None)
    seen: Snapshot = {WRAPPING: wrapping}
    if isinstance(wrapping, Raises):
        return seen
    adapter = specimen.adapter
    seen |= _flags(adapter)
    if not specimen.origin.has_model:
        return seen | _config(adapter.cfg) | dict(_components(adapter.component_mapping or {}))
    bridge, x, kw = specimen.bridge, specimen.x, specimen.kw
    seen |= _config(bridge.cfg) | _weights(bridge)
    seen["output:logits"] = _attempt(lambda: bridge(x, **kw))
    seen["output:loss"] = _attempt(lambda: bridge(x, return_type="loss", loss_per_token=True, **kw))
    seen |= {f"analysis:{name}": _attempt(call) for name, call in _analyses(specimen).items()}
    for flag in specimen.case.hook_flags:
        with contextlib.suppress(Exception):  # If it is refused, the flag is missing from the snapshot.
            getattr(bridge, f"set_{flag}")(True)
            specimen.flags.append(flag)
            seen[f"flag:{flag}"] = "True"
    seen |= _hooks(bridge, x, kw)
    firing = [name for name in bridge.hook_dict if not isinstance(seen[f"hook:{name}"], Idle)]
    return seen | _edits(bridge, x, kw, firing)


def _attempt(call: Callable[[], Any]) -> Value:
    try:
        return _plain(call())
    except Exception as error:  # TL may raise anything, and that it does is an observation too.
        if blame.is_machine_fault(error):
            raise
        return Raises(type(error).__name__)


def _plain(value: Any) -> Value:
    value = value.AB if isinstance(value, transformer_lens.FactoredMatrix) else value
    if isinstance(value, Tensor):
        return value.detach().double().numpy().copy()
    if isinstance(value, float) and value.is_integer():  # 10000.0 is no change from 10000.
        value = int(value)
    # Addresses and the booted checkpoint's temporary folder differ from run to run.
    return re.sub(rf" at 0x\w+|{re.escape(tempfile.gettempdir())}/\w+", "", repr(value))


def _config(cfg: Any) -> Snapshot:
    fields = {name: value for name, value in vars(cfg).items() if not name.startswith("_")}
    return {f"cfg:{name}": _plain(sorted(value) if isinstance(value, set) else value) for name, value in fields.items()}


@cache
def _flags_on_unless_set() -> frozenset[str]:
    """Most adapters do not have these attributes. TL reads them with a default."""
    reading = re.compile(rb'"(supports_\w+)",\s*True\s*\)')
    files = Path(transformer_lens.__file__).parent.rglob("*.py")
    return frozenset(name.decode() for file in files for name in reading.findall(file.read_bytes()))


def _flags(adapter: Any) -> Snapshot:
    """Only those that are on, so that switching one off reads as its vanishing."""
    names = {name for name in dir(adapter) if name.startswith("supports_")} | _flags_on_unless_set()
    return {f"flag:{name}": "True" for name in sorted(names) if getattr(adapter, name, True)}


def _components(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Value]]:
    """Without a model, the most that can be seen is which HF module each component would wrap."""
    for name, component in mapping.items():
        yield f"component:{prefix}{name}", _plain(getattr(component, "name", None))
        yield from _components(getattr(component, "submodules", None) or {}, f"{prefix}{name}.")


def _weights(bridge: Any) -> Snapshot:
    owners = {name: bridge for name in dir(type(bridge)) if _WEIGHT.fullmatch(name)}
    for layer, block in enumerate(getattr(bridge, "blocks", ())):
        for part, names in _BLOCK_WEIGHTS.items():
            owners |= {f"blocks.{layer}.{part}.{name}": getattr(block, part, None) for name in names}
    seen: Snapshot = {}
    for path, owner in owners.items():
        with contextlib.suppress(Exception):  # An accessor that raises is one that the model does not offer.
            if isinstance(value := getattr(owner, path.rpartition(".")[2]), Tensor | transformer_lens.FactoredMatrix):
                seen[f"weight:{path}"] = _plain(value)
    return seen


def _hooks(bridge: Any, x: Tensor, kw: dict[str, Any]) -> Snapshot:
    """In the order in which they fire."""
    fired: dict[str, Value] = {}
    ending = _attempt(lambda: fired.update((n, _plain(v)) for n, v in bridge.run_with_cache(x, **kw)[1].items()))
    silent = {name: Idle("does not fire") for name in bridge.hook_dict if name not in fired}
    return {"output:run_with_cache": ending} | {f"hook:{name}": value for name, value in (fired | silent).items()}


def _edits(bridge: Any, x: Tensor, kw: dict[str, Any], firing: list[str]) -> Snapshot:
    """How the output responds to a small edit at each hook. One backward pass gives it for all of them."""
    points = {name: point for name, point in bridge.hook_dict.items() if name in firing}
    nudges: dict[int, Tensor] = {}
    responses: dict[int, Value] = {}

    def edit(value: Any, point: int) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()) or point in nudges:
            return None
        nudges[point] = torch.full_like(value, 1e-7, requires_grad=True)
        return value + nudges[point]

    def run() -> None:
        names = {id(point): name for name, point in reversed(points.items())}
        hooks = [(name, lambda value, hook, point=point: edit(value, point)) for point, name in names.items()]
        with torch.enable_grad():
            result = bridge.run_with_hooks(x, fwd_hooks=hooks, **kw)
            slopes = torch.autograd.grad((result * wave(result.shape)).sum(), [*nudges.values()], allow_unused=True)
        for point, slope in zip(nudges, slopes, strict=True):
            responses[point] = Idle("has no effect") if slope is None else _plain(slope)

    ending = _attempt(run)
    edits = {f"edit:{name}": responses[id(point)] for name, point in points.items() if id(point) in responses}
    return {"output:run_with_hooks": ending} | edits


def _analyses(specimen: Specimen) -> dict[str, Callable[[], Any]]:
    bridge, right, wrong = specimen.bridge, 5, 7

    def attribution(unit: str) -> Any:
        return analysis.direct_logit_attribution(
            bridge, None, right, wrong, unit=unit, cache=specimen.cache
        ).attribution

    def generated() -> Any:
        return bridge.generate(specimen.text, max_new_tokens=2, do_sample=False, stop_at_eos=False, verbose=False)

    return {
        "decompose_resid": lambda: specimen.cache.decompose_resid(apply_ln=True),
        "decompose_resid.labels": lambda: specimen.cache.decompose_resid(return_labels=True)[1],
        "accumulated_resid": lambda: specimen.cache.accumulated_resid(apply_ln=True),
        "accumulated_resid.mid": lambda: specimen.cache.accumulated_resid(incl_mid=True),
        "stack_head_results": lambda: specimen.cache.stack_head_results(),
        "get_full_resid_decomposition": lambda: specimen.cache.get_full_resid_decomposition(pos_slice=-1),
        "logit_attrs": lambda: specimen.cache.logit_attrs(specimen.cache.accumulated_resid(), right, wrong),
        "direct_logit_attribution": lambda: attribution("component"),
        "direct_logit_attribution.heads": lambda: attribution("head"),
        "logit_lens": lambda: analysis.logit_lens(bridge, cache=specimen.cache).values,
        "tokens_to_residual_directions": lambda: bridge.tokens_to_residual_directions(right),
        "accumulated_bias": lambda: bridge.accumulated_bias(bridge.cfg.n_layers),
        "tl_parameters": lambda: torch.cat([value.flatten() for _, value in sorted(bridge.tl_parameters().items())]),
        "generate": generated,
    }
