"""HF's blocks, and the attention, MLPs, experts and norms in them, found by what they compute."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from harness.checking.structure.recording import Call, Recording, Step, first_float
from harness.models.specimen import Specimen, once

LENGTH = 11
"""Positions in the measuring pass: more than a drawn window, and unlike any number of heads or streams."""

_ACTIVATION_CLASS = re.compile(r"(?i)\w*(gelu|relu|silu|mish|xielu)\w*|\w+Activation")
_ACTIVATION_FUNCTIONS = ("gelu", "relu", "silu")


@dataclass(frozen=True)
class Attention:
    path: str
    softmax: Step
    keys: Tensor | None  # As they meet the queries: [head, position, d_head].
    makes_keys: bool  # Some layers reuse the keys and values of an earlier one.


@dataclass(frozen=True)
class Neurons:
    """The activation of an MLP or of a set of experts."""

    path: str  # Of the module that applies it.
    function: nn.Module | None  # None where HF calls a plain function.
    input: Tensor
    output: Tensor
    gated: bool


class Block:
    def __init__(self, call: Call, recording: Recording) -> None:
        self.call, self.path, self._recording = call, call.path, recording

    @property
    def has_one_stream(self) -> bool:
        return self.call.input is not None and self.call.input.ndim == 3

    @cached_property
    def attentions(self) -> list[Attention]:
        """A softmax with an axis for heads, whose result weighs something in a matrix product."""
        products = [step for step in self.call.steps if step.is_product]
        found: dict[str, Attention] = {}
        for step in self.call.steps:
            if step.name == "softmax" and step.output.ndim >= 3:
                before = [p for p in products if p.bit & step.direct_sources and not _has_weight(p)]
                if before and any(p.bit > step.bit and p.path == step.path for p in products):
                    keys = self._recording.maker(before[0].inputs[-1])
                    makes_keys = keys is not None and any(p.bit & keys.sources for p in products)
                    found.setdefault(step.path, Attention(step.path, step, _keys(before[0]), makes_keys))
        return list(found.values())

    @cached_property
    def neurons(self) -> list[Neurons]:
        """Every activation but those of state-space mixers, attention and routers."""
        calls = [call for call in self.call.calls if _ACTIVATION_CLASS.fullmatch(type(call.module).__name__)]
        sites: list[tuple[str, nn.Module | None, Any, Any]] = [
            (call.path.rpartition(".")[0], call.module, call.input, call.output) for call in calls
        ]
        steps = [] if sites else [step for step in self.call.steps if step.name in _ACTIVATION_FUNCTIONS]
        sites += [(step.path, None, step.inputs[0], self._squared(step.output)) for step in steps]
        routers = [call.path for call in self.call.calls if "Router" in type(call.module).__name__]
        return [
            Neurons(path, function, before, after, self._is_multiplied(after))
            for path, function, before, after in sites
            if not any(within(path, other) for other in self.mixers + routers)
        ]

    @cached_property
    def mixers(self) -> list[str]:
        """The modules that move information between positions: by attention, or with a convolution."""
        convolving = [
            call.path
            for call in self.call.calls
            if any(isinstance(child, nn.Conv1d) for child in call.module.children())
        ]
        return [attention.path for attention in self.attentions] + convolving

    @cached_property
    def expert_banks(self) -> list[Call]:
        return [call for call in self.call.calls if count_experts(call.module)]

    @cached_property
    def is_parallel(self) -> bool | None:
        """Whether the MLP reads the stream without what attention adds. None if the block lacks either."""
        later = [neurons.input for neurons in self.neurons] + [bank.input for bank in self.expert_banks]
        if not self.attentions or not later:
            return None
        return not any(self._recording.flows(self.attentions[0].softmax.output, tensor) for tensor in later)

    @cached_property
    def writers(self) -> list[Call]:
        """The projections and experts whose output reaches the stream with nothing but a norm or a number between."""
        factors = [
            tensor
            for step in self.call.steps
            if step.name == "sigmoid" or (step.name == "mul" and len(step.inputs) == 2)
            for tensor in step.inputs
        ]
        return [
            call
            for call in self.call.calls
            if call in self.expert_banks or isinstance(call.module, (nn.Linear, Conv1D))
            if self._recording.flows(call.output, self.call.output, directly=True)
            if call.output is not None and self.call.output is not None
            if call.output.shape[-1] == self.call.output.shape[-1] and not any(call.output is f for f in factors)
        ]

    def _squared(self, activated: Tensor) -> Tensor:
        """The square of it, if HF takes one."""
        squares = (step for step in self.call.steps if step.name == "square" and step.inputs[0] is activated)
        return next((step.output for step in squares), activated)

    def _is_multiplied(self, activated: Tensor) -> bool:
        return any(
            step.name == "mul"
            and [tensor.shape for tensor in step.inputs] == [activated.shape] * 2
            and sum(tensor is activated for tensor in step.inputs) == 1
            for step in self.call.steps
        )


class Layout:
    """The stacks that read text, or the model's one kind of input. A vision or audio tower beside them does not run.

    Every block is given the same vector at each position. Whatever then differs between positions inside it is due
    to position alone.
    """

    def __init__(self, model: nn.Module, x: Tensor, kw: dict[str, Tensor]) -> None:
        self.model, self.recording = model, Recording()
        self.arriving: dict[str, Tensor] = {}  # Block -> the stream that it would have had, positions first.
        candidates = dict(_list_items(model))
        with contextlib.ExitStack() as hooks:
            for path, module in candidates.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._level, path), with_kwargs=True))
            with self.recording.watching(model):
                model(x, **kw)
        calls = {call.path: call for call in reversed(self.recording.calls) if call.path in self.arriving}
        self.blocks = [Block(calls[path], self.recording) for path in self.arriving if _keeps_stream(calls[path])]

    def _level(self, path: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
        stream = first_float((args, kwargs))
        if stream is None or stream.ndim < 3:
            return None
        axis = stream.shape.index(LENGTH) if LENGTH in stream.shape[:-1] else 1
        self.arriving.setdefault(path, stream.movedim(axis, 0))
        level = stream.narrow(axis, 0, 1).expand_as(stream).contiguous()
        return tuple(level if a is stream else a for a in args), {
            k: level if v is stream else v for k, v in kwargs.items()
        }

    @cached_property
    def norms(self) -> list[Call]:
        """A norm calls no other module, unlike the blocks that are named after their norms."""
        calls = [call for call in self.recording.calls if "Norm" in type(call.module).__name__ and not call.calls]
        return list({call.path: call for call in calls}.values())

    @cached_property
    def stream_norms(self) -> list[Call]:
        """The norms in and after the blocks whose input is the stream."""
        streams = [block.call.input for block in self.blocks]
        return [norm for norm in self.norms if any(self.recording.flows(s, norm.input, directly=True) for s in streams)]

    def feeds_stream(self, norm: Call) -> bool:
        """Whether the norm's output goes on as the stream, and is not just read by projections."""
        ends = [block.call.output for block in self.blocks] + [self.recording.calls[-1].output]
        return any(self.recording.flows(norm.output, end, directly=True) for end in ends)


