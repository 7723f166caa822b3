import bisect
import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checking.call_options import differ, ending, first_difference, is_plain, trial
from harness.checking.checks import Check
from harness.checking.claims import claim
from harness.checking.hook_model import COPYING, GATED, RUNS, HookModel, Step, drawn_steps, tour
from harness.models.specimen import Specimen

_DRAWN_STEPS = 15
_MOST_FAULTS = 3


def fails(call: Callable[[], Any]) -> None:
    try:
        call()
    except (ValueError, LookupError):
        return
    raise AssertionError("the call should have raised")


def stumble(value: Tensor, hook: Any) -> None:
    raise KeyError("a mistake in the user's hook")


def dtypes_are(bridge: Any, dtype: torch.dtype) -> None:
    weights = (weight.dtype for weight in bridge.original_model.parameters() if weight.is_floating_point())
    assert {bridge.cfg.dtype, *weights} == {dtype}, "a cast missed cfg.dtype or a weight"


def notes_are_gone(bridge: Any) -> None:
    assert not any(point.ctx for point in bridge.hook_points()), "reset_hooks left a hook's ctx"


def bridge_follows_model(
    new_bridge: Any,
    x: Tensor,
    kw: dict[str, Any],
    hf_logits: Tensor,
    calls: list[str],
    states: list[dict[str, list[int]]],
) -> tuple[Tensor, Tensor]:
    """After each call, the surviving hooks fire once and in order, the gates are as set, and the output is HF's."""
    fired: list[tuple[str, int]] = []

    def hook(tag: int) -> Any:
        def note(value: Tensor, hook: Any) -> None:
            hook.ctx["tag"] = tag
            fired.append((hook.name, tag))

        return note

    other = x.flip(-1) if x.is_floating_point() or not kw else x  # What a call leaves behind shows on another input.
    names = {"bridge": new_bridge(), "other": other, "kw": kw, "contexts": []}
    names |= {"copy": copy, "torch": torch}
    names |= {helper.__name__: helper for helper in (hook, fails, stumble, dtypes_are, notes_are_gone)}
    for call, state in zip(calls, states, strict=True):
        exec(call, names)
        bridge = names["bridge"]
        fired.clear()
        seen: dict[str, Any] = {"output": bridge(x, **kw)}
        for key in state:
            what, _, name = key.partition(" at ")
            if what == "fired":
                seen[key] = [tag for place, tag in fired if place == name]
            elif what == "listed":
                seen[key] = [len(bridge.list_hooks(name, dir=way).get(name, [])) for way in ("fwd", "bwd")]
                assert bridge.get_hook_point(name).has_hooks() == any(seen[key]), "has_hooks and list_hooks differ"
            else:
                seen[key] = [getattr(bridge.cfg, key)]
        actual, expected = first_difference(seen, state | {"output": hf_logits})
        if differ(actual, expected):
            break
    return actual, expected


def fires_once(bridge: Any, x: Tensor, kw: dict[str, Any], hf_logits: Tensor, names: list[str]) -> tuple[Any, Any]:
    fired: list[str] = []
    result = bridge.run_with_hooks(
        x, fwd_hooks=[(name, lambda _, hook: fired.append(hook.name)) for name in names], **kw
    )
    return first_difference({"count": len(fired), "output": result}, {"count": len(names), "output": hf_logits})


def _points(specimen: Specimen, check: Check) -> dict[str, str]:
    """Two plain hooks, and the gated ones that work on their own. Other properties answer for those that do not."""
    bridge = specimen.bridge
    hooks = bridge.hook_dict
    block = next((name.removesuffix(".hook_in") for name in hooks if name.endswith("blocks.0.hook_in")), None)
    block = "blocks.0" if "blocks.0.hook_in" in hooks else block
    points = {"in": f"{block}.hook_in", "out": f"{block}.hook_out"}
    if not check.holds(fires_once, names=list(points.values())):
        check.skip("no block runs exactly once in a pass")
    for gate, suffix in GATED.items():
        name = f"{block}.{suffix}"
        if name in hooks and hooks[name].name == name:  # An alias of another hook is not gated.
            with contextlib.suppress(NotImplementedError):
                getattr(bridge, f"set_{gate}")(True)
                points |= {gate: name} if check.holds(fires_once, names=[name]) else {}
                getattr(bridge, f"set_{gate}")(False)
    return points


def runs(bridge: Any, x: Tensor, kw: dict[str, Any], call: str) -> tuple[float, float]:
    exec(call, {"bridge": bridge, "other": x, "kw": kw})
    return 1.0, 1.0


def _check_steps(specimen: Specimen, check: Check, new_model: Callable[[], HookModel], steps: list[Step]) -> None:
    def script(steps: list[Step]) -> dict[str, Any]:
        model = new_model()
        taken = [(line, model.state()) for line in map(model.take, steps) if line]
        return {"calls": [line for line, _ in taken], "states": [state for _, state in taken]}

    def symptom(steps: list[Step]) -> object:
        return ending(trial(specimen, bridge_follows_model, **script(steps))) if script(steps)["calls"] else None

    for _ in range(_MOST_FAULTS):
        if not script(steps)["calls"] or check.holds(bridge_follows_model, **script(steps)):
            return
        needed = shrunk(steps, symptom)
        place = " ".join("=".join(map(str, step[:2])) for step in needed)
        check(bridge_follows_model, where=place, **script(needed))
        steps = [step for step in steps if step not in needed]  # So that one fault does not hide the next.


def shrunk(steps: list[Step], symptom: Callable[[list[Step]], object]) -> list[Step]:
    """Find the needed steps from last to first: each ends the shortest prefix with which the symptom recurs."""
    wanted = symptom(steps)
    needed: list[Step] = []
    while steps and not (needed and symptom(needed) == wanted):
        end = bisect.bisect_left(range(len(steps)), True, 1, key=lambda n: symptom(steps[:n] + needed) == wanted)
        steps, needed = steps[: end - 1], [steps[end - 1], *needed]
    return needed


@claim(modes=["raw"], needs=["hf_parity"], cases="few")
def test_lifecycle(specimen: Specimen, check: Check) -> None:
    """After any sequence of adding and removing hooks, setting gates, caching, casting, copying and failed calls,
    the bridge acts as a fresh one with the surviving hooks."""
    check.require_cache()
    points = _points(specimen, check)
    supported = frozenset(kind for kind, call in RUNS.items() if kind == "cache" or check.holds(runs, call=call))
    castable = not any(buffer.is_complex() for buffer in specimen.hf.buffers())
    if not castable:
        check.note("a cast drops the imaginary part of HF's own complex buffers")
    new_model = partial(HookModel, points, supported, specimen.case.dtype if castable else None)
    steps = tour(specimen.random("lifecycle").random() < 0.5) + drawn_steps(specimen.case.weight_seed, _DRAWN_STEPS)
    _check_steps(specimen, check, new_model, steps)
    if is_plain(specimen.case):
        _check_steps(specimen, check, new_model, COPYING)
