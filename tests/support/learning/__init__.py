"""Runs in which a tiny model learns, or fails to, on each host, with checkpoints that the host writes and reads."""

from dataclasses import dataclass, field

from gradloc._tools.demo.cases.tasks import TASKS

TASK, PROMPTS, SAVE_EVERY = TASKS["roads"], 16, 4


@dataclass
class Learnt:
    """By global step: the share of right responses, and the learning rate as the optimizer had it and as logged."""

    rewards: dict = field(default_factory=dict)
    rates: dict = field(default_factory=dict)
    logged_rates: dict = field(default_factory=dict)
    stop_message: str | None = None
