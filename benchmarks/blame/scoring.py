"""One run, and whom each method names in it."""

import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch

from gradloc._probe.targets import BUILT_IN
from gradloc._tools.report.effects import on_targets
from gradloc._tools.report.load import load

from .arms import ARMS, CANDIDATES, SUSPECT, WrongTenth
from .training import SOURCES

BLAME = "Blame"
METHODS = (BLAME, "Lowest reward", "Largest share", "What the reward selects for")


def judge(task, arm, seed, size):
    """For each method: what it names, or for the wrong tenth its AUC. With reruns, their accuracies too."""
    experiment = ARMS[arm](task, seed, size)
    built_in = {name: each for name, each in (BUILT_IN | CANDIDATES).items() if name == experiment.target}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(BUILT_IN, built_in, clear=True):
        result = {"task": task.name, "arm": arm, "seed": seed, "accuracy": experiment.train(Path(folder))}
        run = load(folder)
        target, profiles = on_targets(run)[experiment.target], [each.record.profile for each in run.profiles]
    if isinstance(experiment, WrongTenth):
        scores = _baselines(experiment, profiles, "sample", lambda index: index)
        scores[BLAME] = {int(each.label): each.effect for each in target.facets["sample"]}
        return result | {"auc": {name: _auc(each, experiment.wrong) for name, each in scores.items()}}
    scores = _baselines(experiment, profiles, "data_source", lambda index: experiment.source[index])
    named = {name: [["data_source", SOURCES[min(each, key=each.get)]]] for name, each in scores.items()}
    if (terms := _shares(profiles, "term")) and max(terms, key=terms.get) != "policy":
        named["Largest share"] = [["term", max(terms, key=terms.get)]]
    named[BLAME] = [[facet, each.label] for facet, each in target.named]
    result |= {"named": named, "culprit": experiment.culprit and list(experiment.culprit)}
    result["errors"] = {each.label: each.effect / (each.error or 1) for each in target.facets["data_source"]}
    if experiment.culprit == SUSPECT and experiment.target == "validation":
        result["without"] = {
            source: experiment.train(leave_out={at for at in range(size.pool) if experiment.of(source, at)})
            for source in SOURCES
            if source != "second" or any(["data_source", source] in each for each in named.values())
        }
    return result


def _baselines(experiment, profiles, facet, key_of):
    """Each method's score for each source or prompt. The lowest is the most suspect."""
    index, rewards, advantages, lengths = map(torch.cat, zip(*experiment.seen, strict=True))
    keys, shares = key_of(index), _shares(profiles, facet)
    own = {key: keys == key for key in keys.unique().tolist()}
    label = SOURCES.__getitem__ if facet == "data_source" else str
    # Advantages add up to 0 in each group, so this is their covariance with the length.
    pushes = {key: float((advantages * lengths)[mask].mean()) for key, mask in own.items()}
    return {
        "Lowest reward": {key: float(rewards[mask].mean()) for key, mask in own.items()},
        "Largest share": {key: -shares.get(label(key), 0) for key in own},
        "What the reward selects for": {key: -abs(push) for key, push in pushes.items()},
    }


def _shares(profiles, facet):
    sums = defaultdict(float)
    for each in (each for profile in profiles for each in profile.facets.get(facet, ())):
        sums[each.label] += each.share
    return sums


def _auc(scores, wrong):
    """The chance that a wrong prompt scores below a sound one. A prompt that was never measured scores 0."""
    values = torch.tensor([scores.get(at, 0.0) for at in range(len(wrong))])
    return float((values[~wrong][:, None] - values[wrong]).sign().add(1).mean() / 2)
