"""What GradLoc stores: the one schema that its writer fills and its readers decode. docs/records.md describes it.

A field without a default must be in the file. Readers ignore fields that they do not know, so adding one with a default
needs no new version.
"""

from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 1
"""Of spike records, profiles and the health log."""


@dataclass(kw_only=True)
class Versioned:
    format_version: int


@dataclass
class Advice:
    text: str | None = None
    overrides: list[str] = field(default_factory=list)
    preset: str | None = None  # of `gradloc launch`, which does the same
    syntax: str = "hydra"  # or python: how the overrides are written


@dataclass
class Factor:
    value: float | None = None
    typical: float | None = None  # in the rows that are not blamed
    ratio: float | None = None


@dataclass
class Context:
    before: str = ""
    after: str = ""


@dataclass(kw_only=True)
class Blamed:
    """A whole row, and what culprits and inputs have in common with one."""

    rank: int  # the data-parallel one
    row: int  # in the batch that this rank received
    micro_batch: int | None = None
    sample: dict[str, Any] | None = None  # the row's identity in the data set
    share: float | None = None  # None if the gradient is not finite; for an input, that of all rows with blamed inputs
    cause: str | None = None
    explanation: str | None = None
    factors: dict[str, Factor | None] | None = None  # of its gradient, as docs/causes.md lists them
    evidence: dict[str, Any] | None = None  # further named values, such as `probability`
    advice: Advice | None = None
    layers: list[float | None] | None = None  # its own gradient's norm in each of `Layers.names`


@dataclass(kw_only=True)
class Token(Blamed):
    position: int  # a culprit's in the response; an input's in `input_ids`
    token_id: int | None
    token_text: str | None = None
    context: Context | None = None


@dataclass(kw_only=True)
class Culprit(Token):
    token_grad_norm: float | None = None  # its gradient's norm over its weight, to compare with `threshold`
    padding: bool = False  # the position is masked


@dataclass(kw_only=True)
class Input(Token):
    response_position: int | None = None  # None in the prompt


@dataclass
class PathStep:
    """One measurement of a search."""

    level: str = ""  # micro-batch, rank, sequence, token, input, remainder, sweep or noise
    label: str = ""
    tokens: int | None = None
    passes: int | None = None
    norm: float | None = None
    share: float | None = None


@dataclass
class Layers:
    names: list[str] = field(default_factory=list)
    spike: list[float | None] = field(default_factory=list)
    healthy: list[float | None] | None = None  # the median of the last quiet steps, or else the remainder's
    healthy_source: str | None = None  # history or remainder


@dataclass
class Expert:
    """One expert of one layer, and the share of a gradient that lies in its weights."""

    layer: str
    number: int
    share: float


@dataclass
class Missing:
    evidence: str
    setting: str | None = None  # that would supply it


@dataclass
class Remedy:
    on_spike: str | None = None
    action: str | None = None  # none, dropped, skipped or stopped
    passes: int | None = None
    grad_norm: float | None = None  # of what was applied
    clipped_layers: list[str] | None = None


@dataclass(kw_only=True)
class TokenShare:
    rank: int
    row: int
    position: int
    token_id: int
    token_text: str | None = None
    share: float


@dataclass
class LabelShare:
    """The tokens with one label of a facet: their share of the gradient, and their part of the live tokens."""

    label: str
    share: float
    token_share: float


@dataclass(kw_only=True)
class Profile:
    """A sweep's shares: the largest, and all of them summed along facets."""

    of: str = "gradient"  # or remainder, behind a far larger culprit
    total: float
    step_length: float | None = None
    tokens: list[TokenShare] = field(default_factory=list)
    facets: dict[str, list[LabelShare]] = field(default_factory=dict)


@dataclass(kw_only=True)
class OfOneStep(Versioned):
    """What a spike's record and a profile's file both begin with."""

    gradloc_version: str | None = None
    host: str | None = None
    time: str | None = None  # ISO 8601, in UTC
    global_step: int
    step_is_counted: bool = False  # the host gave no step number, so GradLoc counted its updates
    epoch: int
    mini_batch: int
    grad_norm: float
    seconds: float | None = None
    profile: Profile | None = None

    @property
    def update(self) -> tuple[int, int, int]:
        return self.global_step, self.epoch, self.mini_batch


@dataclass(kw_only=True)
class Record(OfOneStep):
    """One spike without its texts. They are nearly all of its bytes, so readers load them only to show them."""

    verdict: str
    culprits: list[Culprit]
    sequences: list[Blamed]
    inputs: list[Input]
    norm_threshold: float | None = None
    threshold: float | None = None
    # not_reproducible, not_replayable, inconclusive, budget, backed_off, no_memory, error, interrupted or ordinary
    reason: str | None = None
    complete: bool = True  # false if the search ended early or did not run
    search: str | None = None
    probes: int | None = None  # the forward and backward passes that probes took
    replay_passes: int = 0
    sweeps: int = 0
    sweep_passes: int = 0
    replay_noise: float | None = None  # the relative error between two equal probes, if it was measured
    remainder_norm: float | None = None
    remainder_method: str | None = None  # subtracted or replayed; None if nothing was taken out
    remainder_verdict: str | None = None  # quiet, diffuse or unattributed
    unexplained_share: float | None = None  # 1 minus the share of what is blamed
    cause: str | None = None
    explanation: str | None = None
    advice: Advice | None = None
    path: list[PathStep] = field(default_factory=list)
    layers: Layers | None = None
    expert: Expert | None = None  # if one holds more than half
    missing: list[Missing] = field(default_factory=list)
    remedy: Remedy | None = None

    @property
    def blamed(self) -> list[Blamed]:
        """Everything blamed, in the order in which it decides the verdict."""
        return [*self.inputs, *self.sequences, *self.culprits]


@dataclass
class RowText:
    """A character that spans several tokens is given to the last of them. One that cannot be decoded reads `<id>`."""

    rank: int
    row: int
    prompt: str | None = None
    tokens: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    shades: list[float | None] | None = None  # from 0 to 1: each token's size against the row's largest
    shades_source: str = "estimated"  # or measured, by a sweep


@dataclass(kw_only=True)
class RecordWithTexts(Record):
    texts: list[RowText] = field(default_factory=list)


@dataclass
class Alert:
    rule: str
    message: str


@dataclass(kw_only=True)
class Conclusion:
    """How a run stands."""

    state: str  # healthy, at_risk, failed or too_early
    cause: str | None = None
    since_step: int | None = None
    last_good_step: int | None = None
    explanation: str = ""
    advice: Advice = field(default_factory=Advice)


@dataclass
class OptimizerStep:
    epoch: int
    mini_batch: int
    grad_norm: float | None = None
    norm_threshold: float | None = None
    spike: bool = False
    action: str = "none"
    cause: str | None = None  # of a spike


@dataclass(kw_only=True)
class HealthLine(Versioned):
    """One global step."""

    time: str | None = None
    global_step: int
    metrics: dict[str, float | None] = field(default_factory=dict)
    warnings: list[Alert] = field(default_factory=list)
    steps: list[OptimizerStep] = field(default_factory=list)
    conclusion: Conclusion | None = None  # as of this step
