"""The results as Markdown tables."""

import platform
from collections import Counter, defaultdict
from statistics import median

import torch

from benchmarks.markdown import table

from .long_rows import BASELINE
from .plan import LARGE_WEIGHTS, SEARCHES, STRATEGIES

_MB = 2**20
_NOT_FINITE = ("nan_advantage", "nan_in_padding", "activation_overflow")


def render(results):
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU ({platform.machine()})"
    tiny, pretrained, sweeps = (sum(results[name].values(), []) for name in ("tiny", "pretrained", "accuracy"))
    parts = {
        "Speed against its bars": _speed(tiny, sweeps, results["quiet"], results["gpu"]),
        "Faults on the tiny model": tiny and _answers(tiny, SEARCHES),
        "Faults on the pretrained model": pretrained and _answers(pretrained, ["guided"]),
        "Causes": tiny and _causes(tiny + pretrained),
        "A sweep's shares": _accuracy(sweeps),
        "A quiet step": _quiet(results["quiet"]),
        "A quiet step on long rows": _long_rows(results["long"].values()),
        "A search's bookkeeping": _bookkeeping(pretrained),
        "Ten times the batch": _growth(results["growth"].values()),
        "Peak memory": _memory({name: peaks for job in results["memory"].values() for name, peaks in job.items()}),
        "On one device": _one_device(results["gpu"]),
    }
    sections = [f"## {title}\n\n{text}" for title, text in parts.items() if text]
    return "\n\n".join([f"On {device}, torch {torch.__version__}. Every fault is planted.", *sections]) + "\n"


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


def _speed(cases, sweeps, quiet, devices):
    rows, spikes = [], [each for each in cases if each["confirmed"] and each["expected"]["verdict"]]

    def add(case, bar, kinds, *, beyond_k=False):
        if chosen := [each["guided"] for each in spikes if each["kind"] in kinds]:
            most = max(each["probes"] - beyond_k * len(_items(each["found"])) for each in chosen)
            sweeps = max(each["sweeps"] for each in chosen)
            rows.append([case, bar, f"passes: {'k + ' * beyond_k}{most}, sweeps: {sweeps}; the most of {len(chosen)}"])

    add("One large weight", "1 pass, no sweep", LARGE_WEIGHTS)
    add("Three, in different micro-batches", "4 passes", ["three_culprits"])
    others = {each["kind"] for each in spikes} - {*LARGE_WEIGHTS, "three_culprits", *_NOT_FINITE}
    add("Any other finite spike, with k things to blame", "k + 2 passes, one sweep", others, beyond_k=True)
    for strategy, name in STRATEGIES.items():
        if found := [each["correlation"] for each in sweeps if each["strategy"] == strategy]:
            rows.append([f"A sweep's shares, {name}", "correlation 0.98", f"{min(found):.3f}, the least"])
        if strategy in quiet:
            rows.append([f"A quiet step, {name}", "0.5% on a GPU", _share(quiet[strategy]["gradloc"], "hooks", "host")])
        if "after a peak" in (searches := devices.get(strategy, {}).get("searches", {})):
            seconds = f"{searches['after a peak']['seconds']:.2f} s against {searches['guided']['seconds']:.2f}"
            rows.append([f"A search after the allocator peaked, {name}", "no different", seconds])
    return table(["Case", "Bar", "Measured"], rows)


def _answers(cases, searches):
    rows, planted = [], Counter(case["kind"] for case in cases)
    for kind, confirmed in _by_kind(cases).items():
        columns = zip(*(_columns(confirmed, search) for search in searches), strict=True)
        rows.append([f"`{kind}`", f"{len(confirmed)} of {planted[kind]}", *(" / ".join(each) for each in columns)])
    header = ["Fault", "Cases", "Probes", "Sweeps", "Replay passes", "Time, stock = 1", "Right verdict", "Found"]
    key = f"Each cell is {' / '.join(f'`{each}`' for each in searches)}. Counts are the median (the most)."
    return f"{key}\n\n{table([*header, 'Wrongly blamed'], rows)}"


def _columns(cases, search):
    if not cases:
        return ["-"] * 7
    pairs = [(_items(case["expected"]), _items(case[search]["found"])) for case in cases]
    wanted = sum(len(expected) for expected, _ in pairs)
    return [
        *(_spread([case[search][name] for case in cases]) for name in ("probes", "sweeps", "replay_passes")),
        f"{median(_busy(case[search]) / _busy(case['stock']) for case in cases):.1f}",
        str(sum(case[search]["found"]["verdict"] == case["expected"]["verdict"] for case in cases)),
        f"{sum(len(expected & found) for expected, found in pairs)} of {wanted}" if wanted else "-",
        str(sum(len(found - expected) for expected, found in pairs)),
    ]


def _clock(step):
    """Seconds by account. On a CPU they are the process's own, which other programs disturb far less than the clock."""
    return step["wall" if torch.cuda.is_available() else "cpu"]


