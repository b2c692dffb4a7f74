"""How numbers, tokens and findings are worded, so that the terminal and the page say the same.

Text from a record passes through here as it is. `terminal` and `page` each make it safe at their own last step.
"""

import math
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gradloc._record import Advice, Blamed, Conclusion, Culprit, Input, KeptResponse, Missing, OfOneStep, Record, Token
from gradloc._runlog.attempts import ORDINARY
from gradloc._storage import HEALTH_FILE
from gradloc._text import printable
from gradloc._tools.report.glossary import FACTS, VERDICTS
from gradloc._tools.report.load import RECORDS
from gradloc._tools.report.run import Run

UNDEFINED = "–"
NOT_SEARCHED = "not_searched"
"""Stands for the verdict and the cause of such a spike, wherever one is shown."""

_REASONS = {
    "not_reproducible": "The spike did not come back when the step was replayed",
    "inconclusive": "The gradient is not finite whatever is probed",
    "budget": "The search ran out of budget before it could blame anything",
    "backed_off": "Not searched: spikes came too often, so searches backed off",
    "no_memory": "Not searched: there was no memory for it",
    "no_disk": "There was no disk space for the search's result",
    "error": "The search failed with an error",
    "not_replayable": "A micro-batch, run again, was not the pass that had been recorded",
    "interrupted": "The search began, and has not ended",
}
_STATES = {
    "healthy": "The run is healthy",
    "flat": "The run is flat",
    "at_risk": "The run is at risk",
    "failed": "The run has failed",
    "too_early": "It is too early to judge the run",
}
_REMAINDERS = {
    "quiet": "under the threshold",
    "diffuse": "still over the threshold and diffuse",
    "unattributed": "still over the threshold and unexplained",
}
_ACTIONS = {
    "none": "Nothing was dropped or skipped: the trainer got the spike.",
    "dropped": "What is blamed was dropped from the update.",
    "skipped": "The update was skipped.",
    "stopped": "Training was stopped.",
}


def safe(text: str) -> str:
    return text if text.isprintable() else printable(text)


def number(value: float | None) -> str:
    if value is None:
        return UNDEFINED
    if math.isnan(value):
        return "NaN"
    if 999.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return number(share)
    return f"{round(share * 100, 1) + 0.0:,.1f}%" if abs(share) < 10 else f"{number(share * 100)}%"


def times(ratio: float | None) -> str:
    if ratio is None or not math.isfinite(ratio):
        return number(ratio)
    return f"{number(ratio)}×"


def over(value: float | None, base: float | None) -> float | None:
    return value / base if value is not None and base else None


def count(amount: int, noun: str, plural: str = "") -> str:
    return f"{amount:,} {noun if amount == 1 else plural or noun + 's'}"


def value(item: Any) -> str:
    if isinstance(item, list):
        return ", ".join(map(value, item))
    if isinstance(item, float) and 0.95 < item < 1.05:  # Probability ratios matter in their third decimal.
        return f"{item:.5g}"
    if item in ("nan", "inf", "-inf"):
        return number(float(item))
    return number(item) if item is None or isinstance(item, float) else str(item)


def name(key: str) -> str:
    return {"kl_or_entropy": "KL or entropy", "jacobian": "Jacobian"}.get(key, key.replace("_", " "))


def token(item: Token) -> str:
    """A token on its own, in a form that is never blank."""
    return "<padding>" if isinstance(item, Culprit) and item.padding else quoted(item.token_text, item.token_id)


def quoted(text: str | None, token_id: int | None = None) -> str:
    if text is None:
        return f"<{token_id}>"
    if not text.strip("\ufffd"):
        return "<part of a character>" if token_id is None else f"<{token_id}: part of a character>"
    return '"' + (text.replace(" ", "␣") if text.isspace() else text) + '"'


def subject(item: Blamed) -> str:
    return token(item) if isinstance(item, Token) else f"rank {item.rank}, row {item.row}"


def kind(item: Blamed) -> str:
    return "Culprit" if isinstance(item, Culprit) else "Input token" if isinstance(item, Input) else "Sequence"


def place(item: Blamed) -> str:
    parts = [f"rank {item.rank}", f"row {item.row}"] if isinstance(item, Token) else []
    if item.micro_batch is not None:
        parts.append(f"micro-batch {item.micro_batch}")
    if isinstance(item, Input):
        parts.append(f"input position {item.position}")
    if isinstance(item, Culprit):
        parts.append(f"response position {item.position}" + (" (padding)" if item.padding else ""))
    if isinstance(item, Token):
        parts.append(f"token id {value(item.token_id)}")
    return ", ".join(parts)


