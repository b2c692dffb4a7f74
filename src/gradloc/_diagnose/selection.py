"""Who pushes a drift in length or truncation: what the reward selected for when the drift began."""

import math
from statistics import fmean, pstdev

from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import percent

_SLIGHT = 0.1  # a correlation. Under it, the trait accounts for less than 1% of the advantages' variance
_ERRORS = 2
# For each symptom: the trait, the direction of its drift, and the response that would have to win.
_DRIFTS = {
    "length_growth": ("length", 1, "the longer response"),
    "length_collapse": ("length", -1, "the shorter response"),
    "truncation": ("cut_off", 1, "a response that is cut off"),
}


def note_pushers(run: Run, symptom: str, since: int) -> None:
    """Call it when a symptom is found. Once a drift has run its course, the responses no longer differ in the trait."""
    (trait, sign, _), totals = _DRIFTS[symptom], run.totals
    for key in [key for key in totals if key.startswith(f"{symptom} ")]:
        del totals[key]
    pushes = run[f"{trait}_selection"]
    steps = pushes.steps[max(len(pushes.until_step(since)) - PATIENCE, 0) :]
    if len(steps) < SHORTEST:
        return

    def mean(key: str) -> float:
        return sum(run.series[key].from_step(steps[0])) / len(steps)

    values = [sign * each for each in pushes.from_step(steps[0])]
    push, error = fmean(values), _ERRORS * pstdev(values) / math.sqrt(len(values) - 1)
    if push > max(error, _SLIGHT) or push + error < _SLIGHT:
        totals[f"{symptom} push"] = push
    for prefix in (f"{trait}_by_part/", f"{trait}_by_source/") if push > _SLIGHT else ():
        shares = {key: sign * mean(key) / push for key in run.series if key.startswith(prefix)}
        if shares and shares[key := max(shares, key=shares.__getitem__)] > 0.5:
            decides = key.replace(prefix, "decided_by/", 1)
            if "_by_source/" in prefix:
                totals[f"{symptom} source {key.removeprefix(prefix)}"] = min(shares[key], 1)
            elif decides in run.series:
                totals[f"{symptom} part {key.removeprefix(prefix)}"] = mean(decides)


def pushers(run: Run, symptom: str) -> str:
    """What follows a symptom's sentence; nothing if the log does not show who pushed."""
    if (push := run.totals.get(f"{symptom} push")) is None:
        return ""
    winner = _DRIFTS[symptom][2]
    if push <= _SLIGHT:
        return f" Within groups, the reward did not favor {winner}."
    text = f" Within groups, {winner} won: the correlation with the advantage was {push:.2f}."
    for key, share in run.totals.items():
        if key.startswith(prefix := f"{symptom} part "):
            name = key.removeprefix(prefix)
            text += f" Most of that came from the reward part `{name}`, which decided {percent(share)} of the groups."
        elif key.startswith(prefix := f"{symptom} source "):
            text += f" The data source `{key.removeprefix(prefix)}` gave {percent(share)} of the push."
    return text
