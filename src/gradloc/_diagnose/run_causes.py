"""The causes of a run's trouble. Each is a test on its metrics, a sentence and advice. docs/causes.md lists them.

Of those that hold, the first in `TESTS` is the cause. One mistake often shows in the tests after its own as well.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from statistics import fmean, median

from gradloc._diagnose import shared_causes as shared
from gradloc._diagnose.advice import Host, Option
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.history import History, RewardTrend
from gradloc._diagnose.routing import behind_gap
from gradloc._diagnose.wording import number, percent, term_share, where_it_lies
from gradloc._record import Profile

GAP, ENTROPY, FLAT = "pipeline/gap", "health/entropy", "health/zero_variance_share"
MEASURED, ESTIMATED = "move/measured", "move/estimated"
# Log-probs that differ by less than this, as a root mean square in nats, agree. In 16 bits, passes that batch their
# rows in another way differ by up to about 0.1, and mixtures of experts by most.
_SAME, _SAME_IN_16_BITS = 0.02, 0.15
# A gap that no rounding gives, even if it has been there from the start.
_FAR_APART = 0.5
# A wrong temperature gives a bend of about 0.9, on a pretrained model too. An engine that is behind gives about 0.6.
_BENT = 0.75
# A cold start is a run's first steps without a signal. Beyond this many it is a fault.
COLD_START = 30
# Healthy runs of the tiny model show a two- or threefold rise.
CLIMB = 10.0


@dataclass(frozen=True)
class Run:
    """All that a test may look at."""

    history: History
    reward: RewardTrend
    host: Host
    profile: Profile | None  # the latest
    held: Collection[str]  # the tests that held at the step before

    @property
    def fell(self) -> bool:
        return self.reward.fall is not None

    def twice(self, name: str, test: Callable[[float], bool]) -> float | None:
        """The last value, if the last two pass the test. One odd batch is no mistake in the set-up."""
        values = self.history.last(name, 2)
        return values[-1] if values and all(map(test, values)) else None


Test = Callable[[Run], Cause | None]


def nonfinite_old_log_probs(run: Run) -> Cause | None:
    if not (count := run.history.level("health/nonfinite_old_log_probs", 1)) > 0:
        return None
    return Cause(
        "nonfinite",
        f"The old log-probs are NaN or infinite at {count:.0f} unmasked token(s). The loss can give such a token a "
        "gradient of zero, so no spike need show it.",
        (Option("Look for an overflow in the pass that computes the old log-probs."),),
    )


def padding(run: Run) -> Cause | None:
    if (share := run.twice("pipeline/padding_signal", lambda share: share > 0.01)) is None:
        return None
    return shared.padding(
        f"{percent(share)} of the backward signal lies at masked input positions, where it should be 0."
    )


def one_rank(run: Run) -> Cause | None:
    gains, ranks = run.history.last("pipeline/loudest_rank_gain", 3), run.history.last("pipeline/loudest_rank", 3)
    if not gains or min(gains) < 5 or len(set(ranks)) > 1:
        return None
    return shared.one_rank(
        int(ranks[0]),
        f"In three batches in a row, the backward pass on rank {ranks[0]:.0f} made {number(median(gains))} times as "
        "much of its rows as that on the other ranks. Its rows were new each time, so the data is not the reason.",
    )


def pass_mismatch(run: Run) -> Cause | None:
    least = _SAME_IN_16_BITS if run.history.level("pipeline/precision_bits", 1) < 32 else _SAME
    if (gap := run.twice("pipeline/pass_gap", lambda gap: gap > least)) is None:
        return None
    text = (
        "Make the two passes the same: check that attention does not cross packed rows, that dropout is off, and that "
        "both use the same temperature and weights."
    )
    return Cause(
        "pass_mismatch",
        f"Before any update, the training pass's log-probs differ from the old ones by {number(gap)} nats a token. "
        "The ratio should be exactly 1 there, so the learning rate cannot be the reason.",
        (Option(text),),
    )


def misaligned_log_probs(run: Run) -> Cause | None:
    # The shift must remove nine tenths of the squared gap. Any wide gap can shrink a little by chance.
    ratio, gap = run.twice("pipeline/gap_when_shifted", lambda ratio: ratio**2 < 0.1), run.history.level(GAP, 1)
    if ratio is None or not gap > _SAME:
        return None
    return Cause(
        "misaligned_log_probs",
        f"The rollout's log-probs differ from the trainer's by {number(gap)} nats a token, but by only "
        f"{number(ratio * gap)} from those one position over.",
        (Option("Shift the rollout's log-probs by one position, so that each belongs to its own token."),),
    )


def unsampled_tokens(run: Run) -> Cause | None:
    if (share := run.twice("pipeline/filler_share", lambda share: share > 0.01)) is not None:
        sentence = (
            "have a rollout log-prob of exactly 0 although the trainer doubts them: the engine never sampled them"
        )
    elif (share := run.twice("pipeline/unsampled_share", lambda share: share > 0.06)) is not None:
        sentence = "are so unlikely that the policy cannot have sampled that many of them"
    else:
        return None
    return shared.unsampled_tokens(f"{percent(share)} of the tokens in the loss {sentence}.")


def advantage_mismatch(run: Run) -> Cause | None:
    values = run.history.last("pipeline/advantage_agreement", 2)
    if not values or max(values) > 0.6 or fmean(values) > 0.3:
        return None
    return Cause(
        "advantage_mismatch",
        f"The correlation of a response's advantage with its reward is {fmean(values):.2f}, where it should be near 1. "
        "The run is not learning from its rewards.",
        (Option("Look for a step that reorders or filters the rows after their advantages were computed."),),
    )


def truncated_sampling(run: Run) -> Cause | None:
    gap = run.history.level(GAP, 1)
    if run.twice("pipeline/gap_one_sided", lambda side: side < -0.85) is None or not _SAME < gap < 1:
        return None
    options = (
        Option("Sample from the whole distribution.", "sample_untruncated"),
        Option("Top-p and top-k are off in the settings, so check the engine's own defaults for them, and min-p."),
    )
    return Cause(
        "truncated_sampling",
        f"The rollout's log-probs lie above the trainer's for nearly every token, by about {number(gap)} nats. That is "
        "what top-p or top-k does when the engine renormalizes, and it biases every importance weight.",
        options,
    )


def _growing(gaps: list[float]) -> bool:
    return gaps[0] < gaps[1] < gaps[2] and gaps[2] > 1.5 * gaps[0]


def temperature_mismatch(run: Run) -> Cause | None:
    gaps, bends = run.history.last(GAP, 3), run.history.last("pipeline/gap_bend", 3)
    if not gaps or not bends or min(gaps) < _SAME or not (min(bends) > _BENT or max(bends) < -_BENT):
        return None
    # Training sharpens a policy too, so an engine that is far behind bends the same way. But it shows as stale first.
    if "stale_rollout" in run.held:
        return None
    options = (
        Option("Sample at a temperature of 1, where the two cannot differ.", "temperature", 1.0),
        Option("The temperature is set to 1, so the engine uses another by itself: check its generation config."),
    )
    return Cause(
        "temperature_mismatch",
        f"The rollout's log-probs differ from the trainer's by {number(gaps[-1])} nats a token, and the difference "
        f"follows how likely the token is (correlation {bends[-1]:.2f}). The engine reports them at a "
        f"{'higher' if bends[-1] > 0 else 'lower'} temperature than the trainer uses.",
        options,
    )


def stale_rollout(run: Run) -> Cause | None:
    """Only an engine that has agreed with the trainer can be seen to fall behind. A noisy one's gap swings as much."""
    gaps, history = run.history.last(GAP, 3), run.history
    lowest = min([*history.first(GAP), *(gap for gap in history.recent(GAP, 50) if gap < _SAME)], default=math.inf)
    if not gaps or lowest > _SAME_IN_16_BITS or median(gaps) < max(_SAME, 3 * lowest):
        return None
    # It starts from nothing and grows with each update; or it grows slowly, and the trainer prefers the better rows.
    quick = _growing(gaps) and gaps[0] > 1.5 * lowest and gaps[1] > gaps[2] / 4
    slow = history.level("pipeline/gap_with_advantage", 8) > 0.08 and gaps[-1] > 2 * min(history.recent(GAP, 20))
    bent = abs(history.level("pipeline/gap_bend", 3)) > _BENT
    if not ("stale_rollout" in run.held or ((quick or slow) and not bent)):
        return None
    return Cause(
        "stale_rollout",
        f"The gap between the rollout's log-probs and the trainer's has grown from {number(lowest)} to "
        f"{number(gaps[-1])} nats a token as the policy was trained. The engine is not following it.",
        (Option("Check that the engine gets the trainer's weights after each update, adapters included."),),
    )


