"""One conclusion on a run, kept up to date row by row. Training and `gradloc explain` share it."""

import math
from collections.abc import Mapping
from typing import Any

from gradloc._diagnose import telling
from gradloc._diagnose.advice import Host, advise
from gradloc._diagnose.findings import Symptom
from gradloc._diagnose.intake import NONFINITE, WATCHED, stalled_since, take_in
from gradloc._diagnose.judgement import Judgement, judge
from gradloc._diagnose.progress import follow_reward, risen, sagging
from gradloc._diagnose.rule import Kind
from gradloc._diagnose.rules import RULES
from gradloc._diagnose.run import Episode, Evidence, Passed, Run, restored
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.spikes import Spikes
from gradloc._diagnose.symptoms import CURVES, SYMPTOMS
from gradloc._diagnose.telling import sentence
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import summary_of
from gradloc._record import Alert, Conclusion, HealthLine, Profile, ProfileSummary, SpikeCause
from gradloc._runlog.log import Row
from gradloc._runlog.metrics import Columns

__all__ = ["RunDiagnosis", "sentence"]

_FIRST_REPEAT = 16  # steps after which a warning that stands is given again. Each later wait is twice as long
_PROFILED = ("reward_fall", "norm_growth", "entropy_rise")  # a profile could say which tokens or term is behind these