def measuring_input(specimen: Specimen) -> tuple[Tensor, dict[str, Tensor]]:
    tokens = torch.full((1, LENGTH), int(specimen.text[0, 0]))
    x = specimen.x[:1].to(next(specimen.exact_hf.parameters())) if specimen.x.is_floating_point() else tokens
    return x, dict.fromkeys(specimen.text_kw, tokens)


@once(per_mode=False)
def layout_of(specimen: Specimen) -> Layout:
    """With eager attention, so that the softmax shows."""
    return Layout(specimen.exact_hf, *measuring_input(specimen))


def within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def count_experts(module: nn.Module) -> int:
    """How many experts the module holds, stacked in one weight or side by side. Zero for any other module."""
    if "Experts" not in type(module).__name__:
        return 0
    stacked = [len(weight) for weight in module.parameters(recurse=False) if weight.ndim == 3]
    return stacked[0] if stacked else len(module) if isinstance(module, (nn.ModuleDict, nn.ModuleList)) else 0


def _list_items(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The items of the outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _list_items(child, f"{prefix}{name}.")


def _keeps_stream(call: Call) -> bool:
    """Which tells a block from a listed convolution or projection."""
    same_shape = call.input is not None and call.output is not None and call.input.shape == call.output.shape
    return same_shape and bool(call.calls) and any(step.name in ("linear", "addmm", "matmul") for step in call.steps)


def _has_weight(product: Step) -> bool:
    return any(tensor.ndim < 3 or isinstance(tensor, nn.Parameter) for tensor in product.inputs)


def _keys(scores: Step) -> Tensor | None:
    """None where attention works on chunks of the sequence."""
    transposed = scores.inputs[-1]
    return transposed.flatten(0, -3).mT if scores.name != "einsum" and transposed.ndim <= 4 else None
