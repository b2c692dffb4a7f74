"""A few of a step's rows as one small vector, which comes to the host with the step's sums and so adds no wait."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import MicroBatch
from gradloc._record import KeptResponse, KeptText
from gradloc._watcher.decoding import Decoder

_ROWS = 4
# Tokens. Of a longer text, the start and the end are kept, since they show its task, its answer and any loop.
_PROMPT, _RESPONSE = 512, 1024
_ABSENT = -1


@dataclass(frozen=True)
class _Layout:
    """What the host knows of one row, and so how to read its part of the vector."""

    row: int
    sample: dict[str, Any] | None
    parts: tuple[str, ...]
    has_reward: bool
    may_be_filler: bool
    prompt: int
    response: int


class Sample:
    """Rows that are evenly spaced over one rank's passes, since hosts sort rows by prompt or by length.

    Args:
        number: differs from step to step, so that the same places are not always taken.
    """

    def __init__(self, passes: Sequence[RecordedPass], number: int, device: torch.device) -> None:
        places = [(each, index) for each in passes for index in range(len(each.rows))]
        stride = max(len(places) // _ROWS, 1)
        # The first piece makes the whole a float64, which holds any token id and any reward.
        pieces, self._layouts = [torch.zeros(1, dtype=torch.float64, device=device)], list[_Layout]()
        for recorded, index in places[number % stride :: stride][:_ROWS]:
            pieces += self._pieces(recorded.batch, index, int(recorded.rows[index]), device)
        self.vector: Tensor | None = torch.cat(pieces)
        self._values = array("d")

    def arrive(self, values: Sequence[float]) -> None:
        """`vector`, as the host has read it."""
        self.vector, self._values = None, array("d", values)

    def responses(self, decoder: Decoder, rank: int) -> list[KeptResponse]:
        values, found = iter(self._values[1:]), []
        for layout in self._layouts:
            filler = layout.may_be_filler and next(values)
            reward = _score(next(values)) if layout.has_reward else None
            parts = {name: _score(next(values)) for name in layout.parts}
            prompt, response = _text(values, layout.prompt, decoder), _text(values, layout.response, decoder)
            if not filler:
                found.append(KeptResponse(rank, layout.row, prompt, response, reward, parts, layout.sample))
        return found

    def _pieces(self, batch: MicroBatch, index: int, row: int, device: torch.device) -> list[Tensor]:
        parts, ids = batch.reward_parts or {}, on_device(batch.input_ids[index], device)
        start = len(ids) - batch.weights.shape[1]
        if batch.attention_mask is not None:
            present = on_device(batch.attention_mask[index], device) != 0
        else:  # the response ends at its last token with a weight
            later = (on_device(batch.weights[index], device) != 0).flip(0).cumsum(0, dtype=torch.int32).flip(0)
            present = torch.cat([torch.ones(start, dtype=torch.bool, device=device), later > 0])
        prompt = _ends(ids[:start], present[:start], _PROMPT)
        response = _ends(ids[start:], present[start:], _RESPONSE)
        self._layouts.append(
            _Layout(
                row=row,
                sample=None if batch.samples is None else dict(batch.samples[index]),
                parts=tuple(parts),
                has_reward=batch.rewards is not None,
                may_be_filler=batch.filler_rows is not None,
                prompt=len(prompt[1]),
                response=len(response[1]),
            )
        )
        numbers = (each for each in (batch.filler_rows, batch.rewards, *parts.values()) if each is not None)
        return [*(on_device(each[index], device).reshape(1) for each in numbers), *prompt, *response]


def _ends(ids: Tensor, present: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """How many tokens are present, and at most `most` of them. The host cannot ask how many without a wait."""
    if len(ids) <= most:
        return present.sum(0, keepdim=True), ids.where(present, _ABSENT)
    counts = present.cumsum(0, dtype=torch.int32)
    total, wanted = counts[-1:], torch.arange(1, most + 1, dtype=torch.int32, device=ids.device)
    wanted[most // 2 :] += (total - most).clamp(min=0)
    places = torch.searchsorted(counts, wanted).clamp(max=len(ids) - 1)
    return total.clone(), ids[places].where(wanted <= total, _ABSENT)


def _text(values: Iterator[float], width: int, decoder: Decoder) -> KeptText:
    length = int(next(values))
    ids = [int(each) for each in islice(values, width) if each != _ABSENT]
    return decoder.kept(KeptText(length, length - len(ids), token_ids=ids))


def _score(value: float) -> float | None:
    return None if math.isnan(value) else value