def sample(item: Blamed | KeptResponse) -> str:
    return ", ".join(f"{key} {entry}" for key, entry in (item.sample or {}).items() if entry is not None)


def shared_by(item: Blamed, record: Record) -> int:
    """Inputs are probed together, and each then carries the share of them all. This is how many they are."""
    return sum(each.share == item.share for each in record.inputs) if isinstance(item, Input) else 1


def size(item: Blamed, record: Record) -> str:
    parts = [] if item.share is None else [f"holds {percent(item.share)} of the gradient"]
    if parts and (together := shared_by(item, record)) > 1:
        parts = [f"one of {together:,} inputs whose rows together hold {percent(item.share)}"]
    if isinstance(item, Culprit) and item.token_grad_norm is not None:
        tau = "" if record.threshold is None else f" (the limit for one token is {number(record.threshold)})"
        parts.append(f"token gradient norm {number(item.token_grad_norm)}{tau}")
    return ", ".join(parts)


def evidence(item: Blamed) -> str:
    """A flag is named only if it is set."""
    facts = (item.evidence or {}).items()
    known = ((FACTS.get(key) or name(key), entry) for key, entry in facts if entry is not False)
    return " · ".join(key if entry is True else f"{key}: {value(entry)}" for key, entry in known if entry is not None)


def not_searched(record: Record) -> bool:
    return record.reason in ("backed_off", "no_memory") and not record.blamed


def verdict_name(record: Record) -> str:
    return NOT_SEARCHED if not_searched(record) else record.verdict


def cause(record: Record) -> str | None:
    if not_searched(record) and record.cause in (None, "unknown"):
        return NOT_SEARCHED
    return record.cause or next((item.cause for item in record.blamed), None)


def why(record: Record) -> str:
    """For a table: the cause, or what kept the search from finding one."""
    found = cause(record)
    return (record.reason if not record.blamed and found in (None, "unknown") else found) or found or UNDEFINED


def when(record: OfOneStep) -> str:
    return f"Step {record.global_step}, epoch {record.epoch}, mini-batch {record.mini_batch}"


def blamed(record: Record) -> str:
    """What is blamed, short enough for a table."""
    items = record.blamed
    if not items:
        return "nothing" if record.verdict == "diffuse" else UNDEFINED
    return subject(items[0]) + (f" +{len(items) - 1}" if len(items) > 1 else "")


def headline(record: Record) -> str:
    if record.cause == ORDINARY:
        return "No alarm: this step is like the run's ordinary ones"
    if record.verdict == "diffuse":
        return "No small set of tokens or rows explains this spike"
    if record.verdict == "unattributed":
        return _REASONS.get(record.reason or "", "Probing could not tell where this spike came from")
    if record.verdict == "input" and record.inputs:
        tokens = dict.fromkeys(token(item) for item in record.inputs)
        where = f"the input token {next(iter(tokens))}" if len(tokens) == 1 else count(len(tokens), "input token")
        return f"The gradient explodes at {where}"
    if record.verdict == "tokens" and record.culprits:
        who = "A padded position" if record.culprits[0].padding else f"The token {token(record.culprits[0])}"
        return f"{who if len(record.culprits) == 1 else count(len(record.culprits), 'token')} caused this spike"
    if record.verdict == "sequence" and record.sequences:
        return f"{count(len(record.sequences), 'whole response')} caused this spike"
    return f"Verdict: {record.verdict}"


def verdict(record: Record) -> str:
    """With its meaning. An ordinary step has nothing to attribute."""
    name = verdict_name(record)
    return "" if record.cause == ORDINARY else ": ".join(filter(None, (name, VERDICTS.get(name))))


def legend(records: Iterable[Record]) -> list[tuple[str, str]]:
    """The verdicts in a table of these spikes, and what kept their searches from a cause, each with its meaning."""
    terms = dict.fromkeys(term for record in records for term in (verdict_name(record), why(record)))
    meanings = {name: text[0].lower() + text[1:] for name, text in _REASONS.items()} | VERDICTS
    return [(term, meanings[term]) for term in terms if term in meanings]


def replay(record: Path) -> str:
    return f"gradloc replay {shlex.quote(str(record))} --model CHECKPOINT"


