"""Train one healthy run of the study through verl's actor, and keep what the trigger could need of each step."""

import random
import tempfile
from pathlib import Path
from unittest import mock

import torch

from gradloc._tools.demo.cases.tasks import TASKS, positions
from gradloc._tools.demo.cases.training import Training
from gradloc._trigger.estimator import Estimator
from gradloc._trigger.judgement import Judgement, Verdict
from gradloc._watcher.handler import StepHandler

_TRIAL_RATE, _FIRST_TRIAL = 0.12, 20
# A step is swept if its norm is this part of its limit, so that a stricter rule can be tried on the trace too.
_NEAR_LIMIT = 1 / 4


def record(job):
    """One dict for each optimizer step. Every step is applied, whatever the trigger says."""
    trace, draw, twin = [], random.Random(job.name), TASKS[job.task].model()
    handle, learn = StepHandler.handle, Estimator.learn

    def keep(handler, judgement):
        [recorded], measured = handler.investigator._recorded, handler.measured
        step = _tokens(recorded) | {"step": handler.step.global_step, "epoch": handler.step.epoch}
        step |= {"norm": measured.norm, "layers": measured.layers, "group_size": handler.host.group_size}
        if measured.norm and len(trace) >= _FIRST_TRIAL and draw.random() < _TRIAL_RATE:
            step |= _one_token(recorded, run.model, twin, draw)
        if "token" in step or measured.norm > _NEAR_LIMIT * judgement.limits.norm:
            step |= _sweep(handler.investigator.examine().evidence)
        trace.append(step)
        return handle(handler, Judgement(Verdict.QUIET, judgement.limits))

    def keep_bounds(estimator, bounds):
        trace[-1]["room"] = tuple(bounds)
        learn(estimator, bounds)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(StepHandler, "handle", keep),
        mock.patch.object(Estimator, "learn", keep_bounds),
    ):
        run = Training(job.recipe(), Path(folder))
        for data, _ in run.batches():
            run.update(data)
    return trace


def _tokens(recorded):
    batch, live = recorded.batch, recorded.batch.weights > 0
    values = {
        "w": batch.weights,
        "A": batch.advantages,
        "c": recorded.per_token_cotangents()[0].abs(),
        "q": -recorded.log_probs.double().clamp(max=0).expm1(),
    }
    tokens = {name: each[live].float().numpy() for name, each in values.items()}
    return tokens | {
        "row": live.nonzero()[:, 0].numpy(),
        "groups": list(batch.groups),
        "rewards": batch.rewards.tolist(),
    }


def _one_token(recorded, model, twin, draw):
    """For each parameter, the products of a random token's gradient g and the step's G: g.g, g.G and G.G."""
    batch, cotangents = recorded.batch, recorded.per_token_cotangents()[0]
    tokens = ((batch.advantages.abs() > 0.1) & (batch.old_log_probs < -0.1) & (cotangents != 0)).nonzero().tolist()
    if not tokens:
        return {}
    (row, position), width = draw.choice(tokens), batch.weights.shape[1]
    ids, mask = batch.input_ids[row : row + 1], batch.attention_mask[row : row + 1]
    twin.load_state_dict(model.state_dict())
    with torch.enable_grad():
        logits = twin(input_ids=ids, attention_mask=mask, position_ids=positions(mask), use_cache=False).logits
        log_prob = logits[0, position - width - 1].log_softmax(-1)[ids[0, position - width]]
        own = torch.autograd.grad(log_prob * cotangents[row, position], list(twin.parameters()))
    parts = {
        name: tuple(float((a * b).sum()) for a, b in ((g, g), (g, whole.grad), (whole.grad, whole.grad)))
        for g, (name, whole) in zip(own, model.named_parameters(), strict=True)
    }
    return {"token": {"index": int((batch.weights > 0).flatten()[: row * width + position].sum()), "parts": parts}}


def _sweep(evidence):
    if (profile := evidence.profile) is None:
        return {}
    shares = {"tokens": profile.tokens, "kinds": profile.facets.get("token", [])}
    found = {name: [each.share for each in listed] for name, listed in shares.items()}
    return {"sweep": found | {"total": profile.total, "faulty": evidence.faulty_input}}
