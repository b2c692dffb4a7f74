"""Text for the loggers that `report_to` has given a trainer."""

from typing import Any

from transformers.integrations import TensorBoardCallback, WandbCallback

from gradloc._watcher.log_watcher import LogWatcher
from gradloc._watcher.monitor import Monitor
from gradloc.hosts._loggers import News, TextWriter


class TrainerLoggers:
    """Writes at once, whatever `logging_steps` is. Text among TRL's own logs would reach every other logger too."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._news, self._writer = trainer, News(), TextWriter()

    def after_step(self, watcher: Monitor | LogWatcher) -> None:
        state, texts = self._trainer.state, self._news.after_step(watcher.said, watcher.conclusion)
        for callback in self._trainer.callback_handler.callbacks if texts and state.is_world_process_zero else ():
            if isinstance(callback, TensorBoardCallback):
                self._writer.to_tensorboard(callback.tb_writer, texts, state.global_step)
            elif isinstance(callback, WandbCallback):
                self._writer.to_wandb(texts, axis={"train/global_step": state.global_step})
