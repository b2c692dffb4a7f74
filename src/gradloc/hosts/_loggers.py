"""The conclusion and each spike's sentence, as text in TensorBoard and W&B. It imports neither."""

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gradloc._diagnose.conclusion import sentence
from gradloc._log import Log
from gradloc._record import Conclusion
from gradloc._text import printable

CONCLUSION, SPIKES = "gradloc/text/conclusion", "gradloc/text/spikes"
_REFRESH = 25  # global steps after which a conclusion that stands is given again, with its present numbers

Texts = dict[str, list[str]]
"""One global step's sentences, by the name under which they are logged."""


class News:
    """Chooses what is worth logging after each global step."""

    def __init__(self) -> None:
        self._standing: tuple[str, str | None] | None = None
        self._age = 0

    def after_step(self, said: Sequence[str], conclusion: Conclusion | None) -> Texts:
        texts, spikes = Texts(), list(said)
        if conclusion is not None:
            whole, standing, self._age = sentence(conclusion), (conclusion.state, conclusion.cause), self._age + 1
            warning = [each for each in said if each.startswith(whole)]  # it may go on to name a checkpoint
            spikes = [each for each in said if each not in warning]
            if standing != self._standing or warning or self._age >= _REFRESH:
                texts[CONCLUSION], self._standing, self._age = warning or [whole], standing, 0
        if spikes:
            texts[SPIKES] = spikes
        return texts


class TextWriter:
    """Writes to the loggers that the host has opened. A logger's failure becomes one warning."""

    def __init__(self) -> None:
        self._log = Log(rank=0)

    def to_tensorboard(self, writer: Any, texts: Texts, step: int) -> None:
        with self._log.surviving("could not write text to TensorBoard"):
            for name, sentences in texts.items():
                writer.add_text(name, "\n\n".join(map(_as_markdown, sentences)), step)
            writer.flush()  # the run may be about to die

    def to_wandb(self, texts: Texts, *, step: int | None = None, axis: Mapping[str, int] | None = None) -> None:
        """A host either gives W&B its `step`, or lets W&B count and logs its own as a value on an `axis`."""
        with self._log.surviving("could not write text to W&B"):
            import wandb

            # W&B has no panel for a plain string. It does show one in its table of runs.
            row: dict[str, Any] = {name: wandb.Html(_as_html(sentences)) for name, sentences in texts.items()}
            if CONCLUSION in texts:
                row["gradloc/conclusion"] = printable(texts[CONCLUSION][-1])
            wandb.log(row | dict(axis or {}), step=step)


def _as_markdown(text: str) -> str:
    """The text is one line that begins with GradLoc's own words, so only inline markup could act."""
    return re.sub(r"[\\`*_\[\]]", r"\\\g<0>", html.escape(printable(text), quote=False))


def _as_html(sentences: Sequence[str]) -> str:
    return "".join(f"<p>{html.escape(printable(each))}</p>" for each in sentences)
