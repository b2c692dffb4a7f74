"""The table of metrics: each one's name, its plain words, and the columns under which trainers and GradLoc log it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MOST_PARTS_IN_A_RUN = 32
"""The reward parts, and the data sources, that a run follows by name."""


@dataclass(frozen=True)
class Metric:
    """One series of a run.

    Attributes:
        words: what a sentence calls it, after "the".
        columns: regular expressions for the whole name of a column, in any case. The first that a step has is used.
        parts: `several` columns of one expression are averaged. With a group in the expression, each column is also
            kept by itself, as `name/group`. A metric that is `only` such parts has no value of its own.
    """

    name: str
    words: str
    columns: tuple[str, ...]
    parts: str = ""

    @property
    def own(self) -> bool:
        """Whether only GradLoc measures it."""
        return all(column.startswith("gradloc/") for column in self.columns)


def _metric(name: str, words: str, *columns: str, parts: str = "") -> Metric:
    """A column that has the metric's own name is always understood."""
    return Metric(name, words, (*columns, name), parts)


def _own(name: str, words: str, column: str) -> Metric:
    """One that only GradLoc measures."""
    return Metric(name, words, (f"gradloc/{column}",))


def _by_name(name: str, words: str, column: str = "") -> Metric:
    """One that only GradLoc measures, for each reward part or data source."""
    return Metric(name, words, (f"gradloc/{column or name}/(.+)",), "only")


def _worded(core: str) -> str:
    """A name from someone's own loop: `core`, among words that change nothing, as in `rollout/meanReward`."""
    filler = (
        "(?:mean|avg|average|train|training|rollouts?|metrics|stats|batch|step|episode|group|actor|policy|grpo|ppo|rl"
        "|raw|token|responses?|resp|completions?|gen|generation|output)"
    )
    return f"(?:{filler}{_GAP})*(?:{core})(?:{_GAP}{filler})*"


_GAP = "[_/ .-]?"
_SCORE = f"rewards?|scores?|acc|accuracy|success{_GAP}rate|pass[@_]?1"

