"""Time the commands that read a run, on made-up logs and records: python benchmarks/report_speed.py [PART ...]

    logs     each command's CPU time and peak memory, on a health log and on three kinds of trainer's log
    records  the commands and the page in Chromium, on a run with many spikes
    huge     each command on a health log of 2 GB, under `ulimit -v` of 1 GB

Commands are timed as whole processes, with the files in the file cache. Every number and every word of the records is
drawn at random, so that the page gains nothing from packing the same record many times.
"""

import argparse
import contextlib
import json
import random
import shutil
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import psutil
from playwright.sync_api import expect, sync_playwright

from gradloc._tools.report import glossary

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from report import made_up

SIZES = {"usual": (500, 10_000), "tenfold": (5_000, 100_000)}
"""Records, and lines of the health log."""
_TOKENS, _VOCABULARY, _PROFILE_EVERY = 1_000, 20_000, 100
_SAMPLE_LOG = Path(__file__).parents[1] / "tests/fixtures/health-1/health.jsonl"
_VERL_NAMES = {"reward": "critic/score/mean", "entropy": "actor/entropy", "length": "response_length/mean"}
_VERL_NAMES |= {"grad_norm": "actor/grad_norm", "kl": "actor/kl_loss", "truncated_share": "response_length/clip_ratio"}
_TRL_NAMES = {"length": "completions/mean_length", "truncated_share": "completions/clipped_ratio"}
_OTHER_COLUMNS = 60  # about as many as verl logs
_HUGE_BYTES = 2 * 10**9
_MEASURE = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]), -1))
status = subprocess.run(sys.argv[2:], stdout=subprocess.DEVNULL).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""
_SETTLING_SECONDS = 5  # The browser goes on setting a new tab up after it has handed it over.
_PLAIN_CHROMIUM = (
    *("chromium", "--headless", "--no-sandbox", "--no-first-run", "--window-size=1280,720", "--enable-logging=stderr"),
    *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
)
_SAY_WHEN_PAINTED = b"""<script>
const painted = () => requestAnimationFrame(() => setTimeout(() => console.log("mark: painted")));
new MutationObserver(painted).observe(document, { subtree: true, attributeFilter: ["data-ready"] });
</script>"""


def varied(value: Any, draw: random.Random) -> Any:
    """The same data, with every fraction scaled by a random factor."""
    if isinstance(value, dict):
        return {key: varied(item, draw) for key, item in value.items()}
    if isinstance(value, list):
        return [varied(item, draw) for item in value]
    return value * draw.uniform(0.5, 1.5) if isinstance(value, float) else value


def time_of(step: int) -> str:
    return datetime.fromtimestamp(1_767_225_600 + 10 * step, timezone.utc).isoformat()


def write_run(folder: Path, spikes: int, steps: int, culprits: int) -> None:
    draw = random.Random(0)
    words = [" " + "".join(draw.choices(string.ascii_lowercase, k=draw.randint(1, 7))) for _ in range(_VOCABULARY)]
    frequencies = [1 / rank for rank in range(1, _VOCABULARY + 1)]
    text = draw.choices(range(_VOCABULARY), frequencies, k=1_000_000)

    def record(step: int) -> dict[str, Any]:
        start = draw.randrange(len(text) - 2 * _TOKENS)
        tokens = [words[each] for each in text[start : start + 2 * _TOKENS]]
        positions = draw.sample(range(_TOKENS), culprits)
        whole = made_up.full(step, tokens[:_TOKENS], positions, profile=made_up.profile(step))
        texts, whole = whole["texts"], varied(whole | {"texts": []}, draw)
        texts[0] |= {
            "prompt": "".join(tokens[-100:]),
            "shades": [float(f"{draw.random() ** 6:.2g}") for _ in range(_TOKENS)],
        }
        for culprit in whole["culprits"]:
            culprit |= {"token_id": text[start + culprit["position"]], "sample": {"index": draw.randrange(20_000)}}
        return whole | {"texts": texts, "time": time_of(step)}

    every = steps // spikes
    profiles = (made_up.profile_file(step) for step in range(1, steps, _PROFILE_EVERY))
    made_up.write_run(folder, map(record, range(every, steps + 1, every)), profiles=profiles)
    write_health(folder, steps, spike_every=every)


