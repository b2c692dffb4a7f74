"""What the page's script is given: the list of spikes, the profiles and the downloads, within a bounded size."""

import base64
import gzip
import io
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from gradloc._record import Conclusion, OfOneStep
from gradloc._tools.report import glossary, patterns, profiles, tables, words
from gradloc._tools.report.run import Run
from gradloc._tools.report.timeline import finite, label

_MOST_PROFILES, _MOST_LABELS = 200, 8
_MOST_CELLS = 300_000  # in the table of metrics. So many add 3 MB to the page, and half a second to writing it.


@dataclass(frozen=True)
class Download:
    """One table. `packed` is None if it is too large for the page."""

    name: str
    meaning: str
    packed: str | None


class _Full(Exception):
    """A table has outgrown its room."""


class _Room(io.BytesIO):
    """A file that takes a given number of bytes, and raises `_Full` once when they are passed."""

    def __init__(self, size: float) -> None:
        super().__init__()
        self._size = size

    def write(self, data: Any) -> int:
        if self.tell() > self._size:
            self._size = math.inf
            raise _Full
        return super().write(data)


def pack(value: Any) -> str:
    return pack_bytes(msgspec.json.encode(value))


def pack_bytes(data: bytes) -> str:
    """Gzipped, in base64. The browser unpacks it, and nothing in it can end the element around it."""
    return base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()


def entries(run: Run) -> list[dict[str, Any]]:
    """A line of the list for each record. `address` names it in a link, and stays the same as the run goes on."""
    seen, listed = Counter[object](), []
    for spike in run.listed:
        record = spike.record
        seen[record.update] += 1
        numbers = (*record.update, seen[record.update] - 1)
        listed.append(
            {
                "address": dict(zip(("step", "epoch", "mini", "repeat"), numbers, strict=True)),
                "norm": words.number(record.grad_norm),
                "verdict": words.safe(record.verdict),
                "causes": [words.safe(cause) for cause in patterns.causes(record)],
                "why": words.safe(words.why(record)),
                "blamed": words.safe(words.blamed(record)),
                "abandoned": spike.abandoned,
            }
        )
    return listed


def recurrences(found: dict[str, list[patterns.Recurrence]]) -> dict[str, Any]:
    """By the name that each kind has in a link."""
    return {
        title.lower()[:-1]: [
            {"key": words.safe(each.key), "label": words.safe(each.label), "places": each.places} for each in kind
        ]
        for title, kind in found.items()
    }


def profile(record: OfOneStep, usual: profiles.Usual, most_facets: int) -> dict[str, Any] | None:
    if record.profile is None:
        return None
    facets = profiles.facets(record.profile, usual, _MOST_LABELS)
    shown = profiles.standing_out(facets, most_facets) if len(facets) > most_facets else facets
    return {
        "step": record.global_step,
        "caption": words.safe(profiles.caption(record, record.profile)),
        "leftOut": len(facets) - len(shown),
        "facets": {
            words.safe(name): [
                [words.safe(bar.label), *(finite(part, 3) for part in (bar.share, bar.token_share, bar.usual))]
                for bar in bars
            ]
            for name, bars in shown.items()
        },
    }


def run_profiles(run: Run, conclusion: Conclusion, usual: profiles.Usual) -> dict[str, Any] | None:
    """An even choice of the run's profiles, one for each step, and the one to open with."""
    steps = profiles.series(run)
    if not steps:
        return None
    opening = steps[profiles.most_telling(steps, conclusion)]
    chosen = [*steps[:: math.ceil(len(steps) / _MOST_PROFILES)], steps[-1], opening]
    by_step = {record.global_step: record for record in chosen}
    shown = [profile(by_step[step], usual, len(glossary.FACETS)) or {} for step in sorted(by_step)]
    first = by_step[opening.global_step].profile
    arranged = profiles.facets(first, usual, _MOST_LABELS) if first else {}
    # Samples and tokens seldom come back, so their shares make no curves.
    steady = {name: bars for name, bars in arranged.items() if name not in ("sample", "token")}
    return {
        "all": shown,
        "step": opening.global_step,
        "facet": words.safe(next(iter(profiles.standing_out(steady or arranged, 1)), "")),
        "labels": {bar[0]: label(bar[0]) for each in shown for bars in each["facets"].values() for bar in bars},
    }


def downloads(run: Run, room: int) -> Sequence[Download]:
    """The tables that have rows, as gzipped CSV in base64. Each in turn is embedded if it fits in `room` bytes."""
    offered = []
    for name, make in tables.TABLES.items():
        file, packed = _Room(room * 3 / 4), None
        if name == "metrics" and _cells(run) > _MOST_CELLS:
            offered.append(Download(name, glossary.TABLES[name], None))
            continue
        try:
            with gzip.open(file, "wt", 1, encoding=tables.CSV_ENCODING, newline="") as text:
                if not tables.write_csv(make(run), text):
                    continue
            packed = base64.b64encode(file.getvalue()).decode()
            room -= len(packed)
        except _Full:
            pass
        offered.append(Download(name, glossary.TABLES[name], packed))
    return offered


def _cells(run: Run) -> int:
    """About how many the table of metrics has."""
    return len(run.steps) * max((len(glossary.series(row)) for row in islice(run.log.rows, 2)), default=0)
