"""Extra model passes, collectives, reads of the gradient and host waits, counted on the real actor."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import faults
from support.actor import Run, Setup
from support.case import Case
from support.trial import trial
from torch.overrides import TorchFunctionMode

from gradloc._backends.shards import ShardLayout
from gradloc._measure.reduction import Reduction
from gradloc._watcher.measurement import StepReducer

MICRO_BATCHES = 8


def three_culprits(case):
    tokens = tuple((row, case.unsure_position(row)) for row in (0, 3, 13))
    for token in tokens:
        case.batch["advantages"][token] = 1500.0
    return faults.Expected("tokens", tokens=tokens)


@pytest.mark.parametrize(
    ("fault", "probes", "sweeps", "replays"),
    [
        (faults.token_mismatch, 1, 0, 0),
        (faults.ratio_explosion, 1, 0, 0),
        (faults.kl_term, 1, 0, 0),
        (faults.culprit_beside_certain_token, 1, 0, 0),
        (three_culprits, 3, 0, 0),
        (faults.several_culprits, 4, 0, 0),
        (partial(faults.sequence_mismatch, nats=5), 1, 0, 0),
        (partial(faults.advantage_outlier, factor=100), 1, 0, 0),
        (faults.everything_grows, 0, 1, 0),
        (faults.everything_grows_alike, 0, 1, 0),
        (faults.dead_embedding_in_prompt, 2, 0, 0),
        (faults.shallow_amplifier, 3, 0, 0),
        (faults.hidden_token, 2, 0, 0),
        (faults.steep_tokens, 5 + 2, 1, 0),
        (faults.small_behind_large, 2, 0, 1),
        (faults.glitch, 0, 1, 1),
    ],
    ids=lambda value: getattr(getattr(value, "func", value), "__name__", ""),
)
def test_passes_in_bfloat16(ranks, fault, probes, sweeps, replays):
    setup = Setup(seed=2, micro=1, dtype="bfloat16")
    result = ranks(2, lambda: trial(setup, fault, against_stock=False))[0]
    assert (result.found.verdict, set(result.found.tokens)) == (result.expected.verdict, set(result.expected.tokens))
    assert result.record["probes"] <= probes
    # Nothing predicts the steep tokens' slope, so their one sweep has to try a second, shorter step. A glitch leaves
    # the forward pass flat, as a fault of the backward pass does, so its sweep tries a longer one.
    tries = 2 if fault in (faults.steep_tokens, faults.glitch) else 1
    assert result.record["sweeps"] <= sweeps and result.record["sweep_passes"] <= 2 * MICRO_BATCHES * sweeps * tries
    assert result.record["replay_passes"] <= MICRO_BATCHES * replays


def test_bisection_takes_one_probe_for_each_split(ranks):
    result = ranks(2, lambda: trial(Setup(), faults.token_mismatch, {"search": "bisect"}, against_stock=False))[0]
    # The micro-batches, two ranks, two rows, 48 tokens, and the culprit itself.
    assert result.extra_passes <= 4 + 1 + 1 + math.ceil(math.log2(48)) + 1
    assert [*dict.fromkeys(step["level"] for step in result.record["path"])] == [
        "micro-batch",
        "rank",
        "sequence",
        "token",
    ]


class HostWaits(TorchFunctionMode):
    """Counts the calls that make the host wait for a device."""

    NAMES = {"item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy", "nonzero", "unique", "masked_select"}
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        masked = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        self.count += name in self.NAMES or masked
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("settings", "added"),
    [
        ({}, 0),
        ({"grad_norm_threshold": 1e9, "spike_detection": False}, 0),
        ({"grad_norm_threshold": "auto", "layer_clip": True}, 1),
        ({"layer_clip": True}, 1),
    ],
    ids=["off", "forced off", "on", "LayerClip alone"],
)
def test_what_a_quiet_step_adds(ranks, settings, added):
    def count(**options):
        case = Case(Setup(mini=4))
        del case.batch["rollout_log_probs"]  # the guard on their metrics waits too, switched on or off
        run, group = Run(case, **options), dist.group.WORLD
        run.update()
        before, run.passes = group._get_sequence_number_for_group(), 0
        with (
            HostWaits() as waits,
            mock.patch.object(ShardLayout, "squares", autospec=True, side_effect=ShardLayout.squares) as reads,
        ):
            run.update()
        return run.passes, group._get_sequence_number_for_group() - before, waits.count, reads.call_count

    ours, stock = ranks(2, lambda: (count(**settings), count(stock=True)))[0]
    steps = 2
    assert [mine - theirs for mine, theirs in zip(ours, stock, strict=True)] == [0, *[added * steps] * 3]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_sums_are_launched_within_each_backward_pass_and_come_out_the_same(ranks, dtype):
    def train():
        run = Run(Case(Setup(mini=4, dtype=dtype)), grad_norm_threshold="auto")
        within_backward, add = [], Reduction.add

        def noted(*args):
            within_backward.append(torch._C._current_graph_task_id() >= 0)
            return add(*args)

        run.update()  # the first step shows that there is a loss scaler
        with mock.patch.object(Reduction, "add", noted):
            metrics = run.update()
        return set(within_backward), {name: value for name, value in metrics.items() if name.startswith("gradloc/")}

    def train_late():
        with mock.patch.object(StepReducer, "add"):
            return train()

    (early, metrics), (late, expected) = ranks(2, lambda: (train(), train_late()))[0]
    assert (early, late) == ({True}, {False})
    assert metrics == pytest.approx(expected, rel=1e-3) and len(metrics) > 20
