"""What a replay returns. Its fields are those of `gradloc replay --json`. No torch."""

from dataclasses import dataclass, field

from gradloc._text import printable
from gradloc._tools.report.words import number

HEADLINES = {
    "data": "the spike is in the data",
    "weights": "the spike is in the weights",
    "numerics": "the spike is in the numerics",
    "unknown": "this replay cannot tell",
}
_GAP = "log-probs are {gap} nats from the recorded ones on average, where rounding accounts for {noise}."
_MATCHES = {
    "same": f"They are the spike's weights, as far as rounding lets one tell: {_GAP}",
    "near": f"They are near the spike's weights, but not the same: {_GAP}",
    "different": f"They do not fit the record: {_GAP}",
    "unchecked": "They cannot be checked against the record: no row with finite log-probs could be run.",
}


class CannotReplay(ValueError):
    """The record or the model cannot be used. The message says why, and what to do."""


@dataclass(frozen=True)
class Measured:
    """One blamed thing, in one precision and with one attention kernel."""

    precision: str
    attention: str
    log_prob: float
    grad_norm: float


@dataclass(kw_only=True)
class Replayed:
    """A blamed row, and what culprits and inputs have in common with one.

    A row's log-prob is the mean over its tokens. `log_prob` and `grad_norm` are of the variant that is nearest to
    training. A `grad_norm` is that of this thing's part of the step's gradient.
    """

    subject: str
    rank: int
    row: int
    recorded_log_prob: float
    log_prob: float
    recorded_grad_norm: float
    grad_norm: float
    variants: list[Measured]
    conclusion: str
    explanation: str


@dataclass(kw_only=True)
class ReplayedToken(Replayed):
    """A culprit or an input. An input stands for all rows that hold it, and is named by the first."""

    position: int
    token_id: int | None
    token_text: str | None


@dataclass(kw_only=True)
class ReplayedCulprit(ReplayedToken):
    """A token gradient norm is the norm over the token's aggregation `weight`, as in a record."""

    weight: float
    recorded_token_grad_norm: float
    token_grad_norm: float


@dataclass(frozen=True)
class Match:
    """Whether the model's weights are the spike's, by the mean distance of log-probs in nats."""

    state: str  # same, near, different or unchecked
    gap: float | None = None  # between the recorded log-probs and the nearest variant's
    noise: float | None = None  # between the variants


@dataclass(kw_only=True)
class Replay:
    """One spike, run again. `print` gives the text of the command."""

    record: str
    model: str
    global_step: int
    trained_in: str
    temperature: float
    weights: Match
    culprits: list[ReplayedCulprit] = field(default_factory=list)
    sequences: list[Replayed] = field(default_factory=list)
    inputs: list[ReplayedToken] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    conclusion: str = "unknown"  # or data, weights or numerics
    explanation: str = ""

    @property
    def blamed(self) -> list[Replayed]:
        """In the order of the record, whose first decides the conclusion."""
        return [*self.inputs, *self.sequences, *self.culprits]

    def __str__(self) -> str:
        lines = [
            f"The spike at step {self.global_step}, trained in {self.trained_in} at temperature {self.temperature:g}, "
            f"on the weights in {self.model}.",
            _MATCHES[self.weights.state].format(gap=number(self.weights.gap), noise=number(self.weights.noise)),
        ]
        for each in self.blamed:
            lines += ["", *_table(each)]
        for warning in self.warnings:
            lines += ["", f"Warning: {warning}"]
        lines += ["", f"Conclusion: {HEADLINES[self.conclusion]}. {self.explanation}"]
        return "\n".join(map(printable, lines))


def _table(each: Replayed) -> list[str]:
    heading, scale = "gradient norm", 1.0
    recorded = each.recorded_grad_norm
    if isinstance(each, ReplayedCulprit):
        heading, scale, recorded = "token gradient norm", each.weight or 1, each.recorded_token_grad_norm
    rows = [("", "log-prob" if isinstance(each, ReplayedCulprit) else "mean log-prob", heading)]
    rows.append(("recorded", f"{each.recorded_log_prob:.3f}", number(recorded)))
    rows += [(f"{v.precision}, {v.attention}", f"{v.log_prob:.3f}", number(v.grad_norm / scale)) for v in each.variants]
    return [f"{each.subject}: {each.conclusion}", *(f"  {a:<28}{b:>14}{c:>22}" for a, b, c in rows)]