def figures(record: Record) -> list[tuple[str, str, str]]:
    """A spike's main numbers, each as a label, a value and a remark."""
    excess = over(record.grad_norm, record.norm_threshold)
    remark = f"{times(excess)} the threshold" if excess is not None and math.isfinite(excess) else ""
    tau = "none yet" if record.threshold is None else f"from {number(record.threshold)} for one token"
    rows = [("Gradient norm", number(record.grad_norm), remark), ("Threshold", number(record.norm_threshold), tau)]
    if record.remainder_norm is not None and record.blamed:
        remarks = ["the norm without what is blamed"]
        if record.remainder_verdict:
            remarks.append(_REMAINDERS.get(record.remainder_verdict, name(record.remainder_verdict)))
        rows.append(("Remainder", number(record.remainder_norm), ", ".join(remarks)))
    if record.probes is not None:
        remarks = [f"extra model passes of the {record.search} search" if record.search else "extra model passes"]
        if record.seconds is not None:
            remarks.append(f"in {number(record.seconds)} s")
        rows.append(("Probe passes", f"{record.probes:,}", ", ".join(remarks)))
    if record.sweeps or record.replay_passes:
        remark = f"{record.sweep_passes:,} forward only, in {count(record.sweeps, 'sweep')}" if record.sweeps else ""
        rows.append(("Other passes", f"{record.sweep_passes + record.replay_passes:,}", remark))
    return rows


def outcome(record: Record) -> str:
    remedy = record.remedy
    if remedy is None or remedy.action is None or record.cause == ORDINARY:
        return ""
    sentence = _ACTIONS.get(remedy.action, f"Action: {remedy.action}.")
    if remedy.action == "dropped" and remedy.grad_norm is not None:
        sentence = f"{sentence[:-1]}, which left a norm of {number(remedy.grad_norm)}."
    if remedy.action == "none" and not math.isfinite(record.grad_norm):  # Hosts differ in what they do with these.
        sentence = "GradLoc left the gradient as it was."
    if remedy.clipped_layers:
        sentence += f" LayerClip clipped {count(len(remedy.clipped_layers), 'layer')}."
    return sentence


def caveats(record: Record) -> list[str]:
    notes = [_missing(entry) for entry in record.missing]
    if record.step_is_counted:
        notes.append("The training loop sent no step number, so this one counts the updates since GradLoc's start.")
    if record.reason in (None, "budget") and not record.complete and record.verdict != "unattributed":
        notes.insert(0, "The search ended early, so more may be to blame. A larger bisect_budget_steps lets it go on.")
    return notes


def about_the_rest(record: Record) -> str:
    """What a record's explanation adds to that of the first thing blamed."""
    first, whole = next((item.explanation for item in record.blamed), None), record.explanation or ""
    return whole.removeprefix(first).strip() if first and whole.startswith(first) else ""


def where_to_paste(advice: Advice) -> str:
    return "Python arguments" if advice.syntax == "python" else "overrides for the launch command"


def _missing(entry: Missing) -> str:
    cure = f" To supply it, set {entry.setting}" if entry.setting else ""
    return f"Missing evidence: {entry.evidence}.{cure}"


def paste(advice: Advice) -> list[str]:
    """The overrides as Python arguments, or quoted so that a shell takes each as one word and runs none of it."""
    if advice.syntax == "python":
        return [f"{safe(override)}," for override in advice.overrides]
    return [shlex.quote(safe(override)) for override in advice.overrides]


def steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def state(conclusion: Conclusion) -> str:
    since = "" if conclusion.since_step is None else f" since step {conclusion.since_step}"
    return _STATES.get(conclusion.state, conclusion.state) + since


def summary(run: Run) -> str:
    """The run's counts, in one line. An abandoned attempt is in none of them."""
    if run.is_empty:
        if run.skipped:
            return f"Nothing in {run.folder} could be read."
        own = (
            f"No records ({RECORDS}) and no {HEALTH_FILE} in {run.folder}. GradLoc writes them to bisect_dump_dir, on "
            "the node of rank 0, once actor_rollout_ref.actor.grad_norm_threshold is auto or a number."
        )
        return " ".join([*run.log.notes, own])
    if not run.watched:
        return f"{count(len(run.steps), 'logged step')}."
    total = len(run.alarms) + len(run.unrecorded)
    text = count(total, "spike") if total else "No spikes"
    if run.health:
        text += f" in {count(len(run.health), 'logged step')}"
    if run.unrecorded:
        text += f" ({len(run.unrecorded):,} without a record here)"
    return text + (f", {count(len(run.warnings), 'warning')}." if run.warnings else ".")


def command_for(name: str, run: Run) -> str:
    """A command that reads this run and no other."""
    named = (part for metric, column in run.named.items() for part in ("--metric", f"{metric}={column}"))
    return shlex.join(["gradloc", name, str(run.path.resolve()), *(["--run", run.name] * run.shares_path), *named])
