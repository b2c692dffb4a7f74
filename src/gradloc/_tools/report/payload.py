"""What the page's script is given: the list of spikes, the profiles and the downloads, within a bounded size."""

import base64
import gzip
import io
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from gradloc._record import Conclusion, KeptResponse, OfOneStep
from gradloc._tools.report import glossary, patterns, profiles, responses, tables, words
from gradloc._tools.report.run import Run
from gradloc._tools.report.timeline import finite, label

_MOST_PROFILES, _MOST_LABELS = 200, 8
_MOST_CHARACTERS = 3_000_000  # of kept responses, with their prompts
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
                "verdict": words.safe(words.verdict_name(record)),
                "causes": [words.safe(cause) for cause in patterns.causes(record)],
                "why": words.safe(words.why(record)),
                "blamed": words.safe(words.blamed(record)),
                "items": len(record.blamed),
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


def kept_responses(run: Run) -> tuple[dict[str, Any], dict[int, list[dict[str, Any]]]]:
    """Which steps' responses the page has, and those by step. The quoted ones and those near an onset come first."""
    quotes, every = responses.quotes(run), sorted(run.responses)
    quoted = [quotes.before, quotes.after] if quotes else []
    opening = [each.step if each else None for each in quoted] or [
        every[0] if every[1:] else None,
        every[-1] if every else None,
    ]
    onsets = [run.diagnosis.conclusion.since_step or 0, *(each.since_step for each in run.diagnosis.symptoms)]
    near = [step for onset in onsets for step in every[max(bisect_left(every, onset) - 2, 0) :][:4]]
    spread = [step for shift in reversed(range(len(every).bit_length())) for step in every[:: 1 << shift]]
    kept, room, left_out = dict[int, list[dict[str, Any]]](), _MOST_CHARACTERS, 0
    for step in dict.fromkeys(each for each in (*opening, *near, *spread) if each is not None):
        if room <= 0:
            left_out += 1
        elif found := responses.kept_at(run, step):
            chosen = {id(one): each.chosen for each in quoted if each for one in found if one == each.kept}
            cards = [_card(each, chosen.get(id(each), "")) for each in found]
            kept[step] = sorted(cards, key=lambda card: not card["chosen"])
            room -= sum(len(card["prompt"]) + len(card["response"]) for card in cards)
    return {
        "steps": sorted(kept),
        "opening": [each if each in kept else None for each in opening],
        "leftOut": left_out,
    }, kept


def _card(kept: KeptResponse, chosen: str) -> dict[str, Any]:
    reward = responses.reward(kept)
    facts = words.count(kept.response.length, "token"), reward and f"reward {reward}", words.sample(kept), chosen
    texts = {name: responses.excerpt(getattr(kept, name), whole=True) for name in ("prompt", "response")}
    lines = {name: "\n".join(map(words.safe, text.split("\n"))) for name, text in texts.items()}
    return lines | {"title": words.safe(" · ".join(filter(None, facts))), "chosen": bool(chosen)}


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
