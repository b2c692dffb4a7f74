"""Choose how much of each spike goes into the page, so that its size is bounded however long the run."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from gradloc._record import Blamed, Record, RowText
from gradloc._runlog.errors import Unusable
from gradloc._tools.report import excerpt, payload, profiles, timeline, words
from gradloc._tools.report.patterns import Recurrence
from gradloc._tools.report.run import Spike

_MOST_LINKED = 5_000


@dataclass(frozen=True)
class Allowance:
    """What one spike may embed."""

    tokens: int
    blamed: int
    probes: int
    facets: int

    @classmethod
    def among(cls, spikes: list[Spike]) -> "Allowance":
        """Equal parts for the spikes that were searched. In a collapsing run most were not, and need none."""
        searched = max(sum(bool(spike.record.blamed or spike.record.path) for spike in spikes), 1)
        return cls(
            max(400_000 // searched, 48),
            max(2_000 // searched, 1),
            max(12_000 // searched, 4),
            max(6_000 // searched, 1),
        )


@dataclass(frozen=True)
class Shown:
    """One blamed thing. `response` is for the page's script; without it, `passage` stands in."""

    item: Blamed
    place: int  # in `Record.blamed`
    brief: bool  # it is beyond the allowance, and here only because a link leads to it
    prompt: str
    response: dict[str, Any] | None
    passage: excerpt.Passage | None


@dataclass(frozen=True)
class Detail:
    """What the page holds of one spike. `data` is for its script."""

    shown: list[Shown]
    data: dict[str, Any]
    notes: list[str]
    left_out: list[str]


def linked_places(entries: Iterable[Recurrence], allowance: Allowance) -> defaultdict[int, set[int]]:
    """For each spike, the places beyond the allowance that a recurring entry leads to, as far as there is room.

    Every entry's first spike comes before any entry's second, since that is the one that a click opens.
    """
    in_turn = filter(None, chain.from_iterable(zip_longest(*(entry.places.items() for entry in entries))))
    linked, room = defaultdict[int, set[int]](set), _MOST_LINKED
    for index, place in in_turn:
        if room and place >= allowance.blamed and place not in linked[index]:
            linked[index].add(place)
            room -= 1
    return linked


def detail(spike: Spike, allowance: Allowance, linked: Collection[int], usual: profiles.Usual) -> Detail:
    """`linked` are places in `Record.blamed` that must be shown, whatever the allowance."""
    record, blamed = spike.record, spike.record.blamed
    items = blamed[: allowance.blamed]
    notes = words.caveats(record)
    try:
        texts = spike.texts() if items else {}
    except Unusable as error:
        texts = {}
        notes.append(f"The texts in {spike.file.name} are left out: {error}.")

    keys = [key for key in dict.fromkeys((item.rank, item.row) for item in items) if key in texts]
    budget = allowance.tokens // max(len(keys), 1)
    rows = [_row(texts[key], record, items, budget) for key in keys]
    shown = []
    for place, item in enumerate(items):
        key = item.rank, item.row
        text = texts.get(key)
        position = excerpt.response_position(item, text) if text else None
        response = None
        if text and text.tokens:
            response = {"row": keys.index(key), "focus": excerpt.darkest(text) if position is None else position}
            response["measured"] = text.shades_source == "measured"
        # A token in the prompt or the padding is not in the response, so it needs a passage of its own.
        apart = position is None and (response is None or type(item) is not Blamed)
        prompt = excerpt.shorten(text.prompt or "", max(2 * budget, 200)) if text else ""
        shown.append(Shown(item, place, False, prompt, response, excerpt.passage(item, None, 0) if apart else None))
    for place in sorted(place for place in linked if place >= len(items) > 0):
        item = blamed[place]
        shown.append(Shown(item, place, True, "", None, excerpt.passage(item, texts.get((item.rank, item.row)), 8)))

    left_out = []
    if hidden := sum(row["length"] - sum(len(part["tokens"]) for part in row["parts"]) for row in rows):
        left_out.append(words.count(hidden, "response token"))
    if more := len(record.blamed) - len(items):
        left_out.append(f"the details of {more:,} more blamed")
    if len(record.path) > allowance.probes:
        left_out.append(words.count(len(record.path) - allowance.probes, "early probe"))
    profile = payload.profile(record, usual, allowance.facets)
    if profile and profile["leftOut"]:
        left_out.append(f"{words.count(profile['leftOut'], 'facet')} of the profile")
    data = {"rows": rows, "layers": timeline.layer_profile(record, [item.layers for item in items]), "profile": profile}
    return Detail(shown, data, notes, left_out)


def _row(text: RowText, record: Record, shown: list[Blamed], budget: int) -> dict[str, Any]:
    def positions(items: list[Blamed]) -> list[int]:
        here = (excerpt.response_position(i, text) for i in items if (i.rank, i.row) == (text.rank, text.row))
        return [position for position in here if position is not None]

    parts = [
        {
            "start": window.start,
            "tokens": [
                words.safe(token) if "\n" not in token else _lines(token) for token in _cut(text.tokens, window)
            ],
            "shades": [excerpt.shade(value) for value in _cut(text.shades or [], window)],
        }
        for window in excerpt.windows(len(text.tokens), positions(shown) or [excerpt.darkest(text)], budget)
    ]
    marks = [
        [span.start, span.stop] for span in (excerpt.character_span(text.tokens, p) for p in positions(record.blamed))
    ]
    return {"length": len(text.tokens), "parts": parts, "marks": marks}


def _cut(values: list[Any], window: range) -> list[Any]:
    return values[window.start : window.stop]


def _lines(token: str) -> str:
    """A line break is kept, after a sign that can carry the token's shade."""
    return "↵\n".join(map(words.safe, token.split("\n")))
