"""Advice: the first of a cause's options that is not in force yet, in the host's own settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from gradloc._diagnose.rate import LearningRate
from gradloc._record import Advice
from gradloc._settings import Settings


@dataclass(frozen=True)
class Option:
    """Something to do. `change` names a field of `Settings`, or one of a host's `NUMBERS` or `SWITCHES`."""

    text: str
    change: str | None = None
    value: Any = None


class Host:
    """The training framework, as records and advice see it. This base class stands for a loop of the user's own."""

    SYNTAX: ClassVar[str] = "python"
    NUMBERS: ClassVar[Mapping[str, str]] = {}
    """The key of each number that GradLoc reads or advice may change, such as `learning_rate`."""
    SWITCHES: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """The keys and values that turn each measure on, such as `truncate_token_weights`."""
    PRESETS: ClassVar[Mapping[str, str]] = {}
    """The launcher's preset that makes the same change."""
    NO_ROUTING_REPLAY: ClassVar[str] = "This host has no setting for it."
    NEW_RATE_AFTER_RESUME: ClassVar[str] = "set the new one after you have loaded the optimizer and its scheduler"
    """How to keep a checkpoint from bringing its learning rate back, where the overrides do not see to that."""

    def __init__(self, name: str, settings: Settings, tokenizer: Any = None) -> None:
        self.name, self.settings, self.tokenizer = name, settings, tokenizer
        self.config: dict[str, Any] = {}
        """The values in force, by key, as far as they are known."""
        self.rate = LearningRate()

    @property
    def skips_nonfinite_steps(self) -> bool:
        """Whether it does so by itself."""
        return False

    @property
    def group_size(self) -> int:
        """The responses to each prompt; 0 if that is not known."""
        return size if isinstance(size := self.number("group_size"), int) else 0

    def number(self, name: str) -> Any:
        """Its value in force; None if that is not known."""
        return self.config.get(self.NUMBERS.get(name, ""))

    def overrides(self, change: str, value: Any = None) -> list[str] | None:
        """What to paste. It is empty if the host has no such setting, and None if the change is in force already."""
        if hasattr(self.settings, change):
            current = getattr(self.settings, change)
            remedied = change == "on_spike" and current != "report"  # every remedy keeps a spike from the weights
            return None if current == value or remedied else [self.spell(self.own_key(change), value)]
        if change == "learning_rate" and self.rate.over_configured != 1:  # the configured one is not in force
            return [self.spell(self.NUMBERS[change], value)]
        wanted = {self.NUMBERS[change]: value} if change in self.NUMBERS and value is not None else {}
        wanted |= self.SWITCHES.get(change, {})
        missing = [self.spell(key, each) for key, each in wanted.items() if self.config.get(key, _UNKNOWN) != each]
        return None if wanted and not missing else missing

    def own_key(self, name: str) -> str:
        """Where one of GradLoc's settings lives."""
        return name

    def spell(self, key: str, value: Any) -> str:
        return f'{key}="{value}"' if isinstance(value, str) else f"{key}={value}"

    def where_to_paste(self, *, own: bool) -> str:
        return " Set this in `gradloc.Settings`."


_UNKNOWN = object()


def advise(options: Sequence[Option], host: Host) -> Advice:
    for option in options:
        overrides = [] if option.change is None else host.overrides(option.change, option.value)
        if overrides is not None:
            where = host.where_to_paste(own=hasattr(host.settings, option.change or "")) if overrides else ""
            return Advice(option.text + where, overrides, host.PRESETS.get(option.change or ""), host.SYNTAX)
    return Advice("The usual remedies for this are on already. Read the sample, and check it in your data.")
