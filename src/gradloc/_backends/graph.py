"""Walk autograd's graph."""

import math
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
    for node in _nodes([(each.grad_fn, each.output_nr) for each in tensors if each is not None], short_of):
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        hidden = hidden or "Checkpoint" in type(node).__name__
        if not borrowed and node._sequence_nr() < first_node:
            borrowed = any(name.startswith("_raw_saved_") for name in dir(node))
    return Graph(leaves, hidden, borrowed)


def leaves_sharing_a_term(losses: Sequence[Tensor], ends: Container[Edge]) -> Iterator[Tensor]:
    """Those in a term of the loss that also leads to one of the `ends`. Terms are scalars that are only added up."""
    waiting: list[Any] = [each.grad_fn for each in losses]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        inputs = [each for each, _ in node.next_functions if each is not None]
        is_scalar = all(math.prod(each.shape) == 1 for each in node._input_metadata)
        if is_scalar and (len(inputs) == 1 or type(node).__name__ in ("AddBackward0", "SubBackward0")):
            waiting += [each for each, result in node.next_functions if not _is_among(each, result, ends)]
            continue
        term = list(_nodes([(node, 0)], ends))
        if any(_is_among(source, result, ends) for each in term for source, result in each.next_functions):
            yield from (each.variable for each in term if hasattr(each, "variable"))


def _is_among(node: Any, result: int, edges: Container[Edge]) -> bool:
    return node is not None and (node._sequence_nr(), result) in edges


def _nodes(waiting: list[tuple[Any, int]], short_of: Container[Edge]) -> Iterator[Any]:
    seen = {None}
    while waiting:
        node, result = waiting.pop()
        if node not in seen and not _is_among(node, result, short_of):
            seen.add(node)
            waiting += node.next_functions
            yield node