def _busy(step):
    return sum(_clock(step).values())


def _causes(cases):
    rows = []
    for kind, confirmed in _by_kind(cases).items():
        causes = Counter(case["guided"]["found"]["cause"] or "no spike" for case in confirmed)
        expected = next(case["expected"] for case in cases if case["kind"] == kind)
        right = (expected["cause"] or "any") if expected["verdict"] else "no spike"
        rows.append([f"`{kind}`", right, ", ".join(f"{cause} {count}" for cause, count in causes.most_common())])
    return table(["Fault", "Right cause", "Causes given"], rows)


def _accuracy(sweeps):
    rows = [
        [f"{each['oracle']}", f"{each['tokens']:,}", STRATEGIES[each["strategy"]], each["attempts"]]
        + [f"{each[name]:.3f}" for name in ("step_length", "correlation", "total", "largest", "worst_error")]
        + ["yes" if each["largest_right"] else "no"]
        for each in sweeps
    ]
    header = ["Oracle", "Tokens", "Sharding", "Attempts", "Step", "Correlation", "Total", "Largest share"]
    return table([*header, "Worst error", "Largest token right"], rows)


def _share(steps, part, whole):
    return f"{median(_clock(step)[part] / _clock(step)[whole] for step in steps):.2%}"


def _range(ratios):
    return f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def _quiet(by_strategy):
    rows = [
        [
            STRATEGIES[strategy],
            result["tokens"],
            f"{median(map(_busy, result['stock'])):.1f} s",
            _share(result["gradloc"], "hooks", "host"),
            _range(
                [_busy(ours) / _busy(stock) for ours, stock in zip(result["gradloc"], result["stock"], strict=True)]
            ),
        ]
        for strategy, result in by_strategy.items()
    ]
    header = ["Sharding", "Fewest tokens in a micro-batch", "Stock step", "In GradLoc", "End to end, stock = 1"]
    return table(header, rows)


def _long_rows(cases):
    def memory(case, version):
        own = case.get(version, {})
        return f"{(own['peak'] - own['plain_peak']) / case['positions']:.0f}" if "peak" in own else "-"

    def seconds(case, version):
        return f"{case[version]['seconds'] / case['positions'] * 1e6:.2f} s" if version in case else "-"

    rows = [
        [
            f"{case['positions']:,}",
            case["rows"] // case["micro_batch_rows"],
            f"{case['padding']:.0%}",
            *(measure(case, version) for measure in (memory, seconds) for version in ("now", "baseline")),
            f"{case['now']['seconds'] / case['baseline']['seconds']:.2f}" if "baseline" in case else "-",
        ]
        for case in cases
    ]
    header = ["Positions", "Micro-batches", "Padding", "Bytes a position (bar: 50)", f"At {BASELINE}"]
    return table([*header, "CPU time a million", f"At {BASELINE}", "Ratio (bar: 0.33)"], rows)


def _bookkeeping(cases):
    rows = [
        [f"`{case['kind']}`", _share([case["guided"]], "bookkeeping", "passes")]
        for case in cases
        if "passes" in _clock(case["guided"])
    ]
    return table(["Fault", "Time outside the extra passes, against theirs"], rows)


def _growth(results):
    rows = [
        [
            f"{result['tokens']:,}",
            *(
                f"{1000 * median(_clock(step)[part] for step in result['steps']):.0f} ms"
                for part in ("hooks", "bookkeeping")
            ),
            f"{result['received'] / 1024:.0f} kB",
        ]
        for result in results
    ]
    return table(["Tokens", "Quiet path", "Search's bookkeeping", "Largest exchange"], rows)


def _memory(by_model):
    columns = ("stock", "quiet", "search", "sweep", "shard")
    rows = [
        [model, *(f"{peaks[each] / _MB:,.1f}" if each in peaks else "-" for each in columns)]
        for model, peaks in by_model.items()
    ]
    return table(["MiB", "Stock verl", "Quiet step", "One culprit", "A sweep", "One gradient shard"], rows)


def _one_device(by_strategy):
    def search(name):
        def cell(result):
            if (found := result["searches"].get(name)) is None:
                return "needs a GPU"
            return f"passes: {found['passes']}, {found['seconds']:.2f} s{'' if found['right'] else ', WRONG ANSWER'}"

        return cell

    cells = {
        "Stock step": lambda result: f"{result['step']:.2f} s",
        "Quiet step, stock = 1": lambda result: _range(result["ratios"]),
        "One token": search("guided"),
        "One token, `search=bisect`": search("bisect"),
        "One token, after the allocator once peaked": search("after a peak"),
        "A profile": lambda result: f"{result['profile']:.2f} s",
    }
    rows = [[name, *map(cell, by_strategy.values())] for name, cell in cells.items() if by_strategy]
    return table(["By the clock", *map(STRATEGIES.get, by_strategy)], rows)
