"""Where the positions of a micro-batch lie in one rank's hidden states."""

from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from gradloc._batch import MicroBatch


class Places:
    """Converts between the layout of `input_ids` and that of hidden states, (sequence, batch). It never waits.

    A host moves each row's tokens to the left, and may pack the rows into one, with filler between them. Context
    parallelism gives each peer two parts of every row, and sequence parallelism a slice of the whole.
    """

    def __init__(self, batch: MicroBatch, hidden: Tensor, packing: Any, *, sequence_parallel: bool) -> None:
        mask = torch.ones_like(batch.input_ids) if batch.attention_mask is None else batch.attention_mask
        seen, (length, width) = mask.bool(), hidden.shape[:2]
        along = seen.cumsum(dim=1) - 1
        peers = parallel_state.get_context_parallel_world_size()
        if packing is None:
            slices = parallel_state.get_tensor_model_parallel_world_size() if sequence_parallel else 1
            starts, room = torch.zeros_like(along[:, :1]), torch.full_like(along[:, :1], length * slices * peers)
            column = torch.arange(len(seen), device=seen.device)[:, None]
        else:
            edges = packing.cu_seqlens_q if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded
            starts, room = edges[: len(seen), None], edges.diff()[: len(seen), None]
            column = torch.zeros_like(starts)
        if peers > 1:  # of twice as many parts as peers, the first peer has the outer two, and so on inwards
            size = (room // (2 * peers)).clamp(min=1)
            part = along // size
            seen = seen & (torch.minimum(part, 2 * peers - 1 - part) == parallel_state.get_context_parallel_rank())
            along = along % size + (part >= peers) * size
        tensor_rank = parallel_state.get_tensor_model_parallel_rank()
        along = starts // peers + along - (tensor_rank * length if sequence_parallel else 0)
        seen = seen & (along >= 0) & (along < length)
        # Without sequence parallelism, tensor-parallel peers see the same positions, and the first speaks for them.
        self._own = seen & (sequence_parallel or tensor_rank == 0)
        self._index = (along * width + column) * seen
        inputs = torch.arange(seen.numel(), device=seen.device)
        slots = inputs.new_full((length * width + 1,), -1)  # what this rank has not seen goes to the spare slot 0
        self.sources = slots.scatter_(0, (self._index + seen).flatten(), inputs)[1:].view(length, width)
        """For each position of the hidden states, its flat index in `input_ids`, or -1 for filler."""

    def by_input(self, values: Tensor) -> Tensor:
        """From (sequence, batch) to the layout of `input_ids`, with zeros where another peer speaks."""
        return values.flatten()[self._index].masked_fill(~self._own, 0)

    def as_fed(self, marked: Tensor) -> Tensor:
        """A mask in the layout of `input_ids`, as one of (sequence, batch)."""
        return marked.flatten()[self.sources] & (self.sources >= 0)
