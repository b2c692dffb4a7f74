"""On every host: a gradient that is not finite is withheld by default, and a quiet step keeps little."""

import contextlib
import gc
import math
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from support.hosts.scene import TAU, Job, Scene
from support.sabotage import failing_in_turn

from gradloc._watcher.monitor import Monitor

# By the module of support.hosts, its options for float16.
FLOAT16 = {
    "on_patch": {"dtype": "float16"},
    "on_plugin": {"fsdp_config.mixed_precision.param_dtype": "fp16"},
    "on_trl": {"scaler": True},
}
INSTALLED = ["on_plugin", "on_trl"] if find_spec("trl") else ["on_patch"]
NORMS = "gradloc._backends.shards.ShardLayout.squares"


def train(host, scene, folder, steps=1, **options):
    job = Job(folder, {"grad_norm_threshold": TAU, "bisect_budget_steps": 0}, steps, options)
    return import_module(f"support.hosts.{host}").train(scene, job)


@pytest.mark.parametrize("host", INSTALLED)
def test_it_is_withheld_by_default_also_if_one_rank_cannot_measure(ranks, tmp_path, host):
    def on_rank():
        with failing_in_turn([NORMS], (1,)) as measured:
            return measured, train(host, Scene(num_hidden_layers=1).plant_mismatch(10, 5, math.inf), tmp_path, 2)

    for measured, result in ranks(2, on_rank):
        assert (measured, result.applied) == ([False, True], [])
        assert [line["gradloc/skipped"] for line in result.metrics] in ([1, 1], [[1], [1]])
        assert [record["remedy"]["action"] for record in result.records] == ["skipped"]


@pytest.mark.parametrize("host", INSTALLED)
def test_a_loss_scaler_backs_off_once_for_each_overflow(ranks, tmp_path, host):
    def weights(monitor):
        return [each.tolist() for each in monitor._backend.weights() if each is not None]

    def on_rank():
        scene, seen, finish_step = Scene(num_hidden_layers=1).plant_mismatch(10, 5, math.inf), [], Monitor.finish_step

        def noted(monitor, *args, scaler, **options):
            seen.append((monitor, scaler, scaler.get_scale(), weights(monitor)))
            return finish_step(monitor, *args, scaler=scaler, **options)

        with mock.patch.object(Monitor, "finish_step", noted), failing_in_turn([NORMS], (1,)):
            train(host, scene, tmp_path, 2, **FLOAT16[host])
        (monitor, scaler, first, before), (_, _, second, _) = seen
        return second / first, scaler.get_scale() / first, weights(monitor) == before

    assert ranks(2, on_rank) == [(0.5, 0.25, True)] * 2


def matrices():
    """The bytes of each live matrix's storage. GradLoc's float64 tables have a fixed size."""
    found = {}
    for each in (each for each in gc.get_objects() if type(each) is torch.Tensor):
        if each.dim() == 2 and each.dtype != torch.float64:
            with contextlib.suppress(RuntimeError):
                found[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
    return found


@pytest.mark.parametrize("host", INSTALLED)
def test_a_quiet_step_keeps_under_50_bytes_for_each_response_position(ranks, tmp_path, host):
    def on_rank():
        kept, finish_step = [], Monitor.finish_step

        def weighed(monitor, *args, **options):
            """What the end of the step frees was kept by GradLoc alone."""
            positions = sum(each.batch.weights.numel() for each in monitor._recorder.passes)
            gc.collect()
            before, outcome, after = matrices(), finish_step(monitor, *args, **options), matrices()
            kept.append(sum(size for place, size in before.items() if place not in after) / positions)
            return outcome

        with mock.patch.object(Monitor, "finish_step", weighed):
            train(host, Scene(num_hidden_layers=1), tmp_path)
        return kept

    ((kept,),) = ranks(1, on_rank)
    assert 16 < kept < 50
