"""The results as Markdown tables, and the simulation's plot."""

import platform
from collections import Counter, defaultdict
from statistics import median

import torch

from .plan import SEARCHES
from .plot import plot_passes

_MB = 2**20


def render(results, folder):
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU ({platform.machine()})"
    tiny, pretrained = (sum(results[section].values(), []) for section in ("tiny", "pretrained"))
    sizes = list(results["simulation"].values())
    if sizes:
        plot_passes(sizes, folder / "passes.png")
    parts = {
        "Faults on the tiny model": tiny and _answers(tiny),
        "Faults on the pretrained model": pretrained and _answers(pretrained),
        "Causes": tiny and _causes(tiny),
        "A quiet step": _quiet(results["quiet"]),
        "A search's bookkeeping": _bookkeeping(pretrained),
        "Ten times the batch": _growth(results["growth"].values()),
        "Peak memory": _memory({name: peaks for job in results["memory"].values() for name, peaks in job.items()}),
        "Simulation": sizes and f"{_simulation(sizes)}\n\nPlot: {folder / 'passes.png'}",
    }
    sections = [f"## {title}\n\n{text}" for title, text in parts.items() if text]
    return "\n\n".join([f"Two ranks on {device}, torch {torch.__version__}. Every fault is planted.", *sections]) + "\n"


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if rows else ""


def _by_kind(cases):
    """Only the cases in which the oracle confirms that the fault came out as planted."""
    kinds = defaultdict(list)
    for case in cases:
        kinds[case["kind"]] += [case] * case["confirmed"]
    return kinds


def _items(answer):
    return {(name, str(item)) for name in ("tokens", "rows", "inputs") for item in answer[name]}


def _spread(counts):
    return f"{median(counts):g} ({max(counts)})"


def _answers(cases):
    rows, planted = [], Counter(case["kind"] for case in cases)
    for kind, confirmed in _by_kind(cases).items():
        columns = zip(
            *(_columns([each for each in confirmed if search in each], search) for search in SEARCHES), strict=True
        )
        rows.append([f"`{kind}`", f"{len(confirmed)} of {planted[kind]}", *(" / ".join(each) for each in columns)])
    header = ["Fault", "Cases", "Passes: median (most)", "Time, stock = 1", "Right verdict", "Found", "Wrongly blamed"]
    return "Each cell is `bisect` / `guided`. Stock verl takes no extra pass and finds nothing.\n\n" + _table(
        header, rows
    )


def _columns(cases, search):
    if not cases:
        return ["-"] * 5
    pairs = [(_items(case["expected"]), _items(case[search]["found"])) for case in cases]
    wanted = sum(len(expected) for expected, _ in pairs)
    return [
        _spread([case[search]["passes"] for case in cases]),
        f"{median(_busy(case[search]) / _busy(case['stock']) for case in cases):.1f}",
        str(sum(case[search]["found"]["verdict"] == case["expected"]["verdict"] for case in cases)),
        f"{sum(len(expected & found) for expected, found in pairs)} of {wanted}" if wanted else "-",
        str(sum(len(found - expected) for expected, found in pairs)),
    ]


def _busy(step):
    """On a CPU, the training thread's own time, which other programs disturb far less than the clock."""
    return step["seconds"] if torch.cuda.is_available() else sum(step["cpu"].values())


def _causes(cases):
    rows = []
    for kind, confirmed in _by_kind(cases).items():
        causes = Counter(case["guided"]["found"]["cause"] or "no spike" for case in confirmed)
        expected = next(case["expected"] for case in cases if case["kind"] == kind)
        right = (expected["cause"] or "any") if expected["verdict"] else "no spike"
        rows.append([f"`{kind}`", right, ", ".join(f"{cause} {count}" for cause, count in causes.most_common())])
    return _table(["Fault", "Right cause", "Causes given"], rows)


def _share(steps, clock, part, whole):
    return f"{median(step[clock][part] / step[clock][whole] for step in steps):.2%}"


def _quiet(by_strategy):
    rows = []
    for strategy, result in by_strategy.items():
        ours, stock = result["gradloc"], result["stock"]
        ratios = [mine["seconds"] / theirs["seconds"] for mine, theirs in zip(ours, stock, strict=True)]
        rows.append(
            [
                {"fsdp": "FSDP1", "fsdp2": "FSDP2"}[strategy],
                result["tokens"],
                f"{median(step['seconds'] for step in stock):.1f} s",
                *(_share(ours, clock, "hooks", "host") for clock in ("wall", "cpu")),
                f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
            ]
        )
    header = ["Sharding", "Fewest tokens in a micro-batch", "Stock step", "In GradLoc: clock", "In GradLoc: CPU"]
    return _table([*header, "End to end, stock = 1"], rows)


def _bookkeeping(cases):
    rows = [
        [f"`{case['kind']}`", f"`{search}`", case[search]["passes"]]
        + [_share([case[search]], clock, "bookkeeping", "passes") for clock in ("wall", "cpu")]
        for case in cases
        for search in SEARCHES
        if search in case and case[search]["passes"]
    ]
    return _table(["Fault", "Search", "Passes", "On top of them: clock", "On top of them: CPU"], rows)


def _growth(results):
    rows = [
        [
            f"{result['tokens']:,}",
            *(
                f"{1000 * median(step['cpu'][part] for step in result['steps']):.0f} ms"
                for part in ("hooks", "bookkeeping")
            ),
            f"{result['received'] / 1024:.0f} kB",
            result["collectives"],
            result["waits"],
        ]
        for result in results
    ]
    header = ["Tokens", "Quiet path: CPU", "Search's bookkeeping: CPU", "Largest exchange"]
    return _table([*header, "Collectives in a quiet step", "Waits for the device"], rows)


def _memory(by_model):
    columns = ("stock", "quiet", *SEARCHES, "shard")
    rows = [
        [model, *(f"{peaks[each] / _MB:,.1f}" if each in peaks else "-" for each in columns)]
        for model, peaks in by_model.items()
    ]
    return _table(["MiB", "Stock verl", "Quiet step", "`bisect`", "`guided`", "One gradient shard"], rows)


def _simulation(sizes):
    rows, names = [], list(dict.fromkeys((each["scene"], each["search"]) for each in sizes[0]["results"]))
    for size in sizes:
        results = size["results"]
        counts = [[each["passes"] for each in results if (each["scene"], each["search"]) == name] for name in names]
        seconds = median(each["seconds"] for each in results if (each["scene"], each["search"]) == names[0])
        rows.append(
            [
                *(f"{size[name]:,}" for name in ("tokens", "micro_batches", "ranks")),
                f"{size['published']:.0f}",
                *map(_spread, counts),
                f"{sum(each['right'] for each in results)} of {len(results)}",
                f"{1000 * seconds:.1f} ms",
            ]
        )
    scenes = [scene if search == "guided" else f"{scene}, `bisect`" for scene, search in names]
    return _table(["N", "M", "W", "Published formula", *scenes, "Right", "Search's CPU, one culprit"], rows)
