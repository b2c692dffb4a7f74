"""What stands out within a spike, and what recurs across a run."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from gradloc._record import Blamed, Factor, Record, Token
from gradloc._tools.report import words


@dataclass(frozen=True)
class Layer:
    name: str
    spike: float | None
    healthy: float | None

    @property
    def growth(self) -> float | None:
        return words.over(self.spike, self.healthy)


@dataclass(frozen=True)
class Recurrence:
    label: str
    spikes: list[int]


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


def recurring(records: Sequence[Record]) -> dict[str, list[Recurrence]]:
    """For each kind of thing, those that appear in two or more spikes, the most frequent first."""
    found = {}
    for title, things in _KINDS.items():
        spikes: dict[Hashable, list[int]] = defaultdict(list)
        labels: dict[Hashable, str] = {}
        for index, record in enumerate(records):
            for key, label in dict(things(record)).items():
                spikes[key].append(index)
                labels.setdefault(key, label)
        repeated = [Recurrence(labels[key], indices) for key, indices in spikes.items() if len(indices) > 1]
        found[title] = sorted(repeated, key=lambda entry: -len(entry.spikes))
    return found


def _size(value: float | None) -> float:
    return 0 if value is None else abs(value) if math.isfinite(value) else math.inf


def _odd(value: float | None) -> float | None:
    return None if value is None or math.isfinite(value) else value


_Things = Iterator[tuple[Hashable, str]]


def _tokens(record: Record) -> _Things:
    return ((item.token_id, words.token(item)) for item in record.blamed if isinstance(item, Token))


def _samples(record: Record) -> _Things:
    for item in record.blamed:
        identity = {key: value for key, value in (item.sample or {}).items() if value is not None}
        if "index" in identity:
            identity.pop("uid", None)  # verl draws a new uid each time that it meets a sample.
        if identity.keys() - {"data_source"}:
            label = ", ".join(f"{key} {value}" for key, value in sorted(identity.items(), reverse=True))
            yield label, label


def _layers(record: Record) -> _Things:
    # A NaN spreads to every layer below its origin, so such a profile singles out none.
    if math.isfinite(record.grad_norm):
        yield from ((layer.name, layer.name) for layer in layers_by_growth(record)[:1])


def _ranks(record: Record) -> _Things:
    return ((item.rank, f"rank {item.rank}") for item in record.blamed)


def _causes(record: Record) -> _Things:
    return ((cause, cause) for cause in (record.cause, *(item.cause for item in record.blamed)) if cause)


_KINDS: dict[str, Callable[[Record], _Things]] = {
    "Tokens": _tokens,
    "Samples": _samples,
    "Layers": _layers,
    "Ranks": _ranks,
    "Causes": _causes,
}
