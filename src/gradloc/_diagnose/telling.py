"""A judgement in words: what happened, in order of onset; then why; then what to do."""

from gradloc._diagnose import progress
from gradloc._diagnose.advice import Option, advise
from gradloc._diagnose.findings import Symptom
from gradloc._diagnose.intake import EQUAL_REWARDS, OVERFLOWS
from gradloc._diagnose.judgement import ALARMS, Judgement
from gradloc._diagnose.run import Episode, Run
from gradloc._diagnose.series import KEPT
from gradloc._diagnose.symptoms import SYMPTOMS, logged_name
from gradloc._diagnose.wording import number
from gradloc._record import Advice, Conclusion
from gradloc._runlog.metrics import words_for


def symptom(run: Run, name: str, episode: Episode, until: int | None = None) -> Symptom:
    rule = SYMPTOMS[name]
    text = _with_level(run, name) if until is None else f"{rule.tell(run, episode)} That lasted until step {until}."
    return Symptom(rule.name, episode.since, until, episode.before, episode.after, text, logged_name(episode.metric))


def in_order(run: Run) -> list[str]:
    """The symptoms that last."""
    return sorted((name for name in SYMPTOMS if name in run.symptoms), key=lambda name: run.symptoms[name].since)


def conclude(run: Run, judgement: Judgement, *, stalled: int | None, stopped: bool) -> Conclusion:
    if judgement.state in ALARMS:
        return _alarm(run, judgement, stalled, stopped)
    sentences = {"too_early": _too_early, "healthy": _healthy, "flat": _flat}[judgement.state](run)
    if dip := run.ended.get("reward_fall"):
        sentences.append(dip.text)
    if spikes := run.totals.get("spikes"):
        sentences.append(f"{spikes:,.0f} of {run.totals['updates']:,.0f} optimizer steps were spikes.")
    advice = Advice()
    if judgement.state == "flat" and "no_progress" in run.symptoms:
        name = next(
            (each for each in ("zero_gradient", "truncation", "entropy_collapse") if each in run.symptoms), None
        )
        advice = advise(SYMPTOMS[name or "no_progress"].options(run.host), run.host)
    explanation = " ".join([*sentences, *_not_finite(run)])
    good = None if judgement.state == "too_early" else run.step
    return Conclusion(state=judgement.state, last_good_step=good, explanation=explanation, advice=advice)


def ending(run: Run, *, stalled: int | None, stopped: bool) -> list[tuple[int, str]]:
    """The sentences that say why training does not go on, each with its step."""
    told = []
    if stalled is not None:
        told.append(
            (stalled, f"The run is not training: since step {stalled}, its updates were withheld, or not finite.")
        )
    if stopped:
        told.append((run.step, f"GradLoc stopped the run at step {run.step}, at a spike, as on_spike=stop asks."))
    return told


def _alarm(run: Run, judgement: Judgement, stalled: int | None, stopped: bool) -> Conclusion:
    # A mild change from long before the trouble was part of learning.
    lately = (judgement.since or 0) - KEPT
    names = [name for name in in_order(run) if name in judgement.alarming or run.symptoms[name].since > lately]
    told = [(run.symptoms[name].since, _with_level(run, name)) for name in names if name != "no_progress"]
    told += ending(run, stalled=stalled, stopped=stopped)
    sentences = [text for _, text in sorted(told, key=lambda each: each[0])] + _not_finite(run)
    evidence, since = judgement.evidence, judgement.since or 0
    if evidence is not None:
        onsets = [run.symptoms[name] for name in judgement.alarming]
        if onsets and evidence.since < onsets[0].since:
            sentences.append(f"The cause showed before that, from step {evidence.since}.")
        elif onsets and evidence.since > min(each.seen for each in onsets):
            sentences.append(f"From step {evidence.since} there is also this, which does not explain what came before.")
        sentences.append(evidence.explanation)
        if evidence.misses:
            sentences.append(f"This was last seen at step {evidence.until}.")
    elif judgement.cause == "unknown":
        sentences.append("The log has no evidence of a cause that GradLoc knows.")
    if judgement.cause == "unknown" and run.profile and not any(run.profile.text in each for each in sentences):
        sentences.append(run.profile.text)
    return Conclusion(
        state=judgement.state,
        cause=judgement.cause,
        since_step=since,
        last_good_step=since - 1 if since > run.first_step else None,
        explanation=" ".join(sentences),
        advice=_advice(run, judgement, stalled),
    )


