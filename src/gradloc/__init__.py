"""Trace gradient-norm spikes to the tokens that caused them.

The names in `__all__` load on first use, so that reading records and patching a host need no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradloc._settings import Settings
from gradloc._version import __version__

if TYPE_CHECKING:
    from gradloc._batch import MicroBatch
    from gradloc._tools.replay.run import replay
    from gradloc._watcher.outcome import Outcome
    from gradloc._watcher.watcher import Watcher

__all__ = ["MicroBatch", "Outcome", "Settings", "Watcher", "__version__", "replay"]

_HOMES = {
    "MicroBatch": "gradloc._batch",
    "Outcome": "gradloc._watcher.monitor",
    "Watcher": "gradloc._watcher.watcher",
    "replay": "gradloc._tools.replay.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradloc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
