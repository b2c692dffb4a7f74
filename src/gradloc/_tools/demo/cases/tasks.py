"""Three tasks with verifiable rewards, and for each a tiny model that a supervised warm start has half taught."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

PAD, END = 0, 1
VOCABULARY = 64
GROUP = 8
"""Responses to each prompt."""
FOREIGN = range(48, VOCABULARY)
"""Tokens that no task uses, and that the model has therefore learnt never to say."""
_FIRST = 2


class Task(ABC):
    """Prompts are padded on the left, and responses on the right."""

    name: str
    width: int  # of the longest response
    hidden_size: int
    warm_steps: int
    learning_rate: float
    """A good one, for two updates on each batch."""

    end = END

    def model(self) -> LlamaForCausalLM:
        """A fresh copy of the warm start."""
        return copy.deepcopy(_warm_start(self.name))

    def untrained(self, layers: int = 2) -> LlamaForCausalLM:
        sizes = {"hidden_size": self.hidden_size, "intermediate_size": 2 * self.hidden_size, "vocab_size": VOCABULARY}
        options = {"num_attention_heads": 2, "initializer_range": 0.1, "tie_word_embeddings": False}
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes, **options))

    @abstractmethod
    def prompts(self, count: int, generator: Generator) -> Tensor: ...

    @abstractmethod
    def longest(self, prompts: Tensor) -> Tensor:
        """For each prompt, the length at which its response is cut."""

    @abstractmethod
    def reward(self, prompts: Tensor, responses: Tensor) -> Tensor:
        """1 or 0 for each row."""

    @abstractmethod
    def demonstrate(self, prompts: Tensor, generator: Generator) -> Tensor:
        """A flawed teacher's responses."""


class Roads(Task):
    """A prompt names a length, one of four maps and a place. The response is a walk, and must follow the roads.

    The teacher's maps have false roads, which only the reward can reveal.
    """

    name, width, hidden_size, warm_steps, learning_rate = "roads", 8, 32, 500, 1e-3
    _PLACES, _MAPS, _ROADS, _FALSE_ROADS = 16, 4, 4, 2
    _MAP, _LENGTH = _FIRST + _PLACES, _FIRST + _PLACES + _MAPS
    _ORDER = torch.rand(_MAPS, _PLACES, _PLACES, generator=Generator().manual_seed(0)).argsort(-1)

    def prompts(self, count: int, generator: Generator) -> Tensor:
        def draw(first: int, choices: int) -> Tensor:
            return first + torch.randint(choices, (count,), generator=generator)

        lengths = draw(self._LENGTH + 4, self.width - 3)
        greeting = torch.where(draw(0, 2) > 0, self._LENGTH, PAD)  # so that some prompts are padded
        return torch.stack([greeting, lengths, draw(self._MAP, self._MAPS), draw(_FIRST, self._PLACES)], dim=1)

    def longest(self, prompts: Tensor) -> Tensor:
        return prompts[:, -3] - self._LENGTH

    def reward(self, prompts: Tensor, responses: Tensor) -> Tensor:
        walk = torch.cat([prompts[:, -1:], responses], dim=1) - _FIRST
        places = walk.clamp(0, self._PLACES - 1)
        on_road = self._ORDER[prompts[:, -2:-1] - self._MAP, places[:, :-1], places[:, 1:]] < self._ROADS
        done = torch.arange(responses.shape[1]) >= self.longest(prompts)[:, None]
        return ((on_road & (walk == places)[:, 1:]) | done).all(dim=1).float()

    def demonstrate(self, prompts: Tensor, generator: Generator) -> Tensor:
        false = (self._ORDER >= self._ROADS) & (self._ORDER < self._ROADS + self._FALSE_ROADS)
        teacher = (self._ORDER < self._ROADS) * 0.88 / self._ROADS + false * 0.12 / self._FALSE_ROADS
        walk = [prompts[:, -1:] - _FIRST]
        for _ in range(self.width):
            walk.append(torch.multinomial(teacher[prompts[:, -2] - self._MAP, walk[-1][:, 0]], 1, generator=generator))
        return torch.cat(walk[1:], dim=1) + _FIRST


