"""The stored formats of docs/records.md, as a reader sees them.

A field without a default must be there. Unknown fields are ignored. "nan", "inf" and "-inf" arrive as floats.
"""

from typing import Any

from msgspec import Struct, field

FORMAT_VERSION = 1


class Versioned(Struct, kw_only=True):
    format_version: int


class Factor(Struct):
    value: float | None = None
    typical: float | None = None
    ratio: float | None = None


class Advice(Struct):
    text: str | None = None
    overrides: list[str] = []
    preset: str | None = None


class Context(Struct):
    before: str = ""
    after: str = ""


class Blamed(Struct, kw_only=True):
    """A whole row, and what culprits and inputs have in common with one."""

    rank: int
    row: int
    micro_batch: int | None = None
    sample: dict[str, Any] | None = None
    share: float | None = None
    cause: str | None = None
    explanation: str | None = None
    factors: dict[str, Factor | None] | None = None
    evidence: dict[str, Any] | None = None
    advice: Advice | None = None
    layers: list[float | None] | None = None


class Token(Blamed, kw_only=True):
    position: int
    token_id: int | None
    token_text: str | None = None
    context: Context | None = None


class Culprit(Token, kw_only=True):
    token_grad_norm: float | None = None
    padding: bool = False


class Input(Token, kw_only=True):
    response_position: int | None = None


class Probe(Struct):
    level: str = ""
    label: str = ""
    tokens: int | None = None
    passes: int | None = None
    norm: float | None = None
    share: float | None = None


class Layers(Struct):
    names: list[str] = []
    spike: list[float | None] = []
    healthy: list[float | None] | None = None
    healthy_source: str | None = None


class Missing(Struct):
    evidence: str
    setting: str | None = None


class Remedy(Struct):
    action: str | None = None
    passes: int | None = None
    grad_norm: float | None = None
    clipped_layers: list[str] | None = None


class Record(Versioned, kw_only=True):
    """One spike. Its `texts` are nearly all of its bytes, so they are read apart, as `Texts`, and only when shown."""

    global_step: int
    epoch: int
    mini_batch: int
    grad_norm: float
    verdict: str
    culprits: list[Culprit]
    sequences: list[Blamed]
    inputs: list[Input]
    norm_threshold: float | None = None
    threshold: float | None = None
    time: str | None = None
    reason: str | None = None
    complete: bool = True
    search: str | None = None
    probes: int | None = None
    seconds: float | None = None
    remainder_norm: float | None = None
    remainder_method: str | None = None
    unexplained_share: float | None = None
    cause: str | None = None
    explanation: str | None = None
    advice: Advice | None = None
    path: list[Probe] = []
    layers: Layers | None = None
    missing: list[Missing] = []
    remedy: Remedy | None = None

    @property
    def blamed(self) -> list[Blamed]:
        """Everything blamed, in the order in which it decides the verdict."""
        return [*self.inputs, *self.sequences, *self.culprits]

    @property
    def update(self) -> tuple[int, int, int]:
        return self.global_step, self.epoch, self.mini_batch


class RowText(Struct):
    rank: int
    row: int
    prompt: str | None = None
    tokens: list[str] = []
    shades: list[float | None] | None = None


class Texts(Versioned, kw_only=True):
    texts: list[RowText] = []


class Alert(Struct):
    rule: str
    message: str


class OptimizerStep(Struct):
    epoch: int
    mini_batch: int
    grad_norm: float | None = None
    norm_threshold: float | None = None
    spike: bool = False


class HealthLine(Versioned, kw_only=True):
    global_step: int
    metrics: dict[str, float | None] = field(default_factory=dict)
    warnings: list[Alert] = []
    steps: list[OptimizerStep] = []
