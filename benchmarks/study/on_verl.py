"""One job through verl's actor. In a healthy run, a twin of the actor meets planted spikes at random steps."""

import contextlib
import copy
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from gradloc._tools.demo.cases.skill import evaluate
from gradloc._tools.demo.cases.tasks import TASKS
from gradloc._tools.demo.cases.training import Training

from .arms import ACTOR, REWARD_TWINS, SOUND

KINDS = ("one token's weight", "all advantages", "inside the model")
_TRIAL_RATE = 0.15


def train(job, folder):
    """Returns each step's share of right responses, the planted spikes, and the policy's skill by step."""
    recipe = job.recipe()
    run, rewards, planted, skill = Training(recipe, folder), [], [], {}
    twin = Twin(recipe) if job.arm in SOUND.keys() - REWARD_TWINS and job.task != "sums" else None
    draw, warm = random.Random(job.seed), False
    for data, reward in run.batches():
        due = twin is not None and warm and draw.random() < _TRIAL_RATE
        if due:
            twin.copy(run)
        metrics = run.update(data)
        warm = "gradloc/threshold" in metrics
        if due:
            planted += twin.trials(data, metrics["actor/grad_norm"], draw)
        shares = torch.tensor(reward)
        dist.all_reduce(shares)
        rewards.append(float(shares) / recipe.ranks)
        if job.task != "sums" and recipe.step in job.evaluated_steps():
            skill[recipe.step] = evaluate(TASKS[job.task], run.model)
    return {"rewards": rewards, "planted": planted, "skill": skill}


class _Judged(Exception):
    """Ends the twin's update once its planted step has been judged."""


class Twin:
    """An actor with the run's weights, optimizer and learnt state. What it meets never reaches the run itself."""

    def __init__(self, recipe):
        self._scratch = tempfile.TemporaryDirectory()
        overrides = [f"{ACTOR}.gradloc.on_spike=skip"]
        self._run = Training(replace(recipe, overrides=overrides), Path(self._scratch.name, "dump"))

    def copy(self, run):
        self._state = copy.deepcopy((run.model.state_dict(), run.optimizer.state_dict()))
        self._run.recipe.step = run.recipe.step
        run.actor.gradloc.save(self._scratch.name)

    def trials(self, data, norms, draw):
        """Each kind makes the norm of one random optimizer step ten times what it was."""
        size = self._run.actor.config.ppo_mini_batch_size
        index = draw.randrange(len(norms))
        first = index % (len(data) // size) * size
        rows, batch = slice(first, first + size), data.batch
        tokens = ((batch["advantages"][rows].abs() > 0.1) & (batch["old_log_probs"][rows] < -0.1)).nonzero().tolist()
        if not tokens or not norms[index]:
            return []
        row, position = draw.choice(tokens)

        def weigh(factor):
            def plant(batch):
                batch["rollout_is_weights"][first + row, position] = factor

            return plant

        def scale(batch):
            batch["advantages"][rows] *= 10

        found = {KINDS[1]: self._meet(data, index, scale), KINDS[2]: self._meet(data, index, lambda _: None, 10)}
        own = self._meet(data, index, weigh(1e6))[0] / 1e6
        if own > 1e-4 * norms[index]:  # or else the clip has cut that token off
            found[KINDS[0]] = self._meet(data, index, weigh(10 * norms[index] / own))
        return [{"kind": kind, "size": norm / norms[index], "caught": caught} for kind, (norm, caught) in found.items()]

    def _meet(self, data, index, plant, amplify=1):
        """The planted step's norm, and whether GradLoc withheld it."""
        run, data, seen = self._run, copy.deepcopy(data), []
        run.model.load_state_dict(self._state[0])
        run.optimizer.load_state_dict(copy.deepcopy(self._state[1]))
        hooks = run.actor.gradloc = type(run.actor.gradloc)(run.actor)
        hooks.load(self._scratch.name)
        data.batch["rollout_is_weights"] = torch.ones_like(data.batch["advantages"])
        begin, step, stack = hooks.begin_step, hooks.step, contextlib.ExitStack()

        def amplified(_, __, logits):
            if logits.requires_grad:  # a sweep's do not
                logits.register_hook(lambda grad: grad * amplify)

        def begin_step(*args):
            if len(seen) == index:
                plant(data.batch)
                stack.enter_context(run.model.lm_head.register_forward_hook(amplified))
            begin(*args)

        def judged_step(optimizer_step):
            applied = []
            norm = step(lambda: (applied.append(True), optimizer_step())[1])
            seen.append((float(norm), not applied))
            if len(seen) > index:
                raise _Judged
            return norm

        hooks.begin_step, hooks.step = begin_step, judged_step
        with stack, contextlib.suppress(_Judged):
            run.update(data)
        return seen[index]
