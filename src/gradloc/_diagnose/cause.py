"""A cause, and the options that many causes share."""

from dataclasses import dataclass

from gradloc._diagnose.advice import Host, Option


@dataclass(frozen=True)
class Cause:
    """A name from docs/causes.md, the evidence for it in a few sentences, and what to do, best first."""

    name: str
    explanation: str
    options: tuple[Option, ...]


DROP = Option("Step without what is blamed.", "on_spike", "drop")
LAYER_CLIP = Option("Clip each layer against its own scale, so that these do not swamp the others.", "layer_clip", True)


def lower(host: Host, name: str, factor: float, text: str) -> Option:
    """Divide one of the host's numbers. Where its value is not known, the text has to do."""
    value = host.number(name)
    return Option(text, name, float(f"{value / factor:.2g}")) if value else Option(text)
