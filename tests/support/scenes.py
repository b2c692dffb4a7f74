"""Seeded synthetic spikes over many layouts, and ways to make their priors wrong."""

import math
import random

from support.synthetic import Batch, Layout
from support.synthetic_oracle import Oracle


def any_batch(seed, **options):
    """From 1 to 64 micro-batches and 1 to 16 ranks, with up to about 30,000 tokens."""
    draw = random.Random(seed)
    while True:
        sizes = [(1, 2, 3, 4, 8, 16, 64), (1, 2, 3, 4, 16), (1, 2, 5), (24, 64, 200, 1000)]
        layout = Layout(*map(draw.choice, sizes))
        rows = layout.micro_batches * layout.ranks * layout.rows
        if rows >= 4 and rows * layout.length <= 32_768:
            break
    defaults = {"headroom": draw.choice([2, 3, 5]), "bf16": draw.random() < 0.5, "signal": draw.random() < 0.7}
    return Batch(layout, seed, **defaults | options)


def clear_spikes(plant, seeds, verdict=None):
    """The seed, the batch, what was planted and the oracle, for each spike whose verdict is not borderline."""
    for seed in seeds:
        batch = any_batch(seed)
        planted, oracle = plant(batch), Oracle(batch)
        if (clear := oracle.clear_verdict()) and verdict in (None, clear):
            yield seed, batch, planted, oracle


def between(batch, low, high):
    return math.exp(batch.random.uniform(math.log(low), math.log(high)))


def one_culprit(batch):
    return [batch.weigh_token(between(batch, 1.05, 29))]


def several_culprits(batch):
    """Each is too large to stay, and together they stay under 30 times the limit."""
    count = int(batch.random.integers(2, 17))
    return [batch.weigh_token(between(batch, 1.3, 25 / math.sqrt(count))) for _ in range(count)]


def small_culprits(batch):
    """None is a spike by itself."""
    return [batch.weigh_token(between(batch, 0.5, 0.9)) for _ in range(int(batch.random.integers(6, 17)))]


def small_behind_large(batch):
    multiple = between(batch, 1.5, 10)
    return [batch.weigh_token(multiple), batch.weigh_token(10_000 * multiple)]


def culprit_beside_cancelling_pair(batch):
    batch.cancel_pair(between(batch, 3, 100))
    return one_culprit(batch)


def hidden_culprit(batch):
    return [batch.hide_token(between(batch, 1.3, 29))]


def hidden_culprits(batch):
    count = int(batch.random.integers(2, 9))
    plants = [batch.hide_token, *(batch.random.choice([batch.hide_token, batch.weigh_token]) for _ in range(count - 1))]
    return [plant(between(batch, 1.3, 25 / math.sqrt(count))) for plant in plants]


def one_row(batch):
    return [batch.weigh_row(between(batch, 1.5, 29))]


def several_rows(batch):
    rows = batch.random.choice(len(batch.loads), int(batch.random.integers(2, 5)), replace=False)
    return [batch.weigh_row(between(batch, 3, 14), int(row)) for row in rows]


def diffuse(batch):
    batch.weigh_everything(between(batch, 1.1, 100))


def diffuse_alike(batch):
    batch.weigh_everything(between(batch, 1.1, 100), alike=True)


def culprit_in_a_collapse(batch):
    """One token holds nearly all of the share, and the rest is over the limit too."""
    batch.weigh_everything(between(batch, 1.5, 20))
    return [batch.random.choice([batch.weigh_token, batch.hide_token])(between(batch, 50, 5000))]


def too_many_culprits(batch):
    for _ in range(40):
        batch.weigh_token(between(batch, 1, 3))


SPIKES = [
    *(one_culprit, several_culprits, small_culprits, small_behind_large, culprit_beside_cancelling_pair),
    *(hidden_culprit, hidden_culprits, one_row, several_rows, diffuse, diffuse_alike, too_many_culprits),
    culprit_in_a_collapse,
]


def shuffled(batch):
    batch.random.shuffle(batch.prior)


def inverted(batch):
    order = batch.prior.argsort()
    batch.prior[order] = batch.prior[order[::-1]]


def flat(batch):
    batch.prior[:] = 1


def decoys(batch):
    """Innocent tokens get larger priors than any culprit."""
    largest = batch.prior.max() + batch.limit
    for _ in range(int(batch.random.integers(1, 21))):
        batch.prior[batch.any_token()] = largest * between(batch, 2, 20)


LIES = [shuffled, inverted, flat, decoys]
