"""The metrics and the trigger's sums of one step, from their definitions, one token at a time in plain Python."""

import math
from collections import defaultdict
from math import isfinite, nan
from statistics import correlation, covariance, fmean, pstdev, variance
from types import SimpleNamespace

FIELDS = {"weights": "w", "advantages": "adv", "old_log_probs": "old", "rollout_log_probs": "rollout"}


def rows_of(batch, **by_token):
    """`by_token` has `now`, and the cotangents `of_log_prob` and `of_entropy`. What the batch lacks is None."""
    columns = by_token | {short: getattr(batch, name) for name, short in FIELDS.items()}
    height, width = batch.weights.shape
    for row in range(height):
        lists = {name: [None] * width if each is None else each[row].tolist() for name, each in columns.items()}
        tokens = [SimpleNamespace(**dict(zip(lists, each, strict=True))) for each in zip(*lists.values(), strict=True)]
        filler = batch.filler_rows is not None and bool(batch.filler_rows[row])
        yield SimpleNamespace(
            tokens=tokens,
            live=[token for token in tokens if token.w > 0],
            filler=filler,
            reward=nan if filler or batch.rewards is None else float(batch.rewards[row]),
            group=batch.groups and batch.groups[row],
            source=batch.samples[row]["data_source"] if batch.samples else "",
        )


def mean(values):
    return fmean(values) if (values := list(values)) else None


def deviation(values):
    return pstdev(values) if len(values) > 1 else None


def rms(values):
    return math.sqrt(fmean(each * each for each in values)) if values else None


def correlated(pairs):
    sides = list(zip(*pairs, strict=True))
    return correlation(*sides) if sides and all(len(set(side)) > 1 for side in sides) else None


def or_zero(value):
    return value if value is not None and isfinite(value) else 0.0


def clamp(value, low, high=math.inf):
    return value if math.isnan(value) else min(max(value, low), high)


def metrics(rows, *, fresh, vocabulary):
    for row in rows:
        row.adv = fmean(each.adv for each in row.live) if row.live and row.live[0].adv is not None else nan
    return _of_tokens(rows) | _of_pipeline(rows, fresh, vocabulary) | _of_groups(rows, fresh, _of_rows(rows))


def _of_tokens(rows):
    live = [token for row in rows for token in row.live]
    for t in live:
        t.trainer = t.now if t.old is None else t.old
    old, advantages = [t for t in live if t.old is not None], [t.adv for t in live if t.adv is not None]
    compared = [t for t in live if t.rollout is not None and isfinite(t.trainer - t.rollout)]
    for t in compared:
        t.rho = math.exp(clamp(t.trainer - t.rollout, -20, 20))
    rare = [t.rho for t in compared if math.exp(t.trainer) < 0.1]
    paired, spread = [t for t in compared if t.adv is not None and isfinite(t.adv)], None
    if (n := len(paired)) > 1:
        spread = covariance([t.w * t.adv for t in paired], [1 / t.rho for t in paired]) * (n - 1)
        spread /= sum(t.w for t in paired)
    bonus = sum(max(-t.of_entropy, 0) for t in live)
    return {
        "health/entropy": mean(-t.trainer for t in live if isfinite(t.trainer)),
        "health/extreme_ratio_share": mean(isfinite(t.old) and abs(t.now - t.old) > math.log(5) for t in old),
        "health/nonfinite_old_log_probs": sum(not isfinite(t.old) for t in old) if old else None,
        "health/advantage_size": mean(abs(or_zero(each)) for each in advantages),
        "health/extreme_advantage_share": mean(not abs(each) <= 20 for each in advantages),
        "health/entropy_coefficient": bonus / sum(t.w for t in live) if live else None,
        "discrepancy/std": deviation([t.rho for t in compared]),
        "discrepancy/rare_std": deviation(rare),
        "discrepancy/rare_mean": mean(rare),
        "discrepancy/covariance": spread,
    }


def _of_rows(rows):
    responses, rewarded = [row for row in rows if not row.filler], [row for row in rows if isfinite(row.reward)]
    one_width = len({len(row.tokens) for row in responses}) == 1
    return {
        "health/response_length": mean(len(row.live) for row in responses),
        "health/truncated_share": mean(row.tokens[-1].w > 0 for row in responses) if one_width else None,
        "health/reward": mean(row.reward for row in rewarded),
        "health/reward_std": deviation([row.reward for row in rewarded]),
        "pipeline/advantage_agreement": correlated([(row.reward, or_zero(row.adv)) for row in rewarded]),
    }


