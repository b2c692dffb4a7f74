"""A loop whose responses, rewards and sources are a test's own, with a tokenizer. It learns next to nothing."""

import json
from functools import partial

import torch
from torch import nn

import gradloc
from gradloc._cli import main

WORDS = ["<pad>", "ask", "right", "wrong", "again", "\x1b[2J[bold]<b>\n  x=1"]
PAD, ASK, RIGHT, WRONG, AGAIN, HOSTILE = range(len(WORDS))
ROWS = 16


class Tokenizer:
    def decode(self, ids):
        return " ".join(WORDS[each] for each in ids)


class Writer:
    def __init__(self, folder, tokenizer=Tokenizer(), **settings):  # noqa: B008
        torch.manual_seed(0)
        self.model, self.folder, self.step = nn.Embedding(len(WORDS), len(WORDS)), folder, 0
        nn.init.zeros_(self.model.weight)
        self.optimizer, self.passes = torch.optim.SGD(self.model.parameters(), lr=1e-3), 0
        settings = gradloc.Settings(**{"grad_norm_threshold": 1e6, "bisect_dump_dir": folder} | settings)
        self.watcher = gradloc.Watcher(self.model, settings, tokenizer=tokenizer)

    def run(self, steps, *, right=0.75, wrong=(WRONG,), width=8, gap=None, masked=True):
        """A share of the responses is `right`, and the others are the tokens `wrong`."""
        for _ in range(steps):
            self.step += 1
            rewards = (torch.randperm(ROWS) < right * ROWS).float()
            ids = torch.zeros(ROWS, 3 + width, dtype=torch.long)
            ids[:, 1:3] = ASK
            for row, reward in enumerate(rewards):
                response = [RIGHT, RIGHT] if reward else wrong
                ids[row, 3 : 3 + len(response)] = torch.tensor(response)
            weights = (ids[:, 3:] != PAD) / (ids[:, 3:] != PAD).sum()
            advantages = (rewards - rewards.mean())[:, None].expand_as(weights)
            with torch.no_grad():
                old = self._log_probs(ids)
            self.passes -= 1
            batch = gradloc.MicroBatch(
                input_ids=ids,
                weights=weights,
                attention_mask=ids != PAD if masked else None,
                advantages=advantages,
                rollout_log_probs=None if gap is None else old + gap * torch.randn_like(old),
                rewards=rewards,
                reward_parts={"correct": rewards},
                samples=[{"index": row} for row in range(ROWS)],
            )
            log_probs = self.watcher.record(partial(self._log_probs, ids), batch)
            (-weights * advantages * log_probs).sum().backward()
            self.watcher.finish_step(self.step)
            self.optimizer.step()
            self.watcher.finish_batch()
            self.model.zero_grad()
        return self

    def _log_probs(self, ids):
        self.passes += 1
        return self.model(ids[:, 2:-1]).log_softmax(-1).gather(2, ids[:, 3:, None])[..., 0]

    def save(self, checkpoint):
        torch.save(self.model.state_dict(), checkpoint / "model.pt")
        self.watcher.save(checkpoint)

    def resumed(self, checkpoint, step, **settings):
        """Another process, which loads a checkpoint of that step."""
        later = Writer(self.folder, **settings)
        later.model.load_state_dict(torch.load(checkpoint / "model.pt"))
        later.watcher.load(checkpoint)
        later.step = step
        return later

    def lines(self):
        return [json.loads(line) for line in (self.folder / "health.jsonl").read_text().splitlines()]

    def kept(self):
        files = [json.loads(path.read_text()) for path in sorted(self.folder.glob("responses_*.json"))]
        return {each["global_step"]: each for each in files}

    def explained(self, capsys):
        capsys.readouterr()
        assert main(["explain", str(self.folder), "--json"]) == 0
        return json.loads(capsys.readouterr().out)
