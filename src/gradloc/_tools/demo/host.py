"""What the demo needs from a host. Each host is one module that matches `Host`, listed in `HOSTS`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

HOSTS = {name: f"gradloc._tools.demo.{name}_run" for name in ("verl", "trl", "megatron")}
ON_VLLM = "gradloc._tools.demo.vllm_run"  # The host `verl`, with the real engine.


class DemoError(Exception):
    """A failure whose message names the cause and the cure."""


@dataclass(frozen=True)
class Launch:
    """A command to run without a network, and variables to add. The user's KEY=VALUE arguments are appended to it."""

    command: list[str]
    environment: dict[str, str]


class Host(Protocol):
    """The module must import without its stack, so that the demo can say what is missing."""

    NEEDS: tuple[str, ...]  # The modules that must be installed,
    EXTRA: str  # and the extra of gradloc that installs them.
    DESCRIPTION: str
    MIXTURE: bool  # Whether it trains a tiny mixture of experts, with or without --tiny.

    def prepare(self, out: Path, model: Path, scratch: Path) -> Launch:
        """A run that plants the fault with `planting` and writes its records to `out/bisect_dump`.

        `scratch` is an empty folder that lasts as long as the run.
        """

    def finished_step(self, line: str) -> tuple[int, float, float] | None:
        """The step, mean reward and gradient norm, if this line of the run's output reports them."""
