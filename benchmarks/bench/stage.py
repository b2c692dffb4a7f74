"""One sharded model whose weights never move, on which stock verl and GradLoc take turns. It runs on every rank."""

import contextlib
import io
from dataclasses import replace

import torch
import torch.distributed as dist
from support.actor import Run, Setup, actor_config, device, quiet_actor, stock_actor_class
from support.case import Case
from support.oracle import detach_all_but
from support.trial import HEADROOM
from transformers import AutoTokenizer
from verl.workers.actor import dp_actor

from gradloc._tools.demo.task import MODEL

from .meters import Stopwatch

PRETRAINED = Setup(rows=4, micro=2, prompt=24, width=144, dtype="bfloat16", pretrained=MODEL)
_TOPICS = ["why the sky is blue", "how to add fractions", "how a bicycle works", "what a prime number is"]
_NEVER = 1e30


class ChatCase(Case):
    """Responses that the pretrained model samples for real questions."""

    def _sample_responses(self):
        setup, mask = self.setup, self.batch["attention_mask"]
        tokenizer = AutoTokenizer.from_pretrained(setup.pretrained, padding_side="left")
        # Without the chat template's end-of-turn token, which faults use as their mark.
        prompts = [
            f"<|im_start|>user\nPlease explain {_TOPICS[row // 2 % len(_TOPICS)]}, in detail and step by step.\n"
            "<|im_start|>assistant\n"
            for row in range(len(mask))
        ]
        inputs = tokenizer(prompts, padding="max_length", max_length=setup.prompt, truncation=True, return_tensors="pt")
        with torch.random.fork_rng():
            torch.manual_seed(setup.seed)
            length = {"max_new_tokens": setup.width, "min_new_tokens": setup.width}
            model = self.model().to(device(), torch.bfloat16)
            sampled = model.generate(**inputs.to(device()), do_sample=True, top_k=0, **length)
        mask[:, : setup.prompt] = inputs["attention_mask"]
        self.batch["input_ids"] = sampled.cpu() * mask


def healthy_case(setup, folder):
    """Sampling is slow, so the pretrained model's cases are kept in `folder`."""
    if not setup.pretrained:
        return Case(setup)
    path = folder / f"responses-{setup.seed}-{setup.rows}x{setup.prompt}+{setup.width}.pt"
    found = [path.exists()]
    dist.broadcast_object_list(found)
    case = Case(replace(setup, pretrained=None)) if found[0] else ChatCase(setup)
    if found[0]:
        case.setup, case.batch = setup, torch.load(path)
    elif dist.get_rank() == 0:
        torch.save(case.batch, path)
    return case


class Stage(Run):
    def __init__(self, case):
        super().__init__(case, stock=True)
        self.optimizer.param_groups[0]["lr"] = 0.0
        self._turns = 0

    def cast(self, search=None, case=None, **settings):
        """Put a fresh actor on the model: stock verl's, or one with GradLoc and this search."""
        self.case, self._turns = case or self.case, self._turns + 1
        self.folder = self.folder.with_name(f"dump-{self._turns}")
        if search:
            settings = {"grad_norm_threshold": _NEVER, "search": search, "bisect_dump_dir": str(self.folder)} | settings
        actor_class = dp_actor.DataParallelPPOActor if search else stock_actor_class()
        config = actor_config(self.case.setup, **settings)
        self.actor = quiet_actor(actor_class, config, self.model, self.optimizer)
        return self

    def update(self, case=None):
        with contextlib.redirect_stdout(io.StringIO()):  # verl prints a line for each gradient that is not finite
            return super().update(case)

    def threshold(self):
        """A tau with the tests' head room over this case's gradient."""
        metrics = self.cast("guided").update()
        return HEADROOM * _NEVER * metrics["gradloc/grad_norm"] / metrics["gradloc/norm_threshold"]

    def timed(self):
        """One step's metrics, and its seconds by account as the mean over the ranks."""
        stopwatch = Stopwatch()
        dist.barrier()
        with stopwatch.running():
            metrics = self.update()
        by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, (stopwatch.wall, stopwatch.cpu))
        wall, cpu = (
            {name: sum(each[name] for each in clocks) / len(clocks) for name in clocks[0]}
            for clocks in zip(*by_rank, strict=True)
        )
        return metrics, {"seconds": sum(wall.values()), "wall": wall, "cpu": cpu}

    def norm_of(self, kept):
        """The oracle: stock verl's gradient norm with every other token's outputs detached."""
        detach_all_but(self.cast().actor, self.case, kept)
        return self.update()["actor/grad_norm"][0]
