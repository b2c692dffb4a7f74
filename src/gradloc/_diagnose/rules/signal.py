"""Causes between the rewards and the loss: too little of the batch carries a gradient, or the loss is not as meant."""

import math

from gradloc._diagnose import progress
from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.intake import WATCHED
from gradloc._diagnose.rule import Found, Kind, rule
from gradloc._diagnose.run import Run
from gradloc._diagnose.symptoms.rule import AGREES_IN_16_BITS
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import number, percent

_LITTLE = 0.1  # of a batch. Methods that train on the least sure tokens alone still keep a fifth
_MOST = 0.75  # of the responses, or of the prompts
_COIN_TOSS = 0.4  # a loss that is unrelated to the advantages opposes half of them, and a sound one hardly any
_SAME = 1e-6  # nats: two passes over the same weights
_SHOWS = 1e-5  # a change of every weight by this much shows in the log-probs, in 16 bits too
_TAKEN_BY = {
    "masked_share": "is masked",
    "no_advantage_share": "has no advantage, as when all responses to a prompt get the same reward",
    "weighted_away_share": "is lost to importance weights",
    "no_gradient_share": "gets no gradient from the loss",
}


def _what_is_left(run: Run) -> str:
    """A sentence to append. There is none for a trainer's own log."""
    if not (carrying := run["carrying_share"]).values:
        return ""
    shares = sorted(((run[name].last, words) for name, words in _TAKEN_BY.items()), reverse=True)
    taken = "; ".join(f"{percent(share)} {words}" for share, words in shares if share >= _LITTLE)
    return f" {percent(carrying.last)} of the batch carries a gradient" + (f": {taken}." if taken else ".")


@rule(Kind.INVARIANT, "opposed_share")
def reversed_loss(run: Run) -> Found:
    shares = run["opposed_share"]
    if (since := shares.twice(lambda share: share > 1 - _LITTLE)) is None:
        return None
    return Cause(
        "loss_mismatch",
        f"The loss pushes {percent(shares.last)} of the tokens against their advantage, so training makes the worse "
        "responses more likely.",
        (Option("Check the sign of the loss, and that the ratio is exp(new - old) and not exp(old - new)."),),
    ), since


@rule(Kind.CIRCUMSTANTIAL, "opposed_share", "no_gradient_share")
def loss_mismatch(run: Run) -> Found:
    opposed, lost, carrying = run["opposed_share"], run["no_gradient_share"], run["carrying_share"]
    pairs = list(zip(lost.latest(SHORTEST), carrying.latest(SHORTEST), strict=False))
    if pairs and all(gone > _LITTLE and left < _LITTLE * gone for gone, left in pairs):
        text, since = f"The loss gives hardly any token a gradient.{_what_is_left(run)}", lost.steps[-SHORTEST]
    elif min(opposed.latest(SHORTEST) or [0]) > _COIN_TOSS:
        text = f"The loss pushes {percent(opposed.last)} of the tokens against their advantage, as if by chance."
        since = opposed.began(lambda share: share > _COIN_TOSS)
    else:
        return None
    advice = (
        "Check that the loss detaches the old log-probs and not the new ones, that each advantage meets its own row, "
        "and that no mask, clip or other term drowns the policy's."
    )
    return Cause("loss_mismatch", text, (Option(advice),)), since


@rule(Kind.CIRCUMSTANTIAL, "masked_share")
def masked_responses(run: Run) -> Found:
    shares = run["masked_share"]
    if min(shares.latest(SHORTEST) or [0]) <= _MOST:
        return None
    since = shares.began(lambda share: share > _MOST)
    if run["truncated_share"].level() > _MOST and run["truncated_share"].level() >= shares.level() - _LITTLE:
        return _length_limit(run), since
    # Some loops mask the groups that have nothing to teach, and those are most once the task is learnt.
    equal = run["equal_reward_share"]
    if equal.level() >= shares.level() - _LITTLE if equal.values else progress.risen(run) or progress.solved(run):
        return None
    return Cause(
        "masked_responses",
        f"{percent(shares.last)} of the responses have no token in the loss.{_what_is_left(run)}",
        (Option("Check what masks whole responses: a filter, rejection sampling, or a search for the end token."),),
    ), since


