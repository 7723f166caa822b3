"""A simple model of a bridge's hooks and gates, and a Hypothesis state machine that draws calls on it.

A *step* names a method of `HookModel` and its arguments. Taking it changes the model and gives the line of Python that
does the same to a bridge, or None where the step makes no sense. So steps can be dropped freely to shrink a failure.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

Step = tuple[Any, ...]

GATED = {
    "use_hook_mlp_in": "hook_mlp_in",
    "use_attn_result": "attn.hook_result",
    "use_attn_in": "attn.hook_attn_in",
    "use_split_qkv_input": "attn.hook_q_input",
}
_RIVALS = {"use_attn_in": "use_split_qkv_input", "use_split_qkv_input": "use_attn_in"}
_LEVEL = 99  # Each open context is a level, and no walk has this many steps.
_FAILURES = {
    "hook_raises": "bridge.run_with_hooks(other, fwd_hooks=[({at}, hook(0)), ({at}, stumble)], **kw)",
    "hook_raises_while_caching": "bridge.hooks([({at}, stumble)])(bridge.run_with_cache)(other, **kw)",
    "hook_raises_before_stop": "bridge.run_with_hooks(other, fwd_hooks=[({at}, stumble)], stop_at_layer=1, **kw)",
    "unknown_name": "bridge.run_with_hooks(other, fwd_hooks=[({at}, hook(0)), ('hook_typo', hook(0))], **kw)",
    "unknown_name_in_context": "bridge.hooks([({at}, hook(0)), ('hook_typo', hook(0))]).__enter__()",
    "bad_slice": "bridge.run_with_cache(other, pos_slice=9999, **kw)",
    "bad_stop_after_start": "bridge(bridge(other, stop_at_layer=0, **kw), start_at_layer=0, stop_at_layer=9999)",
}
RUNS = {
    "cache": "bridge.run_with_cache(other, **kw)",
    "stop": "bridge(other, stop_at_layer=0, **kw)",
    "stop_at_end": "bridge(other, stop_at_layer=len(bridge.blocks), **kw)",
    "resume": "bridge(bridge(other, stop_at_layer=0, **kw), start_at_layer=0)",
    "half_a_stream": "next(bridge.generate_stream(other, max_tokens_per_yield=1, stop_at_eos=False, verbose=False))",
}


@dataclass(frozen=True)
class Hook:
    tag: int
    point: str
    direction: str = "fwd"
    permanent: bool = False
    level: int | None = None


@dataclass
class HookModel:
    points: dict[str, str]  # "in", "out" or a gate -> the name of a hook that fires once in a pass.
    runs: frozenset[str] = frozenset()  # Those of the partial runs that the model supports.
    dtype: str | None = "float32"  # None if the model cannot be cast.
    hooks: list[Hook] = field(default_factory=list)
    open_gates: set[str] = field(default_factory=set)
    contexts: list[Hook] = field(default_factory=list)
    tags: int = 0

    def take(self, step: Step) -> str | None:
        return getattr(self, step[0])(*step[1:])

    def state(self) -> dict[str, list[int]]:
        """What a look at the bridge should show. Hooks are known by their tags."""
        state = {gate: [int(gate in self.open_gates)] for gate in self.points if gate in GATED}
        for point, name in self.points.items():
            here = [hook for hook in self.hooks if hook.point == point]
            state[f"fired at {name}"] = [h.tag for h in here if h.direction == "fwd" and not self._is_shut(point)]
            state[f"listed at {name}"] = [sum(h.direction == direction for h in here) for direction in ("fwd", "bwd")]
        return state

    def _is_shut(self, point: str) -> bool:
        return point in GATED and point not in self.open_gates

    def _new(self, point: str, **details: Any) -> Hook:
        self.tags += 1
        return Hook(self.tags, point, **details)

    def add_hook(self, point: str, how: str) -> str | None:
        if point not in self.points:
            return None
        ways: dict[str, dict[str, Any]] = {
            "backward": {"dir": "bwd"},
            "prepended": {"prepend": True},
            "at_level": {"level": _LEVEL},
            "permanent_at_level": {"level": _LEVEL, "is_permanent": True},
        }
        options = ways.get(how, {})
        hook = self._new(
            point, direction=options.get("dir", "fwd"), permanent="permanent" in how, level=options.get("level")
        )
        name = self.points[point]
        target = f"{name!r}.__eq__" if how == "by_filter" else repr(name)
        arguments = "".join([f"hook({hook.tag})", *(f", {key}={value!r}" for key, value in options.items())])
        line = f"bridge.{'add_perma_hook' if how == 'permanent' else 'add_hook'}({target}, {arguments})"
        if self._is_shut(point):  # A filter skips it; a name is an error.
            return line if how == "by_filter" else f"fails(lambda: {line})"
        self.hooks.insert(0 if how == "prepended" else len(self.hooks), hook)
        return line

    def reset_hooks(self, method: str, direction: str, including_permanent: bool, by_level: bool) -> str:
        def goes(hook: Hook) -> bool:
            in_scope = direction in ("both", hook.direction) and (not by_level or hook.level == _LEVEL)
            return in_scope and (including_permanent or not hook.permanent)

        self.hooks = [hook for hook in self.hooks if not goes(hook)]
        options = [f"direction={direction!r}"] * (direction != "both")
        options += ["including_permanent=True"] * including_permanent + [f"level={_LEVEL}"] * by_level
        line = f"bridge.{method}({', '.join(options)})"
        return f"{line}; notes_are_gone(bridge)" if method == "reset_hooks" else line

    def set_gate(self, gate: str, value: bool, on_cfg: bool) -> str | None:
        if gate not in self.points:
            return None
        line = f"setattr(bridge.cfg, {gate!r}, {value})" if on_cfg else f"bridge.set_{gate}({value})"
        if value and _RIVALS.get(gate) in self.open_gates:
            return f"fails(lambda: {line})"
        self.open_gates = self.open_gates | {gate} if value else self.open_gates - {gate}
        return line

    def enter_context(self, point: str, direction: str) -> str:
        hook = self._new(point, direction=direction)
        self.hooks.append(hook)
        self.contexts.append(hook)
        context = f"bridge.hooks({direction}_hooks=[({self.points[point]!r}, hook({hook.tag}))])"
        return f"contexts.append({context}); contexts[-1].__enter__()"

    def leave_context(self, by_error: bool) -> str | None:
        if not self.contexts:
            return None
        leaving = self.contexts.pop()
        self.hooks = [hook for hook in self.hooks if hook != leaving]
        return f"contexts.pop().__exit__({'KeyError, KeyError()' if by_error else 'None, None'}, None)"

    def run_with_hooks(self, point: str, keep: bool) -> str:
        hook = self._new(point)
        self.hooks += [hook] * keep
        hooks = f"fwd_hooks=[({self.points[point]!r}, hook({hook.tag}))]"
        return f"bridge.run_with_hooks(other, {hooks}{', reset_hooks_end=False' * keep}, **kw)"

    def run(self, kind: str) -> str | None:
        return RUNS[kind] if kind in self.runs else None

    def fail(self, kind: str) -> str | None:
        needs = {"hook_raises_before_stop": "stop", "bad_stop_after_start": "resume"}.get(kind, "cache")
        return f"fails(lambda: {_FAILURES[kind].format(at=repr(self.points['out']))})" if needs in self.runs else None

    def cast(self, by_method: bool) -> str | None:
        """There and back, which loses no bit."""
        if self.dtype is None:
            return None
        there = "bridge.double()" if by_method else "bridge.to(torch.float64)"
        return (
            f"{there}; dtypes_are(bridge, torch.float64); dtypes_are(bridge.to(torch.{self.dtype}), torch.{self.dtype})"
        )

    def switch_to_a_copy(self) -> str | None:
        return None if self.contexts else "bridge = copy.deepcopy(bridge)"  # An open context belongs to the original.

    def change_a_copy(self) -> str:
        gates = [f"twin.cfg.{gate} = False" for gate in sorted(self.open_gates)]
        return "; ".join(["twin = copy.deepcopy(bridge)", "twin.reset_hooks(including_permanent=True)", *gates])


_PLAIN = st.sampled_from(["in", "out"])
_WAYS = ("by_name", "by_filter", "permanent", "backward", "prepended", "at_level", "permanent_at_level")


class Calls(RuleBasedStateMachine):
    """Walks the model of a bridge that has every gate, and keeps the steps."""

    def __init__(self) -> None:
        super().__init__()
        self.model = HookModel({point: point for point in ("in", "out", *GATED)}, frozenset(RUNS))
        self.steps: list[Step] = []

    def _take(self, *step: Any) -> None:
        self.model.take(step)
        self.steps.append(step)

    @rule(point=_PLAIN | st.sampled_from(list(GATED)), how=st.sampled_from(_WAYS))
    def add_hook(self, point: str, how: str) -> None:
        self._take("add_hook", point, how)

    @precondition(lambda self: self.model.hooks)
    @rule(
        method=st.sampled_from(["reset_hooks", "remove_all_hook_fns"]),
        direction=st.sampled_from(["both", "fwd", "bwd"]),
        including_permanent=st.booleans(),
        by_level=st.booleans(),
    )
    def reset_hooks(self, method: str, direction: str, including_permanent: bool, by_level: bool) -> None:
        self._take("reset_hooks", method, direction, including_permanent, by_level)

    @rule(gate=st.sampled_from(list(GATED)), on_cfg=st.booleans())
    def flip_gate(self, gate: str, on_cfg: bool) -> None:
        self._take("set_gate", gate, gate not in self.model.open_gates, on_cfg)

    @precondition(lambda self: len(self.model.contexts) < 3)
    @rule(point=_PLAIN, direction=st.sampled_from(["fwd", "bwd"]))
    def enter_context(self, point: str, direction: str) -> None:
        self._take("enter_context", point, direction)

    @precondition(lambda self: self.model.contexts)
    @rule(by_error=st.booleans())
    def leave_context(self, by_error: bool) -> None:
        self._take("leave_context", by_error)

    @rule(point=_PLAIN, keep=st.booleans())
    def run_with_hooks(self, point: str, keep: bool) -> None:
        self._take("run_with_hooks", point, keep)

    @rule(kind=st.sampled_from(list(RUNS)))
    def run(self, kind: str) -> None:
        self._take("run", kind)

    @rule(kind=st.sampled_from(list(_FAILURES)))
    def fail(self, kind: str) -> None:
        self._take("fail", kind)

    @rule(by_method=st.booleans())
    def cast(self, by_method: bool) -> None:
        self._take("cast", by_method)


@cache
def drawn_steps(seed: int, count: int) -> list[Step]:
    """Several short walks end to end, because Hypothesis leaves some rules out of each."""
    walks: list[list[Step]] = []

    @hypothesis.seed(seed)
    class Recorded(Calls):
        def teardown(self) -> None:
            walks.append(self.steps)

    settings = hypothesis.settings(
        max_examples=5,
        stateful_step_count=count // 3,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(Recorded, settings=settings)
    return [step for walk in walks[1:] for step in walk][:count]  # The first is always the simplest.


COPYING: list[Step] = [
    ("add_hook", "in", "permanent"),
    ("set_gate", "use_hook_mlp_in", True, False),
    ("add_hook", "use_hook_mlp_in", "by_name"),
    ("change_a_copy",),
    ("switch_to_a_copy",),
    ("add_hook", "out", "by_name"),
    ("set_gate", "use_hook_mlp_in", False, True),
    ("reset_hooks", "reset_hooks", "both", True, False),
]
"""A deep copy costs as much as ten other calls, so these are not drawn."""


def tour(shut_on_cfg: bool) -> list[Step]:
    """The basic promises, which every case checks whatever is drawn."""
    steps: list[Step] = [("add_hook", "use_hook_mlp_in", "by_name")]
    for gate in GATED:
        steps += [("set_gate", gate, True, True), ("add_hook", gate, "by_name"), ("set_gate", gate, False, shut_on_cfg)]
    return [
        *steps,
        ("add_hook", "out", "permanent"),
        ("run_with_hooks", "out", True),
        ("enter_context", "out", "fwd"),
        ("fail", "hook_raises"),
        ("leave_context", False),
        ("run", "cache"),
        ("reset_hooks", "reset_hooks", "both", False, False),
    ]
