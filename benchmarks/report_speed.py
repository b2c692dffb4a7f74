"""Time `gradloc show` and `gradloc report` on made-up records: python benchmarks/report_speed.py

Commands are timed as whole processes, three times each, with the records in the file cache.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from report import made_up


def timed(label: str, work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    print(f"  {label:<32}{statistics.median(seconds):6.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})", flush=True)
    return statistics.median(seconds)


def gradloc(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "gradloc", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def measure(folder: Path, spikes: int, tokens: int, culprits: int) -> None:
    positions = [tokens * (index + 1) // (culprits + 1) for index in range(culprits)]
    record = made_up.full(0, made_up.response(tokens), positions)
    records = (record | {"global_step": index // 2, "mini_batch": index % 2} for index in range(spikes))
    made_up.write_run(folder, records, [made_up.health_line(step, (0, 1)) for step in range(spikes // 2)])
    megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    print(f"{spikes:,} spikes, {tokens:,}-token responses, culprits in each: {culprits} ({megabytes:,.1f} MB)")
    report = folder / "report.html"
    timed("show", lambda: gradloc("show", folder))
    timed("show --step", lambda: gradloc("show", folder, "--step", 0))
    writing = timed("report", lambda: gradloc("report", folder, "--output", report))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()

        def open_page() -> None:
            page.goto("about:blank")
            page.goto(report.as_uri())
            page.wait_for_selector("body[data-ready] mark.focus")

        def open_next() -> None:
            page.keyboard.press("j")
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

        opening = timed("open the page in Chromium", open_page)
        timed("open another spike", open_next)
        browser.close()
    print(f"  {'written and usable':<32}{writing + opening:6.2f} s  (a page of {report.stat().st_size / 1e6:.1f} MB)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--culprits", type=int, default=1, help="in each spike")
    culprits = parser.parse_args().culprits
    for spikes, tokens in ((10, 1_000), (1_000, 16_000)):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), spikes, tokens, culprits)


if __name__ == "__main__":
    main()
