"""The demo's planted fault, for any host: the sampler and the trainer disagree about one token.

One rollout log-prob is lowered by `DROP`. With untruncated importance weights, that token then weighs e^12 times as
much as its neighbours. GradLoc is not told: `planted.json` is read only after the run.
"""

import json
import os
import random
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

DROP = 12.0
FIRST_STEP = 2  # One clean step comes first.
MOST_STEPS = 8  # A step in which no token qualifies leaves the fault to the next.
FILE_VARIABLE = "GRADLOC_DEMO_PLANTED"
ANNOUNCEMENT = "Planted fault:"
_UNSURE = 0.5  # A token that the model is sure of has almost no gradient, whatever its weight.


def is_due(global_step: int) -> bool:
    return global_step >= FIRST_STEP and not os.path.exists(os.environ[FILE_VARIABLE])


def choose(log_probs: "Tensor", mask: "Tensor", has_advantage: "Tensor") -> tuple[int, int] | None:
    """The row and position of a random token that the model is unsure of, in a row that has an advantage."""
    candidates = (mask.bool() & has_advantage[:, None] & (log_probs.exp() < _UNSURE)).nonzero().tolist()
    return tuple(random.SystemRandom().choice(candidates)) if candidates else None


def announce(*, global_step: int, position: int, token_id: int, token_text: str, **details: Any) -> None:
    """Write `planted.json`, and say so on standard output."""
    planted = {"global_step": global_step, "position": position, "token_id": token_id, "token_text": token_text}
    Path(os.environ[FILE_VARIABLE]).write_text(json.dumps(planted | details, indent=2) + "\n")
    print(
        f"{ANNOUNCEMENT} in step {global_step}, the rollout log-prob of token {token_text!r} at position {position} "
        f"of one response was lowered by {DROP:g}.",
        flush=True,
    )
