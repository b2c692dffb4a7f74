"""Headless Chromium with the network off."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from report.made_up import (
    write_run,
)

from gradloc._cli import main


@pytest.fixture(scope="module")
def page():
    """One tab for all tests, since a new one takes seconds to compile plotly."""
    chromium = shutil.which("chromium")
    assert chromium, "These tests need `chromium` on PATH."
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium).new_context(offline=True)
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        yield context.new_page()


@pytest.fixture
def visit(page, tmp_path):
    """Opens the page of a run. The test fails if the page raises an error or asks for any other file."""
    page.set_viewport_size({"width": 1280, "height": 1000})
    report = tmp_path / "report.html"
    trouble = []
    listeners = {
        "pageerror": lambda error: trouble.append(error),
        "console": lambda message: message.type == "error" and trouble.append(message.text),
        "request": lambda request: request.url.startswith((report.as_uri(), "blob:")) or trouble.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def open_run(records=(), health=(), profiles=(), address="", folders=None):
        folders = folders or [write_run(tmp_path / "run", records, health, profiles)]
        assert main(["report", *map(str, folders), "--output", str(report)]) == 0
        page.goto(report.as_uri() + address)
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_run
    page.goto("about:blank")
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert trouble == []
