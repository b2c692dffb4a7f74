"""One conclusion on a run, kept up to date step by step. Training and `gradloc explain` share it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from gradloc._diagnose import run_causes
from gradloc._diagnose.advice import Host, Option, advise
from gradloc._diagnose.history import History
from gradloc._diagnose.reward import RewardTrend
from gradloc._diagnose.run import Run
from gradloc._diagnose.run_causes import CLIMB, TESTS, entropy_rise
from gradloc._diagnose.wording import number, summary_of, where_it_lies
from gradloc._record import Advice, Alert, Conclusion, HealthLine, Profile, ProfileSummary, SpikeCause
from gradloc._settings import MOST_OVERFLOWS

# The series that the tests read. Keeping only these keeps the state small.
_SERIES = (
    *(
        "pipeline/",
        "routing/",
        "discrepancy/std",
        "norm_rise",
        "health/entropy",
        "health/reward",
        "health/response_length",
    ),
    *("health/advantage_size", "health/zero_variance_share", "health/nonfinite_old_log_probs"),
    *(run_causes.WARM_UP, run_causes.PEAK_RATE),
)
# A spike with one of these causes speaks for the whole run. Others have to recur.
_LASTING_CAUSES = ("padding", "one_rank")
_TOO_EARLY, _RECURS, _FORGOTTEN, _FIRST_REPEAT = 5, 3, 10, 16


@dataclass
class Symptom:
    """A cause that has shown, with the steps from which and up to which it has."""

    cause: str
    explanation: str
    advice: Advice
    since: int = 0
    until: int = 0
    count: int = 1


class RunDiagnosis:
    """Feed it each global step's line of the health log. Given the same lines, it gives the same conclusions."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._history, self._reward = History(), RewardTrend()
        self._symptoms: dict[str, Symptom] = {}  # by test
        self._spikes: dict[str, Symptom] = {}  # by cause: the latest, and how many there were in close succession
        self._totals = dict.fromkeys(("steps", "updates", "spikes", "nonfinite", "overflows", "first_step"), 0)
        self._said: list[Any] = [None, None, 0, _FIRST_REPEAT]  # the state, the cause, the step, the next gap
        self._profile: Profile | None = None
        self._profiled: list[str] = []  # the turns of the run that have had their profile
        self._step = 0
        self._searched: list[SpikeCause] = []
        self._summary: ProfileSummary | None = None
        self._stalled_since: int | None = None

    @property
    def discrepancy_growth(self) -> float:
        return self._history.growth("discrepancy/std", 5)

    @property
    def wants_profile(self) -> bool:
        return bool(set(self._turns()) - set(self._profiled))

    def standing_cause(self) -> SpikeCause | None:
        """What is known to be wrong with the whole run. It is the likeliest reason for a spike; a forecast is none."""
        found = (self._symptoms.get(test.__name__) for test in TESTS if test is not run_causes.steep_warm_up)
        known = (each for each in found if each and each.cause not in ("unknown", "nonfinite", "no_signal"))
        return next((SpikeCause(each.cause, each.explanation, each.advice) for each in known), None)

    def add_notes(self, line: HealthLine) -> None:
        """Move what was noted during a global step into its line."""
        line.spike_causes, line.profile, self._searched, self._summary = self._searched, self._summary, [], None

    def note_profile(self, profile: Profile | None) -> None:
        self._profile, self._profiled = profile or self._profile, self._turns()
        self._summary = summary_of(profile) if profile else self._summary

    def note_spike(self, step: int, found: SpikeCause | Symptom | None) -> None:
        """A spike that was not searched comes without a cause, and is taken to be like the last one."""
        spike = Symptom(found.cause, found.explanation, found.advice) if found else None
        self._searched += [found] if isinstance(found, SpikeCause) else []
        if (spike := spike or max(self._spikes.values(), key=lambda each: each.until, default=None)) is None:
            return
        earlier = self._spikes.get(spike.cause)
        recurs = earlier is not None and step - earlier.until <= _FORGOTTEN
        since, count = (earlier.since, earlier.count + 1) if earlier and recurs else (step, 1)
        self._spikes[spike.cause] = replace(spike, since=since, until=step, count=count)

    def observe(self, line: HealthLine) -> Conclusion:
        self._take_in(line)
        held = [name for name, each in self._symptoms.items() if each.until == self._step]
        self._step, fell = line.global_step, self._reward.fall is not None
        run = Run(self._step, self._history, self._reward, self._host, self._profile, held)
        for test in TESTS:
            name, earlier = test.__name__, self._symptoms.get(test.__name__)
            if found := test(run):
                cause, since = found
                known = [each.since for each in (earlier, self._spikes.get(cause.name)) if each]
                since = max(min([since, *known]), self._totals["first_step"])
                advice = advise(cause.options, self._host)
                self._symptoms[name] = Symptom(cause.name, cause.explanation, advice, since, self._step)
            elif earlier and not self._reward.sagging and self._step - earlier.until >= _FORGOTTEN:
                del self._symptoms[name]
        self._spikes = {
            name: each for name, each in self._spikes.items() if fell or self._step - each.until <= _FORGOTTEN
        }
        self._profiled = [turn for turn in self._profiled if turn in self._turns()]
        return self._conclude()

    def alert(self, conclusion: Conclusion) -> Alert | None:
        """The warning that this step's conclusion calls for: when it has changed, and then ever more rarely."""
        state, cause, step, gap = self._said
        changed = (state, cause) != (conclusion.state, conclusion.cause)
        if not changed and self._step - step < gap:
            return None
        self._said = [conclusion.state, conclusion.cause, self._step, _FIRST_REPEAT if changed else 2 * gap]
        return Alert(conclusion.cause, sentence(conclusion)) if conclusion.cause else None

    def _take_in(self, line: HealthLine) -> None:
        metrics = {name.removeprefix("gradloc/"): value for name, value in line.metrics.items()}
        history, now = self._history, line.global_step
        for name, value in metrics.items():
            if name.startswith(_SERIES):
                history.add(name, value, now)
        run_causes.note_moves(history, metrics, len(line.steps), now, self._step)
        # Where each epoch is a global step of its own, the same rewards come several times.
        if (reward := metrics.get("health/reward")) is not None and any(step.epoch == 0 for step in line.steps):
            self._reward.add(now, reward, metrics.get("health/reward_std"))
        bad = [step for step in line.steps if not math.isfinite(step.grad_norm or 0)]
        lost = [step for step in line.steps if step.action == "skipped" or (step in bad and step.action != "dropped")]
        for name, steps in {"lost_share": lost, "nonfinite_share": bad}.items():
            history.add(name, len(steps) / len(line.steps) if line.steps else None, now)
        totals = self._totals
        totals["first_step"] = totals["first_step"] if totals["steps"] else now
        for name, count in {"steps": 1, "updates": len(line.steps), "nonfinite": len(bad)}.items():
            totals[name] += count
        for step in line.steps:
            totals["spikes"] += step.spike
            totals["overflows"] = totals["overflows"] + 1 if step in bad and not step.spike else 0  # in a row

    def _turns(self) -> list[str]:
        """The ways in which the run has turned that a profile could explain."""
        rise = self._history.level("norm_rise", 1)
        turns = [f"climb {int(math.log(rise, CLIMB))}"] if rise > CLIMB else []
        blurs = self._history.level("health/entropy_coefficient", 1) > 0 and entropy_rise(self._history) is not None
        return turns + ["fall"] * (self._reward.fall is not None) + ["entropy"] * blurs

    def _leading(self) -> Symptom | None:
        """Values that are not finite come first, then the tests in their order, then spikes that recur."""
        keeps_on = min(self._history.recent("nonfinite_share", 3), default=0) > 0.4
        spikes = sorted(self._spikes.values(), key=lambda each: (each.cause == "unknown", -each.count))
        lasting = [each for each in spikes if each.cause in _LASTING_CAUSES]
        recurring = [each for each in spikes if each.count >= _RECURS or (each.cause == "nonfinite" and keeps_on)]
        found = [self._symptoms[test.__name__] for test in TESTS if test.__name__ in self._symptoms]
        if self._reward.fall is not None:  # what began long after the fall did not cause it
            fall = self._reward.fall[0]
            late = [each for each in found if each.since > fall + _TOO_EARLY]
            # A late fault is still worth mending. But rewards that no longer differ are what any fall ends in.
            found = [each for each in found if each not in late] + [each for each in late if each.cause != "no_signal"]
            recurring += [each for each in spikes if fall - _RECURS <= each.until <= fall and each.cause != "unknown"]
        ordered = [*(each for each in recurring if each.cause == "nonfinite"), *lasting, *found, *recurring]
        leading = min(ordered, key=lambda each: each.cause == "unknown", default=None)
        if leading is None or (leading in found and leading.until == self._step):
            return leading
        if leading in found:
            return replace(leading, explanation=f"{leading.explanation} This was last seen at step {leading.until}.")
        head = f"The spike at step {leading.until}"
        if leading.count > 1:
            head = f"There have been {leading.count} spikes since step {leading.since}. The last that was searched"
        return replace(leading, explanation=f"{head}: {leading.explanation}")

    def _conclude(self) -> Conclusion:
        reward, totals, symptom = self._reward, self._totals, self._leading()
        lost = self._history.last("lost_share", 5) or self._history.last("lost_share", 3)
        stalled = bool(lost) and fmean(lost) > 0.9 and not 0 < totals["overflows"] <= MOST_OVERFLOWS
        if not stalled:
            self._stalled_since = None
        elif self._stalled_since is None:  # the history is too short to tell it later
            self._stalled_since = self._history.began("lost_share", lambda share: share > 0.5)
        if symptom is None and reward.fall is None and not stalled:
            return self._without_trouble()

        sentences, starts = [], []
        if reward.fall is not None:
            step, best = int(reward.fall[0]), reward.fall[1]
            sentences.append(f"The reward fell from {number(best)} to {number(reward.level)}, starting at step {step}.")
            starts.append(step)
        if self._stalled_since is not None:
            step = self._stalled_since
            sentences.append(f"The run is not training: since step {step}, its updates were withheld, or not finite.")
            starts.append(step)
        since = min([*starts, symptom.since] if symptom else starts)
        if starts and since < min(starts):
            sentences.append(f"The cause showed before that, from step {since}.")
        if totals["nonfinite"]:
            sentences.append(f"{totals['nonfinite']:,} of {totals['updates']:,} optimizer steps were not finite.")
        symptom = symptom or self._unexplained()
        advice = symptom.advice
        if stalled and symptom.cause == "unknown" and isinstance(self._host.settings.grad_norm_threshold, int | float):
            text = "If these steps are sound, the pinned threshold is too low: let GradLoc learn it."
            advice = advise((Option(text, "grad_norm_threshold", "auto"),), self._host)
        return Conclusion(
            state="failed" if reward.fall is not None or stalled else "at_risk",
            cause=symptom.cause,
            since_step=since,
            last_good_step=since - 1 if since > totals["first_step"] else None,
            explanation=" ".join([*sentences, symptom.explanation]),
            advice=advice,
        )

    def _unexplained(self) -> Symptom:
        """What has changed, for a run whose trouble fits no cause."""
        if self._totals["overflows"] > MOST_OVERFLOWS:
            text = "If you train in float16, use bfloat16. Otherwise look for a NaN in the loss."
            return Symptom("nonfinite", "The latest ones were not searched.", advise((Option(text),), self._host))
        sentences = ["The evidence fits none of the causes that GradLoc knows."]
        for name, words in {"health/entropy": "Entropy", "health/response_length": "The response length"}.items():
            first, now = self._history.first(name)[:3], self._history.level(name, 3)
            if first and not 2 / 3 < now / fmean(first) < 1.5 and math.isfinite(now):
                sentences.append(f"{words} has gone from {number(fmean(first))} to {number(now)}.")
        text = "Read some responses from before and after, and check whether the data or the reward function changed."
        explanation = " ".join([*sentences, where_it_lies(self._profile)]).strip()
        return Symptom("unknown", explanation, advise((Option(text),), self._host))

    def _without_trouble(self) -> Conclusion:
        totals, reward = self._totals, self._reward
        flat = self._history.recent("health/zero_variance_share", run_causes.COLD_START)
        if flat and min(flat) == 1 and reward.rewards and reward.spread < 1e-6:
            return Conclusion(state="too_early", explanation="All responses have had the same reward so far.")
        if totals["overflows"] == totals["updates"] > 0:
            text = (
                f"All {totals['updates']} optimizer step(s) so far were not finite, as while a loss scale comes down."
            )
            return Conclusion(state="too_early", explanation=text)
        if totals["steps"] < _TOO_EARLY:
            return Conclusion(state="too_early", explanation=f"Nothing is wrong so far, in {totals['steps']} step(s).")
        sentences = [f"Nothing is wrong after {totals['steps']:,} steps."]
        sentences.append(
            f"The reward is {number(reward.level)}." if reward.rewards else "The log has no rewards to judge by."
        )
        if reward.dip:
            sentences.append("It dipped from step {} to {}, and recovered.".format(*reward.dip))
        if totals["spikes"]:
            sentences.append(f"{totals['spikes']:,} of {totals['updates']:,} optimizer steps were spikes.")
        if totals["nonfinite"]:
            sentences.append(f"{totals['nonfinite']:,} were not finite.")
        return Conclusion(state="healthy", last_good_step=self._step, explanation=" ".join(sentences))

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self._history.state_dict(),
            "reward": self._reward.state_dict(),
            "symptoms": {name: asdict(each) for name, each in self._symptoms.items()},
            "spikes": {name: asdict(each) for name, each in self._spikes.items()},
            **{"totals": self._totals, "said": self._said, "step": self._step},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A version 1 state has the history alone. The profile is not kept, so a run that has turned takes another."""
        self._step = state.get("step", 0)
        self._history, self._reward = History(state["history"], self._step), RewardTrend(**state.get("reward", {}))
        self._symptoms, self._spikes = (
            {name: Symptom(**each | {"advice": Advice(**each["advice"])}) for name, each in state.get(key, {}).items()}
            for key in ("symptoms", "spikes")
        )
        self._totals, self._said = state.get("totals", self._totals), state.get("said", self._said)


def sentence(conclusion: Conclusion) -> str:
    """The whole conclusion as one paragraph, for a log."""
    state = {"at_risk": "is at risk", "failed": "has failed", "too_early": "is too young to judge"}
    head = f"The run {state.get(conclusion.state, 'is healthy')}"
    if conclusion.cause and conclusion.state == "failed":
        head += f" ({conclusion.cause}), and its trouble began at step {conclusion.since_step}"
    elif conclusion.cause:
        head += f" since step {conclusion.since_step} ({conclusion.cause})"
    parts: Sequence[str] = [
        f"{head}.",
        conclusion.explanation,
        conclusion.advice.text or "",
        *conclusion.advice.overrides,
    ]
    return " ".join(filter(None, parts))
