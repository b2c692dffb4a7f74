"""From the rewards to the loss: how much of a batch carries a gradient, and what has taken the rest."""

from functools import partial

import pytest
import torch
from support.curves import alarms, around, diagnosed, ramp, together
from support.update_loop import ROWS, TOKENS, Loop, Policy

import gradloc


class Described(Loop):
    """`change` edits the fields of each micro-batch in place."""

    def describe(self, ids):
        fields = super().describe(ids)
        with torch.no_grad():
            self.change(self, fields)
        return fields


def rows(count):
    return (torch.arange(ROWS) < count)[:, None]


def cut_off(loop, fields, *, masked=False, signal=1):
    """All rows but one reach the length limit."""
    fields["attention_mask"][1:] = 1
    fields["weights"] = fields["weights"] * (rows(1) if masked else 1)
    fields["advantages"] = fields["advantages"] * rows(signal)


def weighted(size, loop, fields):
    fields["importance_weights"] = size * torch.randn(ROWS, 1).exp().expand(-1, TOKENS)


def reference(loop, fields, *, noise=0.04):
    fields["ref_log_probs"] = loop.reference(fields["input_ids"]) + noise * torch.randn(ROWS, TOKENS)


def other_reference(loop, fields):
    loop.reference.head.weight.normal_(std=0.1)
    reference(loop, fields)


def own_reference(loop, fields):
    fields["ref_log_probs"] = loop.model(fields["input_ids"])


def masked(count, loop, fields):
    fields["weights"] = fields["weights"] * rows(ROWS - count)


def with_loss(loss):
    return partial(Loop, loss=lambda batch, log_probs: (batch.weights * loss(batch.advantages, log_probs)).sum())


def changed(change):
    return partial(Described, change=change)


CASES = {
    "cut off": (changed(cut_off), "length_limit"),
    "cut off and masked": (changed(partial(cut_off, masked=True, signal=ROWS)), "length_limit"),
    "cut off, with a signal all the same": (changed(partial(cut_off, signal=ROWS)), None),
    "masked": (changed(partial(masked, 7)), "masked_responses"),
    "half masked": (changed(partial(masked, 4)), None),
    "vanished weights": (changed(partial(weighted, 1e-4)), "vanished_importance_weights"),
    "uneven weights": (changed(partial(weighted, 0.6)), None),
    "another reference": (changed(other_reference), "reference_mismatch"),
    "a reference that is the policy": (changed(own_reference), "reference_mismatch"),
    "a rounded reference": (changed(reference), None),
    "the wrong sign": (with_loss(lambda advantages, log_probs: advantages * log_probs), "loss_mismatch"),
    "old log-probs not detached": (with_loss(lambda a, log_probs: -a * (log_probs - log_probs).exp()), "loss_mismatch"),
    "another row's advantage": (with_loss(lambda a, log_probs: -a.roll(1, 0) * log_probs), "loss_mismatch"),
    "right answers alone": (with_loss(lambda a, log_probs: -a.clamp(min=0) * log_probs), None),
}


@pytest.mark.parametrize("name", CASES)
def test_a_mistake_is_named_within_three_steps_and_its_twin_is_not(tmp_path, name):
    make, cause = CASES[name]
    assert (make(tmp_path).first_alarm(3 if cause else 8) or (0, None))[1] == cause


def test_a_reference_may_differ_after_a_resume(tmp_path):
    loop = Described(tmp_path, change=other_reference)
    loop.step = 40
    assert loop.first_alarm(4) is None and loop.metrics[0]["gradloc/loss/reference_gap"] > 0.3


@pytest.mark.parametrize("width", [TOKENS, 9001])
def test_the_shares_equal_those_of_all_tokens(tmp_path, width):
    torch.manual_seed(0)
    model, shape = Policy(8), (16, width)
    watcher = gradloc.Watcher(model, gradloc.Settings(grad_norm_threshold=1e9, bisect_dump_dir=tmp_path))
    ids, kept = torch.randint(40, (16, width + 1)), torch.rand(shape) < 0.8
    weights = (torch.arange(width) < torch.randint(1, width + 1, (16, 1))) * (torch.arange(16) >= 4)[:, None] / width
    advantages, importance = torch.randint(-1, 2, (16, 1)).float().expand(shape), 2 * torch.rand(shape)
    batch = gradloc.MicroBatch(
        input_ids=ids,
        weights=weights,
        advantages=advantages,
        importance_weights=importance,
        filler_rows=torch.arange(16) == 0,
    )
    (-weights * advantages * importance * kept * watcher.record(partial(model, ids), batch)).sum().backward()
    watcher.finish_step(1)
    found, active, left = watcher.finish_batch(), advantages != 0, importance.clamp(max=1)
    parts = {
        "no_advantage": ~active,
        "weighted_away": active * (1 - left),
        "no_gradient": active * left * ~kept,
        "carrying": active * left * kept,
    }
    expected = {name: 0.8 * float(each[weights > 0].float().mean()) for name, each in parts.items()} | {"masked": 0.2}
    shares = {name: found[f"gradloc/loss/{name}_share"] for name in expected}
    assert shares == pytest.approx(expected, abs=1e-6 if width == TOKENS else 0.02)


def test_in_a_trainers_log_the_limit_is_blamed_only_where_nothing_is_learnt():
    cut = [{"truncated_share": 0.95, "equal_reward_share": 0.9}] * 60
    assert diagnosed(together(cut, around([0.01] * 60, 0.005))).conclusion.cause == "length_limit"
    assert alarms(diagnosed(together(cut, around(ramp(0.01, 0.4, 60), 0.005)))) == []


def test_responses_that_run_on_only_after_an_update_are_not_the_limits_fault():
    cut = [{"truncated_share": share, "equal_reward_share": 0.9} for share in [0.0] + [0.95] * 59]
    assert diagnosed(together(cut, around([0.01] * 60, 0.005))).conclusion.cause != "length_limit"


def test_a_trainers_log_shows_vanished_weights():
    assert diagnosed([{"importance_weight": 1e-4, "reward": 0.3}] * 3).conclusion.cause == "vanished_importance_weights"
