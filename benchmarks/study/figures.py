"""The study's plots. A line is the mean over seeds, and its band runs from the lowest seed to the highest."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image

from .arms import LAYOUTS, REMEDIES, rates
from .measures import Results, Run, final_reward, pooled_root, series


def faults(results: Results) -> Figure:
    figure, panels = _figure(1, 2, sharey=True)
    for axes, label in zip(panels, ("faults", "no faults"), strict=True):
        for name in REMEDIES:
            _rewards(axes, results[f"{name}, {label}"], name)
        axes.set(title="Planted faults" if label == "faults" else "No faults")
    _rewards(panels[0], results["global clipping, no faults"], "no faults", color="black", linestyle=":")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def layer_clip(results: Results) -> Figure:
    figure, (axes,) = _figure(1, 1)
    for name, runs in results.items():
        if name.endswith(", faults") or name.startswith("off"):
            _rewards(axes, runs, name)
    axes.set(title="LayerClip with no global clip; the faults are planted")
    figure.set_figwidth(8)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def discrepancy(results: Results) -> Figure:
    figure, panels = _figure(2, 2, sharey="row")
    weighted = [name for name in results if name == "upper clip 0.2" or "clip" not in name]
    for column, names in enumerate((weighted, [name for name in results if "clip" in name])):
        for name in names:
            _rewards(panels[column], results[name], name)
            _band(panels[2 + column], [series(run, "discrepancy/std") for run in results[name]], name)
        panels[column].legend()
        panels[2 + column].set(xlabel="step", ylabel="standard deviation of rho", yscale="log")
    panels[0].set(title="Token weights")
    panels[1].set(title="Upper clip and importance sampling")
    return figure


def step_size(results: Results) -> Figure:
    figure, panels = _figure(3, 4)
    figure.set_size_inches(14, 9)
    for column, (name, layout) in enumerate(LAYOUTS.items()):
        curves, sweep, rising = panels[column::4]
        lrs = rates(layout)
        arms = [results[f"{name}, lr {lr:g}"] for lr in lrs]
        for lr, runs in zip(lrs, arms, strict=True):
            _rewards(curves, runs, f"{lr:.2g}", band=False)
        curves.set(title=f"Up to {name}", ylim=(-0.2, 1), yticks=[0, 0.5, 1])
        curves.legend(title="learning rate", loc="lower center", ncols=3, fontsize=7, title_fontsize=7)

        _band(sweep, np.transpose([[final_reward(run) for run in runs] for runs in arms]), None, x=lrs, marker="o")
        sweep.set(xscale="log", xlabel="learning rate", ylim=(0, 1))
        sweep.set_ylabel("final reward", color="C0")
        roots = sweep.twinx()
        roots.plot(lrs, [pooled_root(runs) for runs in arms], color="C3", marker="s")
        roots.axhline(1, color="C3", linestyle=":")
        roots.set(yscale="log", ylim=(0.03, 100))
        roots.set_ylabel("held-out root", color="C3")

        for source in ("held-out", "in-sample"):
            _rewards(rising, results[f"{name}, rising lr, {source}"], source)
        rising.set(title=f"Rate rising from {lrs[0] / 4:.2g}", ylim=(0, 1))
        rising.legend(loc="upper left", fontsize=7)
    return figure


def save(part: str, results: Results, path: Path) -> None:
    draw = {"faults": faults, "layer_clip": layer_clip, "discrepancy": discrepancy, "step_size": step_size}[part]
    draw(results).savefig(path, dpi=90)
    # The plots are committed, and a palette keeps them small.
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def _figure(rows: int, columns: int, sharey: Any = False) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5.2 * columns, 3.8 * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, sharey=sharey).flat)


def _rewards(axes: Axes, runs: Sequence[Run], label: str, *, band: bool = True, **style: Any) -> None:
    _band(axes, [run["rewards"] for run in runs], label, band=band, **style)
    axes.set(xlabel="step", ylabel="reward")


def _band(
    axes: Axes, seeds: ArrayLike, label: str | None, *, x: ArrayLike | None = None, band: bool = True, **style: Any
) -> None:
    values = np.asarray(seeds)
    x = np.arange(1, values.shape[1] + 1) if x is None else x
    (line,) = axes.plot(x, values.mean(0), label=label, linewidth=1.2, **style)
    if band:
        axes.fill_between(x, values.min(0), values.max(0), color=line.get_color(), alpha=0.1, linewidth=0)