def curves(steps: int) -> Iterator[tuple[int, dict[str, float]]]:
    """A noisy run that learns, and in its last fifth collapses. The names are those of the table of metrics."""
    draw = random.Random(0)
    for step in range(1, steps + 1):
        learnt, broken = min(3 * step / steps, 1), max(5 * step / steps - 4, 0)
        levels = {"reward": (0.2 + 0.6 * learnt) * (1 - broken) ** 4, "entropy": 0.5 + 6 * broken, "length": 900.0}
        levels |= {"grad_norm": 0.2 * 30**broken, "kl": 0.01 + broken, "truncated_share": 0.02}
        yield step, {name: level * draw.lognormvariate(0, 0.1) for name, level in levels.items()}


def write_health(folder: Path, steps: int, spike_every: int = 0) -> Path:
    """Each line is a real one, from the tests' samples, with other numbers."""
    draw, sample = random.Random(0), json.loads(_SAMPLE_LOG.read_text().splitlines()[2])
    with open(folder / "health.jsonl", "w") as log:
        for step, values in curves(steps):
            line = made_up.health_line(step, [0] * (spike_every > 0 and step % spike_every == 0))
            own = {glossary.own_key(name): value for name, value in values.items() if name != "kl"}
            line |= {"time": time_of(step), "metrics": varied(sample["metrics"], draw) | own}
            print(json.dumps(line | {"conclusion": sample["conclusion"]}, separators=(",", ":")), file=log)
    return folder


def write_repeated_health(folder: Path, steps: int) -> Path:
    """A run that was rolled back to its start again and again."""
    once = (write_health(folder, steps) / "health.jsonl").read_bytes()
    with open(folder / "health.jsonl", "ab") as log:
        while log.tell() < _HUGE_BYTES:
            log.write(once)
    return folder


def write_verl_console(folder: Path, steps: int) -> Path:
    draw = random.Random(0)
    with open(folder / "train.log", "w") as log:
        for step, values in curves(steps):
            logged = {_VERL_NAMES[name]: value for name, value in values.items()}
            logged |= {f"timing_s/part_{index}": draw.random() for index in range(_OTHER_COLUMNS)}
            cells = " - ".join(f"{name}:{value}" for name, value in logged.items())
            print(f"\x1b[36m(TaskRunner pid=7)\x1b[0m step:{step} - {cells}", file=log)
    return folder / "train.log"


def write_trainer_state(folder: Path, steps: int) -> Path:
    draw, history = random.Random(0), []
    for step, values in curves(steps):
        logged = {_TRL_NAMES.get(name, name): value for name, value in values.items()}
        history.append(logged | {f"profiling/part_{index}": draw.random() for index in range(20)} | {"step": step})
    with open(folder / "trainer_state.json", "w") as log:
        json.dump({"global_step": steps, "max_steps": steps, "log_history": history}, log, indent=2)
    return folder / "trainer_state.json"


def write_table(folder: Path, steps: int) -> Path:
    with open(folder / "log.csv", "w") as log:
        print("step", *_VERL_NAMES, sep=",", file=log)
        for step, values in curves(steps):
            print(step, *map(values.get, _VERL_NAMES), sep=",", file=log)
    return folder / "log.csv"


def each_command(path: Path, output: Path, memory_limit: int | None = None) -> None:
    """Print each command's CPU time and peak memory, and what it says if it fails."""
    commands = {"explain": [], "show": [], "report": ["--output", output / "page.html"]}
    commands["export"] = ["--table", "metrics", "--output", output / "table.csv"]
    for name, arguments in commands.items():
        # A new process's peak counts the memory of the one that started it, so a small one stands between.
        command = [sys.executable, "-m", "gradloc", name, path, *arguments]
        done = subprocess.run(
            [sys.executable, "-c", _MEASURE, str(memory_limit or -1), *map(str, command)],
            capture_output=True,
            text=True,
        )
        status, seconds, kilobytes = map(float, done.stdout.split())
        failure = f"  exit status {status:.0f}: {done.stderr.strip()}" if status else ""
        print(f"  {name:<10}CPU {seconds:6.1f} s {kilobytes / 1e3:6.0f} MB{failure}", flush=True)


def measure_log(write: Callable[[Path, int], Path], steps: int, memory_limit: int | None = None) -> None:
    with tempfile.TemporaryDirectory() as logs, tempfile.TemporaryDirectory() as output:
        path = write(Path(logs), steps)
        megabytes = sum(file.stat().st_size for file in Path(logs).iterdir()) / 1e6
        print(f"{write.__name__.removeprefix('write_').replace('_', ' ')}, {steps:,} steps ({megabytes:,.0f} MB)")
        each_command(path, Path(output), memory_limit)


