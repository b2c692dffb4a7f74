"""Causes between the loss and the weights. A row has the weights' change by the updates of the global step before."""

from statistics import fmean, median

from gradloc._diagnose.advice import Option
from gradloc._diagnose.cause import Cause
from gradloc._diagnose.rule import Found, Kind, rule
from gradloc._diagnose.run import Run
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import percent

_MANY = 0.2  # of the micro-batches or the weights. A loop may give up an odd micro-batch, as when memory runs out
_FADES = 0.6  # a schedule's last step before 0 is at most half of those before it
_FADED = 0.05  # of the largest step. A slow decay ends where its steps are rounded away
_LEAST_RATE = 1e-8  # the first of a 100-step warm-up to 1e-6
_SURVIVES = 0.1  # of the changes that are due. With a master copy it is about 1, and without one 0
_GROWS = 1.05  # the share of weights that an update changes swings by less, unless the rate rises


def _before(run: Run, step: int) -> int:
    """The step whose updates a row has measured."""
    return max((each for each in run["carrying_share"].steps if each < step), default=step)


@rule(Kind.INVARIANT, "moved_share")
def weights_unchanged(run: Run) -> Found:
    shares, steps = run["moved_share"], run["weight_step"].values
    if (still := len(shares.streak(lambda share: share == 0))) < 2:  # a warm-up's first rate is 0
        return None
    earlier, rates = steps[:-still], run["update_rate"].latest(2)
    if rates:
        at_zero = min(rates) < _LEAST_RATE
    else:
        fades = len(earlier) > 1 and earlier[-1] < _FADES * fmean(earlier[-1 - SHORTEST : -1])
        at_zero = fades or (bool(earlier) and earlier[-1] < _FADED * max(earlier))
    # Weights in 16 bits can hide the first steps of their master copy.
    if (at_zero or not run["least_step_shows"].last) and still < PATIENCE:
        return None
    text = "The weights do not change, although each step has a gradient."
    advice = (
        "Check that the optimizer was built from this model's parameters, after any wrapping, cast or adapter. Check "
        "too that its step is called, at a rate above 0, and that nothing loads the old weights again."
    )
    if at_zero:
        text += " The learning rate is at or near 0." if rates else " Their steps had shrunk, as when a schedule ends."
        advice = "Check the learning rate and its schedule's length, and that the scheduler steps once for each update."
    return Cause("weights_unchanged", text, (Option(advice),)), _before(run, shares.steps[-still])


@rule(Kind.INVARIANT, "left_out_share")
def weights_left_out(run: Run) -> Found:
    shares = run["left_out_share"]
    if (since := shares.twice(lambda share: share > _MANY)) is None:
        return None
    advice = (
        "Build the optimizer after the last change to the model, from all parameters that should train. Freeze any "
        "others with requires_grad=False, or their gradient counts in the clipping."
    )
    return Cause(
        "weights_unchanged",
        f"{percent(shares.last)} of the weights that get a gradient are in tensors that do not change, while the "
        "others do. The optimizer leaves them out.",
        (Option(advice),),
    ), _before(run, since)


@rule(Kind.INVARIANT, "checksum")
def weights_reset(run: Run) -> Found:
    """One return may be a rollback on purpose. And where few weights change, they can flip back by chance."""
    sums, shares = run["checksum"], run["moved_share"]
    if len(set(sums.values)) > len(sums.values) - 2:
        return None
    moved = {step for step, share in zip(shares.steps, shares.values, strict=True) if share > _MANY}
    returns = [step for at, step in enumerate(sums.steps) if step in moved and sums.values[at] in sums.values[:at]]
    if len(returns) < 2:
        return None
    return Cause(
        "weights_reset",
        f"The weights have gone back to exactly those of an earlier step {len(returns)} times, last at step "
        f"{returns[-1]}. What was learnt in between is lost.",
        (Option("Look for what loads weights into the trained model, such as a sync that copies the wrong way."),),
    ), returns[0]


@rule(Kind.INVARIANT, "moved_share")
def update_rounded_away(run: Run) -> Found:
    survives, shares = run["survives_rounding"], run["moved_share"].values
    if not (shares and survives.last <= _SURVIVES) or median(shares) > 1 / 2:
        return None
    # A warm-up may yet reach a rate at which most of an update survives.
    warm_up = run["warm_up"].last
    if warm_up < 1 or (not run["warm_up"].values and shares[-1] > _GROWS * min(shares[-PATIENCE // 2 :])):
        return None
    advice = (
        "Load the model in float32 and compute in 16 bits by autocast or mixed precision, or use an optimizer with "
        "master weights or stochastic rounding."
    )
    return Cause(
        "update_rounded_away",
        f"The weights are kept in 16 bits, with no master copy. Each step's update is rounded away for "
        f"{percent(1 - shares[-1])} of them, and what is lost does not add up over steps.",
        (Option(advice),),
    ), run.first_step


@rule(Kind.INVARIANT, "cleared_share", "no_backward_share")
def lost_micro_batches(run: Run) -> Found:
    cleared, idle = run["cleared_share"], run["no_backward_share"]
    if (since := cleared.twice(lambda share: share > _MANY)) is not None:
        text = f"The gradient is cleared between micro-batches: only the last {percent(1 - cleared.last)} count."
        advice = "Call zero_grad once for each optimizer step, outside the loop over micro-batches."
    elif (since := idle.twice(lambda share: share > _MANY)) is not None:
        text = f"No backward pass reaches the model for {percent(idle.last)} of the micro-batches."
        advice = (
            "Call backward on each micro-batch's loss, and check that nothing detaches it from the log-probs, as "
            "detach, item, no_grad and torch.tensor do."
        )
    else:
        return None
    return Cause("lost_micro_batches", text, (Option(advice),)), since


@rule(Kind.INVARIANT, "carried_over_share")
def gradient_not_cleared(run: Run) -> Found:
    since = run["carried_over_share"].twice(lambda share: share > _MANY)
    # An optimizer that does not hold the weights does not clear their gradient either.
    if since is None or not run["moved_share"].last > 0:
        return None
    return Cause(
        "gradient_not_cleared",
        "The gradient of one optimizer step is still there when the next begins, so old batches are applied again.",
        (Option("Call zero_grad after each optimizer step."),),
    ), since
