"""Time the commands that read a run, on made-up records: python benchmarks/report_speed.py

Commands are timed as whole processes, with the records in the file cache. Every number and every word of the records is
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
from collections.abc import Callable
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
    made_up.write_run(folder, map(record, range(0, steps, every)), profiles=profiles)
    metrics = {f"gradloc/{name}": 0.5 for name in glossary.METRICS}
    conclusion = {"state": "at_risk", "cause": "engine_mismatch", "since_step": steps // 2, "advice": made_up.ADVICE}
    conclusion["explanation"] = "".join(words[:60])
    with open(folder / "health.jsonl", "w") as log:
        for step in range(steps):
            line = made_up.health_line(step, [0] * (step % every == 0))
            line |= {"time": time_of(step), "metrics": varied(metrics, draw), "conclusion": conclusion}
            print(json.dumps(line), file=log)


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
    timed("show --step", lambda: gradloc("show", folder, "--step", 0), repeats)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--culprits", type=int, default=1, help="in each spike")
    parser.add_argument("--size", choices=SIZES, action="append", help="default: both")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for spikes, steps in (SIZES[size] for size in arguments.size or SIZES):
        with tempfile.TemporaryDirectory() as name:
            write_run(Path(name), spikes, steps, arguments.culprits)
            megabytes = sum(file.stat().st_size for file in Path(name).iterdir()) / 1e6
            print(f"{spikes:,} records and {steps:,} logged steps ({megabytes:,.0f} MB)")
            measure(Path(name), arguments.repeats)


if __name__ == "__main__":
    main()
