"""A run's set-up. The base class is a sound one; each mistake overrides a little of it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Generator, Tensor, nn

from gradloc._tools.demo.cases.rollout import Rollout, Sampling
from gradloc._tools.demo.cases.tasks import GROUP, TASKS

Batch = dict[str, Tensor]


@dataclass(kw_only=True)
class Recipe:
    """Its methods are called in the order of a global step. GradLoc never sees it."""

    task: str = "roads"
    seed: int = 0
    steps: int = 40
    start: int = 1
    """The first step that has the mistake."""
    ranks: int = 1
    prompts: int = 16
    group: int = GROUP
    mini_batches: int = 2
    epochs: int = 1
    rate: float = 1.0
    """The learning rate, as a multiple of the task's good one."""
    warm_up: int = 1
    """The steps over which the learning rate rises to that."""
    rollout_log_probs: bool = True
    sorted_by_length: bool = False
    validate_every: int | None = None
    overrides: list[str] = field(default_factory=list)
    """Hydra overrides for verl, as a user would add them."""
    step: int = 0

    @property
    def active(self) -> bool:
        return self.step >= self.start

    def config(self) -> list[str]:
        """The overrides of the set-up itself."""
        return []

    def prepare(self, model: nn.Module, actor: Any) -> None:
        """Once, when the actor has been built."""

    def syncs_engine(self) -> bool:
        return True

    def luck(self) -> Generator:
        """For a mistake's own random choices at this step."""
        return Generator().manual_seed(1000 * self.seed + self.step)

    def draw_prompts(self, count: int, generator: Generator) -> Tensor:
        return TASKS[self.task].prompts(count, generator)

    def source(self) -> str | None:
        """The data source of this step's prompts."""
        return None

    def sampling(self, temperature: float, top_p: float) -> Sampling:
        """What the engine makes of the configured values."""
        return Sampling(temperature, top_p)

    def rewards(self, rollout: Rollout) -> Tensor:
        return TASKS[self.task].reward(rollout.prompts, rollout.responses)

    def reward_parts(self, rollout: Rollout) -> dict[str, Tensor]:
        """The fields that the reward function returns beside its score; NaN for None."""
        return {}

    def before_scoring(self, batch: Batch, generator: Generator) -> None:
        """The batch has its advantages, and no old log-probs yet."""

    def before_update(self, batch: Batch) -> None:
        """The batch is complete."""