def _of_pipeline(rows, fresh, vocabulary):
    known, compared, moves, impossible = [], [], [], math.log(0.05 / vocabulary)
    for t in (token for row in rows for token in row.tokens):
        t.engine, t.compared = nan if t.rollout is None else clamp(t.rollout, -15), False
        own_old = t.old is not None and clamp(t.old, -15) != t.engine
        t.ours = clamp(t.old if own_old else t.now, -15)
        if t.w > 0 and t.old is not None and (own_old or not fresh):
            moves.append(clamp(clamp(t.now, -15) - clamp(t.old, -15), -2, 2))
        if t.w > 0 and (own_old or fresh) and isfinite(t.ours):
            t.is_filler = t.rollout == 0 and t.ours < -1
            t.unsampled = t.is_filler or (t.ours < impossible and not t.engine >= impossible)
            t.gap, t.compared = t.ours - t.engine, isfinite(t.engine) and not t.is_filler
            known.append(t)
            compared += [t] * t.compared
    gaps = [t.gap for t in compared]
    sides = [(t.ours, t.engine) for t in compared if max(t.ours, t.engine) < -0.004]
    odds = [[math.log(math.exp(each) / (1 - math.exp(each))) for each in pair] for pair in sides]
    triples = [each for row in rows for each in zip(row.tokens, row.tokens[1:], row.tokens[2:], strict=False)]
    triples = [each for each in triples if all(t.compared for t in each)]
    late, here, early = (rms([each[side].ours - each[1].engine for each in triples]) for side in range(3))
    return {
        "pipeline/pass_gap" if fresh else "update/policy_shift": rms([each for each in moves if isfinite(each)]),
        "pipeline/unsampled_share": mean(t.unsampled for t in known),
        "pipeline/filler_share": mean(t.is_filler for t in known),
        "pipeline/gap": rms(gaps),
        "pipeline/gap_one_sided": sum(gaps) / sum(map(abs, gaps)) if any(gaps) else None,
        "pipeline/gap_with_advantage": correlated([(t.gap, or_zero(t.adv)) for t in compared]),
        "pipeline/gap_bend": correlated([(ours - theirs, (ours + theirs) / 2) for ours, theirs in odds]),
        "pipeline/gap_when_shifted": min(late, early) / here if here else None,
    }


def _of_groups(rows, fresh, found):
    groups, pairs = defaultdict(list), []
    for row in (each for each in rows if each.group is not None):
        groups[row.group].append(row)
    rewarded = [[row for row in group if isfinite(row.reward)] for group in groups.values()]
    if rewarded := [group for group in rewarded if len(group) > 1]:
        varied = [group for group in rewarded if len({row.reward for row in group}) > 1]
        found |= {"health/zero_variance_share": 1 - len(varied) / len(rewarded), "pipeline/advantage_agreement": None}
        if not varied and (mean(abs(t.adv) for row in rows for t in row.live if t.adv is not None) or 0) > 0.1:
            found["health/zero_variance_share"] = None
        varied = [group for group in varied if all(isfinite(row.adv) for row in group)]
        if varied:
            reward, advantage = (
                [[getattr(row, name) for row in each] for each in varied] for name in ("reward", "adv")
            )
            scale = math.sqrt(sum(map(variance, reward)) * sum(map(variance, advantage)))
            found["pipeline/advantage_agreement"] = sum(map(covariance, reward, advantage)) / scale
    for group in () if fresh else groups.values():
        changes = {True: [], False: []}
        for row in (each for each in group if each.live and each.live[0].old is not None):
            change, side = sum(t.now - t.old for t in row.live), row.reward if math.isnan(row.adv) else row.adv
            if isfinite(change) and not math.isnan(side):
                changes[side > 0].append(change)
        pairs += [(changes[True], changes[False])] * all(changes.values())
    spreads = [(variance(right) - variance(wrong)) / 2 for right, wrong in pairs if min(len(right), len(wrong)) > 1]
    first = mean(fmean(right) - fmean(wrong) for right, wrong in pairs)
    return found | {
        "held_out/first_order": first,
        "held_out/second_order": mean(spreads),
        "held_out/prompts": len(pairs),
    }


def step_sums(rows, usual):
    """Fields of `StepSums`, and of `SourceSums` by source."""
    sums, sources = defaultdict(float), defaultdict(lambda: defaultdict(float))
    for row in (each for each in rows if not each.filler):
        source, reward = sources[row.source], or_zero(row.reward)
        sums["rows"] += 1
        source["rewarded"] += isfinite(row.reward)
        source["reward_2"] += reward**2
        source["reward_4"] += reward**4
        for t in row.live:
            c, q = abs(t.of_log_prob) + abs(t.of_entropy), max(1 - math.exp(t.now), 0.004)
            k, e = c / t.w, c * q
            size = k if t.adv is None else abs(t.adv)
            x = min(k, max(size, usual))
            terms = {
                "tokens": 1,
                "weight": t.w,
                "weight_sq": t.w**2,
                "active_weight_sq": t.w**2 * (size > 0.1 * usual),
                "usual_sq": (min(k, usual) * q) ** 2,
                "usual_weighted_sq": (min(k, usual) * q * t.w) ** 2,
                "expected_weighted_sq": (x * q * t.w) ** 2,
                "advantage_2": size**2,
                "advantage_4": size**4,
                "cotangent_sq": c**2,
                "estimate_2": e**2,
                "estimate_4": e**4,
                "advantage_by_estimate": (e * size) ** 2,
                "multiplier_by_estimate": (e * k / max(size, 0.1 * usual)) ** 2,
            }
            for name, value in terms.items():
                sums[name] += value
            source["advantage_2"] += size**2
            source["advantage_4"] += size**4
    return sums, sources