def _with_level(run: Run, name: str) -> str:
    """A score that has come back a part of the way says so."""
    episode, rule = run.symptoms[name], SYMPTOMS[name]
    text = rule.tell(run, episode)
    if rule.fails and episode.before is not None and episode.after is not None:
        now = min(run.curves[episode.metric].trend.level(episode.since), run.series[episode.metric].level())
        if now - episode.after > progress.least_fall(run, episode.metric, episode.before):
            text += f" It is {number(now)} now."
    return text


def _advice(run: Run, judgement: Judgement, stalled: int | None) -> Advice:
    host = run.host
    pinned = isinstance(host.settings.grad_norm_threshold, int | float)
    if stalled is not None and judgement.cause == "unknown" and pinned:
        text = "If these steps are sound, the pinned threshold is too low: let GradLoc learn it."
        return advise((Option(text, "grad_norm_threshold", "auto"),), host)
    if judgement.evidence is not None:
        return judgement.evidence.advice
    if not judgement.alarming:
        return Advice("Read the records of the latest spikes, with `gradloc show`.")
    # What came first is nearest to the cause. A score's own fall says least about it.
    name = min(judgement.alarming, key=lambda each: (each != judgement.cause, SYMPTOMS[each].fails))
    return advise(SYMPTOMS[name].options(host), host)


def _not_finite(run: Run) -> list[str]:
    count = run.totals.get("nonfinite")
    return [f"{count:,.0f} of {run.totals['updates']:,.0f} optimizer steps were not finite."] if count else []


def _too_early(run: Run) -> list[str]:
    equal, overflows = run.streaks.get(EQUAL_REWARDS), run.streaks.get(OVERFLOWS)
    if overflows and overflows.length and not overflows.tried:
        return ["No update so far was finite, as happens while a loss scale comes down."]
    if equal and equal.length and not equal.tried:
        return ["So far, all responses to a prompt have had the same reward."]
    return [f"The {run.row} step(s) so far are too few to show progress."]


def _healthy(run: Run) -> list[str]:
    if (metric := progress.risen(run)) and (gain := progress.best_gain(run, metric)):
        start, now = run.series[metric].first[: len(run.series[metric].first) // 2], run.curves[metric].trend.level()
        before, after = min(gain.before, sum(start) / len(start)), now if now > gain.before else gain.after
        head = f"The {words_for(metric)} rose from {number(before)} to {number(after)}."
    else:
        head = f"The reward is {number(run.curves['reward'].trend.level())}, near the most that a response can get."
    return [head, f"No symptom that matters shows at step {run.step:,}."]


def _flat(run: Run) -> list[str]:
    if (episode := run.symptoms.get("no_progress")) is None:
        return ["The log has no rewards, so it cannot show progress. Nothing in it is known to be broken."]
    sentences = [SYMPTOMS[name].tell(run, run.symptoms[name]) for name in in_order(run)]
    if hidden := progress.hidden_gain(run, episode.metric):
        sentences.append(f"A gain of up to {number(float(f'{hidden:.2g}'))} could go unnoticed in this log.")
    return [*sentences, "Nothing is known to be broken."]


def sentence(conclusion: Conclusion) -> str:
    """The whole conclusion as one paragraph, for a log."""
    state = {"at_risk": "is at risk", "failed": "has failed", "too_early": "is too young to judge"}
    head = f"The run {state.get(conclusion.state, f'is {conclusion.state}')}"
    if conclusion.cause and conclusion.state == "failed":
        head += f" ({conclusion.cause}), and its trouble began at step {conclusion.since_step}"
    elif conclusion.cause:
        head += f" since step {conclusion.since_step} ({conclusion.cause})"
    return " ".join(
        filter(None, [f"{head}.", conclusion.explanation, conclusion.advice.text, *conclusion.advice.overrides])
    )