# GradLoc's own column comes first, so that a log gives the conclusion that training gave. Then verl's, TRL's and
# ms-swift's, and the names that people give in their own loops.
_TABLE = (
    _metric(
        "reward",
        "reward",
        *("gradloc/health/reward", "critic/score/mean", "critic/rewards/mean", "reward", "objective/scores"),
        *("(mean|avg|average|train|total)[_ ]rewards?", "rewards?[_/ ](mean|avg|total)", "rewards", "score"),
        *("(rollout|episode)/(raw_)?reward([_/]mean)?", "reward/(overall|avg_raw_reward)", "env/all/reward/total"),
        *("(mean|avg)_scores?", "scores", "(mean|avg)_(train|total|episode)_reward", "episode_reward", "reward_score"),
        *(_worded(f"(total{_GAP})?rewards?({_GAP}total)?"), _worded("returns?|scores?")),
        "(train[_ ])?(acc|accuracy|success_rate)",
        _worded(f"success{_GAP}rate"),
    ),
    _metric(
        "reward_std",
        "deviation of the rewards",
        "gradloc/health/reward_std",
        "rewards?[_/ ]std",
        "std_reward",
        _worded(f"rewards?{_GAP}std|std{_GAP}rewards?"),
    ),
    _metric("reward_min", "lowest reward", "critic/score/min", "critic/rewards/min", "min_reward", "reward/min"),
    _metric("reward_max", "highest reward", "critic/score/max", "critic/rewards/max", "max_reward", "reward/max"),
    Metric(
        "reward_part",
        "reward part",
        ("gradloc/reward_part/(.+)", "rewards/(.+)/mean", "rewards/(?!mean$|std$|min$|max$)([^/]+)"),
        "only",
    ),
    _metric(
        "validation",
        "validation score",
        *("gradloc/health/validation", r"val-core/(.+)/acc/mean@\d+", r"val-core/(.+)/mean@\d+"),
        *("val/test_score/(.+)", "test_score/(.+)", "val/test_score", "eval[_/]reward"),
        "(?:eval|val|validation|test)[_/ ](?:acc|accuracy|score|reward)",
        "(?:eval|val|validation|test)[_/ ](?:(?:mean|avg)_reward|reward[_/](?:mean|score)|success_rate|pass@?1)",
        *("(?:eval/)?eval_(.+)_pass1", "eval/(.+)_pass1", "eval[_/]objective/scores", "val/(.+)/test_score"),
        f"(?:eval|val|valid|validation|test){_GAP}{_worded(_SCORE)}",
        parts="several",
    ),
    _metric(
        "entropy",
        "entropy",
        *("gradloc/health/entropy", "actor/entropy", "actor/entropy_loss", "entropy", "entropy/mean"),
        *("(optim|loss|losses)/entropy", _worded("entropy")),
    ),
    _metric(
        "length",
        "response length",
        *("gradloc/health/response_length", "response_length/mean", "completions/mean_length", "completion_length"),
        _worded(f"(resp|response|completion|gen|generation|output){_GAP}len(gths?)?"),
        *("val/sequence_lengths", "env/all/ac_tokens_per_turn"),
        # An episode's length counts turns, and tokens that are no mean are those of a whole batch.
        f"(?!.*episode)(?:{_worded('len(gths?)?')}|(?=.*(mean|avg)){_worded('tokens')})",
    ),
    _metric("longest", "longest response", "response_length/max", "completions/max_length"),
    _metric(
        "truncated_share",
        "share of responses that reach the length limit",
        *("gradloc/health/truncated_share", "response_length/clip_ratio", "completions/clipped_ratio"),
        *("response_clip_ratio", "(rollout/)?truncat(ed|ion)(_rate|_ratio)?"),
    ),
    _metric(
        "grad_norm",
        "gradient norm",
        "gradloc/grad_norm",
        "actor/grad_norm",
        "grad(ient)?[_ ]?norm",
        _worded(f"(optim/)?(grad(ient)?{_GAP}|g)norm"),
    ),
    _metric("loss", "loss", "actor/pg_loss", "loss", "(train|training|policy|pg)[_ ]loss"),
    _metric(
        "kl",
        "KL divergence from the reference",
        *("actor/kl_loss", "actor/reward_kl_penalty", "critic/kl", "kl", "kl_(loss|div|divergence)"),
        *("(mean|avg|ref)_kl", "kl[_/](mean|ref)", "kl divergence", "algorithm/kl"),
        f"(?!.*(ppo|policy|rollout)){_worded(f'kl({_GAP}div(ergence)?)?')}",
    ),
    _metric(
        "update_kl", "KL divergence from the old policy", "actor/ppo_kl", "ppo_kl", "policy/approxkl_avg", "approx_?kl"
    ),
    _metric(
        "clip_share",
        "share of tokens whose ratio is clipped",
        *("actor/pg_clipfrac", "clip_ratio/region_mean", "clip_ratio", "clip_?frac(tion)?", "policy/clipfrac_avg"),
        *("ppo_clip_ratio", "pg_clipfrac", "cispo_clip_ratio"),
    ),
    _metric("learning_rate", "learning rate", "actor/lr", "lr", "act(or)?_lr", "optim/lr", "learning rate"),
    _metric(
        "equal_reward_share",
        "share of prompts whose responses all have the same reward",
        *("gradloc/health/zero_variance_share", "frac_reward_zero_std"),
    ),
    _metric("step_seconds", "time of a step in seconds", "timing_s/step", "perf/time_per_step", "step_time"),
    _metric("advantage_max", "highest advantage", "critic/advantages/max"),
    _metric("advantage_min", "lowest advantage", "critic/advantages/min"),
    _metric(
        "gap",
        "gap between the rollout's log-probs and the trainer's",
        *("gradloc/pipeline/gap", "sampling/sampling_logp_difference/mean"),
        "train_rollout_logprob_abs_diff",
    ),
    _metric(
        "gap_kl",
        "KL divergence between the rollout and the trainer",
        "rollout_corr(ection)?/k3_kl",
        "(mismatch/)?mismatch_k3_kl",
    ),
    _metric(
        "probability_gap",
        "gap between the rollout's probabilities and the trainer's",
        "training/rollout_probs_diff_mean",
    ),
    _metric(
        "importance_weight",
        "mean importance weight",
        *("gradloc/loss/importance_weight", "sampling/importance_sampling_ratio/mean"),
        "rollout_corr(ection)?/rollout_is_mean",
    ),
    _own("advantage_size", "mean size of the advantages", "health/advantage_size"),
    _own("entropy_coefficient", "entropy coefficient", "health/entropy_coefficient"),
    _own("nonfinite_old_log_probs", "count of old log-probs that are not finite", "health/nonfinite_old_log_probs"),
    _own("ratio_std", "deviation of the trainer's probability over the rollout's", "discrepancy/std"),
    _own("gap_one_sided", "mean gap over its mean size", "pipeline/gap_one_sided"),
    _own("gap_bend", "correlation of the gap with the token's log-odds", "pipeline/gap_bend"),
    _own("gap_with_advantage", "correlation of the gap with the advantage", "pipeline/gap_with_advantage"),
    _own("gap_when_shifted", "part of the gap that is left one position over", "pipeline/gap_when_shifted"),
    _own("missing_mass", "probability that the engine leaves out", "pipeline/missing_mass"),
    _own(
        "missing_mass_error",
        "standard error of the probability that the engine leaves out",
        "pipeline/missing_mass_error",
    ),
    _own("likely_one_sided", "mean gap of likely tokens over its mean size", "pipeline/likely_one_sided"),
    _own("gap_with_repeats", "correlation of the gap with a token's being a repeat", "pipeline/gap_with_repeats"),
    _own("gap_at_first_token", "gap at the first token over that at later ones", "pipeline/gap_at_first_token"),
    _own("rows_apart_share", "share of responses whose gap is wide throughout", "pipeline/rows_apart_share"),
    _own("gap_of_rows_apart", "gap of the responses in which it is wide throughout", "pipeline/gap_of_rows_apart"),
    _own("gap_of_other_rows", "gap of the responses in which it is narrow", "pipeline/gap_of_other_rows"),
    _own("uncorrected_share", "share of the gap that the loss does not allow for", "pipeline/uncorrected_share"),
    _own("engine_flatness", "engine's entropy over that of a uniform choice", "pipeline/engine_flatness"),
    _own("tokens", "count of tokens in the loss", "pipeline/tokens"),
    _own("surprise", "mean of minus the log-probs", "pipeline/surprise"),
    _own("surprise_error", "standard error of the mean log-prob", "pipeline/surprise_error"),
    _own("pass_gap", "gap between the training pass and the old log-probs", "pipeline/pass_gap"),
    _own("precision_bits", "number of bits that the passes compute in", "pipeline/precision_bits"),
    _own("padding_signal", "share of the backward signal at masked positions", "pipeline/padding_signal"),
    _own("loudest_rank", "rank whose backward pass amplifies most", "pipeline/loudest_rank"),
    _own(
        "loudest_rank_gain",
        "ratio of the backward pass between two or more data-parallel ranks",
        "pipeline/loudest_rank_gain",
    ),
    _own("filler_share", "share of tokens with a rollout log-prob of 0", "pipeline/filler_share"),
    _own("unsampled_share", "share of tokens too unlikely to have been sampled", "pipeline/unsampled_share"),
    _own("advantage_agreement", "correlation of advantage and reward", "pipeline/advantage_agreement"),
    _own("has_critic", "sign of a critic in the advantages", "pipeline/has_critic"),
    _own("responses", "number of responses", "health/responses"),
    _own("same_response_share", "share of prompts that get the same response", "health/same_response_share"),
    _own("repeated_responses", "number of repeated responses to a prompt", "health/repeated_responses"),
    _own("reward_noise_share", "variation of the reward among identical responses", "health/reward_noise_share"),
    _own("same_prompt_change", "change of the reward on the same prompts", "health/reward_change_on_same_prompts"),
    _own("length_selection", "correlation of advantage and length", "selection/length"),
    _own("cut_off_selection", "correlation of advantage and being cut off", "selection/cut_off"),
    _by_name("reward_part_given", "share of responses scored by the reward part"),
    _by_name("reward_part_std", "deviation of the reward part"),
    _by_name("source_reward", "reward on the data source"),
    _by_name("source_share", "share of the data source"),
    _by_name("part_selection", "correlation of the advantage with the reward part", "selection/part"),
    _by_name("decided_by", "share of groups decided by the reward part", "selection/decided_by"),
    _by_name("length_by_part", "push on the length from the reward part", "selection/length_by_part"),
    _by_name("length_by_source", "push on the length from the data source", "selection/length_by_source"),
    _by_name("cut_off_by_part", "push toward truncation from the reward part", "selection/cut_off_by_part"),
    _by_name("cut_off_by_source", "push toward truncation from the data source", "selection/cut_off_by_source"),
    _own("differing_routes", "share of routes that differ from the rollout's", "routing/differing_share"),
    _own("routes_share_of_gap", "share of the gap that goes with differing routes", "routing/share_of_gap"),
    _own("policy_shift", "shift of the log-probs within a batch", "update/policy_shift"),
    _own("estimated_kl", "estimated KL divergence of an update", "update/estimated_kl"),
    _own("carrying_share", "share of the batch that carries a gradient", "loss/carrying_share"),
    _own("masked_share", "share of the batch in wholly masked responses", "loss/masked_share"),
    _own("no_advantage_share", "share of the batch with no advantage", "loss/no_advantage_share"),
    _own("weighted_away_share", "share of the batch lost to importance weights", "loss/weighted_away_share"),
    _own("no_gradient_share", "share of the batch to which the loss gives no gradient", "loss/no_gradient_share"),
    _own("opposed_share", "share of tokens pushed against their advantage", "loss/opposed_share"),
    _own("reference_gap", "gap between the reference's log-probs and the policy's", "loss/reference_gap"),
    _own("no_backward_share", "share of micro-batches with no backward pass", "update/no_backward_share"),
    _own("cleared_share", "share of micro-batches whose gradient was cleared", "update/cleared_share"),
    _own("carried_over_share", "share of steps that began with the last one's gradient", "update/carried_over_share"),
    _own("moved_share", "share of the weights that changed", "update/moved_share"),
    _own("weight_step", "mean change of a weight", "update/weight_step"),
    _own("least_step_shows", "flag that a step of 1e-8 would show in the weights", "update/least_step_shows"),
    _own("left_out_share", "share of the weights in tensors that did not change", "update/left_out_share"),
    _own("survives_rounding", "share of the changes due to 16-bit weights that came", "update/survives_rounding"),
    _own("checksum", "checksum of the weights", "update/checksum"),
    _own("update_rate", "learning rate of the updates before", "update/rate"),
    _own("warm_up", "part of the learning rate that the warm-up has reached", "update/warm_up"),
    _own("peak_rate", "peak of the learning rate", "update/peak_rate"),
)
METRICS = {metric.name: metric for metric in _TABLE}

