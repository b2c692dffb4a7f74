"""Rule a few tokens out in two or three probes, by measuring how large the ordinary tokens are."""

import math

from gradloc._search.census import Candidate, Census
from gradloc._search.ledger import Ledger
from gradloc._search.prior import SLACK, Prior, energy
from gradloc._search.selection import select_tokens, size

_POOL, _SAMPLE = 256, 4
# Among fewer tokens than this, both samples may hit a culprit that a flat prior does not show.
_MANY_TOKENS = 2000


def rules_tokens_out(ledger: Ledger, prior: Prior) -> bool:
    """Whether the gradient is a spike even without its largest tokens. False also means "not known".

    It samples the tokens that would stay. Two samples have to agree, since one may hold a hidden culprit.
    """
    expected, rest = prior.scale(), prior.rest(ledger.room)
    if ledger.prior_refuted or expected * rest < 0.75 * ledger.allowed:
        return False
    if size(ledger.census.micro_batches) < _MANY_TOKENS and prior.even():
        return False
    pool = prior.candidates[ledger.room : _POOL]
    votes: list[bool] = []
    while pool and votes.count(True) < 2 and votes.count(False) < 2:
        sample = _sample(ledger.census, pool)
        pool = [each for each in pool if each not in sample]
        if not energy(sample):
            return False
        scale = ledger.measure(select_tokens(each.token for each in sample)).norm / math.sqrt(energy(sample))
        # A prior that accounts for the whole remainder leaves no room for a hidden culprit, and needs no margin.
        # An even one may hide uneven norms, of which a few tokens are a poor sample.
        margin = SLACK if prior.even() else 0.75 if scale > expected / 2 else 1.5
        votes.append(scale < SLACK * expected and min(scale, expected) * rest > margin * ledger.allowed)
        if not votes[-1] and scale < expected / SLACK:
            ledger.prior_refuted = True
            return False
    return votes.count(True) == 2


def _sample(census: Census, pool: list[Candidate]) -> list[Candidate]:
    """A few tokens with priors like the first's, from its micro-batch, so that they take one pass."""
    start, stop = census.micro_batches[census.rows[census.row_of(pool[0].token)].micro_batch]
    alike = [each for each in pool if start <= each.token < stop and 1.5 * abs(each.prior) >= abs(pool[0].prior)]
    return alike[::2][:_SAMPLE]