def _length_limit(run: Run) -> Cause:
    reward = f", and the mean reward is {number(level)}" if math.isfinite(level := run["reward"].level()) else ""
    return Cause(
        "length_limit",
        f"The length limit cuts off {percent(run['truncated_share'].level())} of the responses{reward}. That leaves "
        f"little to learn from.{_what_is_left(run)}",
        (Option("Raise the length limit, or ask for shorter answers. Check that sampling stops at the end token."),),
    )


@rule(Kind.MECHANISM, "truncated_share")
def length_limit(run: Run) -> Found:
    """Some tasks are learnt in spite of the limit. It is a cause where it has left no signal from the start."""
    cut = run["truncated_share"]
    if not (cut.level() > _MOST and min(cut.first[0], cut.at_first) > _MOST) or progress.solved(run):
        return None
    if min(cut.values) == 1 and not run.host.KIND:  # a loop's responses may have a fixed length
        return None
    if (carrying := run["carrying_share"]).values:
        starved = carrying.level() < 1 - _MOST and carrying.at_first < 1 - _MOST
    else:
        equal = run["equal_reward_share"]
        starved = (
            len(equal.values) >= progress.COLD_START and min(equal.at_first, equal.level(progress.COLD_START)) > _MOST
        )
        starved = starved and not progress.risen(run)
    return (_length_limit(run), cut.began(lambda share: share > _MOST)) if starved else None


@rule(Kind.MECHANISM, "importance_weight")
def vanished_importance_weights(run: Run) -> Found:
    weights = run["importance_weight"]
    if max(weights.latest(SHORTEST) or [1]) >= _LITTLE:
        return None
    if WATCHED not in run.values and run["truncated_share"].level() > _MOST:  # a trainer may average over no tokens
        return None
    # A gradient that is gone makes no reward fall. A collapse, though, widens the gap and takes the weights with it.
    if progress.sagging(run) and not run.held("vanished_importance_weights"):
        return None
    options = (
        Option("Sample from the whole distribution: top-p and top-k lower every token's ratio.", "sample_untruncated"),
        Option("Weight each token by its own ratio, and not by the product over its response.", "weights_by_token"),
        Option("Find out why the rollout's log-probs lie so far from the trainer's."),
    )
    return Cause(
        "vanished_importance_weights",
        f"The importance weights have vanished, and the gradient with them: their mean is {number(weights.level())}, "
        f"where it should be near 1.{_what_is_left(run)}",
        options,
    ), weights.began(lambda weight: weight < _LITTLE)


@rule(Kind.INVARIANT, "reference_gap")
def reference_mismatch(run: Run) -> Found:
    """Only a run's first step can show it. It then stands for as long as the two are apart.

    A trainer's own log is not used: its first row may not be a run's first step, and many healthy ones show a KL there.
    """
    series = run["reference_gap"]
    # The reference may be kept in 16 bits where the policy is not.
    apart = series.last > max(AGREES_IN_16_BITS, 2 * (run["gap"].values or [0])[0])
    if not apart or not (run.held("reference_mismatch") or (len(series.values) == 1 and run.step <= 1)):
        return None
    advice = (
        "Load the reference from the weights that the policy starts with, and score both at one temperature. If it is "
        "another model on purpose, or the run continues an earlier one, add reference_mismatch to the setting ignore."
    )
    return Cause(
        "reference_mismatch",
        f"The reference differs from the policy before any update: at the first step their log-probs differ by "
        f"{number(series.first[0])} nats a token. The KL term pulls the policy towards another model.",
        (Option(advice),),
    ), series.steps[0]


@rule(Kind.MECHANISM, "reference_gap")
def moving_reference(run: Run) -> Found:
    gaps = run["reference_gap"]
    if len(gaps.streak(lambda gap: gap < _SAME)) < SHORTEST:
        return None
    since = gaps.began(lambda gap: gap < _SAME)
    if sum(run["weight_step"].from_step(since + 1)) < _SHOWS:
        return None
    return Cause(
        "reference_mismatch",
        "The reference's log-probs stay equal to the policy's, although the weights change. The KL term holds nothing "
        "back.",
        (Option("Give the reference a frozen copy of the weights, or switch the adapter off for its pass."),),
    ), since
