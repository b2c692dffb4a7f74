"""The study's results as Markdown tables."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean, median

from . import measures
from .arms import LAYOUTS, PARTS, rates
from .faults import KINDS
from .measures import Results, Run, fall_step, final_reward, interval, level, series, warning_steps


def faults(results: Results) -> list[str]:
    reference = results["global clipping, no faults"]
    rows = [
        [name, *_rewards(runs, reference), _count(runs, "dropped"), _count(runs, "skipped")]
        for name, runs in results.items()
    ]
    found: dict[str, Counter[str]] = {kind: Counter() for kind in (*KINDS, "none")}
    for run in results["drop, faults"]:
        planted = {(fault["step"], fault["mini_batch"]): fault["kind"] for fault in run["planted"]}
        for spike in run["spikes"]:
            kind = planted.pop((spike["global_step"], spike["mini_batch"]), "none")
            found[kind][f"{spike['verdict']}, {spike['remedy']['action']}"] += 1
        for kind in planted.values():
            found[kind]["no spike"] += 1
    outcomes = [
        [kind, counts.total(), "; ".join(f"{name}: {count}" for name, count in counts.most_common())]
        for kind, counts in found.items()
    ]
    return [
        _table(["Arm", *_REWARDS, "Dropped", "Skipped"], rows),
        _table(["Planted fault, under `drop`", "Times", "Verdict and action"], outcomes),
        _auto(reference),
    ]


def layer_clip(results: Results) -> list[str]:
    rows = []
    for name, runs in results.items():
        clipped = fmean(count > 0 for run in runs for count in series(run, "clipped_layers"))
        rows.append([name, *_rewards(runs, results["off, no faults"]), f"{clipped:.1%}"])
    return [_table(["Arm", *_REWARDS, "Global steps with a clipped layer"], rows)]


def discrepancy(results: Results) -> list[str]:
    reference, rows = results["upper clip 0.2"], []
    for name, runs in results.items():
        ends = [f"{level(runs, 'discrepancy/std', steps):.3f}" for steps in (slice(10), slice(-10, None))]
        entropy = f"{level(runs, 'health/entropy', slice(-10, None)):.2f}"
        clipped = f"{fmean(share for run in runs for share in run['ratio_clipped']):.1%}"
        rows.append([name, *_rewards(runs, reference), *ends, entropy, clipped])
    columns = ["Std of rho, first 10 steps", "Last 10", "Entropy, last 10", "Tokens at the ratio clip"]
    return [_table(["Arm", *_REWARDS, *columns], rows), _auto(reference)]


def step_size(results: Results) -> list[str]:
    rows = []
    for name, layout in LAYOUTS.items():
        sweep = {lr: results[f"{name}, lr {lr:g}"] for lr in rates(layout)}
        reward = {lr: fmean(map(final_reward, runs)) for lr, runs in sweep.items()}
        best = max(reward, key=reward.__getitem__)
        collapse = min((lr for lr in sweep if lr > best and reward[lr] < reward[best] - 0.25), default=math.nan)
        predicted = [lr * measures.pooled_root(sweep[lr]) for lr in (min(sweep), best)]
        crossing = min((lr for lr in sweep if measures.pooled_root(sweep[lr]) < 1), default=math.nan)
        rows.append(
            [name, *("none" if math.isnan(lr) else f"{lr:.2g}" for lr in (best, collapse, crossing, *predicted))]
        )
    columns = ["Best rate", "Collapses at", "Root first under 1 at", "Rate x root, at the lowest rate", "At the best"]
    return [_table(["Responses", *columns], rows)]


def warnings(title: str, runs: Sequence[Run]) -> str:
    """For each rule: how long before the reward fell it warned, and how often it warned with no fall."""
    outcomes = [(fall_step(run), warning_steps(run)) for run in runs]
    for _, steps in outcomes:
        if steps:
            steps["any rule"] = min(steps.values())
    rows = []
    for rule in sorted({rule for _, steps in outcomes for rule in steps}, key=lambda rule: (" " in rule, rule)):
        leads = [fall - steps[rule] for fall, steps in outcomes if fall is not None and rule in steps]
        early = [lead for lead in leads if lead > 0]
        lead = f"{median(early):g} ({min(early)} to {max(early)})" if early else "-"
        rows.append(
            [
                rule,
                len(early),
                lead,
                len(leads) - len(early),
                sum(fall is None and rule in steps for fall, steps in outcomes),
            ]
        )
    fell = sum(fall is not None for fall, _ in outcomes)
    header = ["Rule", "Warned before the fall", "Steps ahead: median (range)", "Warned too late", "Warned with no fall"]
    return f"Warnings {title}. The reward fell in {fell} of {len(runs)} runs.\n\n{_table(header, rows)}"


def page(part: str, results: Results) -> str:
    """One part's whole page."""
    blocks = {"faults": faults, "layer_clip": layer_clip, "discrepancy": discrepancy, "step_size": step_size}[part](
        results
    )
    sets: dict[str, list[Run]] = {}
    for name, runs in results.items():
        arm = PARTS[part][name]
        if part == "step_size":
            title = "at a constant rate" if arm.lr_growth == 1 else f"at a rising rate, {name.rpartition(' ')[2]}"
        else:
            title = "with planted faults" if arm.fault_rate else "without planted faults"
        sets.setdefault(title, []).extend(runs)
    if part != "layer_clip":
        blocks += [warnings(title, runs) for title, runs in sets.items()]
    minutes = sum(run["cpu_seconds"] for runs in results.values() for run in runs) / 60
    head = (
        f"# Study results: {part.replace('_', ' ')}\n\n"
        f"Written by `make study`, in {minutes:.0f} CPU-minutes. [The study](../study.md) gives the method."
    )
    return "\n\n".join([head, *blocks]) + "\n"


_REWARDS = ("Final reward", "Against the reference", "Whole run, against it")


def _rewards(runs: Sequence[Run], reference: Sequence[Run]) -> list[str]:
    """Seeds are paired: the same seed draws the same prompts in every arm."""
    pairs = list(zip(runs, reference, strict=True))
    final = [final_reward(run) - final_reward(other) for run, other in pairs]
    whole = [fmean(run["rewards"]) - fmean(other["rewards"]) for run, other in pairs]
    gaps = ["reference" if runs is reference else "{:+.3f} ± {:.3f}".format(*interval(gap)) for gap in (final, whole)]
    return ["{:.3f} ± {:.3f}".format(*interval([final_reward(run) for run in runs])), *gaps]


def _count(runs: Sequence[Run], metric: str) -> int:
    return int(sum(sum(series(run, metric)) for run in runs))


def _auto(runs: Sequence[Run]) -> str:
    rows = [
        [
            seed,
            check["steps"],
            check["false_alarms"],
            f"{check['tenfold_missed']} of {check['after_warm_up']}",
            f"{check['least_room']:.1f} to {check['most_room']:.1f}",
        ]
        for seed, check in enumerate(map(measures.auto_check, runs))
    ]
    header = ["Seed", "Optimizer steps with a gradient", "False alarms", "Tenfold spike missed", "Limit over norm"]
    return f"`auto` on the reference arm.\n\n{_table(header, rows)}"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
