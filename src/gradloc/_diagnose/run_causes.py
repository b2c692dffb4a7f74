"""The causes of a run's trouble. Each is a test on its metrics, a sentence and advice. docs/causes.md lists them.

Of those that hold, the first in `TESTS` is the cause. One mistake often shows in the tests after its own as well.
"""

import math
from collections.abc import Callable, Mapping
from statistics import correlation, fmean, linear_regression, median

from gradloc._diagnose import gap_causes
from gradloc._diagnose import shared_causes as shared
from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.gap_causes import GAP, SAME, SAME_IN_16_BITS
from gradloc._diagnose.history import KEPT, History
from gradloc._diagnose.run import Finding, Run
from gradloc._diagnose.wording import number, percent, term_share, where_it_lies

ENTROPY, FLAT = "health/entropy", "health/zero_variance_share"
MEASURED, ESTIMATED = "move/measured", "move/estimated"
WARM_UP, PEAK_RATE = "update/warm_up", "update/peak_rate"
# A cold start is a run's first steps without a signal. Beyond this many it is a fault.
COLD_START = 30
# Healthy runs of the tiny model show a two- or threefold rise.
CLIMB = 10.0
# The step size is judged over this many batches.
_MOVES = 8
# A warm-up is followed no further ahead than to this multiple of its present rate. Further on, rounding would count.
_AHEAD = 2.0


def nonfinite_old_log_probs(run: Run) -> Finding:
    if not (count := run.history.level("health/nonfinite_old_log_probs", 1)) > 0:
        return None
    return Cause(
        "nonfinite",
        f"The old log-probs are NaN or infinite at {count:.0f} unmasked token(s). The loss can give such a token a "
        "gradient of zero, so no spike need show it.",
        (Option("Look for an overflow in the pass that computes the old log-probs."),),
    ), run.step


def padding(run: Run) -> Finding:
    if (found := run.twice("pipeline/padding_signal", lambda share: share > 0.01)) is None:
        return None
    share, since = found
    explanation = f"{percent(share)} of the backward signal lies at masked input positions, where it should be 0."
    return shared.padding(explanation), since


def one_rank(run: Run) -> Finding:
    name, ranks = "pipeline/loudest_rank_gain", run.history.last("pipeline/loudest_rank", 3)
    loud = run.twice(name, lambda gain: gain >= 5)
    if loud is None or not (gains := run.history.last(name, 3)) or min(gains) < 5 or len(set(ranks)) > 1:
        return None
    return shared.one_rank(
        int(ranks[0]),
        f"In three batches in a row, the backward pass on rank {ranks[0]:.0f} made {number(median(gains))} times as "
        "much of its rows as that on the other ranks. Its rows were new each time, so the data is not the reason.",
    ), loud[1]


def pass_mismatch(run: Run) -> Finding:
    least = SAME_IN_16_BITS if run.history.level("pipeline/precision_bits", 1) < 32 else SAME
    if (found := run.twice("pipeline/pass_gap", lambda gap: gap > least)) is None:
        return None
    gap, since = found
    text = (
        "Make the two passes the same: check that attention does not cross packed rows, that dropout is off, and that "
        "both use the same temperature and weights."
    )
    return Cause(
        "pass_mismatch",
        f"Before any update, the training pass's log-probs differ from the old ones by {number(gap)} nats a token. "
        "The ratio should be exactly 1 there, so the learning rate cannot be the reason.",
        (Option(text),),
    ), since


def unsampled_tokens(run: Run) -> Finding:
    if found := run.twice("pipeline/filler_share", lambda share: share > 0.01):
        sentence = (
            "have a rollout log-prob of exactly 0 although the trainer doubts them: the engine never sampled them"
        )
    elif found := run.twice("pipeline/unsampled_share", lambda share: share > 0.06):
        sentence = "are so unlikely that the policy cannot have sampled that many of them"
    else:
        return None
    share, since = found
    return shared.unsampled_tokens(f"{percent(share)} of the tokens in the loss {sentence}."), since


def advantage_mismatch(run: Run) -> Finding:
    name = "pipeline/advantage_agreement"
    low, values = run.twice(name, lambda agreement: agreement <= 0.6), run.history.last(name, 2)
    if low is None or fmean(values) > 0.3:
        return None
    return Cause(
        "advantage_mismatch",
        f"The correlation of a response's advantage with its reward is {fmean(values):.2f}, where it should be near 1. "
        "The run is not learning from its rewards.",
        (Option("Look for a step that reorders or filters the rows after their advantages were computed."),),
    ), low[1]


