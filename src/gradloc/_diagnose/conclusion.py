"""One conclusion on a run, kept up to date row by row. Training and `gradloc explain` share it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gradloc._diagnose import telling
from gradloc._diagnose.accepted import accepted_symptoms, is_accepted
from gradloc._diagnose.advice import Host, advise
from gradloc._diagnose.blame import ENTROPY
from gradloc._diagnose.cause import NO_REASON_FOR_SPIKES
from gradloc._diagnose.drift import AFTER, DRIFTS, Taken
from gradloc._diagnose.findings import CauseFound, Symptom
from gradloc._diagnose.intake import NONFINITE, WATCHED, stalled_since, take_in
from gradloc._diagnose.judgement import Judgement, causes_found, judge
from gradloc._diagnose.parts import follow_parts
from gradloc._diagnose.profile_schedule import BLAME_SWEEPS, Schedule, hints_at_drift
from gradloc._diagnose.progress import follow_reward, risen, sagging
from gradloc._diagnose.rule import Kind
from gradloc._diagnose.rules import RULES
from gradloc._diagnose.run import Episode, Evidence, Passed, Run, restored
from gradloc._diagnose.series import PATIENCE
from gradloc._diagnose.spikes import Spikes
from gradloc._diagnose.stopping import outlasted_a_dip
from gradloc._diagnose.symptoms import CURVES, SYMPTOMS
from gradloc._diagnose.telling import sentence
from gradloc._diagnose.trend import SHORTEST
from gradloc._diagnose.wording import summary_of
from gradloc._record import (
    STOPPED_METRIC,
    Alert,
    Conclusion,
    EffectsSummary,
    HealthLine,
    Profile,
    ProfileSummary,
    SpikeCause,
)
from gradloc._runlog.log import Row
from gradloc._runlog.metrics import Columns

__all__ = ["RunDiagnosis", "sentence"]

_FIRST_REPEAT = 16  # steps after which a warning that stands is given again. Each later wait is twice as long


class RunDiagnosis:
    """Give it each row of a run's log. The same rows give the same conclusions, with a saved state in between or not.

    Attributes:
        passed: the symptoms that ended in the last row.
        onsets: the steps at which the symptoms and causes began that the last row has shown, or has shown to matter.
        stopped: the setting by which GradLoc ended the run in the last row, if it did.
        worth_stopping: the run has failed, and that has outlasted a dip.
    """

    def __init__(self, host: Host) -> None:
        self.run, self._spikes, self._columns = Run(host, CURVES), Spikes(), Columns()
        self.passed: list[Symptom] = []
        self.onsets: list[int] = []
        self._judgement = Judgement("too_early")
        self._stalled: int | None = None
        self.stopped: telling.Stop | None = None
        self.worth_stopping = False
        self._said: list[Any] = [None, None, 0, _FIRST_REPEAT]  # the state, the cause, the step, the next wait
        self._said_flat = False
        self._schedule = Schedule()
        self._searched: list[SpikeCause] = []  # this and the next two wait for the end of the global step
        self._profile: ProfileSummary | None = None
        self._effects: list[EffectsSummary] = []

    def take(self, row: Row) -> Judgement:
        run, line = self.run, row.line
        take_in(run, row)
        if line is not None:
            self.stopped = _stopped_by(line)
            if line.profile is not None:
                self._take_profile(line.profile)
            for summary in line.effects:
                run.blames.take_in(summary)
        known = [each.since for each in run.symptoms.values()] + [each.since for each in run.evidence.values()]
        run.turning_points.take_in(row, run.series, known)
        self.onsets = []
        follow_reward(run)
        follow_parts(run)
        self._watch_symptoms()
        self._spikes.take_in(run, line)
        self._apply_rules()
        since = stalled_since(run)
        self._stalled = since if since is None or self._stalled is None else self._stalled
        self._judgement = judge(run, self._spikes, stalled=self._stalled, stopped=self.stopped == "on_spike")
        self.worth_stopping = outlasted_a_dip(run, self._judgement, stalled=self._stalled, stopped=bool(self.stopped))
        return self._judgement

    def conclusion(self) -> Conclusion:
        """As of the last row."""
        causes = causes_found(self.run, self._spikes)
        return telling.conclude(self.run, self._judgement, causes, stalled=self._stalled, stopped=self.stopped)

    def causes(self) -> list[CauseFound]:
        """All for which there is evidence as of the last row, the run's own first."""
        found = sorted(causes_found(self.run, self._spikes), key=lambda each: each.cause != self._judgement.cause)
        return [
            CauseFound(each.cause, each.since, each.explanation, each.advice, is_accepted(self.run, each))
            for each in found
        ]

    def ending(self) -> list[str]:
        """Those of its sentences that say why training does not go on."""
        return [text for _, text in telling.ending(self.run, stalled=self._stalled, stopped=self.stopped)]

    def observe(self, line: HealthLine) -> Conclusion:
        """The same two steps, for a line of GradLoc's own log."""
        self.take(Row(line.global_step, self._columns.values(line.metrics), line))
        return self.conclusion()

    def _take_profile(self, profile: ProfileSummary) -> None:
        run = self.run
        if profile.shares:
            drifts = {name: (each.since, each.seen) for name in DRIFTS if (each := run.symptoms.get(name))}
            run.drift.take_in(Taken(run.row, run.step, profile.shares), drifts)
        # A baseline says nothing of a trouble that comes later.
        if profile.shares is None or run.troubled or run.host.settings.profile_every:
            run.profile, run.profile_row = replace(profile, shares=None), run.row

    def _watch_symptoms(self) -> None:
        run, self.passed = self.run, []
        for name, rule in SYMPTOMS.items():
            earlier, ended = run.symptoms.get(name), run.ended.get(name)
            if (episode := rule.watch(run, earlier, ended.until if ended else -math.inf)) is not None:
                run.symptoms[name] = episode
                if episode.seen == run.step and name != "no_progress":
                    self.onsets.append(episode.since)
            elif earlier is not None:
                del run.symptoms[name]
                run.drift.told.pop(name, None)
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
                self.onsets += [since] if earlier is None else []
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
        no_progress = "no_progress" in self.run.symptoms and "no_progress" not in self.run.ignored
        if conclusion.state == "flat" and no_progress and not self._said_flat:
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
        run, accepted = self.run, accepted_symptoms(self.run)
        names = (name for name in (*DRIFTS, "reward_fall") if name in run.symptoms and name not in accepted)
        return [f"{name} {run.symptoms[name].seen}" for name in names]

    @property
    def wants_profile(self) -> bool:
        run, schedule = self.run, self._schedule
        if not schedule.affords(run.row, run.host.settings):
            return False
        if schedule.owes(self._turns()):
            return True
        return not run.troubled and schedule.lacks_baseline(run.row) and hints_at_drift(run.curves, run.row)

    @property
    def wants_blame(self) -> bool:
        """While the entropy rises and nobody is named for it, as far as the budget leaves room beside the profiles."""
        run = self.run
        if (
            "entropy_rise" not in run.symptoms
            or "entropy_rise" in accepted_symptoms(run)
            or run.blames.named.get(ENTROPY)
        ):
            return False
        return self._schedule.affords(run.row, run.host.settings, BLAME_SWEEPS + AFTER)

    def note_blame(self, summary: EffectsSummary | None, *, charged: bool) -> None:
        """None if it failed."""
        self._effects += [summary] if summary else []
        if charged:
            self._schedule.note_blame()

    def standing_cause(self) -> SpikeCause | None:
        """What is known to be wrong with the whole run. It is the likeliest reason for a spike."""
        found = (self.run.evidence.get(name) for name, rule in RULES.items() if rule.kind != Kind.OUTLOOK)
        no_reason = (*NO_REASON_FOR_SPIKES, *self.run.ignored)
        known = (each for each in found if each and each.cause not in no_reason)
        return next((SpikeCause(each.cause, each.explanation, each.advice) for each in known), None)

    def note_profile(self, profile: Profile | None, *, charged: bool) -> None:
        """That of an ordinary step, or None if it failed. It is not `charged` if it would have been taken anyway."""
        self._profile = summary_of(profile, ordinary=True) if profile else self._profile
        self._schedule.note(self.run.row, self._turns(), charged=charged)

    def note_sweep(self, profile: Profile) -> None:
        """That of a spike."""
        self._profile = replace(summary_of(profile), shares=self._profile.shares if self._profile else None)

    def note_spike(self, step: int, found: SpikeCause | None) -> None:
        """A spike that was not searched comes without a cause."""
        self._searched += [found] if found else []

    def add_notes(self, line: HealthLine) -> None:
        """Move what was noted during a global step into its line. Only what is in the line counts."""
        line.spike_causes, line.profile, self._searched, self._profile = self._searched, self._profile, [], None
        line.effects, self._effects = self._effects, []

    def state_dict(self) -> dict[str, Any]:
        return {
            "run": self.run.state_dict(),
            "spikes": self._spikes.state_dict(),
            "schedule": self._schedule.state_dict(),
            **{"stalled": self._stalled, "said": self._said, "said_flat": self._said_flat},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """In place of `run`, a state may hold `rows` of logged metrics to go through, and the `evidence` after them."""
        if "run" in state:
            self.run.load_state_dict(state["run"])
            self._schedule.load_state_dict(state["schedule"])
        else:
            for step, metrics in state["rows"]:
                self.take(Row(step, self._columns.values(metrics), HealthLine(format_version=0, global_step=step)))
            self.run.evidence = restored({name: each for name, each in state["evidence"].items() if name in RULES})
            self.run.totals |= state["totals"]
        self._spikes.load_state_dict(state["spikes"])
        self._stalled, self._said = state["stalled"], list(state["said"])
        self._said_flat = state["said_flat"]


def _stopped_by(line: HealthLine) -> telling.Stop | None:
    if any(each.action == "stopped" and each.spike for each in line.steps):
        return "on_spike"
    return "on_failure" if line.metrics.get(STOPPED_METRIC) else None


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
