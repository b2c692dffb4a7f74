"""The study's results as Markdown tables, for each task."""

from collections import Counter
from itertools import groupby
from statistics import fmean, median, stdev

from benchmarks.markdown import table

FALL = 0.15
_PIPELINE = (
    *("pass_mismatch", "misaligned_log_probs", "temperature_mismatch", "truncated_sampling", "unsampled_tokens"),
    *("advantage_mismatch", "stale_rollout", "padding"),
    *("unloaded_engine", "engine_changed", "sampling_penalty", "prompt_mismatch"),
    *("length_limit", "masked_responses", "vanished_importance_weights", "reference_mismatch", "loss_mismatch"),
    *("lost_micro_batches", "gradient_not_cleared", "weights_unchanged", "update_rounded_away"),
)


def render(results, variant_arms=()):
    blocks = []
    for task, runs in _by(results, "task"):
        healthy = [run for run in runs if not run["cause"] and run["arm"] not in variant_arms]
        variants = [run for run in runs if run["arm"] in variant_arms]
        mistaken = [run for run in runs if run["cause"] and not run["advice"]]
        blocks.append(f"## {task}: {len(runs)} runs, {sum(run['cpu_seconds'] for run in runs) / 60:.0f} CPU-minutes")
        blocks += [part(each) for each in (healthy, variants) if each for part in (_healthy, _planted)]

        blocks += (
            [_mistakes(mistaken), _bars(mistaken, [run for run in runs if run["advice"]], healthy)] if mistaken else []
        )
    return "\n\n".join(filter(None, blocks))


def final_reward(run):
    return fmean(run["rewards"][-10:])


def fall_step(run):
    """The first step of a lasting fall: it, the next five and the last five are FALL under the best mean of five."""
    rewards, best = run["rewards"], 0.0
    for index in range(1, len(rewards) - 4):
        best = max(best, fmean(rewards[max(index - 5, 0) : index]))
        if max(rewards[index], fmean(rewards[index : index + 5]), fmean(rewards[-5:])) < best - FALL:
            return index + 1
    return None


def _healthy(runs):
    def row(name, runs):
        counts = [sum(run[key] for run in runs) for key in ("optimizer_steps", "withheld", "alarms", "ordinary")]
        ends = sum(run["conclusion"]["state"] == "healthy" for run in runs)
        rewards = f"{fmean(fmean(run['rewards'][:5]) for run in runs):.2f} to {fmean(map(final_reward, runs)):.2f}"
        return [name, len(runs), rewards, *counts, sum(run["alarmed"] for run in runs), ends]

    header = [
        "Healthy arm",
        "Runs",
        "Reward",
        "Updates",
        "Withheld",
        "Alarms",
        "Ordinary",
        "Runs with a warning",
        "End healthy",
    ]
    return table(header, [*(row(name, each) for name, each in _by(runs, "host", "arm")), row("all", runs)])


def _planted(runs):
    trials = [trial for run in runs for trial in run["planted"]]
    rows = [
        [kind, f"{median(trial['size'] for trial in each):.1f}", _share([trial["caught"] for trial in each])]
        for kind, each in _by(trials, "kind")
    ]
    return table(["Planted spike", "Median size", "Withheld"], rows) if rows else ""


def _mistakes(runs):
    rows = []
    for name, each in _by(runs, "host", "arm"):
        said = Counter(run["conclusion"]["cause"] or run["conclusion"]["state"] for run in each)
        delays = [run["named_at"] - run["start"] for run in each if run["named_at"]]
        rows.append(
            [
                name,
                ", ".join(f"`{cause}` {count}" for cause, count in said.most_common()),
                f"{min(delays)} to {max(delays)}" if delays else "-",
                f"{sum(fall_step(run) is not None for run in each)} of {len(each)}",
            ]
        )
    return table(["Mistake", "The conclusion names", "Steps after its start", "Reward fell"], rows)


def _bars(runs, advised, healthy):
    named = [(run["conclusion"]["cause"], run["cause"]) for run in runs]
    slow = [run for run in runs if (fall_step(run) or 0) - run["start"] >= 10]
    pipeline = [run for run in runs if run["cause"] in _PIPELINE]
    rows = [
        ["The conclusion names the real cause", [said == real for said, real in named]],
        [
            "It names a wrong cause, or says healthy",
            [
                run["conclusion"]["cause"] not in (run["cause"], "unknown", None)
                or run["conclusion"]["state"] == "healthy"
                for run in runs
            ],
        ],
        [
            "A fallen run is not called healthy",
            [run["conclusion"]["state"] != "healthy" for run in runs if fall_step(run)],
        ],
        ["A pipeline mistake is named within 3 steps", [_named_by(run, run["start"] + 3) for run in pipeline]],
    ]
    for words, several in (("one update", False), ("several updates", True)):
        early = [_named_by(run, fall_step(run) - 1) for run in slow if (run["updates_per_batch"] > 1) == several]
        rows.append([f"A slow fall is named before it happens, with {words} on each batch", early])
    before = {_key(run): run for run in runs}
    ends = [(_skill(run), _skill(before[_key(run)]), *_reference(run, healthy)) for run in advised if run["skill"]]
    ends = [each for each in ends if each[2] is not None]
    rows += [
        [
            "With the advice, it ends within noise of a healthy run",
            [new >= mean - noise for new, _, mean, noise in ends],
        ],
        ["It ends worse than without it, beyond noise", [new < old - noise for new, old, _, noise in ends]],
    ]
    return table(["", "Runs"], [[name, _share(outcomes)] for name, outcomes in rows if outcomes])


def _skill(run, steps=None):
    return run["skill"].get(str(steps or len(run["rewards"])))


def _reference(run, healthy):
    """The skill, after as many steps, of the healthy runs with as many updates on each batch; and their noise.

    The noise is twice the deviation of the difference between two such runs.
    """
    alike = [
        each for each in healthy if (each["host"], each["updates_per_batch"]) == (run["host"], run["updates_per_batch"])
    ]
    ends = [_skill(each, len(run["rewards"])) for each in alike if each["arm"] not in ("cold start", "warm-up")]
    ends = [end for end in ends if end is not None]  # a shorter run has none
    return (fmean(ends), 2 * 2**0.5 * stdev(ends)) if len(ends) > 1 else (None, None)


def _named_by(run, step):
    return run["named_at"] is not None and run["named_at"] <= step


def _key(run):
    return run["host"], run["arm"], run["seed"]


def _by(items, *keys):
    def name(item):
        return ", ".join(item[key] for key in keys)

    return [(each, list(group)) for each, group in groupby(sorted(items, key=name), name)]


def _share(outcomes):
    return f"{sum(outcomes)} of {len(outcomes)}"
