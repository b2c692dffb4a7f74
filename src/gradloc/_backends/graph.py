"""Walk autograd's graph."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch import Tensor

Edge = tuple[int, int]
"""A node's number, and which of its results is meant. Unlike the node, it does not keep a graph alive."""


def edge_of(tensor: Tensor) -> Edge:
    assert tensor.grad_fn is not None
    return tensor.grad_fn._sequence_nr(), tensor.output_nr


def leaves_of(tensors: Sequence[Tensor | None], short_of: Container[Edge] = ()) -> Iterator[Tensor]:
    """The tensors into whose gradient a backward pass from these would add, by ways that avoid some edges."""
    starts = [each for each in tensors if each is not None and each.requires_grad]
    yield from (each for each in starts if each.is_leaf)
    waiting: list[tuple[Any, int]] = [(each.grad_fn, each.output_nr) for each in starts]
    seen = {None}
    while waiting:
        node, result = waiting.pop()
        if node not in seen and (node._sequence_nr(), result) not in short_of:
            seen.add(node)
            waiting += node.next_functions
            if hasattr(node, "variable"):
                yield node.variable
