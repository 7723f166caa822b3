"""One forward pass of HF as a graph of its tensors, with their gradients on demand."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from harness.models.standalone import weighted_sum
from harness.models.tapping import is_matrix, is_norm, run_tapped

_PRODUCTS = {"matmul", "bmm", "baddbmm", "mm", "addmm", "linear", "einsum", "conv1d", "conv2d", "grouped_mm"}


@dataclass(eq=False)
class Node:
    name: str
    value: Tensor
    parents: list[Node]
    index: int  # Its place in time.
    is_live: bool  # It depends on the weights, as positions and masks do not.
    is_trained: bool  # It depends on a weight that is not frozen, so a backward pass reaches it.
    module: Any
    children: list[Node] = field(default_factory=list)
    edge: Any = None  # Where autograd finds its gradient.

    @cached_property
    def path(self) -> str:
        return self.name.partition(":")[0]

    @cached_property
    def operation(self) -> str:
        """Such as "softmax" or "in". A linear layer's output is "projection", and a norm's is "norm"."""
        operation = self.name.partition(":")[2].partition("+")[0].partition(".")[0]
        if operation == "out" and is_norm(self.module):
            return "norm"
        return "projection" if operation == "out" and is_matrix(self.module) else operation

    @property
    def is_product(self) -> bool:
        return self.operation == "projection" or self.operation in _PRODUCTS

    @cached_property
    def live_parents(self) -> list[Node]:
        return [parent for parent in self.parents if parent.is_live]

    @cached_property
    def sum_of_squares(self) -> float:
        return float(self.value.float().square().sum())

    def is_inside(self, path: str) -> bool:
        return self.path == path or self.path.startswith(f"{path}.")

    def line(self, until: Callable[[Node], bool]) -> list[Node]:
        """It, its first live parent, and so on back to the first node for which `until` holds."""
        nodes = [self]
        while nodes[-1].live_parents and not until(nodes[-1]):
            nodes.append(nodes[-1].live_parents[0])
        return nodes

    def ancestors(self, until: Callable[[Node], bool]) -> set[Node]:
        """It and all that it was made from, without looking behind a node for which `until` holds."""
        found, pending = {self}, [self]
        while pending:
            node = pending.pop()
            fresh = [] if until(node) else [parent for parent in node.parents if parent not in found]
            found.update(fresh)
            pending += fresh
        return found

    def onward(self, through: Callable[[Node], bool]) -> Iterator[Node]:
        """It, and its first child that is `through`, and so on."""
        node: Node | None = self
        while node is not None:
            yield node
            node = next(filter(through, node.children), None)


class Trace:
    def __init__(self, hf: Any, x: Tensor, kw: dict[str, Any]) -> None:
        self.nodes: list[Node] = []
        self.modules = dict(hf.named_modules())
        self._made: dict[int, tuple[Tensor, Node]] = {}  # It holds each tensor, so that no id is used twice.
        with torch.enable_grad():
            self.output = run_tapped(hf, x, kw, self._record)
            self._loss = weighted_sum(self.output)
        self._made.clear()
        self.named = {node.name: node for node in self.nodes}  # A module that runs twice shows its last run.
        self.uneven = {node.name for node in self.nodes if node.value.shape != self.named[node.name].value.shape}
        self.tensors = {name: node.value for name, node in self.named.items()}

    def _record(self, name: str, tensor: Tensor, sources: Any) -> Tensor:
        sources = sources if isinstance(sources, tuple) else (sources,)
        flat = [item for source in sources for item in (source if isinstance(source, list | tuple) else (source,))]
        parents = [self._made[id(item)][1] for item in flat if id(item) in self._made]
        path, _, step = name.partition(":")
        module = self.modules[path]
        weights = [item for item in flat if isinstance(item, torch.nn.Parameter)]
        if step.startswith("out") and (is_matrix(module) or is_norm(module)):
            weights += module.parameters()
        is_live = bool(weights) or any(parent.is_live for parent in parents)
        is_trained = any(w.requires_grad for w in weights) or any(parent.is_trained for parent in parents)
        is_trained &= tensor.requires_grad
        if "." not in step:
            # A module's input is a copy, so its gradient is only what flows back through that module.
            tensor = tensor.clone()
            if tensor.is_floating_point() and not tensor.requires_grad and (step.startswith("out") or not path):
                tensor = tensor.requires_grad_().clone()
            is_live |= not path and tensor.is_floating_point()
        node = Node(name, tensor.detach().clone(), parents, len(self.nodes), is_live, is_trained, module)
        node.edge = get_gradient_edge(tensor) if tensor.grad_fn is not None else None
        for parent in parents:
            parent.children.append(node)
        self.nodes.append(node)
        self._made[id(tensor)] = tensor, node
        return tensor

    @cached_property
    def shiftable(self) -> set[Node]:
        """The tensors that reach a norm, or the output, by linear steps alone: the stream and what is added to it."""
        found = {node.parents[0] for node in self.nodes if node.operation == "norm" and node.parents}
        found.add(self.named[":out"])
        for node in reversed(self.nodes):
            if node in found and not node.is_product and node.operation != "norm":
                found.update(parent for parent in node.parents if parent.value.shape[-1:] == node.value.shape[-1:])
        for node in self.nodes:  # Whichever other module is handed one of them.
            found.update([node] if node.operation == "in" and found.intersection(node.parents) else [])
        return found

    @cached_property
    def _gradients(self) -> dict[str, Tensor]:
        nodes = [node for node in self.nodes if node.edge is not None]
        found = torch.autograd.grad(self._loss, [node.edge for node in nodes], allow_unused=True)
        total: dict[str, Tensor] = {}
        for node, gradient in zip(nodes, found, strict=True):
            if gradient is not None and gradient.shape == self.tensors[node.name].shape:
                total[node.name] = total.get(node.name, 0) + gradient
        return total

    def stream_gradients(self) -> list[Tensor]:
        """At the input of each block, if a check has asked for gradients."""
        found = vars(self).get("_gradients", {})
        return [gradient for name, gradient in found.items() if re.search(r"\.\d+:in$", name)]

    def gradient(self, name: str) -> Tensor:
        """Of the `weighted_sum` of the output, summed over every time that the step ran."""
        return self._gradients.get(name, torch.zeros_like(self.tensors[name]))
