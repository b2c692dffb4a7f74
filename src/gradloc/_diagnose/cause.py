"""A cause, and the options that many causes share."""

from dataclasses import dataclass

from gradloc._diagnose.advice import Host, Option
from gradloc._diagnose.wording import number
from gradloc._names import CauseName

NO_REASON_FOR_SPIKES: tuple[CauseName, ...] = (
    *("unknown", "nonfinite", "missing_reward", "length_limit", "masked_responses", "vanished_importance_weights"),
    *("reference_mismatch", "loss_mismatch", "lost_micro_batches", "weights_unchanged", "weights_reset"),
    "update_rounded_away",
)
"""Where one of these is a run's cause, it does not say why one step's gradient was large."""


@dataclass(frozen=True)
class Cause:
    """A name from docs/causes.md, the evidence for it in a few sentences, and what to do, best first."""

    name: CauseName
    explanation: str
    options: tuple[Option, ...]


DROP = Option("Step without what is blamed.", "on_spike", "drop")
LAYER_CLIP = Option("Clip each layer against its own scale, so that these do not swamp the others.", "layer_clip", True)
CAP_WEIGHTS = Option("Correct for it with importance weights that have a cap.", "truncate_token_weights")


def lower(host: Host, name: str, factor: float, text: str) -> Option:
    """Divide one of the host's numbers. Where its value is not known, the text has to do."""
    value = host.number(name)
    return Option(text, name, float(f"{value / factor:.2g}")) if value else Option(text)


def lower_rate(host: Host, factor: float, text: str) -> Option:
    """Divide the learning rate that is in force, in a way that also holds when the run is resumed."""
    setting, rate = host.number("learning_rate"), host.rate
    if rate.over_configured != 1 and rate.peak:
        text += f" The rate in force is the checkpoint's, {number(rate.peak)}, and not the configured one."
    if not host.watched:
        text += (
            " A checkpoint brings its old rate back, so start from its weights alone, or set the rate after loading it."
        )
    elif host.NEW_RATE_AFTER_RESUME and not host.settings.use_configured_lr:
        text += f" A checkpoint brings its old rate back, so if you resume, {host.NEW_RATE_AFTER_RESUME}."
    if not setting or rate.ignores(setting):
        return Option(text)
    return Option(text, "learning_rate", min(float(f"{setting * rate.over_configured / factor:.2g}"), setting))
