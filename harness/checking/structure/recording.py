"""One pass of HF's model, with every operation, every module call, and what each tensor was computed from."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PRODUCT = re.compile(r"linear|(add|b|badd?b|_?grouped_)?mm|matmul|einsum|conv[12]d|grouped_mm\w*")
_TAKES_ONLY_FORM = re.compile(r"\w+_like|new_\w+")  # The values owe nothing to the argument.
_TAKES_FORM_OF_SECOND = ("to", "type_as", "view_as", "expand_as", "reshape_as")


@dataclass(eq=False)
class Step:
    """One torch operation. Sets of steps are bit masks."""

    name: str
    path: str  # The innermost module that was running.
    inputs: list[Tensor]
    output: Tensor
    bit: int
    sources: int  # Every step that it was computed from, itself included.
    direct_sources: int  # Those with no matrix product in between.

    @property
    def is_product(self) -> bool:
        return bool(_PRODUCT.fullmatch(self.name))


@dataclass(eq=False)
class Call:
    """One call of a module, with its first float argument and result."""

    path: str
    module: nn.Module
    input: Tensor | None
    output: Tensor | None = None
    steps: list[Step] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # Those made inside it, at any depth.


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def first_float(value: Any) -> Tensor | None:
    return next((tensor for tensor in tensors_in(value) if tensor.is_floating_point()), None)


class Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.calls: list[Call] = []  # In the order in which they end.
        self._running: list[tuple[Call, int, int]] = []
        self._makers: dict[int, Step] = {}
        self._kept: list[Tensor] = []  # A tensor that was freed would pass its id on to another.

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield

    def maker(self, tensor: Tensor | None) -> Step | None:
        return self._makers.get(id(tensor))

    def flows(self, source: Tensor | None, target: Tensor | None, *, directly: bool = False) -> bool:
        """Whether `target` was computed from `source`; `directly`, by a way that has no matrix product."""
        start, end = self.maker(source), self.maker(target)
        return bool(start and end and start.bit & (end.direct_sources if directly else end.sources))

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append((Call(path, module, first_float((args, kwargs))), len(self.steps), len(self.calls)))

    def _leave(self, _: nn.Module, __: Any, result: Any) -> None:
        call, steps, calls = self._running.pop()
        call.output, call.steps, call.calls = first_float(result), self.steps[steps:], self.calls[calls:]
        self.calls.append(call)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        outputs = list(tensors_in(args[0] if name == "setitem" else result))
        if outputs:
            self._record(name, list(tensors_in((args, kwargs))), outputs)
        return result

    def _record(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        inputs = [] if _TAKES_ONLY_FORM.fullmatch(name) else inputs[:1] if name in _TAKES_FORM_OF_SECOND else inputs
        bit = 1 << len(self.steps)
        step = Step(name, self._running[-1][0].path if self._running else "", inputs, outputs[0], bit, bit, bit)
        cuts = step.is_product
        for earlier in filter(None, map(self.maker, inputs)):
            step.sources |= earlier.sources
            step.direct_sources |= 0 if cuts else earlier.direct_sources
        self.steps.append(step)
        self._kept += outputs
        self._makers.update(dict.fromkeys(map(id, outputs), step))
