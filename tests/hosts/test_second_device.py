"""TRL and verl 0.9.1 on a simulated accelerator, against the CPU's answers. tests/core has this for verl 0.7.0."""

from importlib import import_module
from importlib.util import find_spec

import pytest
from support.device_ranks import assert_same_answers, second_device_ranks
from support.hosts.scene import TAU, Job, Scene, culprits

pytestmark = pytest.mark.skipif(find_spec("trl") is None, reason="they are in the other environment")
# To find unused parameters, DDP takes pinned memory from C++, which that device cannot give.
HOSTS = {"on_trl": {"ddp_find_unused_parameters": False}, "on_plugin": {"strategy": "fsdp2"}}
SMALL = {"num_hidden_layers": 1}


@pytest.fixture(scope="module")
def ranks():
    yield from second_device_ranks(["support.hosts.on_plugin", "support.hosts.on_trl"])


def on_device(host, scene, job):
    return import_module("support.hosts.on_second_device").train(host, scene, job)


def answers(result):
    metrics = [{name: each for name, each in line.items() if "gradloc/" in name} for line in result.metrics]
    return {"metrics": metrics, "records": result.records, "applied": result.applied}


@pytest.mark.parametrize("host", HOSTS)
def test_a_planted_token_is_dropped_as_on_the_cpu(ranks, tmp_path, host):
    scene, settings = Scene(**SMALL).plant_mismatch(10, 5), {"grad_norm_threshold": TAU, "on_spike": "drop"}

    def train():
        there, here = (Job(tmp_path / name, settings, options=HOSTS[host]) for name in ("device", "cpu"))
        return on_device(host, scene, there)[0], import_module(f"support.hosts.{host}").train(scene, here)

    ((found, expected),) = ranks(1, train)
    assert_same_answers(answers(found), answers(expected))
    (record,) = found.records
    assert (culprits([found], record), record["remedy"]["action"]) == (scene.tokens, "dropped")


@pytest.mark.parametrize("host", HOSTS)
def test_quiet_steps_of_eight_micro_batches_wait_once_each(ranks, tmp_path, host):
    def added():
        watched, plain = (
            on_device(host, Scene(**SMALL), Job(tmp_path / name, settings, 2, HOSTS[host]))
            for name, settings in (("on", {"grad_norm_threshold": TAU}), ("off", None))
        )
        return watched[1].waits - plain[1].waits, watched[0].state == plain[0].state

    # TRL's norm is a tensor, which is read until it has once agreed with GradLoc's. Its rewards are read once a batch.
    of_trl = {"norm_check.py:take": 1, "_trl_rewards.py:of": 2} if host == "on_trl" else {}
    assert ranks(1, added) == [({"collectives.py:add_up": 2} | of_trl, True)]


def test_trl_trains_with_tensor_float(ranks, tmp_path):
    """`GRPOConfig(tf32=True)` asks for a GPU, and then makes this call."""

    def train():
        with import_module("support.second_device").restoring_precision():
            import_module("transformers.utils.import_utils").enable_tf32(True)
            options = HOSTS["on_trl"] | {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}
            job = Job(tmp_path, {"grad_norm_threshold": TAU}, options=options)
            return on_device("on_trl", Scene(**SMALL), job)[0]

    (result,) = ranks(1, train)
    assert result.metrics[0]["gradloc/pipeline/precision_bits"] == 16
    assert not [line for line in result.messages if "Training goes on" in line]
