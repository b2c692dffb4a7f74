"""Walk autograd's graph."""

from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Edge = tuple[int, int]
"""A node's number, and which of its results is meant. Unlike the node, it does not keep a graph alive."""


class Graph(NamedTuple):
    """What a backward pass would go through."""

    leaves: list[Tensor]  # the tensors into whose gradient it would add
    has_hidden_part: bool  # a reentrant checkpoint builds its graph only during that pass
    is_borrowed: bool  # it would use up, or find used up, the saved tensors of an earlier graph


def edge_of(tensor: Tensor) -> Edge:
    assert tensor.grad_fn is not None
    return tensor.grad_fn._sequence_nr(), tensor.output_nr


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def graph_of(tensors: Sequence[Tensor | None], *, short_of: Container[Edge] = (), first_node: int = 0) -> Graph:
    """The graph behind these tensors, by ways that avoid some edges. Nodes before `first_node` are earlier ones."""
    leaves = [each for each in tensors if each is not None and each.requires_grad and each.is_leaf]
    hidden = borrowed = False
    for node in _nodes(tensors, short_of):
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        hidden = hidden or "Checkpoint" in type(node).__name__
        if not borrowed and node._sequence_nr() < first_node:
            borrowed = any(name.startswith("_raw_saved_") for name in dir(node))
    return Graph(leaves, hidden, borrowed)


def _nodes(tensors: Sequence[Tensor | None], short_of: Container[Edge]) -> Iterator[Any]:
    waiting: list[tuple[Any, int]] = [(each.grad_fn, each.output_nr) for each in tensors if each is not None]
    seen = {None}
    while waiting:
        node, result = waiting.pop()
        if node not in seen and (node._sequence_nr(), result) not in short_of:
            seen.add(node)
            waiting += node.next_functions
            yield node