# transformers puts this before each name that it sends to TensorBoard or W&B, and so do many loops.
_PREFIX = "(?:train/)?"
_PATTERNS = [
    (metric, rank, re.compile(f"{_PREFIX}(?:{column})", re.IGNORECASE))
    for metric in _TABLE
    for rank, column in enumerate(metric.columns)
]
_NAMED_BY_USER = -1


def words_for(name: str) -> str:
    """The plain words for a key of `Row.values`, such as `length` or `reward_part/format`."""
    family, _, part = name.partition("/")
    return f"{METRICS[family].words} {part}".strip()


class Columns:
    """Turns what one log holds for a step into `Row.values`. A column is looked up when it is first seen.

    Args:
        named: the user's `--metric NAME=COLUMN`, by name. Such a column takes the place of any other for that metric.

    Raises:
        ValueError: for a name that is not in the table. The message lists those that are.
    """

    def __init__(self, named: Mapping[str, str] | None = None) -> None:
        self._named = dict(named or {})
        self._meanings: dict[str, tuple[Metric, int, str | None] | None] = {}
        for name in self._named:
            metric = METRICS.get(name.partition("/")[0])
            if metric is None or ("/" in name and not metric.parts) or (name == metric.name and metric.parts == "only"):
                usual = (each for each in _TABLE if not each.own)
                names = ", ".join(each.name + "/NAME" * (each.parts == "only") for each in usual)
                raise ValueError(f"There is no metric named {name!r}. The names are: {names}.")

    def metric_of(self, column: str) -> str | None:
        """The name of the metric that a column holds; None if it is not known."""
        meaning = self._meaning(column)
        return meaning[0].name if meaning else None

    @property
    def absent(self) -> list[str]:
        """The columns that the user named, and that have not been seen so far."""
        return [column for column in self._named.values() if column not in self._meanings]

    def values(self, logged: Mapping[str, Any]) -> dict[str, float]:
        """A value may be a number or its text. Anything else, such as None or an empty cell, counts as not logged."""
        best: dict[str, tuple[int, list[tuple[str | None, float]]]] = {}
        for column, raw in logged.items():
            if (meaning := self._meaning(column)) is None:
                continue
            try:
                value = float(raw)
            except (TypeError, ValueError, OverflowError):
                continue
            metric, rank, part = meaning
            if (found := best.get(metric.name)) is None or rank < found[0]:
                best[metric.name] = rank, [(part, value)]
            elif rank == found[0] and metric.parts:
                found[1].append((part, value))
        values = {}
        for name, (_, parts) in best.items():
            if not (kind := METRICS[name].parts):
                values[name] = parts[0][1]
                continue
            values |= {f"{name}/{part}": value for part, value in parts if part}
            if kind == "several":
                values[name] = sum(value for _, value in parts) / len(parts)
        return values

    def _meaning(self, column: str) -> tuple[Metric, int, str | None] | None:
        if column not in self._meanings:
            self._meanings[column] = self._look_up(column)
        return self._meanings[column]

    def _look_up(self, column: str) -> tuple[Metric, int, str | None] | None:
        for name, named in self._named.items():
            if named == column:
                family, _, part = name.partition("/")
                return METRICS[family], _NAMED_BY_USER, part or None
        for metric, rank, pattern in _PATTERNS:
            if metric.name not in self._named and (match := pattern.fullmatch(column.strip())):
                return metric, rank, match[1] if metric.parts and pattern.groups else None
        return None
