"""`grad_norm_threshold=auto` on a real GRPO run without faults: that of the study, with a new seed."""

import sys
from pathlib import Path

ROOT = str(Path(__file__).parents[2])


def train_without_faults():
    sys.path.append(ROOT)
    try:
        from benchmarks.study import arms, grpo, measures
    finally:
        sys.path.remove(ROOT)
    run = grpo.train(arms.FAULT_FREE, seed=max(arms.SEEDS) + 1)
    return run["rewards"], measures.auto_check(run)


def test_auto_is_quiet_and_would_catch_any_tenfold_spike(ranks):
    ((rewards, check),) = ranks(1, train_without_faults)
    assert sum(rewards[:10]) / 10 < 0.5 and sum(rewards[-10:]) / 10 > 0.8, "the run should learn"
    assert check["steps"] >= 200
    assert check["steps"] - check["after_warm_up"] == 16
    assert check["false_alarms"] <= 1
    assert check["tenfold_missed"] == 0
