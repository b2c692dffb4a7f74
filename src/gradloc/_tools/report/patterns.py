"""What stands out within a spike, and what recurs across a run."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Any

from gradloc._record import Blamed, Factor, Record, Token
from gradloc._tools.report import words
from gradloc._tools.report.run import Spike

_ORIGIN = "first_bad_layer"


@dataclass(frozen=True)
class Layer:
    """One layer's gradient norm in a spike, and on healthy steps."""

    name: str
    spike: float | None
    healthy: float | None

    @property
    def growth(self) -> float | None:
        return words.over(self.spike, self.healthy)


@dataclass(frozen=True)
class Recurrence:
    """Something that several spikes have in common. `key` names it in a link, however the run goes on."""

    key: str
    label: str
    places: dict[int, int]  # for each of those spikes, where in `Record.blamed` it first stands

    @property
    def spikes(self) -> list[int]:
        return list(self.places)


def factors(item: Blamed) -> list[tuple[str, Factor]]:
    """The known factors, the most unusual first."""
    known = [(words.name(key), factor) for key, factor in (item.factors or {}).items() if factor is not None]
    return sorted(known, key=lambda pair: -_size(pair[1].ratio if pair[1].ratio is not None else _odd(pair[1].value)))


def factor_bar(factor: Factor) -> float:
    """How much of a bar a factor fills: a quarter for each power of ten above the typical value."""
    ratio = _size(factor.ratio if factor.ratio is not None else _odd(factor.value))
    return min(math.log10(max(ratio, 1)) / 4, 1)


def layers_by_growth(record: Record) -> list[Layer]:
    """Layers by their growth over the healthy profile; by their norm where there is no such profile."""
    if record.layers is None:
        return []
    names = record.layers.names
    rows = zip_longest(record.layers.spike[: len(names)], (record.layers.healthy or [])[: len(names)])
    layers = [Layer(name, spike, healthy) for name, (spike, healthy) in zip(names, rows, strict=False)]
    return sorted(layers, key=lambda layer: (-_size(layer.growth), -_size(layer.spike)))


def recurring(spikes: Sequence[Spike]) -> dict[str, list[Recurrence]]:
    """For each kind of thing, those that appear in two or more of the spikes that count, the most frequent first."""
    found = {}
    for title, things in _KINDS.items():
        entries: dict[str, Recurrence] = {}
        for index, spike in enumerate(spikes):
            for key, label, place in () if spike.abandoned or spike.ordinary else things(spike.record):
                if key not in entries:
                    entries[key] = Recurrence(key, label, {})
                entries[key].places.setdefault(index, place)
        repeated = (entry for entry in entries.values() if len(entry.places) > 1)
        found[title] = sorted(repeated, key=lambda entry: -len(entry.places))
    return found


def identity(item: Blamed) -> dict[str, Any]:
    """What names a blamed row's sample from one step to the next. It is empty if nothing does."""
    known = {key: value for key, value in (item.sample or {}).items() if value is not None}
    if known.keys() & {"index", "id"}:
        known.pop("uid", None)  # verl draws a new uid each time that it meets a sample.
    return known if known.keys() - {"data_source"} else {}


def causes(record: Record) -> list[str]:
    """Those of the spike and of all that it blames, and what kept the search from finding one."""
    named = (words.cause(record), words.why(record), *(item.cause for item in record.blamed))
    return [name for name in dict.fromkeys(named) if name and name != words.UNDEFINED]


def _size(value: float | None) -> float:
    return 0 if value is None else abs(value) if math.isfinite(value) else math.inf


def _odd(value: float | None) -> float | None:
    return None if value is None or math.isfinite(value) else value


_Things = Iterator[tuple[str, str, int]]
"""A key, a label, and a place in `Record.blamed`."""


def _tokens(record: Record) -> _Things:
    for place, item in enumerate(record.blamed):
        if isinstance(item, Token):
            yield "padding" if getattr(item, "padding", False) else str(item.token_id), words.token(item), place


def _samples(record: Record) -> _Things:
    for place, item in enumerate(record.blamed):
        if label := ", ".join(f"{key} {value}" for key, value in sorted(identity(item).items(), reverse=True)):
            yield label, label, place


def _layers(record: Record) -> _Things:
    if math.isfinite(record.grad_norm):
        yield from ((layer.name, layer.name, 0) for layer in layers_by_growth(record)[:1])
        return
    named = [(str(name), at) for at, item in enumerate(record.blamed) if (name := (item.evidence or {}).get(_ORIGIN))]
    yield from ((name, name, place) for name, place in named)
    if not named and record.layers:
        # A NaN in the backward pass spreads to every layer below its origin, and to none above.
        bad = [not math.isfinite(norm or 0) for norm in record.layers.spike]
        origins = [
            name for name, (here, above) in zip(record.layers.names, pairwise(bad), strict=False) if here > above
        ]
        yield from ((name, name, 0) for name in origins[-1:])


def _ranks(record: Record) -> _Things:
    return ((str(item.rank), f"rank {item.rank}", place) for place, item in enumerate(record.blamed))


def _causes(record: Record) -> _Things:
    yield from ((item.cause, item.cause, place) for place, item in enumerate(record.blamed) if item.cause)
    if (why := words.why(record)) != words.UNDEFINED:
        yield why, why, 0


_KINDS: dict[str, Callable[[Record], _Things]] = {
    "Tokens": _tokens,
    "Samples": _samples,
    "Layers": _layers,
    "Ranks": _ranks,
    "Causes": _causes,
}
