"""Which call has started the present backward pass. torch tells a hook no more than the node that it sits on.

On an accelerator the hook runs in another thread, while the loop's thread waits in that call. So this reads its stack.
"""

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from gradloc._backends.recorded import as_outputs

_BACKWARD, _GRAD = torch.autograd.backward.__code__, torch.autograd.grad.__code__


class Call(NamedTuple):
    """The arguments of `backward`. A reentrant checkpoint makes one such call within another, and both count."""

    losses: list[Tensor]
    inputs: set[int] | None  # the ids of the only tensors that get their gradient


def backward_call(thread: int) -> Call | None:
    """Whatever is not as expected gives None. So a change in torch can cost a step, but not pass a wrong gradient."""
    losses, inputs = list[Tensor](), None
    for frame in _frames(thread):
        if frame.f_code is _BACKWARD:
            arguments = frame.f_locals
            losses += as_outputs(arguments.get("tensors"))
            if (given := arguments.get("inputs", ())) is not None:
                inputs = set(map(id, as_outputs(given)))
    return Call(losses, inputs) if losses and all(isinstance(each, Tensor) for each in losses) else None


def is_in_grad(thread: int) -> bool:
    """`torch.autograd.grad` returns its result, and adds to no `.grad`."""
    return any(frame.f_code is _GRAD for frame in _frames(thread))


def _frames(thread: int) -> Iterator[FrameType]:
    frame = sys._getframe(1) if thread == threading.get_ident() else sys._current_frames().get(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back
