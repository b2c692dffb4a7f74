"""What GradLoc stores: the one schema that its writer fills and its readers decode. docs/records.md lists the files.

A field without a default must be in the file. Readers ignore fields that they do not know, so adding one with a default
needs no new version.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1
"""Of spike records, profiles, effects, kept responses and the health log."""

OTHERS = "all others"
"""The label that stands for those of a facet that are not listed."""

COUNTS = (
    *("spikes", "ordinary", "nonfinite", "backed_off", "probes", "replay_passes", "sweep_passes", "culprits"),
    *("dropped", "skipped", "stopped", "clipped_layers"),
)
"""The metrics, under `gradloc/`, that count what happened within one global step."""


State = Literal["healthy", "flat", "at_risk", "failed", "too_early"]
"""How a run stands. docs/symptoms.md defines each."""
STATE_METRIC, STOPPED_METRIC = "gradloc/state", "gradloc/stopped"
STATE_CODES: dict[State, float] = {"too_early": -1.0, "healthy": 0.0, "flat": 1.0, "at_risk": 2.0, "failed": 3.0}
"""The values of `STATE_METRIC`. The worse is the higher, so that an alert needs one threshold."""


@dataclass(kw_only=True)
class Versioned:
    """The one field that every format keeps, so that a reader can tell a newer file from a damaged one."""

    format_version: int


@dataclass
class Advice:
    """What to do, in words, and the settings that do it on the run's host."""

    text: str | None = None
    overrides: list[str] = field(default_factory=list)  # to paste
    preset: str | None = None  # of `gradloc launch`, which does the same
    syntax: str = "hydra"  # or python: how the overrides are written


@dataclass
class Factor:
    """One factor of a blamed thing's gradient, and how many times its typical value it is."""

    value: float | None = None
    typical: float | None = None  # in the rows that are not blamed
    ratio: float | None = None


@dataclass
class Context:
    """The text on each side of a token."""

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
    """One place in a row: what culprits and inputs have in common."""

    position: int  # a culprit's in the response; an input's in `input_ids`
    token_id: int | None
    token_text: str | None = None
    context: Context | None = None


@dataclass(kw_only=True)
class Culprit(Token):
    """A token of the response whose own term of the loss is blamed."""

    token_grad_norm: float | None = None  # its gradient's norm over its weight, to compare with `threshold`
    padding: bool = False  # the position is masked


@dataclass(kw_only=True)
class Input(Token):
    """A token that the model reads, at which the gradient explodes on its way back."""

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
    """The gradient's norm in each layer, in the spike and on healthy steps. Both lists follow `names`."""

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
    """Evidence that the host did not supply, without which some causes cannot be named."""

    evidence: str
    setting: str | None = None  # that would supply it


@dataclass
class Remedy:
    """What was done with the step: what `on_spike` asked for, and the action that came of it."""

    on_spike: str | None = None
    action: str | None = None  # none, dropped, skipped or stopped
    passes: int | None = None
    grad_norm: float | None = None  # of what was applied
    clipped_layers: list[str] | None = None


@dataclass(kw_only=True)
class TokenShare:
    """One of a profile's largest tokens, and its share of the gradient."""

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
    error: float | None = None  # of the tokens' shares, as a part of their root mean square
    step_length: float | None = None
    tokens: list[TokenShare] = field(default_factory=list)
    facets: dict[str, list[LabelShare]] = field(default_factory=dict)


@dataclass(kw_only=True)
class OfOneStep(Versioned):
    """What a spike's record and a profile's file both begin with."""

    gradloc_version: str | None = None
    host: str | None = None
    run: str | None = None  # the run's identity, as in `HealthLine`
    attempt: str | None = None  # likewise
    time: str | None = None  # ISO 8601, in UTC
    global_step: int  # one batch of rollouts
    step_is_counted: bool = False  # the host gave no step number, so GradLoc counted its updates
    epoch: int  # a pass over that batch
    mini_batch: int  # the optimizer step within the epoch
    grad_norm: float
    seconds: float | None = None
    profile: Profile | None = None  # if a sweep ran

    @property
    def update(self) -> tuple[int, int, int]:
        return self.global_step, self.epoch, self.mini_batch


@dataclass(kw_only=True)
class Record(OfOneStep):
    """One spike without its texts. They are nearly all of its bytes, so readers load them only to show them."""

    verdict: str  # input, sequence, tokens, diffuse or unattributed, as docs/method.md defines them
    culprits: list[Culprit]
    sequences: list[Blamed]
    inputs: list[Input]
    norm_threshold: float | None = None  # the limit on `grad_norm`
    threshold: float | None = None  # the limit for one token
    # Why the search did not run or finish: not_reproducible, not_replayable, inconclusive, budget, backed_off,
    # no_memory, no_disk, error, interrupted or ordinary
    reason: str | None = None
    complete: bool = True  # false if the search ended early or did not run
    search: str | None = None
    probes: int | None = None  # the forward and backward passes that probes took
    replay_passes: int = 0
    sweeps: int = 0
    sweep_passes: int = 0
    replay_noise: float | None = None  # the relative error between two equal probes, if it was measured
    remainder_norm: float | None = None  # the norm without what is blamed
    remainder_method: str | None = None  # subtracted or replayed; None if nothing was taken out
    remainder_verdict: str | None = None  # quiet, diffuse or unattributed
    unexplained_share: float | None = None  # 1 minus the share of what is blamed
    cause: str | None = None  # a name from docs/causes.md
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
    """One spike as its file holds it, with the text of each blamed row."""

    texts: list[RowText] = field(default_factory=list)


