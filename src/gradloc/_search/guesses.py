"""What the normal pass gives away beyond the estimates: tokens that cancel, and faults inside the model."""

from collections import defaultdict
from statistics import median_low

from gradloc._search.census import FAR, Ranked, Ranking, Signal
from gradloc._search.ranking import follow
from gradloc._search.selection import select, select_tokens
from gradloc._search.state import Search, Suspect


def clear_twins(search: Search) -> None:
    """Large tokens that follow the same text and pull against each other are blamed together, or not at all."""
    estimate = search.census.estimate
    tokens = estimate.tokens[: 2 * search.question.max_culprits]
    smaller = sum(estimate.rows) + sum(each.share for each in estimate.tokens[len(tokens) :])
    groups: dict[int, list[Ranked]] = defaultdict(list)
    for each in tokens:
        if each.share > smaller:
            groups[each.prefix].append(each)
    for group in groups.values():
        net, selection = sum(each.sign * each.share**0.5 for each in group), select_tokens(t.token for t in group)
        # While the others take away at most half of the largest, it can be confirmed by itself: see `is_guilty`.
        if not abs(net) < group[0].share ** 0.5 / 2:
            continue
        if net**2 > smaller and len(group) <= search.room("token") and search.probe(selection).norm > search.allowed:
            for each in group:
                search.take_out(search.token(each.token))
        else:
            search.cleared = select(search.cleared + selection)


def follow_signal(search: Search) -> None:
    """Where the backward signal grows far beyond what the cotangents account for, blame the input or the token."""
    by_source: dict[int, dict[int, Signal]] = defaultdict(dict)
    for index, signal in _hot_rows(search).items():
        by_source[signal.source_id][index] = signal
    for rows in by_source.values():
        if search.explained or not _blame_inputs(search, rows):
            break
    # The fault lies above the inputs. After two probes in vain, a sweep is the better bet than a third guess.
    if by_source and len(search.path) - len(search.taken) < 2:
        follow(search, _predicted_tokens(search), measured=False)


def _predicted_tokens(search: Search) -> Ranking:
    """Each hot row's signal, put down to the token that its last strong position predicts."""
    rows = search.census.rows
    tokens = [
        Ranked(rows[index].span[0] + signal.loss_token, signal.energy, weight=0)
        for index, signal in _hot_rows(search).items()
        if signal.loss_token is not None
    ]
    rest = _energy(_open_signals(search)) - sum(each.share for each in tokens)
    return Ranking(tokens=tokens, rows=[0.0] * len(rows), auxiliary=rest)


def _open_signals(search: Search) -> dict[int, Signal]:
    return {index: signal for index in search.whole_rows if (signal := search.census.rows[index].signal)}


def _hot_rows(search: Search) -> dict[int, Signal]:
    """Rows whose signal is far too large, and comes from a few positions. They count if they hold most of it."""
    signals, estimates = _open_signals(search), search.census.row_estimates
    if not signals:
        return {}
    gain = median_low(signal.calm_energy / estimates[index] for index, signal in signals.items())
    hot = {
        index: signal
        for index, signal in sorted(signals.items(), key=lambda pair: -pair[1].energy)
        if signal.energy > FAR**2 * gain * estimates[index] and (signal.cliff or signal.energy > 2 * signal.calm_energy)
    }
    return hot if _energy(hot) > _energy(signals) / 2 else {}


def _energy(signals: dict[int, Signal]) -> float:
    return sum(signal.energy for signal in signals.values())


def _blame_inputs(search: Search, rows: dict[int, Signal]) -> bool:
    """Inputs are guilty if their rows hold the remainder, and turn ordinary once the signal is blocked there."""
    census, remainder = search.census, search.remainder.norm
    first = census.rows[next(iter(rows))].micro_batch
    tried = {index: signal for index, signal in rows.items() if census.rows[index].micro_batch == first}
    unblocked = remainder * (_energy(tried) / _energy(_open_signals(search))) ** 0.5
    attempts = [{index: each.sources for index, each in rows.items()}, {i: each.strong for i, each in rows.items()}]
    for inputs in attempts[: 1 + (attempts[0] != attempts[1])]:
        blocked = search.probe_blocked(select(census.rows[index].span for index in tried), inputs)
        if blocked.norm <= min(search.question.limit, unblocked / 2):
            suspect = Suspect("input", select(census.rows[index].span for index in rows), inputs=inputs)
            if not search.probe(suspect.selection).norm > max(2 * blocked.norm, search.allowed / 2):
                return False
            search.take_out(suspect)
            return True
        # The last layer lies above every input. If it is far too large by itself, blocking more cannot help.
        if blocked.layers and blocked.layers[-1] > search.question.limit:
            return False
    return False