class RunDiagnosis:
    """Give it each row of a run's log. The same rows give the same conclusions, with a saved state in between or not.

    Attributes:
        passed: the symptoms that ended in the last row.
    """

    def __init__(self, host: Host) -> None:
        self.run, self._spikes, self._columns = Run(host, CURVES), Spikes(), Columns()
        self.passed: list[Symptom] = []
        self._judgement = Judgement("too_early")
        self._stalled: int | None = None
        self._stopped = False
        self._said: list[Any] = [None, None, 0, _FIRST_REPEAT]  # the state, the cause, the step, the next wait
        self._said_flat = False
        self._profiled: list[str] = []
        self._searched: list[SpikeCause] = []  # this and the next wait for the end of the global step
        self._profile: ProfileSummary | None = None

    def take(self, row: Row) -> Judgement:
        run, line = self.run, row.line
        take_in(run, row)
        if line is not None:
            self._stopped = any(each.action == "stopped" for each in line.steps)
            if line.profile is not None:
                run.profile, run.profile_row = line.profile, run.row
        follow_reward(run)
        self._watch_symptoms()
        self._spikes.take_in(run, line)
        self._apply_rules()
        since = stalled_since(run)
        self._stalled = since if since is None or self._stalled is None else self._stalled
        self._judgement = judge(run, self._spikes, stalled=self._stalled, stopped=self._stopped)
        return self._judgement

    def conclusion(self) -> Conclusion:
        """As of the last row."""
        return telling.conclude(self.run, self._judgement, stalled=self._stalled, stopped=self._stopped)

    def ending(self) -> list[str]:
        """Those of its sentences that say why training does not go on."""
        return [text for _, text in telling.ending(self.run, stalled=self._stalled, stopped=self._stopped)]

    def observe(self, line: HealthLine) -> Conclusion:
        """The same two steps, for a line of GradLoc's own log."""
        self.take(Row(line.global_step, self._columns.values(line.metrics), line))
        return self.conclusion()

    def _watch_symptoms(self) -> None:
        run, self.passed = self.run, []
        for name, rule in SYMPTOMS.items():
            earlier, ended = run.symptoms.get(name), run.ended.get(name)
            if (episode := rule.watch(run, earlier, ended.until if ended else -math.inf)) is not None:
                run.symptoms[name] = episode
            elif earlier is not None:
                del run.symptoms[name]
                if name != "no_progress":  # every run begins without progress
                    until = _last_step(run, earlier)
                    self.passed.append(told := telling.symptom(run, name, earlier, until))
                    run.ended[name] = Passed(until, told.text)

    def _apply_rules(self) -> None:
        run = self.run
        arrived = {name for name, series in run.series.items() if series.row == run.row}
        for name, rule in RULES.items():
            earlier = run.evidence.get(name)
            if arrived.isdisjoint(rule.needs) or (rule.own and WATCHED not in arrived):
                if earlier is None:
                    continue
                over = not any(run[each].values for each in rule.needs)
            elif found := rule.test(run):
                cause, since = found
                known = [each.since for each in (earlier, self._spikes.by_cause.get(cause.name)) if each]
                since, advice = max(min([since, *known]), run.first_step), advise(cause.options, run.host)
                run.evidence[name] = Evidence(cause.name, cause.explanation, advice, since, run.step)
                continue
            elif earlier is None:
                continue
            else:
                earlier.misses += 1
                over = earlier.misses >= PATIENCE
            if over and not _has_done_harm(run, earlier):
                del run.evidence[name]

    def alert(self, conclusion: Conclusion) -> Alert | None:
        """The warning that this step calls for: when the conclusion has changed, and then ever more rarely."""
        if conclusion.state == "flat" and "no_progress" in self.run.symptoms and not self._said_flat:
            self._said_flat, self._said = True, ["flat", None, self.run.step, _FIRST_REPEAT]
            return Alert("no_progress", sentence(conclusion))
        state, cause, step, wait = self._said
        changed = (state, cause) != (conclusion.state, conclusion.cause)
        if not changed and self.run.step - step < wait:
            return None
        self._said = [conclusion.state, conclusion.cause, self.run.step, _FIRST_REPEAT if changed else 2 * wait]
        return Alert(conclusion.cause, sentence(conclusion)) if conclusion.cause else None

    @property
    def discrepancy_growth(self) -> float:
        """The level of `discrepancy/std` over that at the start; NaN until both are known."""
        series = self.run["ratio_std"]
        known = len(series.first) == PATIENCE and series.at_first > 0
        return series.level(PATIENCE // 2) / series.at_first if known else math.nan

    def _turns(self) -> list[str]:
        """The symptoms that call for a profile, each with the step at which it did."""
        episodes = ((name, self.run.symptoms.get(name)) for name in _PROFILED)
        return [f"{name} {episode.seen}" for name, episode in episodes if episode and episode.matters]

    @property
    def wants_profile(self) -> bool:
        return bool(set(self._turns()) - set(self._profiled))

    def standing_cause(self) -> SpikeCause | None:
        """What is known to be wrong with the whole run. It is the likeliest reason for a spike."""
        found = (self.run.evidence.get(name) for name, rule in RULES.items() if rule.kind != Kind.OUTLOOK)
        known = (each for each in found if each and each.cause not in ("unknown", "nonfinite", "missing_reward"))
        return next((SpikeCause(each.cause, each.explanation, each.advice) for each in known), None)

    def note_profile(self, profile: Profile | None) -> None:
        self._profile, self._profiled = summary_of(profile) if profile else self._profile, self._turns()

    def note_spike(self, step: int, found: SpikeCause | None) -> None:
        """A spike that was not searched comes without a cause."""
        self._searched += [found] if found else []

    def add_notes(self, line: HealthLine) -> None:
        """Move what was noted during a global step into its line. Only what is in the line counts."""
        line.spike_causes, line.profile, self._searched, self._profile = self._searched, self._profile, [], None

    def state_dict(self) -> dict[str, Any]:
        return {
            "run": self.run.state_dict(),
            "spikes": self._spikes.state_dict(),
            **{"stalled": self._stalled, "said": self._said, "said_flat": self._said_flat, "profiled": self._profiled},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """In place of `run`, a state may hold `rows` of logged metrics to go through, and the `evidence` after them."""
        if "run" in state:
            self.run.load_state_dict(state["run"])
        else:
            for step, metrics in state["rows"]:
                self.take(Row(step, self._columns.values(metrics), HealthLine(format_version=0, global_step=step)))
            self.run.evidence = restored({name: each for name, each in state["evidence"].items() if name in RULES})
            self.run.totals |= state["totals"]
        self._spikes.load_state_dict(state["spikes"])
        self._stalled, self._said = state["stalled"], list(state["said"])
        self._said_flat, self._profiled = state["said_flat"], list(state["profiled"])


def _has_done_harm(run: Run, evidence: Evidence) -> bool:
    """Such a cause remains the reason for it. A policy that too long a step has ruined moves little afterwards."""
    changes = (each for name, each in run.symptoms.items() if name != "no_progress")
    left_a_mark = not risen(run) and any(evidence.since <= each.since <= evidence.until for each in changes)
    return run.troubled or sagging(run) or left_a_mark


def _last_step(run: Run, episode: Episode) -> int:
    """Of an episode that has just been seen to be over. That takes a few values, which are not part of it."""
    series = run.series[episode.metric]
    if series.row != run.row:
        return series.steps[-1]
    if episode.metric == NONFINITE:
        return max(step for step, share in zip(series.steps, series.values, strict=True) if share)
    values = 1 if episode.before is None else SHORTEST
    return max(series.steps[max(-1 - values, -len(series.steps))], episode.since)
