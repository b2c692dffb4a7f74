"""GradLoc's rewards against TRL's own advantages and logs."""

import json
import math
import random

import pytest
import torch
from support.hosts.scene import ROWS, Scene

STEPS, GROUP = 4, 4
BY_FUNCTION = {"multi_objective_aggregation": "normalize_then_sum"}


def scorer(name, seed, scale=1.0, missing=lambda row: False):
    """A reward function whose scores depend on the step and the row alone, whichever process has that row."""

    def score(prompts, trainer_state, **_):
        rows = [int(prompt) * GROUP + place % GROUP for place, prompt in enumerate(prompts)]
        draws = [random.Random(f"{seed} {trainer_state.global_step} {row}").random() for row in rows]
        return [None if missing(row) else scale * draw for row, draw in zip(rows, draws, strict=True)]

    score.__name__ = name
    return score


def some(row):
    return row % 5 == 0


def others(row):
    return row % 3 == 0


# The number of processes, the reward functions, and arguments of GRPOConfig.
CASES = {
    "None in some rows": (1, [scorer("a", 1, -0.01, some)], {}),
    "None in all functions of a row": (2, [scorer("a", 1, 1, some), scorer("b", 2, 1, others)], {}),
    "one name twice": (2, [scorer("a", 1), scorer("a", 2)], {"reward_weights": [1, -3], "scale_rewards": "batch"}),
    "not scaled": (1, [scorer("a", 1, 1, some), scorer("a", 2, 0)], {"scale_rewards": "none"}),
    "each function normalized": (
        2,
        [scorer("a", 1, 100, some), scorer("b", 2, 1, others), scorer("b", 3, 0.01, some), scorer("c", 4, 0, some)],
        BY_FUNCTION | {"reward_weights": [0.1, 1, -2, 1]},
    ),
}


def train(folder, functions, options, subclass=lambda base: base):
    """For each step: TRL's logs, and the group, GradLoc's reward and TRL's advantage of each row of this process."""
    from support.hosts.on_trl import GRPOTrainer, attach, build

    from gradloc.hosts import _trl_batch

    seen = [[] for _ in range(STEPS)]

    class Observed(subclass(GRPOTrainer)):
        def compute_loss(self, model, inputs, **options):
            identities, advantages = inputs[_trl_batch._IDENTITIES], inputs["advantages"].tolist()
            seen[self.state.global_step] += [
                (a.group, a.reward, b) for a, b in zip(identities, advantages, strict=True)
            ]
            return super().compute_loss(model, inputs, **options)

    sizes = {
        "per_device_train_batch_size": ROWS // torch.distributed.get_world_size(),
        "gradient_accumulation_steps": 1,
    }
    sizes |= {"num_generations": GROUP, "max_steps": STEPS}
    trainer = build(Scene(), folder, trainer_class=Observed, rewards=functions, **sizes, **options)
    attach(trainer)
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line], seen


def advantages_from(rewards, options):
    """What TRL's documentation says that it makes of combined rewards, given one group in each row."""
    if options.items() >= BY_FUNCTION.items():
        return (rewards - rewards.nanmean()) / (deviation(rewards) + 1e-4)
    divisors = {
        "group": torch.stack([deviation(group) for group in rewards])[:, None] + 1e-4,
        "batch": deviation(rewards) + 1e-4,
        "none": 1,
    }
    return (rewards - rewards.nanmean(dim=1, keepdim=True)) / divisors[options.get("scale_rewards", "group")]


def deviation(values):
    return values[~values.isnan()].std()


@pytest.mark.parametrize("case", CASES)
def test_the_rewards_are_those_behind_trls_advantages(ranks, tmp_path, case):
    size, functions, options = CASES[case]
    results = ranks(size, train, tmp_path, functions, options)
    for step, logs in enumerate(results[0][0]):
        rows = [row for _, seen in results for row in seen[step]]
        assert all(advantage == 0 and math.isnan(reward) for group, reward, advantage in rows if group is None)
        groups = [[row[1:] for row in rows if row[0] == group] for group in {row[0] for row in rows} - {None}]
        filled = [group + [(math.nan, math.nan)] * (GROUP - len(group)) for group in groups]
        rewards, advantages = torch.tensor(filled).unbind(dim=2)
        assert advantages.nan_to_num().count_nonzero() > ROWS / 2
        torch.testing.assert_close(advantages_from(rewards, options), advantages, atol=1e-4, rtol=1e-3, equal_nan=True)

        assert logs["gradloc/health/reward"] == logs["reward"]
        assert logs["gradloc/health/reward_std"] == pytest.approx(logs["reward_std"], rel=0.05)  # n, or n - 1
        if not options.items() >= BY_FUNCTION.items():
            assert float(rewards.nanmean()) == pytest.approx(logs["reward"], rel=1e-4)
        assert 0.8 < logs["gradloc/pipeline/advantage_agreement"] < 1 + 1e-6
        names, weights = [each.__name__ for each in functions], options.get("reward_weights", [1] * len(functions))
        for name in set(names):  # TRL logs one unweighted mean for all functions of a name
            own = [(place, weights[place - 1]) for place, each in enumerate(names, 1) if each == name]
            keys = [(f"{name} {place}" if len(own) > 1 else name, weight) for place, weight in own]
            means = [logs[f"gradloc/reward_part/{key}"] / weight for key, weight in keys]
            assert sum(means) / len(means) == pytest.approx(logs[f"rewards/{name}/mean"], rel=1e-4)
    assert "advantage_mismatch" not in (tmp_path / "bisect_dump/health.jsonl").read_text()


def test_a_batch_without_any_score_has_no_reward(ranks, tmp_path):
    ranks(1, train, tmp_path, [scorer("a", 1, missing=lambda row: True)], {})
    for line in (tmp_path / "bisect_dump/health.jsonl").read_text().splitlines():
        metrics = json.loads(line)["metrics"]
        assert [metrics[f"gradloc/{name}"] for name in ("health/reward", "pipeline/advantage_agreement")] == [None] * 2


def test_rewards_are_unknown_where_a_subclass_mixes_several_generations(ranks, tmp_path):
    def keeping_the_first(base):
        class Retrying(base):
            def _generate_and_score_completions(self, examples):
                first = super()._generate_and_score_completions(examples)
                super()._generate_and_score_completions(examples[::-1])
                return first

        return Retrying

    ((logs, seen),) = ranks(1, train, tmp_path, [scorer("a", 1)], {}, keeping_the_first)
    assert all(group is not None and math.isnan(reward) for group, reward, _ in seen[0])
    assert "gradloc/pipeline/advantage_agreement" not in logs[0]


def test_advantages_that_do_not_follow_the_rewards_are_still_reported(ranks, tmp_path):
    def negated(base):
        class Negated(base):
            def _generate_and_score_completions(self, examples):
                batch = super()._generate_and_score_completions(examples)
                return batch | {"advantages": -batch["advantages"]}

        return Negated

    _, functions, options = CASES["each function normalized"]
    ranks(1, train, tmp_path, functions, options, negated)
    assert "advantage_mismatch" in (tmp_path / "bisect_dump/health.jsonl").read_text()