def auxiliary_loss(run: Run) -> Finding:
    if term_share(run.profile, "auxiliary") < 0.5:
        return None
    effects = [found[1] for found in (slow_climb(run), step_size(run)) if found]
    if not (run.fell or effects):
        return None
    return shared.lower_auxiliary_loss(where_it_lies(run.profile)), min(effects, default=run.step)


def entropy_rise(history: History) -> tuple[float, float] | None:
    """Its lowest level and its present one, if it has risen by more than it does from step to step."""
    earlier, now = history.recent(ENTROPY, KEPT)[:-3], history.level(ENTROPY, 3)
    windows = [history.first(ENTROPY)[:3], *(earlier[start : start + 5] for start in range(0, len(earlier) - 4, 5))]
    lowest = min(map(median, filter(None, windows)), default=math.inf)
    return (lowest, now) if now > 1.25 * lowest else None


def _entropy_creep(history: History) -> tuple[float, float] | None:
    """The ends of the line that fits it, if that rises by 1.5 standard errors. No single odd value can hide this."""
    values = history.recent(ENTROPY, KEPT)
    steps = range(len(values))
    if len(set(values)) < 6 or correlation(steps, values) * math.sqrt(steps[-1]) < 1.5:
        return None
    slope, start = linear_regression(steps, values)
    return start, start + slope * steps[-1]


def entropy_bonus(run: Run) -> Finding:
    history, share = run.history, term_share(run.profile, "entropy")
    coefficient, rise = history.level("health/entropy_coefficient", 1), entropy_rise(history)
    advantage = median(history.first("health/advantage_size") or [1])
    # A bonus that rivals the advantages needs less proof: entropy creeps up, and the reward does not.
    if coefficient > advantage / 4 and not run.reward.rising:
        rise = rise or _entropy_creep(history)
    if rise is None or not (share >= 0.25 or coefficient > advantage / 20):
        return None
    lowest, now = rise
    return shared.entropy_bonus(
        f"Entropy has risen from {number(lowest)} to {number(now)} under an entropy coefficient of "
        f"{number(coefficient)}, against advantages of about {number(advantage)}."
        + f" The entropy term holds {percent(share)} of the gradient."
        * (share >= 0.25)
    ), history.began(ENTROPY, lambda entropy: entropy > lowest)


def note_moves(history: History, metrics: Mapping[str, float | None], updates: int, step: int, previous: int) -> None:
    """Add the KL divergence by which a batch's updates moved the policy: as measured, and as estimated a step later."""
    if len(set(history.recent(PEAK_RATE, 2))) > 1:  # the moves at another rate say nothing of this one
        history.forget(MEASURED)
        history.forget(ESTIMATED)
    if (shift := metrics.get("update/policy_shift")) is not None:
        # The last update is not in the shift, and the passes' own difference is.
        before = metrics.get("pipeline/pass_gap")
        noise = (metrics.get(GAP) or 0) if before is None else before
        move = max(shift**2 - noise**2, 0) / 2 * (updates / max(updates - 1, 1)) ** 2
        # Where no rewards differ, the optimizer scales rounding noise up to a full step. The rate is not to blame.
        history.add(MEASURED, 0 if metrics.get(FLAT) == 1 else move, step)
    if (estimate := metrics.get("update/estimated_kl")) is not None:
        # It sees only the tokens that have an advantage. Where those are few, they are the ones that moved most.
        # The batch before counts too, since one wild update can leave the next batch with no advantages.
        seen = [1 - flat for flat in history.recent(FLAT, 2)] or history.recent("health/advantage_size", 2)
        history.add(ESTIMATED, estimate * min(max(seen, default=1), 1), previous)


