"""Causes in the rollout engine: its weights, and how it samples. The gap is its log-probs' distance from the trainer's.

These rules need GradLoc's own measurements. A trainer's log has only the gap's size, which fits all of them.
"""

import math
from statistics import fmean, median

from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import CAP_WEIGHTS, Cause
from gradloc._diagnose.gap import GROWN, is_confined, is_corrected, jump, lag_is_sound, outgrown_lag
from gradloc._diagnose.routing import behind_gap
from gradloc._diagnose.rule import Found, Kind, rule
from gradloc._diagnose.rules.tokens import SURE
from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.symptoms.rule import AGREES, AGREES_IN_16_BITS
from gradloc._diagnose.symptoms.updates import entropy_factor
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number, percent

_FAR_APART = 0.5  # nats that no rounding gives, even if the gap has been there from the start
_FLAT = 0.9  # of the surprise of a uniform choice. Random weights give about 1, and trained ones far less
_ONE_SIDED = -0.85  # the mean gap over its mean size is -1 under truncated sampling, and about 0 under rounding
_LEAST_MISSING = 0.005  # of the probability. Less than that is within the rounding of a probability to 16 bits
_VANISHED = 0.1  # the mean importance weight, under which the loss of gradient is the larger news
_BENT = 0.75  # a wrong temperature gives about 0.9, on a pretrained model too. An engine that is behind gives about 0.6
_ONLY_BENT = 0.9  # training sharpens a policy, so its weights of another step have given up to 0.85
_PENALIZED = 0.55  # a penalty's gap correlates about 0.8 with a token's being a repeat, and that of a lag up to 0.45
# In the study, a stale engine's gap correlates 0.1 to 0.3 with the advantage, and a coarse one's about 0.04.
_DIRECTED = 0.08
_SHARPER = 0.6  # the mean gap of the likely tokens over its mean size. Rounding gives about 0, and training up to 1

_SYNC = Option("Check that the engine gets the trainer's weights after each update, adapters included.")


@rule(Kind.INVARIANT, "engine_flatness")
def unloaded_engine(run: Run) -> Found:
    since = run["engine_flatness"].twice(lambda flatness: flatness > _FLAT)
    if since is None or not (gap := run["gap"].last) > 2 * _FAR_APART:
        return None
    text = "Check the weight sync: the engine must get every one of the trainer's weights before it samples."
    return Cause(
        "unloaded_engine",
        f"The engine finds all tokens about equally likely, and its log-probs differ from the trainer's by "
        f"{number(gap)} nats a token. It samples from random weights, and not from the trainer's.",
        (Option(text),),
    ), since


def _missing_mass(run: Run) -> tuple[float, int] | None:
    """The probability that the engine cuts off, and the first step that shows it.

    The trainer's probability over the engine's has a mean of exactly 1, whatever the engine's weights and rounding,
    unless the engine leaves out tokens. Other weights can hide up to half the squared gap in tokens too rare to see.
    """
    masses = run["missing_mass"]
    for count in (2, PATIENCE) if masses.last > _LEAST_MISSING / 2 else ():
        values, errors, gaps = (run[name].latest(count) for name in ("missing_mass", "missing_mass_error", "gap"))
        if values and errors and gaps and sum(each > _LEAST_MISSING for each in values) > 0.75 * count:
            chance, hidden = SURE * math.hypot(*errors) / count, fmean([gap * gap for gap in gaps]) / 2
            if (mass := fmean(values)) > max(chance, hidden):
                return mass, masses.began(lambda each: each > mass / GROWN)
    return None


@rule(Kind.MECHANISM, "gap_one_sided")
def truncated_sampling(run: Run) -> Found:
    gap = run["gap"].last
    if missing := _missing_mass(run):
        evidence, since = f"The engine leaves out {percent(missing[0])} of the trainer's probability.", missing[1]
    elif AGREES < gap < 1 and (first := run["gap_one_sided"].twice(lambda side: side < _ONE_SIDED)) is not None:
        evidence = f"The rollout's log-probs lie above the trainer's for nearly every token, by {number(gap)} nats."
        since = first
    else:
        return None
    options = (
        Option("Sample from the whole distribution.", "sample_untruncated"),
        Option(
            "The settings pass no top-p or top-k to the engine, so check its own defaults for them, and for min-p.",
            only_if_on="sample_untruncated",
        ),
    )
    effect = "That is what top-p or top-k does when the engine renormalizes, and it biases every importance weight."
    if (left := run["importance_weight"].last) < _VANISHED:
        effect += f" The importance weights leave {percent(left)} of the gradient."
    return Cause("truncated_sampling", f"{evidence} {effect}", options), since