def engine_mismatch(run: Run) -> Cause | None:
    gap, first = run.history.level(GAP, 5), run.history.first(GAP)
    grown = bool(first) and gap > max(_SAME_IN_16_BITS, 3 * median(first))
    if not (grown or gap > _FAR_APART):
        return None
    course = f"has grown from {number(median(first))} to" if grown else "has been large from the start, and is"
    sentence = f"The gap between the rollout's log-probs and the trainer's {course} {number(gap)} nats a token."
    if cause := behind_gap(run.history, sentence, run.host):
        return cause
    if not grown or run.history.level("pipeline/gap_with_advantage", 5) > 0.04:
        test = (
            "Score one batch right after loading the trainer's weights into the engine: only a stale engine's gap goes."
        )
        return Cause("unknown", f"{sentence} That fits both engine_mismatch and stale_rollout.", (Option(test),))
    options = (
        Option("Truncate the token importance weights.", "truncate_token_weights"),
        Option("Sample in the trainer's precision, with no quantization."),
    )
    return Cause("engine_mismatch", f"{sentence} It has no direction, as when the engine's numerics differ.", options)


def auxiliary_loss(run: Run) -> Cause | None:
    if term_share(run.profile, "auxiliary") < 0.5:
        return None
    if not (run.fell or run.history.level("norm_rise", 1) > CLIMB or step_size(run)):
        return None
    return shared.lower_auxiliary_loss(where_it_lies(run.profile))


