"""Try to explain the remainder with a few tokens."""

import math

from gradloc._search.bisection import descend, heaviest_micro_batch, least_useful_part, open_part, part_of
from gradloc._search.census import Candidate
from gradloc._search.ledger import Ledger
from gradloc._search.prior import Prior, energy
from gradloc._search.probe import Measure
from gradloc._search.selection import Span, holds, select, select_tokens, without


def clear_twins(ledger: Ledger) -> None:
    """Large tokens that cancel are probed as one, and then blamed together or not at all."""
    for group in Prior(ledger).twins():
        together = ledger.measure(select_tokens(group))
        if together.norm > ledger.allowed and ledger.guilty(together):
            ledger.culprits.update({token: ledger.measure_token(token) for token in group})
        else:
            ledger.cleared = select(ledger.cleared + select_tokens(group))
    ledger.settle()


def blame_a_few(ledger: Ledger) -> bool:
    """Blame at least one more token. Returns False when no few tokens can explain the remainder."""
    if not ledger.room:
        return False
    if not ledger.question.guided:
        return _bisect(ledger, *heaviest_micro_batch(ledger))

    prior = Prior(ledger)
    if _confirm_suspects(ledger, prior.suspect_tokens()):
        return True
    scale = _sampled_scale(ledger, prior)
    if scale * prior.rest(ledger.room) > ledger.allowed:
        return False
    if scale * prior.rest() > ledger.remainder / 2:
        return _confirm_largest(ledger, prior, scale)
    return _follow_signal(ledger, prior) or _bisect(ledger, *heaviest_micro_batch(ledger))


def _confirm_suspects(ledger: Ledger, suspects: list[Candidate]) -> bool:
    confirmed = {}
    for suspect in suspects:
        measure = ledger.measure_token(suspect.token)
        if not ledger.guilty(measure) or measure.norm < ledger.allowed / 4:
            break
        confirmed[suspect.token] = measure
        if measure.distance <= ledger.allowed:
            break
    return _blame_fewest(ledger, confirmed)


def _blame_fewest(ledger: Ledger, confirmed: dict[int, Measure]) -> bool:
    """Blame the tokens that are too large to stay, and then others for as long as the remainder needs them."""
    gone = ledger.gone
    for token in sorted(confirmed, key=lambda token: confirmed[token].norm, reverse=True):
        if confirmed[token].norm <= ledger.question.limit:
            ledger.settle()
            if ledger.explained or ledger.gone != gone:
                break
        ledger.culprits[token] = confirmed[token]
    ledger.settle()
    return bool(confirmed)


def _sampled_scale(ledger: Ledger, prior: Prior) -> float:
    """The gradient norm for each unit of prior, as probes measure it.

    The smaller of two samples counts, since a culprit that the prior does not show may be in one. The second is not
    needed when the first is already too small to matter.
    """
    pool, scales = prior.candidates[: ledger.question.max_culprits], []
    for stride in (2, 1):
        homes = [ledger.census.rows[ledger.census.row_of(each.token)].micro_batch for each in pool]
        sample = [each for each, home in zip(pool, homes, strict=True) if home == homes[0]][::stride]
        if not energy(sample):
            return 0.0
        pool = [each for each in pool if each not in sample]
        scales.append(ledger.measure(select_tokens(each.token for each in sample)).norm / math.sqrt(energy(sample)))
        if scales[-1] * prior.rest() < min(ledger.allowed, ledger.remainder / 2):
            break
    return min(scales)


def _confirm_largest(ledger: Ledger, prior: Prior, scale: float) -> bool:
    """The prior accounts for the remainder, so only its largest tokens could explain it. Try them as one first."""
    tokens = [
        each.token
        for each in prior.candidates[: ledger.room]
        if 2 * scale * abs(each.prior) > ledger.question.tau * each.weight
    ]
    together = select(without(ledger.blamed, ledger.gone) + select_tokens(tokens))
    if not tokens or ledger.measure(together).distance > ledger.question.limit:
        return False
    measures = {token: ledger.measure_token(token) for token in tokens}
    return _blame_fewest(ledger, {token: measure for token, measure in measures.items() if ledger.guilty(measure)})


def _follow_signal(ledger: Ledger, prior: Prior) -> bool:
    """Try the token under the strongest input signal, and then its row."""
    index, expected = next(iter(prior.row_shares().items()), (0, 0.0))
    row = ledger.census.rows[index]
    if expected < 0.25 or row.signal is None:
        return False
    if row.signal.loss_token is not None:
        token = row.span[0] + row.signal.loss_token
        if not holds(ledger.blamed + ledger.cleared, token):
            measure = ledger.measure_token(token)
            if ledger.guilty(measure) and measure.part > least_useful_part(ledger, ledger.room):
                return _blame_fewest(ledger, {token: measure})
    part = part_of(ledger, row.span)
    return part > open_part(ledger) / 4 and _bisect(ledger, row.span, part)


def _bisect(ledger: Ledger, span: Span, part: float) -> bool:
    token = descend(ledger, span, part, floor=least_useful_part(ledger, ledger.room))
    if token is None or holds(ledger.blamed + ledger.cleared, token):
        return False
    measure = ledger.measure_token(token)
    return ledger.guilty(measure) and _blame_fewest(ledger, {token: measure})
