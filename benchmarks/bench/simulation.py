"""The real search on synthetic gradients, at sizes that no model here could run."""

import math
import time

from support import scenes
from support.synthetic import Batch, Layout, Prober, investigate

# By the power of ten of the token count. Rows are on average 7/8 of the longest.
LAYOUTS = {
    3: Layout(micro_batches=2, ranks=2, rows=2, length=143),
    4: Layout(micro_batches=4, ranks=4, rows=2, length=357),
    5: Layout(micro_batches=4, ranks=16, rows=2, length=893),
    6: Layout(micro_batches=8, ranks=128, rows=1, length=1116),
    7: Layout(micro_batches=8, ranks=1024, rows=1, length=1396),
}
SCENES = {
    "one culprit": (scenes.one_culprit, True),
    "hidden culprit": (scenes.hidden_culprit, True),
    "hidden culprit, no signal": (scenes.hidden_culprit, False),
    "diffuse": (scenes.diffuse, True),
}


def published_passes(layout, tokens):
    in_micro_batch = tokens / (layout.micro_batches * layout.ranks)
    return 2 * layout.micro_batches + 2 * math.log2(layout.ranks) + 2 * math.log2(in_micro_batch)


def simulate(power):
    layout, results = LAYOUTS[power], []
    for seed in range(3 if power == 7 else 10):
        for name, (plant, signal) in SCENES.items():
            batch = Batch(layout, seed, bf16=True, signal=signal)
            planted = plant(batch)
            for search in ("guided", "bisect") if plant is scenes.one_culprit else ("guided",):
                prober = Prober(batch)
                started = time.thread_time()
                finding, _ = investigate(batch, guided=search == "guided", prober=prober)
                seconds = time.thread_time() - started
                right = finding.verdict == ("tokens" if planted else "diffuse") and [*finding.culprits] == (
                    planted or []
                )
                results.append(
                    {"scene": name, "search": search, "passes": finding.passes, "right": right, "seconds": seconds}
                )
    size = {"tokens": 10**power, "micro_batches": layout.micro_batches, "ranks": layout.ranks}
    return size | {"published": published_passes(layout, 10**power), "results": results}
