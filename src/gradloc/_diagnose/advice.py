"""Advice: the first of a cause's options that is not in force yet, in the host's own settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from gradloc._diagnose.measures import Measure, Obstacle, not_yet
from gradloc._diagnose.rate import LearningRate
from gradloc._diagnose.rotation import Rotation
from gradloc._record import Advice, Setup
from gradloc._settings import Settings

_PATHS = ("bisect_dump_dir", "blame_wanted", "blame_unwanted")
_IN_ANY_VERSION = ("no_entropy_bonus",)  # measures that depend on no other setting


@dataclass(frozen=True)
class Option:
    """Something to do.

    Attributes:
        change: a field of `Settings`, or one of a host's `NUMBERS` or `MEASURES`.
        only_if_on: a measure that has to be in force for the text to be true.
    """

    text: str
    change: str | None = None
    value: Any = None
    only_if_on: str | None = None


class Host:
    """The training framework, as records and advice see it. This base class stands for a loop of the user's own."""

    KIND: ClassVar[str] = ""
    """Its name in a `Setup`."""
    SYNTAX: ClassVar[str] = "python"
    NUMBERS: ClassVar[Mapping[str, str]] = {}
    """The key of each number that GradLoc reads or advice may change, such as `learning_rate`."""
    MEASURES: ClassVar[Mapping[str, Measure]] = {}
    """How it brings each measure about, such as `truncate_token_weights`. For others, the text has to do."""
    NEW_RATE_AFTER_RESUME: ClassVar[str] = "set the new one after you have loaded the optimizer and its scheduler"
    """How to keep a checkpoint from bringing its learning rate back, where the overrides do not see to that."""
    HOW_TO_LOG: ClassVar[Mapping[str, str]] = {
        "reward": "in a loop of your own, give each MicroBatch its rewards",
        "validation": "in a loop of your own, give finish_batch a metric named validation",
        "gap": "in a loop of your own, give each MicroBatch its rollout_log_probs",
    }
    """What makes the log have a metric that it often lacks."""
    HOW_TO_WATCH: ClassVar[str] = "use gradloc.Watcher in the training loop"

    def __init__(self, name: str, settings: Settings, tokenizer: Any = None) -> None:
        self.name, self.settings, self.tokenizer = name, settings, tokenizer
        self.config: dict[str, Any] = {}
        """The values in force, by key, as far as they are known."""
        self.rate = LearningRate()
        self.watched = True
        """Whether GradLoc is in the run, so that its own settings are of use."""
        self.from_its_log = False
        """Whether `config` is only what the trainer's own log shows, of a version that may have other keys."""

    def setup(self) -> Setup:
        """What the health log keeps, so that a reader can give the same advice."""
        settings = {name: value for name, value in vars(self.settings).items() if name not in _PATHS}
        configured, in_force = self.rate.peaks
        return Setup(
            host=self.KIND, settings=settings, config=dict(self.config), configured_rates=configured, rates=in_force
        )

    @property
    def group_size(self) -> int:
        """The responses to each prompt; 0 if that is not known."""
        return size if isinstance(size := self.number("group_size"), int) else 0

    @property
    def expected_lag(self) -> int:
        """By how many steps a response may be older than the weights that train on it."""
        return self.settings.expected_lag if self.settings.expected_lag is not None else self._own_lag() + self._reuse()

    @property
    def engine_lag(self) -> int:
        """The part of that which shows in the gap. Reusing a batch adds none: its old log-probs are just as old."""
        return max(self.expected_lag - self._reuse(), 0)

    def _own_lag(self) -> int:
        """The batches by which the trainer, as it is configured, lets its engine fall behind."""
        return 0

    def _reuse(self) -> int:
        """The further steps that train on one batch of rollouts."""
        return 0

    def rotation(self) -> Rotation | None:
        """None if it keeps all of its checkpoints, or if that is not known."""
        return None

    def checkpoint_around(self, folder: str) -> str:
        """The checkpoint to resume from, given the folder in which GradLoc saved its state."""
        return folder

    def number(self, name: str) -> Any:
        """Its value in force; None if that is not known."""
        return self.config.get(self.NUMBERS.get(name, ""))

    def overrides(self, change: str, value: Any = None) -> list[str] | Obstacle | None:
        """What to paste. It is empty if the host has no such setting, and None if the change is in force already."""
        if hasattr(self.settings, change):
            current = getattr(self.settings, change)
            remedied = change == "on_spike" and current != "report"  # every remedy keeps a spike from the weights
            return None if current == value or remedied else [self.spell(self.own_key(change), value)]
        if change == "learning_rate" and self.rate.over_configured != 1:  # the configured one is not in force
            return [self.spell(self.NUMBERS[change], value)]
        if change in self.MEASURES:
            if self.from_its_log and change not in _IN_ANY_VERSION:
                return []
            plan = self.MEASURES[change](self.config)
        elif change in self.NUMBERS:
            plan = not_yet(self.config, {self.NUMBERS[change]: value})
        else:
            return []
        return plan if isinstance(plan, Obstacle) else [self.spell(key, each) for key, each in plan.items()] or None

    def own_key(self, name: str) -> str:
        """Where one of GradLoc's settings lives."""
        return name

    def spell(self, key: str, value: Any) -> str:
        return f'{key}="{value}"' if isinstance(value, str) else f"{key}={value}"

    def how_to_paste(self, overrides: Sequence[str], *, own: bool) -> str:
        """A sentence to follow the advice. `own` says that the overrides are GradLoc's settings."""
        return "Set this in `gradloc.Settings`."

    def preset_like(self, overrides: Sequence[str]) -> str | None:
        """The launcher's preset that makes the same change."""
        return None


def advise(options: Sequence[Option], host: Host) -> Advice:
    """Where a better option cannot be had in this run, the advice begins with the reason."""
    obstacles: dict[str, None] = {}
    for option in options:
        if option.only_if_on and host.overrides(option.only_if_on) is not None:
            continue
        overrides = [] if option.change is None else host.overrides(option.change, option.value)
        if isinstance(overrides, Obstacle):
            obstacles[overrides.text] = None
        elif overrides is not None:
            how = host.how_to_paste(overrides, own=hasattr(host.settings, option.change or "")) if overrides else ""
            text = " ".join([*obstacles, option.text, how]).strip()
            return Advice(text, overrides, host.preset_like(overrides), host.SYNTAX)
    exhausted = "The usual remedies for this are on already. Read the sample, and check it in your data."
    return Advice(" ".join(obstacles) or exhausted)
