"""By default, Megatron does not apply a gradient that is not finite. All faults are planted."""

import math
from importlib import import_module

from support.hosts.scene import TAU, Job
from support.on_megatron.faults import Glitch
from support.on_megatron.scene import QwenScene
from support.sabotage import failing_in_turn


def train(ranks, folder, scenes, **options):
    """In the first step, one rank cannot measure."""
    job = Job(folder, {"grad_norm_threshold": TAU, "bisect_budget_steps": 0}, options={"pp": 2, "ep": 2} | options)

    def on_rank():
        training = import_module("support.on_megatron.training")
        with failing_in_turn(["gradloc._backends.shards.ShardLayout.squares"], (3,)) as measured:
            return measured, training.train(scenes, job)

    measured, results = zip(*ranks(4, on_rank), strict=True)
    assert measured == ([False, True],) * 4
    assert all(each.weights == each.before for each in results)
    return results


def test_it_is_withheld(ranks, tmp_path):
    results = train(ranks, tmp_path, [Glitch(math.nan), Glitch(math.nan)], **{"megatron.dtype": "bfloat16"})
    assert [each["remedy"]["action"] for each in results[0].records] == ["skipped"]


def test_each_overflow_lowers_the_loss_scale_once_and_does_not_end_the_run(ranks, tmp_path):
    scaler = {"use_precision_aware_optimizer": False, "initial_loss_scale": 2**24, "hysteresis": 1}
    options = {"megatron.dtype": "float16", "optim.override_optimizer_config": scaler}
    results = train(ranks, tmp_path, [QwenScene(), QwenScene()], **options)
    assert [(each.records, each.norms, each.loss_scale) for each in results] == [([], [], 2**22)] * 4