def timed(label: str, work: Callable[[], object], repeats: int, prepare: Callable[[], None] = lambda: None) -> None:
    """The time on the clock, and the CPU time of all the processes that it took, which a busy machine changes less."""
    clock, cpu = [], []
    for _ in range(repeats):
        prepare()
        start, before = time.perf_counter(), cpu_seconds()
        work()
        clock.append(time.perf_counter() - start)
        cpu.append(cpu_seconds() - before)
    spread = f"({min(clock):.2f} to {max(clock):.2f})"
    print(f"  {label:<32}{statistics.median(clock):6.2f} s  {spread}, CPU {statistics.median(cpu):.2f} s", flush=True)


def cpu_seconds() -> float:
    this = psutil.Process()
    total = sum(this.cpu_times()[2:4])
    for child in this.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return float(total)


def gradloc(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "gradloc", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def open_unobserved(report: Path, repeats: int) -> None:
    """Time the opening as a reader has it. Under Playwright's debugger, V8 parses plotly three more times."""
    start, watched = report.with_name("start.html"), report.with_name("watched.html")
    leave = f"console.log('mark: leaving'); location = '{watched.name}'"
    start.write_text(f"<script>setTimeout(() => {{ {leave} }}, {1000 * _SETTLING_SECONDS})</script>")
    watched.write_bytes(report.read_bytes().replace(b"<head>", b"<head>" + _SAY_WHEN_PAINTED, 1))
    browsers: list[subprocess.Popen[bytes]] = []

    def wait_for(mark: bytes) -> None:
        if not any(mark in line for line in browsers[-1].stderr or ()):
            raise RuntimeError("Chromium ended before the page was ready")

    def close() -> None:
        while browsers:
            browsers[-1].terminate()
            browsers.pop().communicate()

    def launch() -> None:
        close()
        profile = f"--user-data-dir={tempfile.mkdtemp(dir=report.parent)}"
        browsers.append(subprocess.Popen([*_PLAIN_CHROMIUM, profile, start.as_uri()], stderr=subprocess.PIPE))
        wait_for(b"mark: leaving")

    try:
        timed("open the page in Chromium", lambda: wait_for(b"mark: painted"), repeats, launch)
    finally:
        close()


def measure(folder: Path, repeats: int) -> None:
    report, table = folder / "report.html", folder / "samples.csv"
    timed("explain", lambda: gradloc("explain", folder), repeats)
    timed("show", lambda: gradloc("show", folder), repeats)
    timed("show --step", lambda: gradloc("show", folder, "--step", SIZES["usual"][1]), repeats)
    timed("export --table samples", lambda: gradloc("export", folder, "--table", "samples", "--output", table), repeats)
    timed("report", lambda: gradloc("report", folder, "--output", report), repeats)
    open_unobserved(report, repeats)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context()
        page = context.new_page()

        def new_tab() -> None:
            """A tab that has opened the page before keeps its compiled scripts, and a reader's does not."""
            nonlocal page
            page.close()
            page = context.new_page()
            time.sleep(_SETTLING_SECONDS)

        def open_page() -> None:
            page.goto(report.as_uri())
            page.wait_for_selector("body[data-ready] mark.focus")

        def open_next() -> None:
            before = page.locator(".source").inner_text()
            page.keyboard.press("j")
            expect(page.locator(".source")).not_to_have_text(before)
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

        timed("the same under Playwright", open_page, repeats, new_tab)
        timed("open another spike", open_next, repeats)
        browser.close()
    print(f"  {'size of the page':<32}{report.stat().st_size / 1e6:6.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", metavar="PART", nargs="*", default=["logs", "records"])
    parser.add_argument("--culprits", type=int, default=1, help="in each spike")
    parser.add_argument("--size", choices=SIZES, action="append", help="default: both")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := {*arguments.parts} - {"logs", "records", "huge"}:
        parser.error(f"there is no part {unknown.pop()}")
    sizes = [SIZES[size] for size in arguments.size or SIZES]
    for _, steps in sizes if "logs" in arguments.parts else ():
        for write in (write_health, write_verl_console, write_trainer_state, write_table):
            measure_log(write, steps)
    if "huge" in arguments.parts:
        measure_log(write_repeated_health, SIZES["usual"][1], memory_limit=10**9)
    for spikes, steps in sizes if "records" in arguments.parts else ():
        with tempfile.TemporaryDirectory() as name:
            write_run(Path(name), spikes, steps, arguments.culprits)
            megabytes = sum(file.stat().st_size for file in Path(name).iterdir()) / 1e6
            print(f"{spikes:,} records and {steps:,} logged steps ({megabytes:,.0f} MB)")
            measure(Path(name), arguments.repeats)


if __name__ == "__main__":
    main()
