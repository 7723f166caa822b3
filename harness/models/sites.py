"""Attention and neurons, found in HF's trace by their operations. No adapter is asked."""

from __future__ import annotations

from dataclasses import dataclass

from harness.models.trace import Node

RESHAPES = {
    *("in", "out", "view", "reshape", "transpose", "permute", "contiguous", "to", "float", "type_as", "type"),
    *("expand", "getitem", "unsqueeze", "squeeze", "flatten", "unflatten", "clone", "dropout", "get"),
    *("split", "chunk", "repeat_interleave", "repeat", "broadcast_to"),
}
_LINEAR = RESHAPES | {"mul", "div", "add", "clamp"}


def is_projection(node: Node) -> bool:
    return node.operation == "projection"


def _is_product(node: Node) -> bool:
    return node.is_product


def is_linear_step(node: Node) -> bool:
    """It only rearranges or rescales one tensor."""
    return node.operation in RESHAPES or (node.operation in _LINEAR | {"cat"} and len(node.live_parents) == 1)


@dataclass(frozen=True)
class Attention:
    """The lines run backwards in time, from the product that reads them to the first step that is theirs alone."""

    softmax: Node
    queries: list[Node]
    keys: list[Node]
    values: list[Node]
    pattern: list[Node]  # From what multiplies the values back to the softmax.
    mixed: Node  # pattern @ values
    projection: Node | None  # The output projection.
    is_latent: bool  # Keys and values are expanded from a compressed vector.
    is_clamped: bool  # A fused projection is clamped before it is split, so HF has no plain queries.


def attention_at(softmax: Node, later: list[Node]) -> Attention | None:
    """`later` is what ran after it in its block. None for a router's softmax, or attention in chunks."""
    scores = softmax.line(_is_product)[-1]
    lines = (
        (node, node.live_parents[0].line(lambda n: n.is_product or n is softmax)) for node in later if _multiplies(node)
    )
    mixed, pattern = next(((node, line) for node, line in lines if line[-1] is softmax), (None, []))
    if mixed is None or not _multiplies(scores) or scores.value.ndim not in (3, 4):
        return None
    operands = [*scores.live_parents[-2:], mixed.live_parents[1]]
    whole = [operand.line(is_projection) for operand in operands]
    # In a fused projection the three lines meet.
    own = [[node for node in line if sum(node in other for other in whole) == 1] or line[:1] for line in whole]
    if whole[1][-1].value.numel() == own[1][-1].value.numel():  # The keys may serve as the values too.
        own[1] = whole[1]
    is_clamped = any(node.operation == "clamp" for node in whole[0] if node not in own[0])
    projection = next((n for n in later if is_projection(n) and mixed in n.parents[0].ancestors(_is_product)), None)
    behind = whole[2][-1].line(lambda node: node.name == f"{softmax.path}:in" or not node.is_inside(softmax.path))
    return Attention(
        softmax, own[0], own[1], own[2], pattern, mixed, projection, sum(map(is_projection, behind)) > 1, is_clamped
    )


def _multiplies(node: Node) -> bool:
    return node.operation in ("matmul", "bmm", "baddbmm") and len(node.live_parents) >= 2


@dataclass(frozen=True)
class Neurons:
    pre: Node  # What the activation function reads.
    pre_linear: Node | None  # The other branch of a gated MLP.
    post: Node
    out: Node


def neurons_at(out: Node) -> Neurons | None:
    """The MLP that the projection `out` ends, if it ends one."""
    post = out.parents[0]
    line = post.line(_is_product)
    if not is_projection(line[-1]):
        return None
    for node in line:
        if node.operation == "mul" and len(node.live_parents) == 2 and (origins := _branches(node)):
            bent = [_is_bent(parent, origin) for parent, origin in zip(node.live_parents, origins, strict=True)]
            pre, pre_linear = origins if bent[0] else origins[::-1]
            return Neurons(pre, pre_linear, post, out) if any(bent) else None
    return Neurons(line[-1], None, post, out) if _is_bent(post, line[-1]) else None


def _branches(product: Node) -> list[Node] | None:
    """Where the two factors part. None if they come from one tensor, as in `x * sigmoid(x)`."""
    first, second = (parent.line(_is_product) for parent in product.live_parents)
    shared = [node for node in first if node in second]
    if shared and shared[0].value.numel() == product.value.numel():
        return None
    return [[node for node in line if node not in shared][-1] for line in (first, second)]


def _is_bent(node: Node, origin: Node) -> bool:
    between = node.ancestors(lambda other: other is origin or other.is_product) - {origin}
    return not all(is_linear_step(other) for other in between if other.is_live)