@rule(Kind.MECHANISM, "gap_with_repeats")
def sampling_penalty(run: Run) -> Found:
    repeats, gap = run["gap_with_repeats"], run["gap"].last
    if not gap > AGREES or not min(repeats.latest(SHORTEST) or [0]) > _PENALIZED or run.held("stale_rollout"):
        return None
    text = "Turn off the repetition, presence and frequency penalties, also in the model's generation config."
    return Cause(
        "sampling_penalty",
        f"The rollout's log-probs differ from the trainer's by {number(gap)} nats a token. The engine gives less to "
        f"tokens that the text already has (correlation {repeats.last:.2f}), as under a repetition penalty.",
        (Option(text),),
    ), repeats.began(lambda each: each > _PENALIZED)


def _bends_as_a_temperature(run: Run) -> bool:
    gaps, bends = run["gap"].latest(SHORTEST), run["gap_bend"].latest(SHORTEST)
    if not gaps or not bends or min(gaps) < AGREES or not (min(bends) > _BENT or max(bends) < -_BENT):
        return False
    # A temperature moves the likeliest token the same way in every place.
    if abs(run["likely_one_sided"].level()) < _BENT:
        return False
    # Once engine and trainer have agreed, weights are the likelier reason, so the bend has to be all of the new gap.
    if not (found := jump(run)) and not run.host.engine_lag:
        return True
    rounding = found.before / median(gaps) if found else 0
    return abs(median(bends)) > _ONLY_BENT * math.sqrt(max(1 - rounding**2, 0))


@rule(Kind.MECHANISM, "gap_bend")
def temperature_mismatch(run: Run) -> Found:
    # An engine that falls far behind bends the same way in the end. But it shows as stale first.
    if not _bends_as_a_temperature(run) or run.held("stale_rollout"):
        return None
    options = (
        Option("Take the engine's log-probs and the trainer's at the same temperature.", "same_temperature"),
        Option(
            "The settings give both the same temperature, so look for another, or for a repetition penalty, in your "
            "sampling code and the engine's generation config. Then check that the engine has the trainer's weights.",
            only_if_on="same_temperature",
        ),
    )
    gap, bends = run["gap"].last, run["gap_bend"]
    return Cause(
        "temperature_mismatch",
        f"The rollout's log-probs differ from the trainer's by {number(gap)} nats a token, and the difference "
        f"follows how likely the token is (correlation {bends.last:.2f}). The engine reports them at a "
        f"{'higher' if bends.last > 0 else 'lower'} temperature than the trainer uses.",
        options,
    ), bends.began(lambda bend: abs(bend) > _BENT)


def _is_directed(run: Run, gaps: list[float]) -> bool:
    """Whether the latest `gaps` look like training. It favours the better responses, and sharpens the likely tokens."""
    gaps = gaps[-2 * PATIENCE :]
    correlations = run["gap_with_advantage"].latest(len(gaps))
    if sum(gap * each for gap, each in zip(gaps, correlations, strict=False)) > _DIRECTED * sum(gaps):
        return True
    return len(gaps) >= PATIENCE // 2 and min(run["likely_one_sided"].latest(PATIENCE // 2) or [0]) > _SHARPER


def _entropy_factor(run: Run) -> float:
    """The engine's own, where that is known. The trainer's figure also rises when the samples are not its own."""
    flatness = run["engine_flatness"]
    return max(flatness.last / flatness.at_first, 1) if flatness.at_first > 0 else entropy_factor(run)


def _is_no_earlier_policy(run: Run) -> bool:
    """Whether the engine is surer than the trainer, or does far worse than the run did at its start."""
    rewards = run["reward"]
    worse = rewards.values and rewards.level() < fmean(rewards.first[:SHORTEST]) - run["reward_std"].at_first / 2
    return bool(worse) or run["gap_bend"].level() < 0 or run["likely_one_sided"].level() < -_SHARPER


