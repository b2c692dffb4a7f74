"""An extra pass that fails on one rank is unwound on all, and leaves no trace. The faults are planted."""

import random
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.hosts.scene import TAU, Job
from support.on_megatron.scene import QwenScene

OPTIONS = {
    "tp": 2,
    "megatron.override_ddp_config": {"overlap_grad_reduce": True, "overlap_param_gather": True},
    "optim.override_optimizer_config.overlap_param_gather": True,
}


def train(ranks, folder, settings):
    """Three spikes. On rank 3 the first probe fails in its forward half, and the second at the end of the other."""
    scenes, job = [QwenScene(dense=True).plant_mismatch(10, 5)] * 3, Job(folder, settings, options=OPTIONS)

    def on_rank():
        training = import_module("support.on_megatron.training")
        rerun = import_module("gradloc._backends.megatron.passes").Rerun
        forward, probes, counter = rerun.forward, [], torch.zeros(())

        def fail(*_):
            raise torch.OutOfMemoryError("planted failure")

        def sabotaged(self, chunk, hidden, *args):
            probes.append(random.random())
            counter.add_(1)
            if dist.get_rank() == 3 and len(probes) == 1:
                fail()
            if dist.get_rank() == 3 and len(probes) == 2:
                hidden.register_hook(fail)
            forward(self, chunk, hidden, *args)

        random.seed(0)
        with mock.patch.object(rerun, "forward", sabotaged):
            result = training.train(scenes, job)
        return (result.state, int(counter), random.random()), result.records

    return ranks(4, on_rank, timeout=150)


@pytest.mark.slow
def test_training_goes_on_unchanged(ranks, tmp_path):
    ours, stock = train(ranks, tmp_path / "on", {"grad_norm_threshold": TAU}), train(ranks, tmp_path / "off", None)
    assert [each[0] for each in ours] == [each[0] for each in stock]
    assert [each["reason"] for each in ours[0][1]] == ["error", "error", None]
