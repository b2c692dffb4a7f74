"""Which curves a run is drawn with, and on which of them the numbers of each sentence lie."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from gradloc._diagnose.afresh import MOVE
from gradloc._runlog.log import Row
from gradloc._tools.report import glossary
from gradloc._tools.report.glossary import MAIN_METRICS, NORM
from gradloc._tools.report.run import Run

_PART = "reward_part/"
_MOST_PARTS = 8  # among the panels. The page's chart of one metric has them all
_GAP = ("gap",)
_LEFT = ("carrying_share", "masked_share", "no_advantage_share", "weighted_away_share", "no_gradient_share")
OF_CAUSE: dict[str, tuple[str, ...]] = {
    "step_size": (MOVE, "warm_up"),
    "length_limit": ("truncated_share", "reward", *_LEFT),
    "masked_responses": ("masked_share", *_LEFT),
    "vanished_importance_weights": ("importance_weight", *_LEFT),
    "reference_mismatch": ("reference_gap",),
    "loss_mismatch": ("opposed_share", *_LEFT),
    "lost_micro_batches": ("cleared_share", "no_backward_share"),
    "gradient_not_cleared": ("carried_over_share",),
    "weights_unchanged": ("moved_share", "left_out_share"),
    "weights_reset": ("checksum",),
    "update_rounded_away": ("moved_share", "survives_rounding"),
    "no_signal": ("equal_reward_share", "reward_std", "reward"),
    "missing_reward": ("reward",),
    "advantage_mismatch": ("advantage_agreement",),
    "same_response": ("same_response_share", "reward"),
    "random_reward": ("reward_noise_share",),
    "temperature_mismatch": ("gap_bend", *_GAP),
    "truncated_sampling": ("missing_mass", "gap_one_sided", *_GAP, "importance_weight"),
    "sampling_penalty": ("gap_with_repeats", *_GAP),
    "prompt_mismatch": ("rows_apart_share", "gap_of_rows_apart", "gap_of_other_rows", "gap_at_first_token"),
    "unloaded_engine": ("engine_flatness", *_GAP),
    "engine_changed": _GAP,
    "misaligned_log_probs": ("gap_when_shifted", *_GAP),
    "stale_rollout": _GAP,
    "engine_mismatch": (*_GAP, "gap_kl", "probability_gap"),
    "routing_mismatch": ("differing_routes", "routes_share_of_gap", *_GAP),
    "unsampled_tokens": ("unsampled_share", "filler_share", "surprise", "entropy"),
    "pass_mismatch": ("pass_gap",),
    "padding": ("padding_signal",),
    "one_rank": ("loudest_rank_gain",),
    "entropy_bonus": ("entropy", "entropy_coefficient", "advantage_size"),
    "nonfinite": ("gradloc/nonfinite", "nonfinite_old_log_probs", NORM),
}
"""The metrics whose values a cause's sentences quote, the most telling first. Other causes are those of spikes."""
_WITH_PUSHERS = {"length": "length_selection", "truncated_share": "cut_off_selection"}


@dataclass(frozen=True)
class Level:
    """A number of the conclusion that is no single point of its curve, and the steps for which it stands."""

    metric: str
    value: float
    first: int
    last: int


def rows(run: Run) -> Iterator[Row]:
    """The log's rows, with the one series that the diagnosis derives and quotes."""
    moves = run.diagnosis.moves
    if not moves:
        return iter(run.log.rows)
    return (
        replace(row, values=row.values | {MOVE: moves[row.step]}) if row.step in moves else row for row in run.log.rows
    )


def panels(runs: Iterable[Run], logged: Collection[str]) -> list[str]:
    """Those of the `logged` metrics that are drawn one above the other. The norm, with the spikes, comes last."""
    found = [run.diagnosis for run in runs]
    said = " ".join(each.conclusion.explanation for each in found)
    parts = sorted((key for key in logged if key.startswith(_PART)), key=lambda key: (not _is_named(key, said), key))
    shown = [key for each in found for key in _of_cause(each.conclusion.cause, logged)[:1]]
    symptoms = (symptom.metric for each in found for symptom in each.symptoms)
    above = dict.fromkeys(("reward", "validation", *parts[:_MOST_PARTS], *MAIN_METRICS, *symptoms, *shown))
    return [key for key in (*(key for key in above if key != NORM), NORM) if key in logged]


def behind(run: Run, text: str, logged: Collection[str]) -> list[str]:
    """The curves that hold the numbers in some sentences of the run's conclusion."""
    found = run.diagnosis
    keys = [each.metric for each in found.symptoms if each.text in text]
    keys += [_WITH_PUSHERS[key] for key in keys if key in _WITH_PUSHERS]
    if found.conclusion.cause is None and text == found.conclusion.explanation:
        keys = ["reward", "validation", *keys]
    for cause in found.causes:
        if cause.text.partition(". ")[0].rstrip(".") in text:
            keys += _of_cause(cause.name, logged)
    if found.conclusion.cause and text not in [
        *(each.text for each in found.symptoms),
        *(each.text for each in found.events),
    ]:
        keys += _of_cause(found.conclusion.cause, logged) + [MOVE] * bool(found.worst_move)
    keys += sorted(key for key in logged if _is_named(key, text))
    return [key for key in dict.fromkeys(keys) if key in logged]


def levels(run: Run) -> list[Level]:
    found, steps = run.diagnosis, run.steps
    drawn = [Level(MOVE, found.worst_move, steps[0], steps[-1])] if found.worst_move else []
    for each in found.symptoms:
        last = steps[-1] if each.until_step is None else each.until_step
        since = (each.since_step + last) // 2 if each.name == "no_progress" else each.since_step
        sides = (each.before, max(2 * since - last, steps[0]), since), (each.after, since, last)
        drawn += [Level(each.metric, value, first, end) for value, first, end in sides if value is not None]
    return drawn


def metric_names(keys: Collection[str], cause: str | None, drawn: Collection[str]) -> dict[str, tuple[str, str]]:
    """The plain name and meaning of each. Those that show `cause` come first, and others that are `drawn` last."""
    evidence = _of_cause(cause, keys) or ["reward"]
    groups = ("update/", "health/", "discrepancy/", "pipeline/")

    def place(key: str) -> tuple[list[bool], bool, list[bool], str]:
        short = glossary.own_key(key).removeprefix("gradloc/")
        in_group = [not short.startswith(group) for group in groups]
        return [key != each for each in evidence], key in drawn, in_group, glossary.metric(key)[0]

    return {key: glossary.metric(key) for key in sorted(keys, key=place)}


def _of_cause(cause: str | None, logged: Collection[str]) -> list[str]:
    return [key for key in OF_CAUSE.get(cause, (NORM,)) if key in logged] if cause and cause != "unknown" else []


def _is_named(key: str, text: str) -> bool:
    """Sentences put the name of a reward part or a data source in quotes."""
    name = key.partition("/")[2]
    return bool(name) and (f"`{name}`" in text or f'"{name}"' in text)
