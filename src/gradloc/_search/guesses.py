"""What the normal pass gives away: tokens that cancel, large estimates, and inputs where the signal explodes."""

from collections import defaultdict
from statistics import median_low

from gradloc._search.census import FAR, Ranked, Ranking, Signal
from gradloc._search.probe import Unfinished
from gradloc._search.ranking import follow
from gradloc._search.selection import select, select_tokens
from gradloc._search.state import Search, Suspect


def guess(search: Search) -> None:
    try:
        _clear_twins(search)
        follow(search, search.census.estimate, measured=False)
        while not search.explained and _blame_inputs(search):
            pass
        # After two probes in vain, a sweep is the better bet than a third guess.
        if not search.explained and len(search.path) - len(search.taken) < 2:
            follow(search, _predicted_tokens(search), measured=False)
    except Unfinished as end:
        if end.reason != "budget":  # sweeps and replays lie outside the budget, and the next probe raises again
            raise


def _clear_twins(search: Search) -> None:
    """Large tokens that follow the same text and pull against each other are blamed together, or not at all."""
    estimate = search.census.estimate
    tokens = estimate.tokens[: 2 * search.settings.max_culprits]
    smaller = sum(estimate.rows) + sum(each.share for each in estimate.tokens[len(tokens) :])
    groups: dict[int, list[Ranked]] = defaultdict(list)
    for each in tokens:
        if each.share > smaller:
            groups[each.prefix].append(each)
    for group in groups.values():
        net, selection = sum(each.sign * each.share**0.5 for each in group), select_tokens(t.token for t in group)
        if not abs(net) < group[0].share ** 0.5 / 2:  # the largest is not cancelled, and can be confirmed by itself
            continue
        if net**2 > smaller and len(group) <= search.room("token") and search.probe(selection).norm > search.allowed:
            for each in group:
                search.take_out(search.token(each.token))
        else:
            search.cleared = select(search.cleared + selection)


def _blame_inputs(search: Search) -> bool:
    """Inputs are guilty if their rows hold the remainder, and turn ordinary once the signal is blocked there."""
    rows, (hot, total) = search.census.rows, _hot_rows(search)
    if not hot:
        return False
    hottest = next(iter(hot))
    hot = {index: signal for index, signal in hot.items() if signal.source_id == hot[hottest].source_id}
    tried = {index: signal for index, signal in hot.items() if rows[index].micro_batch == rows[hottest].micro_batch}
    unblocked = search.remainder.norm * (_energy(tried) / total) ** 0.5
    attempts = [{index: each.sources for index, each in hot.items()}, {i: each.strong for i, each in hot.items()}]
    for inputs in attempts[: 1 + (attempts[0] != attempts[1])]:
        blocked = search.probe_blocked(select(rows[index].span for index in tried), inputs)
        if blocked.norm <= min(search.limit, unblocked / 2):
            suspect = Suspect("input", select(rows[index].span for index in hot), inputs=inputs)
            large = search.probe(suspect.selection).norm > max(2 * blocked.norm, search.allowed / 2)
            return large and search.confirm(suspect)
        # The last layer lies above every input. If it is far too large by itself, blocking more cannot help.
        if blocked.layers and blocked.layers[-1] > search.limit:
            break
    return False


def _predicted_tokens(search: Search) -> Ranking:
    """For a fault above the inputs: each hot row's signal, put down to the token that its source predicts."""
    rows, (hot, total) = search.census.rows, _hot_rows(search)
    tokens = [
        Ranked(rows[index].span[0] + signal.loss_token, signal.energy, weight=0)
        for index, signal in hot.items()
        if signal.loss_token is not None
    ]
    return Ranking(tokens=tokens, rows=[0.0] * len(rows), auxiliary=total - sum(each.share for each in tokens))


def _hot_rows(search: Search) -> tuple[dict[int, Signal], float]:
    """Rows whose signal is far too large and comes from a few positions, if they hold most of it; and all of it."""
    estimates = search.census.row_estimates
    signals = {index: signal for index in search.whole_rows if (signal := search.census.rows[index].signal)}
    gain = median_low([signal.calm_energy / estimates[index] for index, signal in signals.items()] or [0])
    hot = {
        index: signal
        for index, signal in sorted(signals.items(), key=lambda pair: -pair[1].energy)
        if signal.energy > FAR**2 * gain * estimates[index] and (signal.cliff or signal.energy > 2 * signal.calm_energy)
    }
    return hot if _energy(hot) > _energy(signals) / 2 else {}, _energy(signals)


def _energy(signals: dict[int, Signal]) -> float:
    return sum(signal.energy for signal in signals.values())
