"""What a quiet step and a search cost in time and memory. These run on every rank."""

import copy
import pickle
from dataclasses import replace
from functools import partial
from unittest import mock

import torch.distributed as dist
from support import faults
from support.actor import Setup

from gradloc._backends.parking import local

from .meters import peak_memory, return_freed_memory
from .stage import PRETRAINED, Stage, healthy_case

_ROUNDS = 3
_USUAL = Setup(rows=16, micro=4, width=96)


def quiet_steps(strategy, folder):
    """Stock verl and GradLoc take turns on one model, and swap places in each round."""
    case = healthy_case(PRETRAINED, folder)
    case.setup = replace(case.setup, strategy=strategy)
    stage = Stage(case)
    actors = {"stock": stage.cast().actor, "gradloc": stage.cast("guided", grad_norm_threshold="auto").actor}
    stage.update()  # a model's first step is slow
    steps = {name: [] for name in actors}
    for index in range(_ROUNDS):
        for name in sorted(actors, reverse=index % 2):
            stage.actor = actors[name]
            steps[name].append(stage.timed()[1])
    tokens = case.batch["attention_mask"].view(-1, case.setup.micro * (case.setup.prompt + case.setup.width)).sum(dim=1)
    return {**steps, "tokens": int(tokens.min())}


def _planted(healthy, **strength):
    case = copy.deepcopy(healthy)
    faults.token_mismatch(case, **strength)
    return case


def _sized(times):
    healthy = healthy_case(replace(_USUAL, rows=times * _USUAL.rows), None)
    return healthy, _planted(healthy, nats=8.0)


def at_batch_size(times):
    """GradLoc's own time on the tiny model, and the most that a rank receives in one exchange."""
    healthy, spiking = _sized(times)
    stage = Stage(healthy)
    tau, received, gather = stage.threshold(), [], dist.all_gather_object

    def weighing(replies, *args, **options):
        gather(replies, *args, **options)
        received.append(len(pickle.dumps(replies)))

    with mock.patch.object(dist, "all_gather_object", weighing):
        stage.cast("guided", spiking, grad_norm_threshold=tau).update()
    steps = [stage.cast("guided", spiking, grad_norm_threshold=tau).timed() for _ in range(_ROUNDS)]
    return {
        "tokens": int(healthy.batch["response_mask"].sum()),
        "steps": [times for _, times in steps],
        "received": max(received),
    }


def _peaks(healthy, spiking):
    """Bytes beyond the weights and the optimizer's state, on the rank that needs most."""
    stage = Stage(healthy)
    tau = stage.threshold()
    return_freed_memory()
    turns = {"stock": partial(stage.cast, None, spiking), "quiet": partial(stage.cast, "guided", spiking)}
    turns["search"] = partial(stage.cast, "guided", spiking, grad_norm_threshold=tau)
    turns["sweep"] = partial(stage.cast, "guided", healthy, profile_every=1)
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, {name: peak_memory(cast().update) for name, cast in turns.items()})
    peaks = {name: max(each[name] for each in by_rank) for name in turns if by_rank[0][name] is not None}
    return peaks | {"shard": sum(local(each).nbytes for each in stage.model.parameters())}


def peak_of_pretrained_model(folder):
    healthy = healthy_case(PRETRAINED, folder)
    return {"pretrained": _peaks(healthy, _planted(healthy))}


def peak_of_tiny_model():
    _peaks(*_sized(1))  # the first search loads code, which is not its memory
    return {f"tiny, batch x{times}": _peaks(*_sized(times)) for times in (1, 10)}
