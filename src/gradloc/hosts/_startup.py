"""What every host says when it starts."""

from collections.abc import Sequence

from gradloc._log import Log
from gradloc._settings import Settings, detects_spikes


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


def stop_message(global_step: int, record: object) -> str:
    return (
        f"stopped the run before a spike at step {global_step} reached the weights. "
        f"Record: {record or 'none could be written'}"
    )
