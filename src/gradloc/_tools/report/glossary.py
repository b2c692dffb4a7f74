"""Plain names for what GradLoc measures, and what each term means."""

from functools import cache

from gradloc._runlog import metrics
from gradloc._runlog.log import Row

NORM = "grad_norm"
MAIN_METRICS = ("reward", "entropy", "length", NORM)

_RATIO = "the trainer's probability of a token over the rollout engine's"
_GAP = "the trainer's log-prob minus the rollout engine's"
MEANINGS = {
    "reward": "the mean over the step's responses",
    "validation": "a held-out score, where higher is better",
    "entropy": "how undecided the policy is about its next token",
    "length": "the mean, in tokens",
    "grad_norm": "the size of the whole gradient, before clipping or any remedy",
    "entropy_coefficient": "the weight of the entropy bonus, as read from the gradient",
    "gap": f"the root mean square of {_GAP}",
    "gap_one_sided": (
        "-1 if the rollout engine's log-prob is always the higher, as after top-p or top-k; 0 if neither is"
    ),
    "gap_bend": f"the correlation of {_GAP} with the token's log-odds; far from 0 if their temperatures differ",
    "gap_with_advantage": f"the correlation of {_GAP} with the advantage; above 0 if the engine's weights are stale",
    "gap_when_shifted": (
        "the gap with one side moved by a position, over the gap as it is; under 1 if they are misaligned"
    ),
    "missing_mass": f"1 less the mean of {_RATIO}; 0 unless the engine cuts tokens off",
    "missing_mass_error": "how far chance moves it in one step",
    "likely_one_sided": "1 or -1 if the temperatures differ",
    "gap_with_repeats": "far above 0 if the engine has a repetition penalty",
    "gap_at_first_token": "far above 1 if the engine saw another prompt",
    "rows_apart_share": "0 if engine and trainer agree on every response",
    "gap_of_rows_apart": "in nats a token",
    "gap_of_other_rows": "in nats a token",
    "uncorrected_share": "0 with importance weights",
    "engine_flatness": "about 1 if its weights are random",
    "tokens": "over all ranks",
    "surprise": "for the policy's own samples, it equals the entropy",
    "surprise_error": "how far chance moves it in one step",
    "pass_gap": "the root mean square difference of their log-probs before any update; 0 is right",
    "advantage_agreement": "near 1 is right",
    "has_critic": "1 if they change from token to token, or equal rewards never give equal advantages",
    "responses": "those that have a token in the loss",
    "same_response_share": "the chance that responses to two prompts are identical in their first 256 tokens",
    "repeated_responses": "those that equal an earlier response to the same prompt, in a sample of the batch",
    "reward_noise_share": "their rewards' variance over that of all rewards; 0 for an exact grader, 1 for a random one",
    "same_prompt_change": "each prompt's mean reward, minus that of its earlier batches",
    "length_selection": "within groups; above 0 if the longer response wins",
    "cut_off_selection": "within groups; above 0 if a response that is cut off wins",
    "loudest_rank": "for what its tokens lead one to expect",
    "loudest_rank_gain": "that rank's gradient over the median of the others; near 1 is right",
    "routes_share_of_gap": "the share of the squared gap that goes with routes that differ",
    "policy_shift": "the root mean square change of the log-probs by its updates, each counted as at most 2",
    "estimated_kl": "the KL divergence that it caused, estimated from the weights",
    "carrying_share": "what masks, equal rewards, importance weights and the loss's own clip leave of it",
    "importance_weight": "over the tokens that have an advantage, each counted as at most 1; near 1 is right",
    "opposed_share": "near 0 is right",
    "reference_gap": "the root mean square difference before a batch's updates; 0 is right at the first step",
    "moved_share": "of those that had a gradient, by the updates of the step before",
    "weight_step": "by the updates of the step before",
    "survives_rounding": "near 1 with a master copy or stochastic rounding, and 0 without",
    "checksum": "the sum of a sample's absolute values; it repeats only if old weights are loaded",
    "warm_up": "the part of the peak learning rate that a warm-up has reached; else 1",
    "peak_rate": "that of the schedule in force, which a resume can change",
}
"""For a metric of the table in `_runlog.metrics`, which has its name: how GradLoc measures it, and what to expect."""
METRICS = {
    "move": ("KL divergence of one batch's updates", "how far they moved the policy, in nats a token"),
    "state": ("State", "-1 is too early, 0 healthy, 1 flat, 2 at risk and 3 failed"),
    "discrepancy/rare_std": ("Trainer against rollout: spread on rare tokens", f"the standard deviation of {_RATIO}"),
    "discrepancy/rare_mean": ("Trainer against rollout: mean on rare tokens", f"the mean of {_RATIO}; 1 is right"),
    "discrepancy/covariance": ("Trainer against rollout: bias", "how far their disagreement follows the advantage"),
    "discrepancy/growth": ("Trainer against rollout: growth", "their spread over that at the start of the run"),
    "health/clipped_share": ("Clipped updates", "the part of the updates whose norm was over the clip limit"),
    "health/extreme_ratio_share": ("Extreme policy ratios", "the part of the tokens whose probability moved fivefold"),
    "health/extreme_advantage_share": ("Extreme advantages", "the part of the tokens with an advantage beyond 20"),
    "norm_rise": ("Rise of the gradient norm", "its present level over the lowest that the run has had"),
    "ordinary": ("Steps judged ordinary", "optimizer steps that were looked at, and are no alarm"),
    "threshold": ("Limit for one token", "grad_norm_threshold, as set or as learnt"),
    "norm_threshold": ("Threshold", "the gradient norm above which a step is a spike"),
    "spikes": ("Spikes", "optimizer steps over the threshold, in each global step"),
    "spikes_total": ("Spikes so far", "optimizer steps over the threshold since the run began"),
    "nonfinite": ("Steps that were not finite", "optimizer steps with a NaN or infinite gradient"),
    "backed_off": ("Spikes not searched", "they came too often for the time that searches may take"),
    "probes": ("Probe passes", "extra forward and backward passes that searches took"),
    "replay_passes": ("Replay passes", "extra passes that rebuilt a gradient"),
    "sweep_passes": ("Sweep passes", "extra forward passes that measured every token's share"),
    "search_seconds": ("Search time", "seconds spent on searches, remedies and records"),
    "culprits": ("Culprits", "tokens that a probe blamed"),
    "dropped": ("Updates without their culprits", "optimizer steps that on_spike=drop changed"),
    "skipped": ("Skipped updates", "optimizer steps that were not applied"),
    "stopped": ("Stops", "optimizer steps that ended the run"),
    "clipped_layers": ("Clipped layers", "layers that LayerClip scaled down"),
    "profile/total": ("Sum of all shares", "near 1 when the sweep is sound"),
    "profile/error": ("Error of the shares", "as a part of their root mean square, as the sweep measured it"),
    "profile/largest_token": ("Share of the largest token", "its part of the gradient"),
    "profile/largest_16_tokens": ("Share of the 16 largest tokens", "their part of the gradient"),
}
"""The name and meaning of each of GradLoc's other metrics, which no conclusion rests on."""
_GAINS = {
    "gain": ("Gain of an update", "the estimated change in the log-odds of a right answer"),
    "first_order": ("Gain from the direction", "the part of an update's gain that grows with the step"),
    "second_order": ("Gain from the curvature", "the part of an update's gain that grows with the step's square"),
    "root": ("Longest useful step", "the multiple of the step at which its gain is zero; under 1 is too long"),
    "prompts": ("Prompts behind the gain", "how many prompts the estimate rests on"),
}
"""Let D be an update's change to a response's log-prob, and d the difference between responses with a positive and a
negative advantage. An update scaled by s changes a prompt's log-odds of success by about `s dE[D] + s² dVar[D] / 2`.

`held_out/` is free, but needs several mini-batches, and shows no gain when prompts have little in common. `in_sample/`
flatters the update. In a large batch, metrics by prompt use a sample of some dozens.
"""
_ROWS = {"held_out": "rows not yet trained on", "in_sample": "rows just trained on"}

