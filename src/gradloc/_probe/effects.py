"""A sweep along a target's gradient, summed along facets, each sum with its error.

The prompts of a step are independent draws. So the error of a sum is the root of the squares of what each prompt
adds to it, which also holds the sweep's own noise. It is never less than the largest of them.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradloc._probe.collectives import Collectives
from gradloc._probe.profile import build_profile, labels_of
from gradloc._probe.routing import TokenRoutes
from gradloc._probe.sweep import Swept
from gradloc._probe.tokens import TokenTable, finite, on_host
from gradloc._record import Effects, KeptResponse, KeptText, LabelEffect, SampleEffect

_OF_ROWS = ("data_source", "sample")
_MOST_SAMPLES, _MOST_TEXTS = 4096, 8
_MOST_TOKENS = 512  # of a prompt or a response that is kept
_UNEXPLAINED = 0.1  # If the parts leave more of the rewards' deviation than this, they are not what the reward sums up

ByPrompt = dict[Hashable, float]


@dataclass(frozen=True)
class _Row:
    """One response, as all ranks get to know it."""

    place: tuple[int, int, int]  # the data rank, the micro-batch, and the row in that
    group: Hashable
    sample: dict[str, Any]
    tokens: int
    effect: float
    of_policy: float  # the part of its effect that is proportional to its advantage
    advantage: float
    reward: float
    parts: dict[str, float]


def build_effects(
    swept: Swept, tables: Sequence[TokenTable], routes: Sequence[TokenRoutes], ranks: Collectives
) -> Effects:
    """Tokens and texts are still ids, since only rank 0 has the tokenizer."""
    rank = ranks.topology.data_rank
    profile = build_profile(swept, tables, routes, ranks, behind=False)
    listed = {name: {each.label for each in labels} for name, labels in profile.facets.items() if name not in _OF_ROWS}
    own_rows, own_sums = list[_Row](), defaultdict[tuple[str, str], ByPrompt](lambda: defaultdict(float))
    for index, (table, terms) in enumerate(zip(tables, swept.shares, strict=True)):
        terms = {term: finite(each) for term, each in terms.items()}
        own_rows += _rows(table, terms, rank, index)
        for key, row, effect in _by_label(table, terms, routes[index] if routes else None, rank, listed):
            own_sums[key][table.groups[row]] += effect
    parts = ranks.exchange_by_data_rank((own_rows, {key: dict(sums) for key, sums in own_sums.items()}))
    rows = [row for part in parts for row in part[0]]

    def error(facet: str, label: str, effect: float) -> float:
        sums = (pair for part in parts for pair in part[1].get((facet, label), {}).items())
        return _error(sums) or abs(effect)

    facets = {
        name: [LabelEffect(one.label, one.share, error(name, one.label, one.share), one.token_share) for one in labels]
        for name, labels in profile.facets.items()
        if name in listed
    }
    facets |= {
        name: labels for name, labels in (("data_source", _sources(rows)), ("reward_part", _parts(rows))) if labels
    }
    total = LabelEffect("", profile.total, _error((row.group, row.effect) for row in rows), 1.0)
    return Effects(total, swept.error, swept.step_length, facets, _samples(rows, tables, ranks))


def _error(effects: Iterable[tuple[Hashable, float]]) -> float:
    by_prompt: ByPrompt = defaultdict(float)
    for group, effect in effects:
        by_prompt[group] += effect
    return math.hypot(*by_prompt.values())


def _rows(table: TokenTable, terms: dict[str, Tensor], rank: int, index: int) -> Iterator[_Row]:
    batch, counted = table.recorded.batch, table.weights > 0
    effects, of_policy = (each.sum(dim=1).tolist() for each in (sum(terms.values(), torch.zeros(())), terms["policy"]))
    advantages = finite(table.given.get("advantages", torch.zeros(())) * counted).sum(1) / counted.sum(1).clamp(min=1)
    rewards = [math.nan] * len(effects) if batch.rewards is None else batch.rewards.tolist()
    parts = {name: finite(on_host(each)).tolist() for name, each in (batch.reward_parts or {}).items()}
    for row in counted.any(dim=1).nonzero().flatten().tolist():
        yield _Row(
            place=(rank, index, row),
            group=table.groups[row],
            sample={} if batch.samples is None else dict(batch.samples[row]),
            tokens=int(table.live[row].sum()),
            effect=effects[row],
            of_policy=of_policy[row],
            advantage=float(advantages[row]),
            reward=rewards[row],
            parts={name: each[row] for name, each in parts.items()},
        )


def _by_label(
    table: TokenTable, terms: dict[str, Tensor], routes: TokenRoutes | None, rank: int, listed: dict[str, set[str]]
) -> Iterator[tuple[tuple[str, str], int, float]]:
    """What each row adds to each listed label."""
    effects = sum(terms.values(), torch.zeros(()))
    for term, part in terms.items():
        yield from ((("term", term), row, each) for row, each in enumerate(part.sum(dim=1).tolist()))
    for facet, codes, name in labels_of(table, routes, rank):
        for code in codes.expand_as(effects)[table.live].unique().tolist() if facet in listed else ():
            if (label := str(name(code))) in listed[facet]:
                sums = (effects * (codes == code)).sum(dim=1).tolist()
                yield from (((facet, label), row, each) for row, each in enumerate(sums) if each)


def _summed(label: str, effects: Sequence[tuple[Hashable, float]], token_share: float) -> LabelEffect:
    return LabelEffect(label, sum(effect for _, effect in effects), _error(effects), token_share)


def _sources(rows: Sequence[_Row]) -> list[LabelEffect]:
    by_source, tokens = defaultdict(list), max(sum(row.tokens for row in rows), 1)
    for row in rows if any("data_source" in row.sample for row in rows) else ():
        by_source[str(row.sample.get("data_source"))].append(row)
    return [
        _summed(source, [(row.group, row.effect) for row in own], sum(row.tokens for row in own) / tokens)
        for source, own in by_source.items()
    ]


def _parts(rows: Sequence[_Row]) -> list[LabelEffect]:
    """Within a group, the advantage is a line in the reward, and the reward a weighted sum of its parts."""
    names, groups = sorted({name for row in rows for name in row.parts}), defaultdict(list)
    for row in (row for row in rows if math.isfinite(row.reward)):
        groups[row.group].append(row)
    if not names or not groups:
        return []
    centred = []
    for own in groups.values():
        values = [[row.advantage, row.reward, *(row.parts.get(name, 0) for name in names)] for row in own]
        table = torch.tensor(values, dtype=torch.float64)
        centred.append(table - table.mean(dim=0))
    rewards, parts = torch.cat(centred)[:, 1], torch.cat(centred)[:, 2:]
    # Not every host gives the parts' weights.
    weights = 1 + torch.linalg.pinv(parts) @ (rewards - parts.sum(dim=1))
    if not (parts @ weights - rewards).norm() <= _UNEXPLAINED * rewards.norm():
        return []
    effects = []
    for own, each in zip(groups.values(), centred, strict=True):
        slope = finite(each[:, 0] @ each[:, 1] / each[:, 1].square().sum())
        for_one = torch.tensor([row.of_policy / row.advantage if row.advantage else 0 for row in own]).double()
        effects.append((slope * weights * (for_one @ each[:, 2:])).tolist())
    columns = zip(names, zip(*effects, strict=True), strict=True)
    return [_summed(name, list(enumerate(column)), 1.0) for name, column in columns]


def _samples(rows: Sequence[_Row], tables: Sequence[TokenTable], ranks: Collectives) -> list[SampleEffect]:
    """One for each prompt, the worst first. The first few come with their worst response."""
    groups, tokens = defaultdict(list), max(sum(row.tokens for row in rows), 1)
    for row in (row for row in rows if row.tokens):
        groups[row.group].append(row)
    largest = sorted(groups.values(), key=lambda own: -abs(sum(row.effect for row in own)))[:_MOST_SAMPLES]
    ordered = sorted(largest, key=lambda own: sum(row.effect for row in own))
    worst = [min(own, key=lambda row: row.effect) for own in ordered[:_MOST_TEXTS]]
    held = {
        row.place: _response(tables[row.place[1]], row) for row in worst if row.place[0] == ranks.topology.data_rank
    }
    texts = {place: text for part in ranks.exchange_by_data_rank(held) for place, text in part.items()}
    samples = [
        SampleEffect(own[0].sample, sum(row.effect for row in own), sum(row.tokens for row in own) / tokens)
        for own in ordered
    ]
    return [replace(each, worst=texts[row.place]) for each, row in zip(samples, worst, strict=False)] + samples[
        len(worst) :
    ]


def _response(table: TokenTable, row: _Row) -> KeptResponse:
    rank, _, index = row.place
    ids, attended, start = table.ids[index], table.attended[index], table.prompt_width
    end = start + int((table.weights[index] > 0).nonzero().max()) + 1
    prompt, response = (_ends(ids[part][attended[part]].tolist()) for part in (slice(start), slice(start, end)))
    reward = None if math.isnan(row.reward) else row.reward
    return KeptResponse(rank, int(table.recorded.rows[index]), prompt, response, reward, dict(row.parts), row.sample)


def _ends(ids: list[int]) -> KeptText:
    omitted, half = max(len(ids) - _MOST_TOKENS, 0), _MOST_TOKENS // 2
    return KeptText(len(ids), omitted, token_ids=ids[:half] + ids[half + omitted :])
