"""The optional forward pass that measures how far an update has moved the rows that it trained on."""

from gradloc._backends.base import Backend, Replay
from gradloc._backends.recorded import RecordedPass
from gradloc._log import Log
from gradloc._measure.health import Health, in_sample_sums
from gradloc._probe.collectives import Collectives, RankFailed


def measure_update(backend: Backend, recorded: list[RecordedPass], health: Health, log: Log) -> None:
    ranks = Collectives(backend)
    try:
        with ranks.together(), backend.undisturbed(*recorded):
            results = backend.replay([Replay(each) for each in recorded], ranks.agree)
            after = [result.outputs[0] for result in results]
            seen = [(a, b) for a, b in zip(recorded, after, strict=True) if b is not None]
            sums = in_sample_sums(seen, recorded[0].device) * backend.topology.speaks
            ranks.agree()
            health.update_in_sample(ranks.add_up(sums))
    except RankFailed as failure:
        log.once_for_all("the step-size pass failed", failure)