def step_size(run: Run) -> Finding:
    name = MEASURED if run.history.recent(MEASURED, 1) else ESTIMATED
    series = run.history.recent(name, KEPT)

    def level_at(end: int) -> float:
        # Single values are far apart, so the largest counts as the next; unless it may have ended a young run alone.
        window = sorted(series[max(end - _MOVES, 0) : end])
        if not (run.fell and end < 6):
            window = [*window[:-1], window[-2]] if end >= 3 else []
        return fmean(window or [0])

    if (level := level_at(len(series))) < shared.TOO_FAR:
        return None
    # A run moves as it learns, and Adam's first steps are its longest. But such moves let up: where they never do, the
    # reward rises at first all the same, and then collapses. Estimates are too uneven to show a calming.
    learning = run.reward.rising and min(run.history.last(name, _MOVES // 2) or [0]) < shared.TOO_FAR
    calmed = name == MEASURED and median(series[-3:]) < shared.TOO_FAR and not run.reward.sagging
    if level < 1 and (learning or calmed) and not run.fell and "step_size" not in run.held:
        return None
    # A policy that has collapsed moves little, so the advice goes by the worst.
    levels = dict(zip(run.history.steps(name, KEPT), map(level_at, range(1, len(series) + 1)), strict=True))
    onset = min(step for step, each in levels.items() if each >= shared.TOO_FAR)
    words = "Each batch's updates have moved the policy by a KL divergence of up to"
    if name == ESTIMATED:
        words = "By a rough estimate, each batch's update has moved the policy by a KL divergence of up to"
    window = zip(run.history.steps(name, _MOVES), series[-_MOVES:], strict=True)
    since = min((step for step, move in window if move > shared.TOO_FAR), default=run.step)
    if run.reward.fall is not None:  # the policy that sampled the first bad batch came from the step before
        since = min(since, int(run.reward.fall[0]) - 1)
    return shared.step_size(words, max(levels.values()), run.host, run.history.next(WARM_UP, onset)), since


def steep_warm_up(run: Run) -> Finding:
    """The moves grow with the square of the rate, so a warm-up shows where it leads before it does harm."""
    reached, level = run.history.level(WARM_UP, 1), run.history.level(MEASURED, _MOVES)
    if not 0 < reached < 1:
        return None
    growth = min(1 / reached, _AHEAD)
    if not (ahead := level * growth**2) >= shared.TOO_FAR:
        return None
    words = (
        "The warm-up is not over, and each batch's updates already move the policy by a KL divergence of "
        f"{number(level)}. At {percent(reached * growth)} of the configured learning rate, expect about"
    )
    return shared.step_size(words, ahead, run.host, reached), run.step


def no_signal(run: Run) -> Finding:
    history, reward = run.history, run.reward
    since_fall = reward.fallen_steps
    # After a fall, the step of the fall itself may still have had a signal.
    spans = [COLD_START, *(count for count in (since_fall, since_fall - 1) if 2 <= count < COLD_START)]
    steps = next((span for span in spans if fmean(history.last(FLAT, span) or [0]) >= 0.98), None)
    if steps is None:
        return None
    level, first = fmean(reward.rewards[-min(steps, 5) :] or [math.nan]), history.first("health/reward")
    # A run that had rewards to learn from, and has not lost them, has solved its task.
    if not run.fell and reward.spread > 1e-6 and not (first and level <= first[0]) and level > 0:
        return None
    sentence = (
        f"In the last {steps} steps, all responses to a prompt had the same reward, so there is nothing to learn from."
    )
    right = level > 0.5 and not run.fell
    if reward.rewards:
        sentence += f" The mean reward is {number(level)}: they are all {'right' if right else 'wrong'}."
    advice = "Run the reward function on a right answer. If it works, use easier prompts or a longer length limit."
    if right:
        advice = "Use harder prompts, and check that the reward function can fail a wrong answer."
    return Cause("no_signal", sentence, (Option(advice),)), history.began(FLAT, lambda share: share == 1, lull=1)


def slow_climb(run: Run) -> Finding:
    if not (rise := run.history.level("norm_rise", 1)) > CLIMB:
        return None
    return Cause(
        "unknown",
        f"The level of the gradient norm has climbed to {number(rise)} times the lowest of this run, where two or "
        f"three times is usual. {where_it_lies(run.profile)}".strip(),
        (Option("Look for what has grown: the scale of the rewards, a term of the loss, or the weights."),),
    ), run.history.began("norm_rise", lambda rise: rise > 3)


TESTS: tuple[Callable[[Run], Finding], ...] = (
    *(nonfinite_old_log_probs, padding, one_rank, pass_mismatch, gap_causes.misaligned_log_probs, unsampled_tokens),
    *(advantage_mismatch, gap_causes.truncated_sampling, gap_causes.temperature_mismatch, gap_causes.stale_rollout),
    *(auxiliary_loss, entropy_bonus, step_size, gap_causes.engine_mismatch, steep_warm_up, no_signal, slow_climb),
)