FACETS = {
    "term": ("Loss term", "the part of the loss that the gradient comes from"),
    "advantage_sign": ("Advantage", "whether the response is pushed up or down"),
    "probability": ("Probability", "what the trainer gives the token"),
    "rollout_ratio": ("Rollout ratio", _RATIO),
    "policy_ratio": ("Policy ratio", "the token's probability now, over that before this batch's updates"),
    "position": ("Position", "in the response, from 0"),
    "token": ("Token", "summed over all its places"),
    "sample": ("Sample", "its id or index in the data set"),
    "data_source": ("Data source", "the file or data set that the prompt is from"),
    "reward_part": ("Reward part", "what each reward function adds to the advantage"),
    "truncated": ("Truncated", "whether the response reached the length limit"),
    "routing": ("Routing", "whether the trainer chose the same experts as the rollout engine"),
    "rank": ("Rank", "the data-parallel rank that held the row"),
}
VERDICTS = {
    "tokens": "a few tokens hold the spike",
    "sequence": "whole responses hold the spike",
    "input": "the gradient explodes on its way back, at an input token",
    "diffuse": "the spike is spread over the batch",
    "unattributed": "the search gave no answer",
    "not_searched": "there was no time, disk space or memory for a search",
}
FACTORS = {
    "advantage": "how much better the response scored than its group",
    "policy ratio": "probability now, over that before this batch's updates",
    "importance weight": "the correction for the rollout engine's probability",
    "aggregation weight": "the token's weight in the mean loss",
    "KL or entropy": "the pull of those terms of the loss",
    "Jacobian": "the model's own gradient for the token",
}
FACTS = {
    "probability": "the trainer's probability",
    "rollout_ratio": "trainer's over rollout engine's probability",
    "row_rollout_ratio": "the row's geometric mean of that ratio",
    "unsampled_in_row": "tokens in row that the policy cannot have sampled",
    "old_log_probs_are_rollout": "the old log-probs are the rollout engine's",
    "masked": "the attention mask hides this position",
    "first_bad_layer": "first layer that is not finite",
    "first_bad_pass": "pass in which that happens",
    "gap": "log-prob gap between trainer and rollout engine",
    "gap_on_rollout_routes": "that gap with the engine's experts",
    "routes_differ": "the rollout engine chose other experts",
    "routes_differ_in": "layers where it did",
    "differing_route_share": "part of the routes that differ",
    "router_margin": "router's narrowest lead of a chosen expert",
    "usual_router_margin": "usual lead",
    "router_margin_layer": "layer of the narrowest",
}
"""Plain words for the keys of a blamed thing's `evidence` that do not explain themselves."""
TABLES = {
    "samples": "each blamed sample, by your own id, as gradloc prepare-data --exclude takes it",
    "recurring": "each thing that appears in two or more spikes",
    "culprits": "each blamed token, input and response",
    "profiles": "each share of each profile",
    "effects": "each sample's effect on each target, the worst first",
    "metrics": "each logged step",
}


