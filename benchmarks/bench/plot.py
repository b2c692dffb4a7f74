"""Passes against the batch's size, in the simulation."""

from statistics import median

from matplotlib.figure import Figure

_LINES = {
    ("one culprit", "bisect"): ("bisect", "#E69F00"),
    ("hidden culprit", "guided"): ("guided, hidden culprit", "#56B4E9"),
    ("one culprit", "guided"): ("guided", "#0072B2"),
}


def plot_passes(sizes, path):
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes, tokens = figure.subplots(), [size["tokens"] for size in sizes]
    axes.plot(tokens, [size["published"] for size in sizes], "--", color="gray", label="published formula")
    for name, (label, color) in _LINES.items():
        passes = [
            median(each["passes"] for each in size["results"] if (each["scene"], each["search"]) == name)
            for size in sizes
        ]
        axes.plot(tokens, passes, "o-", color=color, label=label)
    axes.set(xscale="log", xlabel="tokens in the optimizer step, N", ylabel="extra model passes (median)", ylim=0)
    axes.set_title("Simulation: finding one culprit among synthetic gradients", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