@dataclass
class KeptText:
    """A prompt or a response, without padding. Of a long one, as many tokens are kept of its start as of its end."""

    length: int  # in tokens, with those that are omitted
    omitted: int = 0  # in the middle. `text` says so at that place
    text: str | None = None  # None if there was no tokenizer, or it failed
    token_ids: list[int] | None = None  # only then


@dataclass
class KeptResponse:
    """One row of an ordinary batch."""

    rank: int  # the data-parallel one
    row: int  # in the batch that this rank received
    prompt: KeptText
    response: KeptText
    reward: float | None = None
    reward_parts: dict[str, float | None] = field(default_factory=dict)  # None where a function gave none
    sample: dict[str, Any] | None = None  # the row's identity in the data set


@dataclass(kw_only=True)
class KeptStep(Versioned):
    """A few responses of one global step."""

    run: str | None = None  # the run's identity, as in `HealthLine`
    attempt: str | None = None  # likewise
    global_step: int
    near_onset: bool = False  # it was kept because a symptom or a cause began near it
    responses: list[KeptResponse] = field(default_factory=list)


@dataclass
class LabelEffect:
    """The first-order effect on a target of the tokens with one label. A negative one works against the target."""

    label: str
    effect: float
    error: float
    token_share: float


@dataclass
class SampleEffect:
    """That of all responses to one prompt."""

    sample: dict[str, Any]  # its identity in the data set
    effect: float
    token_share: float
    worst: KeptResponse | None = None  # only for the few worst prompts


@dataclass
class Effects:
    """What a sweep along a target's gradient measured."""

    total: LabelEffect
    sweep_error: float  # as `Profile.error`
    step_length: float
    facets: dict[str, list[LabelEffect]]
    samples: list[SampleEffect]


@dataclass(kw_only=True)
class Blame(OfOneStep):
    """One step's effects on one target."""

    target: str
    effects: Effects


@dataclass
class EffectsSummary:
    """What the run's diagnosis uses of them."""

    target: str
    facets: dict[str, list[LabelEffect]]


@dataclass
class Event:
    """A turning point of a run, which is no warning."""

    kind: str  # resume, settings or data_source
    step: int  # the first step after it
    text: str


@dataclass
class Alert:
    """A logged warning. `rule` is the run's cause, or names an event such as `level_moved` or `deleted_files`."""

    rule: str
    message: str


@dataclass(kw_only=True)
class Conclusion:
    """How a run stands."""

    state: State
    cause: str | None = None
    since_step: int | None = None
    last_good_step: int | None = None
    explanation: str = ""
    advice: Advice = field(default_factory=Advice)


@dataclass
class OptimizerStep:
    """One update within a global step. Its norm is from before any remedy, and `action` is as in `Remedy`."""

    epoch: int
    mini_batch: int
    grad_norm: float | None = None
    norm_threshold: float | None = None
    spike: bool = False
    action: str = "none"
    cause: str | None = None  # of a spike


@dataclass
class SpikeCause:
    """What the search of one spike found, as its record has it."""

    cause: str
    explanation: str
    advice: Advice


@dataclass
class ProfileSummary:
    """What the run's diagnosis uses of a profile."""

    terms: dict[str, float]  # each term's share of the gradient; none if the shares do not add up
    text: str
    # By facet and label, the share of the gradient and the part of the tokens. None for the sweep of a spike
    shares: dict[str, dict[str, list[float]]] | None = None


@dataclass(kw_only=True)
class Setup:
    """How a run is set up, as far as advice depends on it."""

    host: str = ""  # the trainer's key in hosts/_known.py; empty for a loop of the user's own
    settings: dict[str, Any] | None = None  # GradLoc's; None if it was not in the run
    config: dict[str, Any] = field(default_factory=dict)  # the host's values in force, by key
    configured_rates: list[float] = field(default_factory=list)  # the peak learning rate of each parameter group
    rates: list[float] = field(default_factory=list)  # those in force, which after a resume are the checkpoint's


@dataclass(kw_only=True)
class HealthLine(Versioned):
    """One global step."""

    run: str | None = None  # an identity that a resume keeps. Runs from before it was recorded share None
    attempt: str | None = None  # new at each start and each resume
    resumed_from: str | None = None  # the attempt that saved the checkpoint from which this one began
    time: str | None = None
    global_step: int
    metrics: dict[str, float | None] = field(default_factory=dict)
    warnings: list[Alert] = field(default_factory=list)
    steps: list[OptimizerStep] = field(default_factory=list)
    log_only: bool = False  # GradLoc saw no gradient. The metrics are those that the trainer logged, under its names
    setup: Setup | None = None  # at a process's first step, and when it has changed
    spike_causes: list[SpikeCause] = field(default_factory=list)  # of this step's spikes that were searched
    profile: ProfileSummary | None = None  # of this step's last sweep
    effects: list[EffectsSummary] = field(default_factory=list)  # on each target that this step was blamed for
    events: list[Event] = field(default_factory=list)  # that this step has shown
    conclusion: Conclusion | None = None  # as of this step
