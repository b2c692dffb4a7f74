"""Take a picture of a report in headless Chromium: python benchmarks/screenshot.py REPORT.html OUT.png"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--spike", type=int, help="which spike of the list to open, counted from 1")
    parser.add_argument("--link", default="", help="what follows # in the page's address, such as step=12")
    parser.add_argument("--until", default="#spike", metavar="SELECTOR", help="end at this element (default: #spike)")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--whole", action="store_true", help="take the whole page, not just down to --until")
    arguments = parser.parse_args()
    if not arguments.report.is_file():
        parser.error(f"{arguments.report} is not a file: write it with `gradloc report DIR --output FILE`")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(
            viewport={"width": arguments.width, "height": 900},
            device_scale_factor=1.5,
            color_scheme="dark" if arguments.dark else "light",
        )
        page.goto(f"{arguments.report.resolve().as_uri()}#{arguments.link}")
        page.wait_for_selector("body[data-ready]")
        if arguments.spike and page.locator("#spikes").is_visible():
            row = page.locator("#spikes a").nth(arguments.spike - 1)
            row.click()
            expect(row).to_have_attribute("aria-selected", "true")
        page.evaluate("scrollTo(0, 0)")
        page.locator(".folder").evaluate("element => element.remove()")  # A published picture needs no local path.
        last = page.query_selector("body" if arguments.whole else arguments.until) or page.query_selector("body")
        height = last.evaluate("element => element.getBoundingClientRect().bottom + scrollY + 10") if last else 900
        clip = {"x": 0, "y": 0, "width": arguments.width, "height": height}
        page.screenshot(path=arguments.output, full_page=True, clip=clip)  # type: ignore[arg-type]
        browser.close()


if __name__ == "__main__":
    main()
