"""On either version of verl, GradLoc reads the rewards that the advantages came from, and no filler row's."""

from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from support.hosts.reward_fields import EXPECTED, found_in, with_fields
from support.hosts.scene import ROWS, TAU, Job, Scene

NEWER = find_spec("trl") is not None


class Rewarded(Scene):
    """Each of `columns` has a reward for each row, which goes to its first token."""

    def __init__(self, **columns):
        super().__init__(num_hidden_layers=1)
        self._columns = columns

    def padded(self, rows):
        batch = super().padded(rows)
        first = torch.arange(batch["responses"].shape[1]) == 0
        return batch | {name: values[rows, None] * first for name, values in self._columns.items()}


def train(scene, folder):
    module = import_module(f"support.hosts.{'on_plugin' if NEWER else 'on_patch'}")
    (metrics,) = module.train(scene, Job(folder, {"grad_norm_threshold": TAU})).metrics
    return {name.removeprefix("gradloc/"): value for name, value in metrics.items() if name.startswith("gradloc/")}


def test_a_kl_penalty_in_the_reward_is_read_with_it(ranks, tmp_path):
    """The planted penalty reverses the order of the scores in every group."""
    rewards = Scene().advantages + 2
    scene = Rewarded(token_level_scores=9 - rewards, rm_scores=9 - rewards, token_level_rewards=rewards)
    (metrics,) = ranks(1, train, scene, tmp_path)
    assert metrics["health/reward"] == pytest.approx(float(rewards.mean()))
    assert metrics["pipeline/advantage_agreement"] == pytest.approx(1)


@pytest.mark.parametrize("as_columns", [True, False] if NEWER else [True])
def test_a_reward_functions_fields_and_the_validation_score_are_followed(ranks, tmp_path, as_columns):
    def with_them():
        module = import_module(f"support.hosts.{'on_plugin' if NEWER else 'on_patch'}")
        job = Job(tmp_path, {"grad_norm_threshold": TAU}, options={"legacy": as_columns} if NEWER else {})
        with with_fields(as_columns=as_columns):
            return module.train(Scene(num_hidden_layers=1), job).metrics[0]

    for metrics in ranks(2, with_them):
        assert found_in(metrics) == pytest.approx(EXPECTED)


def test_fields_that_verl_does_not_name_are_told_from_the_data_and_stay_when_they_go_missing():
    from gradloc.hosts._verl_rewards import RewardFields

    fields = RewardFields()
    others = {"level": np.array([1, 2], dtype=object), "__num_turns__": np.array([2, 2]), "pred": np.array(["a", "b"])}
    for values in ([1.0, 0.5], [None, None]):
        parts = fields.parts(fields.in_columns(others | {"style": np.array(values)}, None), 2)
        assert parts.keys() == {"style"}
        assert parts["style"].nan_to_num(-1).tolist() == [-1 if each is None else each for each in values]


def filled(batch, size):
    """verl's own filler rows, added to a batch. A list stands in for its queue, which needs Ray."""
    from verl.trainer.ppo import padding_utils
    from verl.utils import tensordict_utils

    columns = {name: column.unbind() for name, column in batch.items() if isinstance(column, torch.Tensor)}
    columns |= {name: tensordict_utils.get(batch, name) for name in ("uid", "extra_info")}
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    keys = padding_utils.KVBatchMeta(keys=list(map(str, range(ROWS))), tags=[{}] * ROWS, partition_id="train")
    with mock.patch.object(padding_utils, "tq") as queue:
        queue.kv_batch_get.return_value = rows
        padding_utils.upsample_batch_to_divisible_size(keys, size, eos_token_id=1)
    fillers = queue.kv_batch_put.call_args.kwargs["fields"]
    whole = {}
    for name, values in columns.items():
        added = list(tensordict_utils.get(fillers, name))
        if name in ("old_log_probs", "advantages", "rollout_is_weights"):  # the trainer computes these afterwards
            added = [torch.zeros(1)] * len(added)
        jagged = isinstance(values[0], torch.Tensor)
        whole[name] = (
            torch.nested.as_nested_tensor([*values, *added], layout=torch.jagged) if jagged else values + added
        )
    options = {name: tensordict_utils.get(batch, name) for name in batch.keys() - columns.keys()}
    return tensordict_utils.get_tensordict(whole, options | {"mini_batch_size": size})


@pytest.mark.skipif(not NEWER, reason="verl 0.7.0 adds no rows")
def test_filler_rows_are_neither_responses_nor_rewards(ranks, tmp_path):
    scene = Rewarded(rm_scores=Scene().advantages + 2)

    def with_fillers():
        host = import_module("support.hosts.on_plugin")
        batch_of = host.batch_of
        with mock.patch.object(host, "batch_of", lambda *args, **options: filled(batch_of(*args, **options), ROWS + 4)):
            return train(scene, tmp_path / "filled")

    (found,) = ranks(1, with_fillers)
    (expected,) = ranks(1, train, scene, tmp_path / "plain")
    assert {"health/reward", "health/response_length", "health/zero_variance_share"} < expected.keys()
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-9)
