"""The arms of the study, by part."""

from dataclasses import dataclass, field, replace
from typing import Any

SEEDS = range(5)
GROUP = 8
FIRST_FAULT = 11  # after the warm-ups of `auto` and LayerClip
NEVER = 1e30


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One configuration. `gradloc` holds settings of GradLoc beyond `grad_norm_threshold=auto`."""

    steps: int = 110
    length: int = 8
    prompts: int = 16
    mini_batches: int = 2
    sgd: bool = False
    lr: float = 1.5e-4
    lr_growth: float = 1.0  # at each global step
    grad_clip: float = 1.0
    clip_high: float = 0.2
    aggregation: str = "token-mean"
    fault_rate: float = 0.0
    importance_cap: float | None = None
    rollout_bits: int | None = None
    rare_weight: float = 1.0
    weight_noise: float = 0.0
    gradloc: dict[str, Any] = field(default_factory=dict)


FAULT_FREE = Arm(importance_cap=NEVER)
_FAULTY = replace(FAULT_FREE, fault_rate=0.5)
REMEDIES: dict[str, dict[str, Any]] = {
    "no clipping": {"grad_clip": NEVER},
    "global clipping": {},
    "skip": {"gradloc": {"on_spike": "skip"}},
    # A search that is backed off would turn a drop into a skip.
    "drop": {"gradloc": {"on_spike": "drop", "max_time_share": 1}},
    "LayerClip": {"gradloc": {"layer_clip": True}},
    "truncated importance sampling": {"importance_cap": 5.0},
}


def _layer_clip(base: Arm, alpha: float, decay: float | None, published: bool = False) -> Arm:
    # No global clip, which would hide the differences.
    values = {"layer_clip_alpha": alpha, "layer_clip_decay": decay, "layer_clip_published": published}
    return replace(base, grad_clip=NEVER, gradloc={"layer_clip": True, **values})


_ROUNDED = Arm(steps=60, mini_batches=4, lr=1e-3, rollout_bits=5)

LAYOUTS = {
    f"{length} tokens, {name}": Arm(steps=24, length=length, aggregation=mode, sgd=True, grad_clip=NEVER)
    for name, mode in (("normalized", "seq-mean-token-mean"), ("not normalized", "seq-mean-token-sum"))
    for length in (8, 24)
}


def rates(layout: Arm) -> list[float]:
    lowest = -4 if layout.aggregation == "seq-mean-token-mean" else -8
    return [2.0**power for power in range(lowest, lowest + 6)]


def _rising(layout: Arm) -> Arm:
    # A constant rate that is too high fails at once. One that doubles every five steps leaves time for a warning.
    return replace(layout, steps=50, lr=rates(layout)[0] / 4, lr_growth=2 ** (1 / 5))


PARTS: dict[str, dict[str, Arm]] = {
    "faults": {
        f"{name}, {label}": replace(base, **changes)
        for label, base in (("no faults", FAULT_FREE), ("faults", _FAULTY))
        for name, changes in REMEDIES.items()
    },
    "layer_clip": {
        "off, no faults": replace(FAULT_FREE, grad_clip=NEVER),
        "off, faults": replace(_FAULTY, grad_clip=NEVER),
        **{f"alpha {alpha}, decay 0.95, faults": _layer_clip(_FAULTY, alpha, 0.95) for alpha in (1.5, 2, 3, 10)},
        "alpha 2, decay 0.99, faults": _layer_clip(_FAULTY, 2, 0.99),
        "alpha 2, cumulative, faults": _layer_clip(_FAULTY, 2, None),
        "alpha 2, decay 0.95, published, faults": _layer_clip(_FAULTY, 2, 0.95, published=True),
        **{f"alpha {alpha}, decay 0.95, no faults": _layer_clip(FAULT_FREE, alpha, 0.95) for alpha in (1.5, 2)},
    },
    "discrepancy": {
        "upper clip 0.2": _ROUNDED,
        **{f"rare tokens x {weight}": replace(_ROUNDED, rare_weight=weight) for weight in (1.2, 2, 3)},
        "Gaussian weight noise": replace(_ROUNDED, weight_noise=1.0),
        "upper clip 0.28": replace(_ROUNDED, clip_high=0.28),
        "upper clip 0.2, truncated importance sampling": replace(_ROUNDED, importance_cap=5.0),
        "upper clip 0.28, truncated importance sampling": replace(_ROUNDED, clip_high=0.28, importance_cap=5.0),
    },
    "step_size": {
        **{f"{name}, lr {lr:g}": replace(arm, lr=lr) for name, arm in LAYOUTS.items() for lr in rates(arm)},
        **{f"{name}, rising lr, held-out": _rising(arm) for name, arm in LAYOUTS.items()},
        **{
            f"{name}, rising lr, in-sample": replace(
                _rising(arm), prompts=8, mini_batches=1, gradloc={"step_size_pass": True}
            )
            for name, arm in LAYOUTS.items()
        },
    },
}