class Sorting(Task):
    """A prompt is 3 to 6 of 12 symbols. The response must give them in order, and then end. The teacher often slips."""

    name, width, hidden_size, warm_steps, learning_rate = "sorting", 8, 48, 700, 5e-4
    _SYMBOLS, _MOST = 12, 6
    _EQUALS = _FIRST + _SYMBOLS

    def prompts(self, count: int, generator: Generator) -> Tensor:
        symbols = _FIRST + torch.rand(count, self._SYMBOLS, generator=generator).argsort(-1)[:, : self._MOST]
        padding = torch.arange(self._MOST) < torch.randint(self._MOST - 2, (count, 1), generator=generator)
        return torch.cat([symbols.masked_fill(padding, PAD), torch.full((count, 1), self._EQUALS)], dim=1)

    def longest(self, prompts: Tensor) -> Tensor:
        return torch.full((len(prompts),), self.width)

    def reward(self, prompts: Tensor, responses: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(responses, (0, self.width - responses.shape[1]))
        return (padded == self._answers(prompts)).all(dim=1).float()

    def demonstrate(self, prompts: Tensor, generator: Generator) -> Tensor:
        answers = self._answers(prompts)
        slips = (torch.rand(answers.shape, generator=generator) < 0.13) & (answers > END)
        return torch.where(slips, _FIRST + torch.randint(self._SYMBOLS, answers.shape, generator=generator), answers)

    def _answers(self, prompts: Tensor) -> Tensor:
        symbols = prompts[:, -self._MOST - 1 : -1]
        ordered = symbols.masked_fill(symbols == PAD, VOCABULARY).sort(dim=1).values % VOCABULARY
        ordered = torch.nn.functional.pad(ordered, (0, self.width - ordered.shape[1]))
        return ordered.scatter(1, (symbols != PAD).sum(dim=1, keepdim=True), END)


class Change(Task):
    """A prompt names up to two coins that have run out, and an amount. The response must pay just that, and then end.

    Many responses are right, short and long, and each needs a running sum. The teacher often takes a coin blindly.
    """

    name, width, hidden_size, warm_steps, learning_rate = "change", 8, 32, 900, 5e-4
    _COINS, _LEAST, _MOST = 5, 4, 9
    _VALUES = torch.arange(1, _COINS + 1)
    _AMOUNT = _FIRST + _COINS

    def prompts(self, count: int, generator: Generator) -> Tensor:
        # The smallest coin never runs out, so every amount can be paid.
        lacking = _FIRST + 1 + torch.rand(count, self._COINS - 1, generator=generator).argsort(-1)[:, :2]
        padding = torch.arange(2) < torch.randint(3, (count, 1), generator=generator)
        amounts = torch.randint(self._LEAST, self._MOST + 1, (count, 1), generator=generator)
        return torch.cat([lacking.masked_fill(padding, PAD), self._AMOUNT + amounts], dim=1)

    def longest(self, prompts: Tensor) -> Tensor:
        return torch.full((len(prompts),), self.width)

    def reward(self, prompts: Tensor, responses: Tensor) -> Tensor:
        paying = (responses == END).cumsum(dim=1) == 0
        coins = (responses[..., None] == self._VALUES + _FIRST - 1) & self._at_hand(prompts)[:, None]
        exact = (coins * self._VALUES * paying[..., None]).sum(dim=(1, 2)) == prompts[:, -1] - self._AMOUNT
        return (exact & (coins.any(dim=2) == paying).all(dim=1) & ~paying[:, -1]).float()

    def demonstrate(self, prompts: Tensor, generator: Generator) -> Tensor:
        owed, at_hand, tokens = prompts[:, -1:] - self._AMOUNT, self._at_hand(prompts), []
        for _ in range(self.width):
            blind = (torch.rand(owed.shape, generator=generator) < 0.4) | (owed <= 0)
            coin = torch.multinomial(((at_hand & (owed >= self._VALUES)) | blind).float(), 1, generator=generator)
            tokens.append(torch.where(owed > 0, _FIRST + coin, END))
            owed = owed - self._VALUES[coin]
        responses = torch.cat(tokens, dim=1)
        return responses.masked_fill((responses == END).cumsum(dim=1) > 1, PAD)

    def _at_hand(self, prompts: Tensor) -> Tensor:
        return (prompts[:, -3:-1, None] != self._VALUES + _FIRST - 1).all(dim=1)


TASKS: dict[str, Task] = {task.name: task for task in (Roads(), Sorting(), Change())}


def positions(attention_mask: Tensor) -> Tensor:
    return (attention_mask.cumsum(dim=1) - 1).clamp(min=0)


def _ready_mask(_: nn.Module, __: Any, inputs: dict[str, Any]) -> None:
    """transformers takes longer to build a causal mask than this model takes to run, so it is given a finished one."""
    if (attended := inputs.get("attention_mask")) is not None:
        keys = torch.arange(attended.shape[1])
        queries = keys[-inputs["input_ids"].shape[1] :, None]
        inputs["attention_mask"] = (attended[:, None, None].bool() & (keys <= queries)) | (keys == queries)


@functools.cache
def _warm_start(name: str) -> LlamaForCausalLM:
    torch.manual_seed(0)
    model = TASKS[name].untrained()
    model.model.register_forward_pre_hook(_ready_mask, with_kwargs=True)
    teach(model, TASKS[name], steps=TASKS[name].warm_steps, rate=1e-2)
    return model


def teach(
    model: nn.Module, task: Task, *, steps: int, rate: float, edit: Callable[[Tensor, Generator], Tensor] | None = None
) -> None:
    """Supervised training on the teacher's responses, after any `edit`."""
    generator = Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0.0, foreach=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    for _ in range(steps):
        prompts = task.prompts(64, generator)
        responses = task.demonstrate(prompts, generator)
        responses = edit(responses, generator) if edit else responses
        ids = torch.cat([prompts, responses], dim=1)
        mask = (ids != PAD).long()
        logits = model(ids, attention_mask=mask, position_ids=positions(mask), use_cache=False).logits
        predicted = logits[:, prompts.shape[1] - 1 : -1].flatten(0, 1)
        torch.nn.functional.cross_entropy(predicted, responses.flatten(), ignore_index=PAD).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
