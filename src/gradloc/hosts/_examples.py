"""The targets `wanted` and `unwanted`: the mean log-prob of the responses in a file."""

import math
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gradloc._backends.base import Objective
from gradloc._backends.recorded import RecordedPass
from gradloc._batch import MicroBatch
from gradloc._datafiles.prompts import messages
from gradloc._datafiles.rows import QUESTION_COLUMNS, DataError, cell
from gradloc._probe.collectives import Collectives
from gradloc._probe.targets import GivenTarget
from gradloc._settings import Settings
from gradloc._watcher.monitor import Monitor

_RESPONSE_COLUMNS = ("response", "completion", "output", "solution", "answer")
_CHAT_COLUMN = "messages"
_SIGNS = {"wanted": 1.0, "unwanted": -1.0}

Chat = list[dict[str, str]]
Example = tuple[str | Chat, str]
Render = Callable[[str | Chat], list[int]]
"""A prompt's tokens, as the host would give them to the policy."""


@dataclass(frozen=True)
class Rows:
    """Some examples on the CPU. Prompts are padded on the left, and responses on the right."""

    input_ids: Tensor
    attention_mask: Tensor
    weights: Tensor  # (rows, width): what the target's number counts each response token's log-prob with

    @property
    def responses(self) -> Tensor:
        return self.input_ids[:, -self.weights.shape[1] :]

    @property
    def position_ids(self) -> Tensor:
        return (self.attention_mask.cumsum(dim=1) - 1).clamp(min=0)


def read_files(settings: Settings) -> dict[str, list[Example]]:
    """Before training, so that a file that cannot be used costs no run. Raises ValueError."""
    files = {name: file for name in _SIGNS if (file := getattr(settings, f"blame_{name}")) is not None}
    found = {}
    for name, file in files.items():
        try:
            found[name] = _read(os.fspath(file))
        except (DataError, OSError) as error:
            raise ValueError(f"GradLoc cannot use blame_{name}: {error}") from None
    return found


def add_targets(
    monitor: Monitor,
    examples: dict[str, list[Example]],
    tokenizer: Callable[[], Any],
    render: Render,
    objective: Callable[[Rows], Objective],
) -> None:
    """The functions are called only in a step, when the host has all that they need."""
    for name, own in examples.items():
        monitor.add_target(name, GivenTarget(_Turns(own, _SIGNS[name], tokenizer, render, objective)))


def chat_tokens(tokenizer: Any, prompt: str | Chat, **options: Any) -> list[int]:
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options)
    return list(tokenizer.encode(text, add_special_tokens=False))


@dataclass
class _Turns:
    """Each measurement takes the next examples, as many as the step has rows. So it costs about one step's passes."""

    examples: list[Example]
    sign: float
    tokenizer: Callable[[], Any]
    render: Render
    objective: Callable[[Rows], Objective]
    taken: int = 0

    def __call__(self, recorded: Sequence[RecordedPass], ranks: Collectives) -> list[Objective]:
        own = sum(len(each.rows) for each in recorded), max(_tokens_in(each.batch) for each in recorded)
        rows, rooms = zip(*ranks.exchange_by_data_rank(own), strict=True)
        count, topology = min(sum(rows), len(self.examples)), ranks.topology
        self.taken += count
        chosen = [self._encoded(self.examples[n % len(self.examples)]) for n in range(self.taken - count, self.taken)]
        # No pass is larger than one that has fitted. All ranks make equally many, if need be with no weight.
        longest = sum(max(len(each[side]) for each in chosen) for side in (0, 1))
        size, each_rank = max(min(rooms) // longest, 1), math.ceil(count / topology.data_size)
        weight, mine = self.sign * topology.data_size / count, chosen[topology.data_rank :: topology.data_size]
        weighted = [(*each, weight) for each in mine] + [(*chosen[0], 0.0)] * (each_rank - len(mine))
        return [self.objective(self._padded(weighted[start : start + size])) for start in range(0, each_rank, size)]

    def _encoded(self, example: Example) -> tuple[Tensor, Tensor]:
        tokenizer = self.tokenizer()
        response = tokenizer.encode(example[1], add_special_tokens=False)
        if tokenizer.eos_token_id is not None and response[-1:] != [tokenizer.eos_token_id]:
            response = [*response, tokenizer.eos_token_id]
        return torch.tensor(self.render(example[0]), device="cpu"), torch.tensor(response, device="cpu")

    def _padded(self, rows: Sequence[tuple[Tensor, Tensor, float]]) -> Rows:
        def joined(fill: Callable[[Tensor], Tensor], padding: int) -> Tensor:
            left = pad_sequence([fill(row[0]) for row in rows], True, padding, padding_side="left")
            return torch.cat([left, pad_sequence([fill(row[1]) for row in rows], True, padding)], dim=1)

        weights = [torch.full_like(response, weight / len(response), dtype=torch.float) for _, response, weight in rows]
        ids = joined(lambda each: each, self.tokenizer().pad_token_id or 0)
        return Rows(ids, joined(torch.ones_like, 0), pad_sequence(weights, batch_first=True))


def _tokens_in(batch: MicroBatch) -> int:
    return batch.input_ids.numel() if batch.attention_mask is None else int(batch.attention_mask.sum())


def _read(file: str) -> list[Example]:
    from gradloc._datafiles.sources import Opener  # It loads pyarrow.

    if not Path(file).expanduser().is_file():
        raise DataError(f"{file} is not a file. Give an absolute path that every node can read.")
    examples = []
    with tempfile.TemporaryDirectory() as scratch:
        for source in Opener((*QUESTION_COLUMNS, _CHAT_COLUMN), Path(scratch)).open([file], None, None)[0]:
            for place, row in source.rows():
                try:
                    examples.append(_example(row))
                except DataError as error:
                    raise DataError(f"{file}, {place}: {error}") from None
    if not examples:
        raise DataError(f"{file} has no rows. Give it a `prompt` and a `response` for each example.")
    return examples


def _example(row: Any) -> Example:
    if isinstance(row, DataError):
        raise row
    prompt, response = (_first(row, names) for names in (QUESTION_COLUMNS, _RESPONSE_COLUMNS))
    if prompt is None and isinstance(chat := cell(row, _CHAT_COLUMN), list):
        prompt, response = chat[:-1], chat[-1:]
    if isinstance(response, list) and len(response) == 1 and cell(response[0], "role") == "assistant":
        response = cell(response[0], "content")
    if prompt is None or response is None or isinstance(response, list | dict) or not str(response).strip():
        prompts, responses = ", ".join(QUESTION_COLUMNS), ", ".join(_RESPONSE_COLUMNS)
        raise DataError(f"it needs a prompt (in one of {prompts}) and one response as text (in one of {responses})")
    chat = messages(prompt)
    return prompt if isinstance(prompt, str) else chat, str(response)


def _first(row: Any, columns: Sequence[str]) -> Any:
    value = next((value for name in columns if (value := cell(row, name)) is not None), None)
    if isinstance(value, DataError):
        raise value
    return value