@rule(Kind.MECHANISM, "gap", own=True)
def stale_rollout(run: Run) -> Found:
    """An engine that agreed with the trainer has drifted off. The evidence is pooled over the steps since then.

    A coarse engine's gap swings widely too, but about one level, and in no direction.
    """
    series, known = run["gap"], "stale_rollout" in run.evidence
    if series.last < (AGREES / PATIENCE if known else AGREES):
        return None
    if lag_is_sound(run):
        return _beyond_declared_lag(run)
    lowest = min([each for each in (*series.first, *series.values) if each > 0])
    usual = lowest * _entropy_factor(run)

    def apart(gap: float) -> bool:
        return gap > max(GROWN / 2 * usual, AGREES / PATIENCE)

    # A lag's gap shrinks as learning slows down. It stays named until the gap is back at the level of rounding.
    gaps, level, jumped = series.streak(apart), series.level(), jump(run)
    if lowest > AGREES_IN_16_BITS or len(gaps) < SHORTEST:
        return None
    if not known:
        first, second, third = gaps[-SHORTEST:]
        climbs = first < second == max(gaps[:-1]) < third and GROWN / 2 * first < third < GROWN * second
        directed = _is_directed(run, gaps)
        # It has to leave the range in which it swung before.
        agreed = max((gap for gap in series.values[: -len(gaps)] if gap < AGREES_IN_16_BITS), default=lowest)
        if not (climbs or directed) or level < max(2 * agreed, GROWN * usual):
            return None
        if _bends_as_a_temperature(run) or _has_other_reason(run) or (jumped and _is_no_earlier_policy(run)):
            return None
    if level < 2 * usual and not _is_directed(run, gaps):
        return None
    explanation = (
        f"The gap between the rollout's log-probs and the trainer's has grown from {number(lowest)} to "
        f"{number(series.last)} nats a token as the policy was trained. The engine has older weights than the trainer."
    )
    return Cause("stale_rollout", explanation, _for_a_lag(run)), jumped.step if jumped else series.began(apart)


def _has_other_reason(run: Run) -> bool:
    others = ("unloaded_engine", "sampling_penalty", "truncated_sampling")
    return is_confined(run) or any(map(run.held, others))


def _for_a_lag(run: Run) -> tuple[Option, ...]:
    if run.host.engine_lag:
        text = f"The lag is on purpose, but the loss does not allow for it. {CAP_WEIGHTS.text}"
        return Option(text, CAP_WEIGHTS.change), _SYNC
    weights = "" if is_corrected(run) else "correct for it with importance weights, and "
    return (Option(f"{_SYNC.text} If it lags on purpose, {weights}set GradLoc's expected_lag."),)


def _beyond_declared_lag(run: Run) -> Found:
    if (level := outgrown_lag(run)) is None or (jump(run) and _is_no_earlier_policy(run)):
        return None
    series = run["gap"]
    if "stale_rollout" not in run.evidence and (_bends_as_a_temperature(run) or _has_other_reason(run)):
        return None
    return Cause(
        "stale_rollout",
        f"A lag of {run.host.engine_lag} batch(es) is expected, and gave a gap of {number(level)} nats a token between "
        f"the rollout's log-probs and the trainer's. It has grown to {number(series.last)}, and the updates have not, "
        "so the engine is further behind than that.",
        (_SYNC,),
    ), series.began(lambda gap: gap > GROWN / 2 * level)


@rule(Kind.MECHANISM, "gap", own=True)
def engine_changed(run: Run) -> Found:
    if not (found := jump(run)) or "step_size" in run.evidence or behind_gap(run, ""):
        return None
    if _has_other_reason(run) or run.held("temperature_mismatch") or run.held("stale_rollout"):
        return None
    text = (
        f"Look for what changed in the engine at step {found.step}. First check the weight sync: that every weight "
        "arrives, from the right checkpoint, and an adapter exactly once. Then check its precision and its sampling."
    )
    return Cause(
        "engine_changed",
        f"At step {found.step}, the gap between the rollout's log-probs and the trainer's jumped from "
        f"{number(found.before)} to {number(found.after)} nats a token, and it is now {number(run['gap'].last)}. Since "
        "then the engine has not been the policy that is trained.",
        (Option(text),),
    ), found.step


@rule(Kind.CIRCUMSTANTIAL, "gap", own=True)
def engine_mismatch(run: Run) -> Found:
    series = run["gap"]
    if series.last < AGREES_IN_16_BITS or lag_is_sound(run):
        return None
    gap, first = series.level(PATIENCE // 2), series.at_first
    wide = max(AGREES_IN_16_BITS, GROWN * first * entropy_factor(run))
    if not ((grown := gap > wide) or min(gap, first) > _FAR_APART):
        return None
    course = f"has grown from {number(first)} to" if grown else "has been large from the start, and is"
    sentence = f"The gap between the rollout's log-probs and the trainer's {course} {number(gap)} nats a token."
    since = series.began(lambda each: each > (wide if grown else AGREES_IN_16_BITS))
    if cause := behind_gap(run, sentence):
        return cause, since
    if not grown or median(run["gap_with_advantage"].values[-PATIENCE // 2 :] or [0]) > _DIRECTED / 2:
        test = (
            "Score one batch right after loading the trainer's weights into the engine: only a stale engine's gap goes."
        )
        return Cause("unknown", f"{sentence} That fits both engine_mismatch and stale_rollout.", (Option(test),)), since
    options = (CAP_WEIGHTS, Option("Sample in the trainer's precision, with no quantization."))
    explanation = f"{sentence} It has no direction, as when the engine's numerics differ."
    return Cause("engine_mismatch", explanation, options), since
