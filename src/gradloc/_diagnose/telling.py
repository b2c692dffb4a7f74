"""A judgement in words: what happened, in order of onset; then why; then what to do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from gradloc._diagnose import data, parts, progress
from gradloc._diagnose.accepted import accepted_symptoms, is_accepted, repeats
from gradloc._diagnose.advice import Option, advise
from gradloc._diagnose.drift import DRIFTS
from gradloc._diagnose.findings import Symptom
from gradloc._diagnose.intake import EQUAL_REWARDS, OVERFLOWS
from gradloc._diagnose.judgement import ALARMS, Judgement
from gradloc._diagnose.run import Episode, Evidence, Run
from gradloc._diagnose.series import KEPT
from gradloc._diagnose.symptoms import SYMPTOMS
from gradloc._diagnose.symptoms.rule import logged_name
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.turning_points import name_of
from gradloc._diagnose.wording import listed, number
from gradloc._record import Advice, Conclusion, Event
from gradloc._runlog.metrics import words_for

Stop = Literal["on_spike", "on_failure"]

_NOTHING = "Nothing"  # as a sentence on a run without trouble begins
_MOST_OTHERS = 2  # further causes that get a sentence. The rest are only named
_FOR_WHAT_IS_BLAMED = "First read the worst samples with `gradloc blame`, and try the run without what it names."
_AT_AN_EVENT = {
    "resume": "First compare the resumed run with the one before: what the trainer and the rollout engine loaded.",
    "settings": "First try the earlier settings.",
    "data_source": "First read some prompts of the new data, with their responses and rewards.",
}


def symptom(run: Run, name: str, episode: Episode, until: int | None = None) -> Symptom:
    rule = SYMPTOMS[name]
    text = _with_level(run, name) if until is None else f"{rule.tell(run, episode)} That lasted until step {until}."
    ignored, metric = name in run.ignored or name in accepted_symptoms(run), logged_name(episode.metric)
    return Symptom(rule.name, episode.since, until, episode.before, episode.after, text, metric, ignored)


def in_order(run: Run) -> list[str]:
    """The symptoms that last."""
    return sorted((name for name in SYMPTOMS if name in run.symptoms), key=lambda name: run.symptoms[name].since)


def conclude(
    run: Run, judgement: Judgement, causes: Sequence[Evidence], *, stalled: int | None, stopped: Stop | None
) -> Conclusion:
    """`causes` are all that have evidence, whatever the judgement has made of them."""
    if judgement.state in ALARMS:
        return _alarm(run, judgement, causes, stalled, stopped)
    sentences = {"too_early": _too_early, "healthy": _healthy, "flat": _flat}[judgement.state](run)
    if accepted := _accepted(run, causes):
        sentences = [each.replace(_NOTHING, "Nothing else") for each in sentences] + accepted
    sentences += [*data.notes(run), *parts.notes(run), *run.blames.sentences()]
    if dip := run.ended.get("reward_fall"):
        sentences.append(dip.text)
    if spikes := run.totals.get("spikes"):
        sentences = [each.replace(_NOTHING, "Apart from the spikes, nothing") for each in sentences]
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


def ending(run: Run, *, stalled: int | None, stopped: Stop | None) -> list[tuple[int, str]]:
    """The sentences that say why training does not go on, each with its step."""
    told = []
    if stalled is not None:
        told.append(
            (stalled, f"The run is not training: since step {stalled}, its updates were withheld, or not finite.")
        )
    if stopped:
        why = "at a spike" if stopped == "on_spike" else "once its failure had outlasted a dip"
        told.append((run.step, f"GradLoc stopped the run at step {run.step}, {why}, as {stopped}=stop asks."))
    return told


def _alarm(
    run: Run, judgement: Judgement, causes: Sequence[Evidence], stalled: int | None, stopped: Stop | None
) -> Conclusion:
    # A mild change from long before the trouble was part of learning.
    lately = (judgement.since or 0) - KEPT
    names = [name for name in in_order(run) if name in judgement.alarming or run.symptoms[name].since > lately]
    told = [(run.symptoms[name].since, _with_level(run, name)) for name in names if name != "no_progress"]
    told += ending(run, stalled=stalled, stopped=stopped)
    sentences = [text for _, text in sorted(told, key=lambda each: each[0])] + _not_finite(run)
    evidence, since = judgement.evidence, judgement.since or 0
    events, began = _began_at(run, judgement)
    sentences += began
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
        which = "any other" if any(each.cause in run.ignored for each in causes) else "a"
        if which != "a" or not causes:
            sentences.append(f"The log has no evidence of {which} cause that GradLoc knows.")
        else:
            sentences.append("The log has no evidence of a cause that came before the trouble.")
    if judgement.cause != "dead_reward":
        sentences += parts.notes(run)
    if judgement.cause == "unknown" and run.profile and not any(run.profile.text in each for each in sentences):
        sentences.append(run.profile.text)
    sentences += run.blames.sentences() + _others(run, judgement, causes) + _accepted(run, causes)
    advice = _advice(run, judgement, stalled)
    if events and judgement.cause == "unknown":
        advice = replace(advice, text=f"{_AT_AN_EVENT[events[-1].kind]} {advice.text or ''}".strip())
    if judgement.cause == "unknown" and any(run.blames.named.values()):
        advice = replace(advice, text=f"{_FOR_WHAT_IS_BLAMED} {advice.text or ''}".strip())
    return Conclusion(
        state=judgement.state,
        cause=judgement.cause,
        since_step=since,
        last_good_step=since - 1 if since > run.first_step else None,
        explanation=" ".join(sentences),
        advice=advice,
    )


def _began_at(run: Run, judgement: Judgement) -> tuple[list[Event], list[str]]:
    """The turning points at which the trouble or one of its symptoms began, and the sentences that say so."""
    if not run.turning_points.latest:
        return [], []
    interval = max(round((run.step - run.first_step) / max(run.row - 1, 1)), 1)
    onsets: list[tuple[int, Episode | None]] = [
        (run.symptoms[name].since, run.symptoms[name]) for name in judgement.alarming
    ]
    # Of equal onsets, a symptom says more than "the trouble".
    for since, episode in sorted(
        [*onsets, (judgement.since or 0, None)], key=lambda each: each[0] + interval * (not each[1])
    ):
        if events := [each for each in run.turning_points.at(since, interval) if each.step > run.first_step]:
            what = "The trouble began"
            if episode is not None and episode.before is not None and episode.after is not None:
                sudden, up = episode.seen - since <= 2 * SHORTEST * interval, episode.after > episode.before
                verb = ("jumped" if up else "dropped") if sudden else ("began to rise" if up else "began to fall")
                what = f"The {words_for(logged_name(episode.metric))} {verb}"
            elif since > (judgement.since or 0) + interval:
                continue
            details = [each.text for each in events if each.kind != "resume"]
            return events, [f"{what} at {name_of(events[0])}, at step {events[0].step}.", *details]
    return [], []


def _briefly(evidence: Evidence) -> str:
    return f"{evidence.cause}, from step {evidence.since}: {evidence.explanation.partition('. ')[0].rstrip('.')}."


def _others(run: Run, judgement: Judgement, causes: Sequence[Evidence]) -> list[str]:
    """One mistake often shows in several links of the chain, but a run can also have two."""
    others = [each for each in causes if each.cause != judgement.cause and not each.misses]
    others = [each for each in others if not (is_accepted(run, each) or repeats(run, each))]
    said = [f"There are also signs of {_briefly(each)}" for each in others[:_MOST_OTHERS]]
    if rest := [each.cause for each in others[_MOST_OTHERS:]]:
        said.append(f"There are signs of {listed(rest)} too.")
    return said


def _accepted(run: Run, causes: Sequence[Evidence]) -> list[str]:
    said = [f"The setting ignore accepts {_briefly(each)}" for each in causes if each.cause in run.ignored]
    if names := [name for name in in_order(run) if name in run.ignored and name != "no_progress"]:
        said.append(f"The setting ignore accepts {listed(names)}.")
    return said


def _with_level(run: Run, name: str) -> str:
    """A score that has come back a part of the way says so."""
    episode, rule = run.symptoms[name], SYMPTOMS[name]
    text = rule.tell(run, episode)
    if rule.fails and episode.before is not None and episode.after is not None:
        now = min(run.curves[episode.metric].trend.level(episode.since), run.series[episode.metric].level())
        if now - episode.after > progress.least_fall(run, episode.metric, episode.before):
            text += f" It is {number(now)} now."
    # Drifts that come together have the same profiles.
    if (grew := run.drift.told.get(name)) and name == next(each for each in DRIFTS if run.drift.told.get(each) == grew):
        text += f" {grew}"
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
    if rise := progress.earlier_rise(run):
        head = f"The reward rose from {number(rise[0])} to {number(rise[1])} on the earlier data."
    elif (metric := progress.risen(run)) and (gain := progress.best_gain(run, metric)):
        start, now = run.series[metric].first[: len(run.series[metric].first) // 2], run.curves[metric].trend.level()
        before, after = min(gain.before, sum(start) / len(start)), now if now > gain.before else gain.after
        head = f"The {words_for(metric)} rose from {number(before)} to {number(after)}."
    else:
        head = f"The reward is {number(run.curves['reward'].trend.level())}, near the most that a response can get."
    return [head, f"No symptom that matters shows at step {run.step:,}."]


def _flat(run: Run) -> list[str]:
    if (episode := run.symptoms.get("no_progress")) is None:
        if run.fell:
            return [_with_level(run, "reward_fall")]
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
