"""What every host says when it starts, and when GradLoc stops its run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradloc._log import Log
from gradloc._settings import Settings, detects_spikes

if TYPE_CHECKING:
    from gradloc._watcher.outcome import Outcome


def refuse(problems: Sequence[str]) -> None:
    if problems:
        raise ValueError("GradLoc cannot watch this run:\n  " + "\n  ".join(problems))


def announce(rank: int, settings: Settings, *, name: str, version: str, tested: Sequence[str]) -> None:
    log = Log(rank)
    if version not in tested:
        log.say(f"{name} {version} is untested, and its hooks may have moved. Tested: {name} {', '.join(tested)}.")
    doing = f"grad_norm_threshold={settings.grad_norm_threshold or 'auto'}, on_spike={settings.on_spike}"
    log.say(
        f"attached to {name} {version}, with {doing if detects_spikes(settings) else 'spike detection off'}. "
        f"Records go to {settings.bisect_dump_dir}"
    )


def announce_log_only(rank: int, settings: Settings, *, host: str, problems: Sequence[str]) -> None:
    Log(rank).say(
        f"attached to {host}, and watches only the metrics that it logs: {'; '.join(problems)}. It gives warnings and "
        "a conclusion. It cannot see the gradient or single tokens, so it finds no spikes, takes no profiles, and "
        f"misses the causes that only they show. The health log goes to {settings.bisect_dump_dir}"
    )


def stop_message(global_step: int, outcome: "Outcome | None") -> str:
    """A host whose log alone is watched has no `outcome`."""
    if outcome is None or not outcome.spike:
        return (
            f"stopped the run at step {global_step}, as on_failure=stop asks: it has failed, and has not recovered. "
            "`gradloc explain` on its folder says what to change, and where to resume."
        )
    return (
        f"stopped the run before a spike at step {global_step} reached the weights. "
        f"Record: {outcome.record or 'none could be written'}"
    )
