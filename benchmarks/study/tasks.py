"""The study's own tasks. Those in `UNSEEN` are kept for the report, and have shaped nothing in GradLoc."""

import torch

from gradloc._tools.demo.cases.tasks import END, PAD, Task

_FIRST = END + 1


class _Written(Task):
    """A task whose rows are easier to write one by one."""

    def longest(self, prompts):
        return torch.full((len(prompts),), self.width)

    def demonstrate(self, prompts, generator):
        draws = torch.rand(len(prompts), self.width, 2, generator=generator).tolist()
        rows = [[*self._teach(*each), END][: self.width] for each in zip(prompts.tolist(), draws, strict=True)]
        return torch.tensor([row + [PAD] * (self.width - len(row)) for row in rows])

    def first_slip(self, prompts):
        """The teacher's responses if it errs at its first chance, and then never again."""
        draws = [(0, 0), *[(1, 1)] * self.width]
        rows = [[*self._teach(prompt, draws), END][: self.width] for prompt in prompts.tolist()]
        return torch.tensor([row + [PAD] * (self.width - len(row)) for row in rows])

    def reward(self, prompts, responses):
        rows = zip(prompts.tolist(), responses.tolist(), strict=True)
        return torch.tensor([float(END in row and self._right(prompt, row[: row.index(END)])) for prompt, row in rows])


class Addition(_Written):
    """A prompt is two numbers in base 4, a token for each column from the lowest. The response is their sum, likewise.

    The teacher often gets a carry wrong.
    """

    name, width, hidden_size, warm_steps, learning_rate = "addition", 6, 48, 900, 5e-4
    _BASE, _COLUMNS = 4, 4
    _EQUALS = _FIRST + _BASE

    def prompts(self, count, generator):
        columns = self._EQUALS + 1 + torch.randint(self._BASE**2, (count, self._COLUMNS), generator=generator)
        padding = torch.arange(self._COLUMNS) < torch.randint(2, (count, 1), generator=generator)
        return torch.cat([columns.masked_fill(padding, PAD), torch.full((count, 1), self._EQUALS)], dim=1)

    def _teach(self, prompt, draws):
        columns, carry, written = [each - self._EQUALS - 1 for each in prompt[:-1] if each != PAD], 0, []
        for column, (slip, _) in zip(columns, draws, strict=False):
            carry, digit = divmod(sum(divmod(column, self._BASE)) + carry, self._BASE)
            carry ^= slip < 0.15
            written.append(_FIRST + digit)
        return written + [_FIRST + 1] * carry

    def _right(self, prompt, response):
        return response == self._teach(prompt, [(1, 1)] * self.width)


class Brackets(_Written):
    """A prompt names a depth and a number of pairs. The response must be that many pairs of brackets, of three kinds,
    properly nested and no deeper. Many responses are right. The teacher often writes a bracket blindly.
    """

    name, width, hidden_size, warm_steps, learning_rate = "brackets", 12, 48, 900, 5e-4
    _KINDS = 3
    _CLOSING, _DEPTH, _PAIRS = _FIRST + _KINDS, _FIRST + 2 * _KINDS, _FIRST + 4 * _KINDS

    def prompts(self, count, generator):
        depths = self._DEPTH + torch.randint(1, 4, (count, 1), generator=generator)
        return torch.cat([depths, self._PAIRS + torch.randint(2, 6, (count, 1), generator=generator)], dim=1)

    def _allowed(self, prompt, written):
        opened, count = [], 0
        for token in written:
            count += token < self._CLOSING
            opened = [*opened, token] if token < self._CLOSING else opened[:-1]
        may_open = count < prompt[1] - self._PAIRS and len(opened) < prompt[0] - self._DEPTH
        return [*range(_FIRST, self._CLOSING)] * may_open + [each + self._KINDS for each in opened[-1:]]

    def _teach(self, prompt, draws):
        written = []
        for slip, choice in draws:
            if not (allowed := self._allowed(prompt, written)):
                break
            choices = range(_FIRST, self._DEPTH) if slip < 0.12 else allowed
            written.append(choices[int(choice * len(choices))])
        return written

    def _right(self, prompt, response):
        nested = all(token in self._allowed(prompt, response[:place]) for place, token in enumerate(response))
        return nested and not self._allowed(prompt, response)


class Expanding(_Written):
    """A prompt is two or three pairs of a symbol and a count. The response must repeat each symbol so often, in turn.

    The teacher often miscounts by one.
    """

    name, width, hidden_size, warm_steps, learning_rate = "expanding", 12, 48, 900, 5e-4
    _SYMBOLS, _MOST = 6, 3
    _COUNT = _FIRST + _SYMBOLS  # it stands for none, and ends the prompt

    def prompts(self, count, generator):
        symbols = _FIRST + torch.rand(count, self._SYMBOLS, generator=generator).argsort(-1)[:, :3]
        counts = self._COUNT + 1 + torch.randint(self._MOST, (count, 3), generator=generator)
        padding = torch.arange(6) < 2 * torch.randint(2, (count, 1), generator=generator)
        pairs = torch.stack([symbols, counts], dim=2).flatten(1).masked_fill(padding, PAD)
        return torch.cat([pairs, torch.full((count, 1), self._COUNT)], dim=1)

    def _teach(self, prompt, draws):
        given, written = [each for each in prompt[:-1] if each != PAD], []
        for symbol, count, (slip, side) in zip(given[::2], given[1::2], draws, strict=False):
            written += [symbol] * (count - self._COUNT + (slip < 0.2) * (1 if side < 0.5 else -1))
        return written

    def _right(self, prompt, response):
        return response == self._teach(prompt, [(1, 1)] * self.width)


class Missing(_Written):
    """A prompt is 2 to 6 of 9 symbols. The response must name each of the others once, in any order.

    The teacher often names a symbol blindly.
    """

    name, width, hidden_size, warm_steps, learning_rate = "missing", 9, 48, 900, 5e-4
    _SYMBOLS, _MOST = range(_FIRST, _FIRST + 9), 6

    def prompts(self, count, generator):
        symbols = _FIRST + torch.rand(count, len(self._SYMBOLS), generator=generator).argsort(-1)[:, : self._MOST]
        padding = torch.arange(self._MOST) < torch.randint(self._MOST - 1, (count, 1), generator=generator)
        return torch.cat([symbols.masked_fill(padding, PAD), torch.full((count, 1), self._SYMBOLS.stop)], dim=1)

    def _teach(self, prompt, draws):
        written = []
        for slip, choice in draws:
            if not (left := [each for each in self._SYMBOLS if each not in prompt + written]):
                break
            choices = self._SYMBOLS if slip < 0.15 else left
            written.append(choices[int(choice * len(choices))])
        return written

    def _right(self, prompt, response):
        return sorted(response) == [each for each in self._SYMBOLS if each not in prompt]


OWN = {task.name: task for task in (Addition(), Brackets(), Expanding(), Missing())}
UNSEEN = ("expanding", "missing")
