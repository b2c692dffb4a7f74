"""Carry text from verl's workers to the loggers on its driver. Only the update's metrics go that way."""

import functools
import json
import weakref
from collections.abc import Callable
from typing import Any

from gradloc._log import Log
from gradloc.hosts._loggers import Texts, TextWriter
from gradloc.hosts._wrapping import wrap

_KEY = "gradloc/text"


def as_value(texts: Texts) -> dict[str, Any]:
    """For verl 0.7.0, which needs the same names from every worker."""
    return {_KEY: json.dumps(texts)}


def as_name(texts: Texts) -> dict[str, Any]:
    """For today's verl, which takes one worker's metrics, and averages each value before any hook sees it."""
    return {f"{_KEY}={json.dumps(texts)}": 0.0} if texts else {}


class DriverLoggers:
    """Holds text back until the trainer logs its metrics, so that both have the same step.

    W&B drops whatever comes with an earlier step than it has seen. A trainer may keep its `Tracking` in a local
    variable, so the hooks are on the class.
    """

    def __init__(self) -> None:
        from verl.utils.tracking import Tracking

        self._waiting, self._writer = Texts(), TextWriter()
        self._held: dict[str, Any] = {}
        self._latest: Callable[[], Any] = lambda: None
        wrap(Tracking, "__init__", self._build)
        wrap(Tracking, "log", self._log)

    def take(self, metrics: dict[str, Any]) -> None:
        """Remove the text from an update's metrics."""
        for name in [name for name in metrics if name.partition("=")[0] == _KEY]:
            value = metrics.pop(name)
            sent = name.partition("=")[2] or (value[0] if isinstance(value, list) else value)
            for tag, sentences in json.loads(sent).items():
                self._waiting.setdefault(tag, []).extend(sentences)

    def hold(self, metrics: dict[str, Any]) -> None:
        """Add these metrics to the next that the trainer logs, in place of any that are still held."""
        self._held = metrics

    def log_now(self, tracking: Any, metrics: dict[str, Any], step: int) -> None:
        """For a run that ends before its trainer logs again. Without a `tracking`, the latest that was built serves."""
        from verl.utils.metric import reduce_metrics

        self._held = {}
        numbers = {name: value for name, value in metrics.items() if not isinstance(value, dict)}  # not DAPO's table
        if (tracking := tracking or self._latest()) is not None:
            with Log(rank=0).surviving("could not log the last step's metrics"):
                tracking.log(data=reduce_metrics(numbers), step=step)

    def _build(self, build: Callable[..., None], tracking: Any, *args: Any, **kwargs: Any) -> None:
        build(tracking, *args, **kwargs)
        self._latest = weakref.ref(tracking)  # verl closes its loggers when the object dies

    def _log(self, log: Callable[..., None], tracking: Any, data: Any, step: int, *args: Any, **kwargs: Any) -> None:
        held, self._held = self._held, {}
        log(tracking, {**data, **held} if held else data, step, *args, **kwargs)
        self._write(tracking, step)

    def _write(self, tracking: Any, step: int) -> None:
        texts, self._waiting = self._waiting, {}
        loggers = getattr(tracking, "logger", {}) if texts else {}
        if "tensorboard" in loggers:
            self._writer.to_tensorboard(getattr(loggers["tensorboard"], "writer", None), texts, step)
        if "wandb" in loggers:
            self._writer.to_wandb(texts, step=step)


@functools.cache
def driver_loggers() -> DriverLoggers:
    """The one of this process."""
    return DriverLoggers()
