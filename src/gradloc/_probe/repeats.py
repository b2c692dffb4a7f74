"""How far a replay is from the recorded pass, as a fraction. It takes no further pass to tell."""

import math

import torch
from torch import Tensor

from gradloc._backends.base import Replayed
from gradloc._probe.tokens import TokenTable, on_host

# Log-probs that happen to be nearly equal, as a new model's are, count as this far apart.
_LEAST_SPREAD = 0.1


def output_difference(table: TokenTable, result: Replayed) -> float:
    """The largest among the outputs that the loss uses: the mean change beyond rounding, over the output's spread.

    Noise that moves the outputs by some part of their spread moves the gradient by about that part of its norm.
    """
    largest = 0.0
    for index in {0, *table.per_token}:
        if (output := result.outputs[index]) is None:
            return math.inf
        before, after = table.output(index), on_host(output)
        counted = (table.weights > 0) & before.isfinite() & after.isfinite()
        if bool(counted.any()):
            before, after = before[counted], after[counted]
            rounding = torch.finfo(table.recorded.computed_in).eps * float(before.abs().mean())
            spread = max(float((before - before.median()).abs().mean()), _LEAST_SPREAD)
            largest = max(largest, (float((after - before).abs().mean()) - rounding) / spread)
    return largest


def signal_difference(table: TokenTable, result: Replayed, rows: Tensor) -> float:
    """That of the backward signal, in `rows` whose cotangents were the recorded ones."""
    if result.signal is None or table.recorded.signal is None:
        return 0.0
    before, after = (on_host(table.by_input(each))[rows] for each in (table.recorded.signal, result.signal))
    counted = before.isfinite() & after.isfinite() & (before > 0)
    return float((after / before - 1)[counted].abs().mean()) if bool(counted.any()) else 0.0
