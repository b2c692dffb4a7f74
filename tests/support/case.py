"""A seeded batch and model, the same on every rank, for faults to be planted in."""

import contextlib
import random
from dataclasses import replace

import numpy as np
import torch
from verl import DataProto

from support.actor import device, plain_model

MARK = 2
"""A token that no batch holds until a fault puts it there."""


class Case:
    """Rows are numbered over all data-parallel ranks."""

    def __init__(self, setup):
        self.setup = setup
        self.random = random.Random(setup.seed)
        self.alterations = []  # functions that change a fresh model
        self.while_training = lambda run: contextlib.nullcontext()
        generator = torch.Generator().manual_seed(setup.seed)
        count, prompt, width = setup.rows * setup.data_size, setup.prompt, setup.width
        columns = torch.arange(prompt + width)
        first = torch.randint(0, prompt // 2, (count, 1), generator=generator)
        last = prompt + torch.randint(3 * width // 4, width + 1, (count, 1), generator=generator)
        attention = ((columns >= first) & (columns < last)).long()
        mask = attention[:, prompt:].clone()
        if setup.multi_turn:
            mask[:, width // 4 : width // 2] = 0
        sizes = 0.5 + torch.rand(count, 1, generator=generator)
        signs = torch.tensor([1, -1] * count)[:count, None]
        self.batch = {
            "input_ids": torch.randint(MARK + 1, 258, attention.shape, generator=generator) * attention,
            "attention_mask": attention,
            "response_mask": mask,
            "advantages": sizes * signs * mask,
            "rollout_is_weights": torch.ones(count, width),
        }
        self._noise = 0.01 * torch.randn(count, width, generator=generator)
        if setup.pretrained:
            self._sample_responses()
        self.rescore()

    def _sample_responses(self):
        """Real token gradients need text that the model itself finds likely."""
        ids, attention, prompt = self.batch["input_ids"], self.batch["attention_mask"], self.setup.prompt
        with torch.random.fork_rng():
            torch.manual_seed(self.setup.seed)
            length = {"max_new_tokens": self.setup.width, "min_new_tokens": self.setup.width}
            starts = (ids[:, :prompt] + 500).to(device())
            inputs = {"input_ids": starts, "attention_mask": attention[:, :prompt].to(device())}
            sampled = self.model().to(device()).generate(**inputs, do_sample=True, top_k=0, **length)
        self.batch["input_ids"] = sampled.cpu() * attention

    def configure(self, **config):
        self.setup = replace(self.setup, config=self.setup.config | config)

    def model(self):
        model = plain_model(self.setup)
        for alter in self.alterations:
            alter(model)
        return model

    def rescore(self):
        """Derive the log-probs again, after the text or the model has changed."""
        batch, prompt = self.batch, self.setup.prompt
        batch["position_ids"] = (batch["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
        batch["responses"] = batch["input_ids"][:, prompt:]
        model, scores = self.model().to(device()).eval(), []
        for rows in torch.arange(len(batch["input_ids"])).split(8):
            inputs = {name: batch[name][rows].to(device()) for name in ("input_ids", "attention_mask", "position_ids")}
            with torch.no_grad():
                logits = model(**inputs, use_cache=False).logits[:, prompt - 1 : -1]
            scores.append(logits.log_softmax(dim=-1).gather(-1, inputs["input_ids"][:, prompt:, None])[..., 0].cpu())
        batch["old_log_probs"] = torch.cat(scores)
        batch["ref_log_prob"] = batch["old_log_probs"] - self._noise
        batch["rollout_log_probs"] = batch["old_log_probs"] + self._noise

    def any_row(self):
        return self.random.randrange(len(self.batch["input_ids"]))

    def unsure_position(self, row):
        unsure = (self.batch["old_log_probs"][row].exp() < 0.5) & self.batch["response_mask"][row].bool()
        return self.random.choice(unsure.nonzero().flatten().tolist())

    def length(self, row):
        return int(self.batch["attention_mask"][row, self.setup.prompt :].sum())

    def global_row(self, entry):
        return entry["rank"] * self.setup.rows + entry["row"]

    def own_data(self):
        rows = range(self.setup.data_rank * self.setup.rows, (self.setup.data_rank + 1) * self.setup.rows)
        return DataProto.from_dict(
            tensors={name: tensor[rows.start : rows.stop].clone() for name, tensor in self.batch.items()},
            non_tensors={
                "uid": np.array([f"prompt-{row // 4}" for row in rows], dtype=object),
                "extra_info": np.array([{"index": 1000 + row} for row in rows], dtype=object),
            },
            meta_info={"temperature": 1.0},
        )
