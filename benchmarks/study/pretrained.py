"""A task for the demo's pretrained model: sums that it gets right some of the time."""

import functools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gradloc._tools.demo.cases.tasks import PAD, Task
from gradloc._tools.demo.task import pretrained_model


class Sums(Task):
    name, width, learning_rate, end = "sums", 4, 3e-6, 2

    @functools.cached_property
    def _tokenizer(self):
        return AutoTokenizer.from_pretrained(pretrained_model())

    def model(self):
        return AutoModelForCausalLM.from_pretrained(pretrained_model()).float()

    def prompts(self, count, generator):
        pairs = torch.randint(1, 10, (count, 2), generator=generator).tolist()
        return torch.tensor([self._tokenizer.encode(f"Sum: {first} + {second} =") for first, second in pairs])

    def longest(self, prompts):
        return torch.full((len(prompts),), self.width)

    def reward(self, prompts, responses, off_by=0):
        def right(prompt, response):
            _, first, _, second, _ = self._tokenizer.decode(prompt).split()
            words = self._tokenizer.decode(response[response != PAD]).replace(".", " ").split()
            return words[:1] == [str(int(first) + int(second) + off_by)]

        return torch.tensor([float(right(*row)) for row in zip(prompts, responses, strict=True)])

    def demonstrate(self, prompts, generator):
        raise TypeError("a pretrained model needs no warm start")
