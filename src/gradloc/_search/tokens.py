"""Try to explain the remainder with a few tokens."""

import math

from gradloc._search.bisection import descend, heaviest_micro_batch, least_useful_part, open_part, part_of
from gradloc._search.calibration import rules_tokens_out
from gradloc._search.ledger import BudgetSpent, Ledger
from gradloc._search.prior import SLACK, Prior, energy
from gradloc._search.probe import Measure
from gradloc._search.selection import Span, holds, select, select_tokens

# The usual bound on the cosine between the gradients of two large, unrelated sets.
_OVERLAP = 0.15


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
    if ledger.question.guided:
        prior = Prior(ledger)
        if _follow_signal(ledger, prior) or _follow_prior(ledger, prior):
            return True
        if rules_tokens_out(ledger, prior):
            return False
    return _bisect(ledger, *heaviest_micro_batch(ledger)) or (
        ledger.look_again() and _bisect(ledger, *heaviest_micro_batch(ledger))
    )


def _follow_prior(ledger: Ledger, prior: Prior) -> bool:
    """Probe the largest priors one by one, while they turn out about as large as they should."""
    suspects, scale, limit = prior.suspect_tokens(), prior.scale(), ledger.question.limit
    if not suspects:
        return False
    if prior.crowded():
        together = select(ledger.fresh + select_tokens(each.token for each in suspects))
        if ledger.cost(together) <= 2 and ledger.measure(together).distance > limit + ledger.error:
            ledger.prior_refuted |= SLACK * ledger.measure(together).norm < scale * math.sqrt(energy(suspects))
            return False

    confirmed: dict[int, Measure] = {}
    left, outstanding = open_part(ledger), prior.outstanding()
    for suspect in suspects:
        expected = scale * abs(suspect.prior)
        # What a token must have to be of use, if the rest of the room is to explain what is left.
        useful = ledger.reference * math.sqrt(max(least_useful_part(ledger, left, ledger.room - len(confirmed)), 0))
        needed = _surely_unexplained(ledger, left) and SLACK * expected > useful
        if confirmed and not needed and not (suspect in outstanding and SLACK * expected > ledger.allowed):
            break
        try:
            measure = ledger.measure_token(suspect.token)
        except BudgetSpent:
            ledger.culprits.update({token: each for token, each in confirmed.items() if each.norm > limit})
            raise
        if measure.norm < min(max(expected / (2 * SLACK), useful / 2), limit):
            ledger.prior_refuted |= measure.norm < expected / (2 * SLACK)
            break
        if ledger.guilty(measure):
            confirmed[suspect.token], left = measure, left - measure.part
            if measure.distance <= ledger.allowed:
                break
    return _blame_fewest(ledger, confirmed)


def _surely_unexplained(ledger: Ledger, part: float) -> bool:
    """Whether a remainder that holds this part of the reference is too large, without a probe of it."""
    allowed = ledger.allowed / ledger.reference
    return part > allowed * (allowed + _OVERLAP)


def _blame_fewest(ledger: Ledger, confirmed: dict[int, Measure]) -> bool:
    """Blame the tokens that are too large to stay, and then others for as long as the remainder needs them."""
    if not confirmed:
        return False
    left, gone = open_part(ledger), ledger.gone
    for token in sorted(confirmed, key=lambda token: confirmed[token].norm, reverse=True):
        if confirmed[token].norm <= ledger.question.limit and not _surely_unexplained(ledger, left):
            ledger.settle()
            if ledger.explained or ledger.gone != gone:
                break
        ledger.culprits[token], left = confirmed[token], left - confirmed[token].part
    ledger.settle()
    return True


def _follow_signal(ledger: Ledger, prior: Prior) -> bool:
    """Try the token under the strongest input signal, and then its row."""
    index, expected = next(iter(prior.row_shares().items()), (0, 0.0))
    row = ledger.census.rows[index]
    if row.signal is None or expected < min(max(0.25, 3 / len(ledger.census.rows)), 0.75) or not prior.amplified(index):
        return False
    if row.signal.loss_token is not None:
        token = row.span[0] + row.signal.loss_token
        if not holds(select(ledger.blamed + ledger.cleared), token):
            measure = ledger.measure_token(token)
            if ledger.guilty(measure) and measure.part > expected * open_part(ledger) / 4:
                return _blame_fewest(ledger, {token: measure})
    part = part_of(ledger, row.span)
    return part > open_part(ledger) / 4 and _bisect(ledger, row.span, part)


def _bisect(ledger: Ledger, span: Span, part: float) -> bool:
    found = descend(ledger, span, part, ledger.room)
    if found is None or holds(select(ledger.blamed + ledger.cleared), token := found[0]):
        return False
    measure = ledger.measure_token(token)
    return ledger.guilty(measure) and _blame_fewest(ledger, {token: measure})


def acquit_needless(ledger: Ledger) -> None:
    """A token that was blamed early may not be needed once larger ones are."""
    spared, square = [], ledger.remainder**2
    for token, measure in sorted(ledger.loose_culprits.items(), key=lambda item: item[1].norm)[:-1]:
        square += measure.norm**2
        if not square * (1 + 2 * _OVERLAP) < ledger.allowed**2:
            break
        spared.append(token)
    if spared:
        ledger.try_without(spared)
