"""HF's stacks of blocks, and how each block reads and writes the stream. No adapter is asked."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torch import nn

from harness.models.sites import Attention, Neurons, attention_at, is_projection, neurons_at
from harness.models.tapping import is_norm
from harness.models.trace import Node, Trace


@dataclass(frozen=True)
class Write:
    """`after = before + added`"""

    before: Node
    added: Node
    after: Node
    made_from: set[Node]  # The sublayer's own steps.


class Layer:
    def __init__(self, trace: Trace, path: str) -> None:
        self.path = path
        self.entry, self.exit = trace.named[f"{path}:in"], trace.named[f"{path}:out"]
        self.nodes = trace.nodes[self.entry.index : self.exit.index + 1]

    @cached_property
    def attentions(self) -> list[Attention]:
        """Self-attention, then any cross-attention."""
        starts = [n for n, node in enumerate(self.nodes) if node.operation == "softmax"]
        return list(filter(None, (attention_at(self.nodes[n], self.nodes[n + 1 :]) for n in starts)))

    @cached_property
    def neurons(self) -> list[Neurons]:
        outputs = [attention.projection for attention in self.attentions]
        ends = [node for node in self.nodes if is_projection(node) and node not in outputs]
        return list(filter(None, (neurons_at(end) for end in ends if end.parents[0] not in self._stream)))

    @cached_property
    def _stream(self) -> set[Node]:
        """What the block's input reaches without passing through a matrix."""
        reached = {self.entry}
        for node in self.nodes:
            if not node.is_product and node.value.numel() == self.entry.value.numel():
                reached.update([node] if reached.intersection(node.parents) else [])
        return reached

    @cached_property
    def _spine(self) -> list[Node]:
        """The stream itself, from the block's input to its output."""
        spine = [self.exit]
        while parents := [parent for parent in spine[-1].parents if parent in self._stream]:
            spine.append(min(parents, key=lambda parent: parent.index))
        return spine[::-1]

    @cached_property
    def writes(self) -> list[Write]:
        found = []
        for before, after in zip(self._spine, self._spine[1:], strict=False):
            others = [parent for parent in after.live_parents if parent is not before]
            if after.operation in ("add", "iadd") and others:
                # A parallel block may add its sublayers to each other first.
                added = _before_dropout(others[0])
                is_sum = added.operation in ("add", "iadd") and len(added.live_parents) == 2
                parts = map(_before_dropout, added.live_parents) if is_sum and self._attends(added) else [added]
                found += [Write(before, part, after, self._made_from(part)) for part in parts]
        return found

    def _made_from(self, node: Node) -> set[Node]:
        return node.ancestors(lambda other: other.index <= self.entry.index or other in self._spine)

    def _attends(self, node: Node) -> bool:
        return any(other.operation == "softmax" for other in self._made_from(node))

    def attention_write(self, number: int) -> Write | None:
        """A block without attention has its sequence mixer in that place."""
        if number < len(self.attentions):
            return next((w for w in self.writes if self.attentions[number].softmax in w.made_from), None)
        return self.writes[number] if number < len(self.writes) - 1 else None

    @cached_property
    def mlp_write(self) -> Write | None:
        mixers = [self.attention_write(number) for number in range(max(1, len(self.attentions)))]
        rest = [write for write in self.writes if write not in mixers]
        sequential = [write for write in rest if mixers[0] and write.after.index > mixers[0].after.index]
        return next(iter(sequential or rest), None)

    def stream_after(self, write: Write) -> list[Node]:
        """The sum, and the norm of it if the block goes on with that."""
        onward = self._spine[self._spine.index(write.after) :]
        end = next((n for n, node in enumerate(onward) if n and node.operation in ("add", "iadd")), len(onward))
        return [write.after, *(node for node in onward[:end] if node.operation == "norm")]

    def norms(self, on_stream: bool) -> list[Node]:
        """The outputs of the norms of the stream, or else of those between a sublayer and the stream."""
        norms = [node for node in self.nodes if node.operation == "norm"]
        if on_stream:
            return [node for node in norms if node in self._stream]
        last = {node for write in self.writes for node in write.added.line(lambda other: other.is_product)}
        return [node for node in norms if node in last and node not in self._stream]


def _before_dropout(node: Node) -> Node:
    """A block may use one dropout module for all its sublayers, so its output names none of them."""
    return node.line(lambda step: not isinstance(step.module, nn.Dropout) and step.operation != "dropout")[-1]


def stacks(trace: Trace) -> dict[str, list[Layer]]:
    """The outermost module lists that pass a stream along, in the order in which they finish."""
    found: dict[str, list[Layer]] = {}
    for path, module in trace.modules.items():
        if isinstance(module, nn.ModuleList) and len(module) and not path.startswith(tuple(f"{p}." for p in found)):
            ends = [[trace.tensors.get(f"{path}.{n}:{end}") for end in ("in", "out")] for n in range(len(module))]
            attends = any(name.startswith(f"{path}.") and ":softmax" in name for name in trace.named)
            is_deep = attends or any(map(is_norm, module.modules()))
            if is_deep and all(a is not None and b is not None and a.shape == b.shape and a.ndim > 1 for a, b in ends):
                found[path] = [Layer(trace, f"{path}.{n}") for n in range(len(module))]
    return dict(sorted(found.items(), key=lambda item: item[1][-1].exit.index))