def entropy_rise(history: History) -> tuple[float, float] | None:
    """Its lowest level and its present one, if it has risen by more than it does from step to step."""
    earlier, now = history.recent(ENTROPY, 50)[:-3], history.level(ENTROPY, 3)
    windows = [history.first(ENTROPY)[:3], *(earlier[start : start + 5] for start in range(0, len(earlier) - 4, 5))]
    lowest = min(map(median, filter(None, windows)), default=math.inf)
    return (lowest, now) if now > 1.25 * lowest else None


def entropy_bonus(run: Run) -> Cause | None:
    history, share = run.history, term_share(run.profile, "entropy")
    coefficient, rise = history.level("health/entropy_coefficient", 1), entropy_rise(history)
    advantage = median(history.first("health/advantage_size") or [1])
    first, last = history.first(ENTROPY)[:3], history.last(ENTROPY, 3)
    # A bonus that rivals the advantages needs less proof: entropy creeps up, and the reward does not.
    if coefficient > advantage / 4 and first and last and min(last) > max(first) and not run.reward.rising:
        rise = rise or (median(first), median(last))
    if rise is None or not (share >= 0.25 or coefficient > advantage / 20):
        return None
    return shared.entropy_bonus(
        f"Entropy has risen from {number(rise[0])} to {number(rise[1])} under an entropy coefficient of "
        f"{number(coefficient)}, against advantages of about {number(advantage)}."
        + f" The entropy term holds {percent(share)} of the gradient."
        * (share >= 0.25),
        run.host,
    )


def moves(metrics: Mapping[str, float | None], updates: int, history: History) -> dict[str, float]:
    """The KL divergence by which one global step's updates moved the policy: as measured, and as estimated."""
    found = {}
    if (shift := metrics.get("update/policy_shift")) is not None:
        # The last update is not in the shift, and the passes' own difference is.
        before = metrics.get("pipeline/pass_gap")
        noise = (metrics.get(GAP) or 0) if before is None else before
        found[MEASURED] = max(shift**2 - noise**2, 0) / 2 * (updates / max(updates - 1, 1)) ** 2
    if (estimate := metrics.get("update/estimated_kl")) is not None:
        # It sees only the tokens that have an advantage. Where those are few, they are the ones that moved most.
        # The batch before counts too, since one wild update can leave the next batch with no advantages.
        found[ESTIMATED] = estimate * min(max(history.recent("health/advantage_size", 2), default=0) or 1, 1)
    return found


def step_size(run: Run) -> Cause | None:
    series = run.history.recent(MEASURED, 50) or run.history.recent(ESTIMATED, 50)

    def level_at(end: int) -> float:
        # Single values are far apart, so the largest is left out; but not where it may have ended a young run alone.
        window = sorted(series[max(end - 8, 0) : end])
        if not (run.fell and end < 6):
            window = window[:-1] if end >= 3 else []
        return fmean(window or [0])

    if (level := level_at(len(series))) < shared.TOO_FAR:
        return None
    if level < 1 and run.reward.rising and not run.fell and "step_size" not in run.held:  # it moves as it learns
        return None
    # A policy that has collapsed moves little, so the advice goes by the worst.
    worst = max(map(level_at, range(1, len(series) + 1)))
    return shared.step_size("Each batch's updates have moved the policy by a KL divergence of up to", worst, run.host)


def no_signal(run: Run) -> Cause | None:
    history, reward = run.history, run.reward
    since_fall = sum(step >= reward.fall[0] for step in reward.steps) if reward.fall else 0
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
        f"For {steps} steps, all responses to a prompt have had the same reward, so there is nothing to learn from."
    )
    right = level > 0.5 and not run.fell
    if reward.rewards:
        sentence += f" The mean reward is {number(level)}: they are all {'right' if right else 'wrong'}."
    advice = "Run the reward function on a right answer. If it works, use easier prompts or a longer length limit."
    if right:
        advice = "Use harder prompts, and check that the reward function can fail a wrong answer."
    return Cause("no_signal", sentence, (Option(advice),), steps)


def slow_climb(run: Run) -> Cause | None:
    if not (rise := run.history.level("norm_rise", 1)) > CLIMB:
        return None
    return Cause(
        "unknown",
        f"The level of the gradient norm has climbed to {number(rise)} times the lowest of this run, where two or "
        f"three times is usual. {where_it_lies(run.profile)}".strip(),
        (Option("Look for what has grown: the scale of the rewards, a term of the loss, or the weights."),),
    )


# Each with the number of steps that it needs to see, which is how long ago its trouble began.
TESTS: dict[Test, int] = {
    **{nonfinite_old_log_probs: 1, padding: 2, one_rank: 3, pass_mismatch: 2, misaligned_log_probs: 2},
    **{unsampled_tokens: 2, advantage_mismatch: 2, truncated_sampling: 2, temperature_mismatch: 3, stale_rollout: 3},
    **{auxiliary_loss: 1, entropy_bonus: 3, step_size: 4, engine_mismatch: 5, no_signal: COLD_START, slow_climb: 8},
}