def series(row: Row) -> dict[str, float]:
    """All that a step logged: under its name in the table of metrics, or else under GradLoc's own key."""
    if row.line is None:
        return row.values
    others = {key: value for key, value in row.line.metrics.items() if value is not None and not in_table(key)}
    return others | row.values


@cache
def in_table(key: str) -> str | None:
    """The name that one of GradLoc's own keys has in the table of metrics."""
    return next(iter(metrics.Columns().values({key: 0})), None)


def own_key(key: str) -> str:
    """The key under which GradLoc logs a metric of the table, if it does."""
    column = metrics.METRICS[key].columns[0] if key in metrics.METRICS else key
    return column if column.startswith("gradloc/") else key


def metric(key: str) -> tuple[str, str]:
    """A metric's plain name and its meaning. One that this release does not know is named after its key."""
    if name := key if key.partition("/")[0] in metrics.METRICS else in_table(key):
        plain = metrics.words_for(name)
        return plain[0].upper() + plain[1:], MEANINGS.get(name, "")
    short = key.removeprefix("gradloc/")
    group, _, rest = short.partition("/")
    facet, _, label = rest.partition("/")
    if short in METRICS:
        return METRICS[short]
    if group in _ROWS and rest in _GAINS:
        return f"{_GAINS[rest][0]}, on {_ROWS[group]}", _GAINS[rest][1]
    if group == "profile" and label:
        return f"Share by {facet.replace('_', ' ')}: {label}", "the part of the gradient that these tokens hold"
    plain = short.removeprefix("health/").replace("_", " ").replace("/", ": ")
    return plain[:1].upper() + plain[1:], ""


def facet(key: str) -> tuple[str, str]:
    return FACETS.get(key, (key.replace("_", " "), ""))
