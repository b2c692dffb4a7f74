"""The page, in headless Chromium with the network off."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from report.made_up import (
    MARKUP_AS_TEXT,
    OVERRIDES,
    every_kind,
    full,
    health_line,
    minimal,
    response,
    with_markup,
    write_run,
)

from gradloc._cli import main
from gradloc._tools.report.page import write_page


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "These tests need `chromium` on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the page of a run. The test fails if the page raises an error or asks for any other file."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 1000})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    page = context.new_page()
    report = tmp_path / "report.html"
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith(report.as_uri()) or trouble.append(request.url))

    def open_run(records=(), health=(), address=""):
        write_page(write_run(tmp_path / "run", records, health), report)
        page.goto(report.as_uri() + address)
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_run
    context.close()
    assert trouble == []


def point_at(page, name, index):
    """Move the mouse to a marker of the timeline."""
    page.evaluate("scrollTo(0, 0)")
    x, y = page.evaluate(
        """([name, index]) => {
            const trace = [...document.querySelectorAll("#timeline .scatterlayer .trace")]
                .find((group) => group.__data__[0].trace.name === name);
            const box = trace.querySelectorAll(".point")[index].getBoundingClientRect();
            return [box.x + box.width / 2, box.y + box.height / 2];
        }""",
        [name, index],
    )
    page.mouse.move(x, y)
    return x, y


def click_on(page, name, index, hover):
    x, y = point_at(page, name, index)
    expect(page.locator("#timeline .hovertext")).to_contain_text(hover)
    page.mouse.click(x, y)


def test_a_click_on_the_timeline_opens_that_spike(visit):
    page = visit(*every_kind())
    legend = page.locator("#timeline .legendtext").all_text_contents()
    assert legend == ["gradient norm", "threshold", "warning", "no record", "spike", "not finite"]
    click_on(page, "spike", 2, "Step 12, epoch 0, mini-batch 1")
    expect(page.locator(".headline")).to_have_text("1 whole response caused this spike")
    click_on(page, "not finite", 0, "Step 22")
    expect(page.locator(".passage mark")).to_have_text("<padding>")
    page.go_back()
    expect(page.locator(".summary")).to_contain_text("Step 12, epoch 0, mini-batch 1")
    point_at(page, "warning", 0)
    expect(page.locator("#timeline .hovertext")).to_contain_text("drifting apart")


def test_a_spike_shows_its_token_why_and_what_to_paste(visit):
    page = visit(*every_kind(), address="#spike-2")
    page.locator(".choices button").nth(2).click()
    shown = page.locator(".blamed:visible")
    expect(shown.locator("mark.focus")).to_have_attribute("title", "position 880")
    shown.locator(".response").scroll_into_view_if_needed()
    expect(shown.locator("mark.focus")).to_be_in_viewport()
    assert shown.locator(".response").text_content().replace("↵", "") == "".join(response(900))
    assert shown.locator("mark").count() == 3
    colours = shown.locator(".response span").evaluate_all("all => all.map(s => getComputedStyle(s).backgroundColor)")
    assert len(set(colours)) > 10
    expect(shown.locator(".factors .large")).to_contain_text("importance weight")
    expect(page.locator(".path")).to_contain_text("the likeliest token")
    assert page.locator("#layers .legendtext").all_text_contents() == ["spike", "blamed alone", "healthy steps"]
    expect(page.locator("#left-out")).to_have_count(0)
    shown.locator(".copy").click()
    expect(shown.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == " ".join(OVERRIDES)

    page.locator("#recurring button", has_text="unknown").click()
    expect(page.locator("#spikes a:visible b")).to_have_text(["Step 27", "Step 31"])
    page.keyboard.press("j")
    expect(page.locator(".headline")).to_contain_text("backed off")
    plotted = "document.getElementById('metric-chart').data[0].y.slice(0, 2)"
    assert page.evaluate(plotted) == [0.01, 0.02]
    page.select_option("#metric", "gradloc/entropy")
    entropies = [health_line(step)["metrics"]["gradloc/entropy"] for step in (1, 2)]
    assert page.evaluate(plotted) == pytest.approx(entropies, rel=1e-4)


def test_markup_stays_text_and_nothing_overflows_a_phone(visit):
    records, health = every_kind()
    page = visit(with_markup(records), with_markup(health))
    assert MARKUP_AS_TEXT in page.locator("mark.focus").text_content()
    point_at(page, "spike", 0)
    expect(page.locator("#timeline .hovertext")).to_contain_text('</script><b id="x">')
    page.set_viewport_size({"width": 380, "height": 800})
    for _ in records:
        assert page.locator("#x, [href='#x'], svg a").count() == 0
        text = page.locator("main").text_content()
        assert MARKUP_AS_TEXT in page.locator("#spike").text_content()
        assert not {"\x1b", "\r", "\u202e"} & set(text)
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth", timeout=5000)
        page.keyboard.press("j")


def test_odd_tokens_are_visible(visit):
    tokens = ["答", "", "案", "  ", "\n", "\t", ""]
    page = visit([full(tokens=tokens, positions=(1, 3, 4, 5, 6))])
    marks = page.locator(".blamed:visible mark:visible").all_text_contents()
    assert marks == ["案", "␣␣", "↵\n", "\\t", "\ufffd"]


def test_a_long_run_is_cut_around_its_culprits_and_says_so(visit):
    page = visit([full(0, response(16_000), (9_000, 15_999)), *(minimal(step) for step in range(1, 1_000))])
    assert page.locator("#spikes a").count() == 1_000
    assert page.locator(".blamed:visible .response :is(span, mark)").count() == 500
    expect(page.locator("#left-out")).to_contain_text("15,500 response tokens")
    expect(page.locator(".blamed:visible mark.focus")).to_have_text(response(16_000)[9_000])
    expect(page.locator(".blamed:visible .gap").first).to_have_text("8,875 tokens left out")
    page.locator("#spikes a").last.click()
    expect(page.locator(".summary")).to_contain_text("Step 999,")
    expect(page.locator(".headline")).to_have_text('The token " so" caused this spike')


def test_spikes_that_were_not_searched_take_no_room_from_one_that_was(tmp_path):
    backed_off = (minimal(step, verdict="unattributed", culprits=[]) for step in range(1, 100))
    write_page(
        write_run(tmp_path, [full(0, ["the first", *response(16_000)], [9_000]), *backed_off]), tmp_path / "page"
    )
    assert '"tokens":["the first",' in (tmp_path / "page").read_text(encoding="utf-8")


def test_a_run_without_spikes_still_has_its_timeline(visit):
    page = visit([{"format_version": 2}], [health_line(1), health_line(2, warning="Entropy is collapsing.")])
    expect(page.locator("h1")).to_have_text("No spikes in 2 logged steps, 1 warning.")
    expect(page.locator("#skipped")).to_contain_text("spike_0.json: from a newer format")
    expect(page.locator("#health")).to_contain_text("Entropy is collapsing.")
    assert page.evaluate("document.getElementById('timeline').data[0].x") == [1, 1.5, 2, 2.5]


def test_an_empty_folder_gets_a_helpful_line(visit):
    expect(visit().locator("h1")).to_contain_text("grad_norm_threshold")


def test_bad_paths_are_refused_and_nothing_is_lost(tmp_path, capsys):
    write_run(tmp_path, [minimal()], [health_line(1)])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for folder, output, message in [
        (".", "spike_0.json", "the run's own data"),
        (".", "health.jsonl", "the run's own data"),
        (".", "spike_0.json/report.html", "Cannot write"),
        ("absent", "report.html", "does not exist"),
    ]:
        assert main(["report", str(tmp_path / folder), "--output", str(tmp_path / output)]) == 2
        assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
