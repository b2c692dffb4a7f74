"""The study's figures, as Markdown."""

from statistics import fmean

from ..markdown import table
from .arms import ARMS
from .scoring import METHODS

_OTHERS = ("first", "stingy")  # the sound sources, without which each run is repeated too


def of_runs(runs):
    rows = []
    for arm in ARMS:
        if own := [run for run in runs if run["arm"] == arm]:
            rows.append([arm, *(_score(own, method) for method in METHODS)])
    reruns = [run for run in runs if "without" in run]
    rows.append(
        ["the rerun is better", *(f"{sum(_better(run, m) for run in reruns)} of {len(reruns)}" for m in METHODS)]
    )
    yield table(["Run", *METHODS], rows)
    by_arm = ((arm, [run for run in reruns if run["arm"] == arm]) for arm in ARMS)
    yield table(
        ["Final accuracy", "All data", "Without the culprit", *(f"Without `{source}`" for source in _OTHERS)],
        [
            [arm, f"{fmean(run['accuracy'] for run in own):.2f}"]
            + [f"{fmean(run['without'][source] for run in own):.2f}" for source in ("suspect", *_OTHERS)]
            for arm, own in by_arm
            if own
        ],
    )


def _score(runs, method):
    if "auc" in runs[0]:
        return f"AUC {fmean(run['auc'][method] for run in runs):.2f}"
    return f"{sum(_is_right(run['named'][method], run['culprit']) for run in runs)} of {len(runs)}"


def _is_right(named, culprit):
    """The culprit, and no other source or term. Where nothing is wrong, nothing at all, not even a token."""
    return [each for each in named if each[0] in ("data_source", "term")] == [culprit] if culprit else not named


def _better(run, method):
    """Than the mean of the reruns without another source."""
    named = [label for facet, label in run["named"][method] if facet == "data_source"][:1]
    others = [accuracy for source, accuracy in run["without"].items() if source not in named]
    return bool(named) and run["without"][named[0]] > fmean(others)
