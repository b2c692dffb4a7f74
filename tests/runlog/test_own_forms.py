"""The same numbers, as people's own loops print and save them."""

import json
import pprint

import pytest
from support.logs import read, series

from gradloc._runlog.errors import NoLog, Unusable
from gradloc._runlog.metrics import Columns

REWARDS = {step: step / 8 for step in range(1, 7)}
ROWS = [{"step": step, "reward": reward} for step, reward in REWARDS.items()]
CRASH = "Traceback (most recent call last):\n[rank0]: torch.OutOfMemoryError: CUDA out of memory\n"


def printed(form):
    return "".join(form.format(step=step, reward=reward) + "\n" for step, reward in REWARDS.items())


def dicts(copies=1, rewards=REWARDS):
    return "".join(f"{ {'loss': 0.0, 'reward': reward, 'epoch': 0.0} }\n" * copies for reward in rewards.values())


@pytest.mark.parametrize(
    "text",
    [
        printed("step {step:4d} | reward {reward} | took 3 s"),
        printed("INFO step={step} reward={reward}±0.10 t=3.2s"),
        printed("[{step}/6] reward={reward}"),
        printed("[2/8] reward=9\nStep {step}: reward={reward}"),
        printed("Step {step}\n-----\n  Reward: {reward} (std 0.1)\nA response\nreward: 9"),
        printed("(Runner pid=7) Step {step}\n(Runner pid=7) critic:\n(Worker pid=8) asleep\n(Runner pid=7)   score:\n"
                "(Runner pid=7)     max: .nan\n(Runner pid=7)     mean: {reward}"),
        printed("INFO - Step {step}: {{'loss': 0.0, 'reward': {reward}, 'epoch': 0.0}}"),
        "".join(pprint.pformat(row, width=5) + "\n" for row in ROWS),
        "  step   reward\n  ----   ------\n" + printed("{step:6d}{reward:9.3f}"),
        "step,reward\n1,0.125\n2,0.25\nstep,reward,kl\n3,0.375,0\n4,0.5,0\n5,0.625,0\n6,0.75,0\n",
        dicts(copies=2),
        dicts(copies=8),
        "".join(json.dumps(row, indent=2) for row in ROWS),
        json.dumps({step: {"reward": reward} for step, reward in REWARDS.items()}),
        json.dumps({"reward": list(REWARDS.items()), "eval_reward": [[5, 0.1]]}),
        json.dumps({"reward": [[1.7e9, *each] for each in REWARDS.items()]}),
        json.dumps({"reward": [{"step": step, "value": reward} for step, reward in REWARDS.items()]}),
        json.dumps({"reward": {"steps": list(REWARDS), "values": list(REWARDS.values())}}),
    ],
    ids=lambda text: text[:24],
)  # fmt: skip
def test_each_form_gives_the_same_numbers(tmp_path, text):
    assert series(read(tmp_path, text)) == REWARDS


def test_the_equal_lines_of_a_dead_run_all_count(tmp_path):
    dead = dict(enumerate([0.5, 0.25, 0.0, 0.0, 0.0, 0.0], 1))
    assert series(read(tmp_path, dicts(rewards=dead))) == dead


@pytest.mark.parametrize("steps", [dicts(), printed("step:{step} - critic/score/mean:{reward}")])
def test_an_error_is_quoted_if_no_step_follows_it(tmp_path, steps):
    assert "CUDA out of memory" in read(tmp_path, steps + CRASH).notes[-1]
    assert "CUDA" not in str(read(tmp_path, CRASH + steps).notes)


def test_a_run_that_died_before_its_first_step_gets_its_error(tmp_path):
    with pytest.raises(Unusable, match="CUDA out of memory"):
        read(tmp_path, CRASH)


@pytest.mark.parametrize("column", ["mean_token_accuracy", "rewards/chosen"])
def test_sft_and_dpo_are_not_judged_as_rl(tmp_path, column):
    state = {"log_history": [{"step": step, "loss": 1 / step, column: 0.5} for step in REWARDS]}
    with pytest.raises(NoLog, match="SFT or DPO"):
        read(tmp_path, json.dumps(state))


@pytest.mark.parametrize(
    "metric, columns",
    [
        ("reward", ["rollout/mean_reward", "train_reward_mean", "meanReward", "metrics/reward", "returns_mean"]),
        ("reward_std", ["train/std_reward", "batch_reward_std"]),
        ("entropy", ["train_entropy", "loss/entropy", "policy/entropy_avg", "Avg Token Entropy"]),
        ("length", ["Avg Length", "gen/length_mean", "avg_response_tokens", "len", "train_response_length"]),
        ("kl", ["train_kl", "meanKL", "actor/kl_div"]),
        ("grad_norm", ["gnorm", "train_grad_norm"]),
        ("validation", ["valid_acc", "eval/mean_accuracy", "val/avg_score"]),
        (None, ["num_tokens", "tokens", "episode_length", "prompt_length/mean", "format_reward", "policy_kl"]),
        (None, ["mean_token_accuracy", "critic/returns/mean", "entropy_coef", "kl_coef", "length_reward"]),
    ],
)
def test_words_that_change_nothing_may_stand_around_a_name(metric, columns):
    assert {column: Columns().metric_of(column) for column in columns} == dict.fromkeys(columns, metric)
