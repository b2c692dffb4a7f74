"""The backward signal, by input position."""

from torch import Tensor

from gradloc._backends.places import places_of
from gradloc._backends.recorded import RecordedPass
from gradloc._search.census import FAR, Signal

# More strong positions than this make a row that is loud as a whole, which no input explains.
_MOST_STRONG = 32


def fed_places(recorded: RecordedPass, sequence_slice: int) -> Tensor | None:
    """For each position that the model saw, its flat index in `input_ids`, or -1 for filler. None if none is known."""
    places = None if recorded.fed_ids is None else places_of(recorded.fed_ids, recorded.batch, sequence_slice)
    return places if places is not None and bool((places >= 0).any()) else None


def by_input(values: Tensor, places: Tensor, recorded: RecordedPass) -> Tensor:
    """Move one value for each fed position into the layout of `input_ids`."""
    spread = values.new_zeros(recorded.batch.input_ids.numel())
    spread[places[places >= 0]] = values[places >= 0]
    return spread.view(recorded.batch.input_ids.shape)


def summarize(signal: Tensor, ids: Tensor, live: Tensor, estimate: Tensor) -> Signal | None:
    """One row's signal, given which of its response's tokens are `live`, and their estimates."""
    if not bool(signal.isfinite().all()) or not bool(signal.any()):
        return None
    # Strong positions lie above the last wide gap. Without one, the peak stands for them.
    top = signal.topk(min(len(signal), _MOST_STRONG + 1))
    gaps = (top.values[:-1] > FAR * top.values[1:]) & (top.values[1:] > 0)
    strong = top.indices[: int(gaps.nonzero().max()) + 1 if bool(gaps.any()) else 1]
    # A signal that explodes higher up leaks to earlier positions, perhaps more than it stays. The source is the last.
    last = int((signal >= top.values[0] / FAR).nonzero().max())
    # A bad embedding explodes wherever its token stands.
    sources = sorted({last, *strong[ids[strong] == ids[last]].tolist()})
    # That leak can cover any number of positions, and outweigh its source. It still ends there, as at a cliff.
    before, after = signal[:last], signal[last + 1 :]
    level = after.max() if bool(after.any()) else before[before > 0].median()
    predicted = last + 1 - (len(ids) - len(live))
    return Signal(
        energy=float(signal.square().sum()),
        calm_energy=float(signal.index_fill(0, strong, 0).square().sum()),
        cliff=bool(signal[last] > FAR * level),
        source_id=int(ids[last]),
        sources=tuple(sources),
        strong=tuple(sorted(strong.tolist())),
        loss_token=int(live[:predicted].sum()) if 0 <= predicted < len(live) and bool(live[predicted]) else None,
        least_gain=_least_gain(signal, estimate),
    )


def _least_gain(signal: Tensor, estimate: Tensor) -> float:
    """A fault in the data amplifies some positions of a row. One in the device amplifies even the calmest."""
    at_tokens, heavy = signal[-len(estimate) - 1 : -1], estimate > estimate.max() / FAR
    if len(at_tokens) != len(estimate) or not bool(heavy.any()):
        return 0.0
    return float((at_tokens[heavy] / estimate[heavy]).min())
