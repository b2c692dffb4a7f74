"""The page, in headless Chromium with the network off."""

import json
import shutil
from itertools import pairwise

import pytest
from playwright.sync_api import expect, sync_playwright
from report.made_up import (
    MARKUP_AS_TEXT,
    OVERRIDES,
    blamed_token,
    dying_run,
    every_kind,
    full,
    health_line,
    minimal,
    profile,
    profile_file,
    response,
    rolled_back,
    shared_inputs,
    with_markup,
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


def point_at(page, name, index):
    """Move the mouse to a marker of the timeline."""
    page.locator("#timeline").scroll_into_view_if_needed()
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
    assert legend[:5] == ["not finite", "threshold", "warning", "spike without a record", "spike"]
    click_on(page, "spike", 2, "Step 12, epoch 0, mini-batch 1")
    expect(page.locator(".headline")).to_have_text("1 whole response caused this spike")
    click_on(page, "spike", 4, "Step 22")
    expect(page.locator(".passage mark")).to_have_text("<padding>")
    page.go_back()
    expect(page.locator(".summary")).to_contain_text("Step 12, epoch 0, mini-batch 1")
    for width in (1280, 900):  # The ring is around that spike's marker, and follows it.
        page.set_viewport_size({"width": width, "height": 1000})
        page.wait_for_function("() => byId('timeline')._fullLayout.width === byId('timeline').clientWidth")
        marker, ring = point_at(page, "spike", 2), page.locator("#ring").bounding_box()
        assert (ring["x"] + ring["width"] / 2, ring["y"] + ring["height"] / 2) == pytest.approx(marker, abs=1)
    point_at(page, "warning", 0)
    expect(page.locator("#timeline .hovertext")).to_contain_text("drifting apart")


def test_markers_that_hide_each_other_come_apart_on_zooming(visit):
    norms = {777: 9e6, 778: "nan"}
    page = visit([minimal(step, grad_norm=norms.get(step, 412.0)) for step in range(1, 1_000)])
    (before,) = plotted(page, "timeline", "spike")
    assert len(before["x"]) < 300 and {777, 778} <= set(before["x"])
    assert max(b - a for a, b in pairwise(before["x"])) <= 5  # steps, and about as many pixels
    area = page.locator("#timeline .nsewdrag").last.bounding_box()
    x, y = area["x"] + area["width"] / 2, area["y"] + area["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 50, y, steps=3)
    page.mouse.up()
    page.wait_for_function("() => byId('timeline').data.at(-1).x.length < 100")
    left, right = page.evaluate("byId('timeline').layout.xaxis.range")
    steps = plotted(page, "timeline", "spike")[0]["x"]
    assert 490 < left < right < 560 and set(range(int(left) + 1, int(right))) <= set(steps)
    page.mouse.dblclick(x, y)
    page.wait_for_function("() => byId('timeline').data.at(-1).x.length > 100")
    assert plotted(page, "timeline", "spike")[0]["x"] == before["x"]


def test_a_spike_shows_its_token_why_and_what_to_paste(visit):
    page = visit(*every_kind(), address="#step=12")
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
    expect(shown.locator(".scale")).to_contain_text("estimated")
    expect(page.locator(".path")).to_be_hidden()
    expect(page.locator(".path")).to_contain_text("the likeliest token")
    assert page.locator("#layers .legendtext").all_text_contents() == ["spike", "blamed alone", "healthy steps"]
    expect(page.locator("#left-out")).to_have_count(0)
    shown.locator(".copy").click()
    expect(shown.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == " ".join(OVERRIDES)
    expect(shown.locator(".copy")).to_have_text("Copy")  # It does not go on saying so.
    page.evaluate("() => { navigator.clipboard.writeText = () => Promise.reject(new Error()) }")
    shown.locator(".copy").click()
    expect(shown.locator(".copy")).to_contain_text("Selected")
    assert page.evaluate("getSelection().toString()").split() == OVERRIDES


def plotted(page, chart, name):
    return page.evaluate("([id, name]) => byId(id).data.filter((trace) => trace.name === name)", [chart, name])


def reload(page):
    page.reload()
    page.wait_for_selector("body[data-ready]")


def test_a_dead_run_opens_with_its_conclusion_curves_and_profile(visit, tmp_path):
    page = visit(folders=[dying_run(tmp_path / "dead")])
    expect(page.locator("h1")).to_have_text("The run has failed since step 30 cause engine_mismatch")
    expect(page.locator(".checkpoint")).to_contain_text("is 29. The last good checkpoint is global_step_24.")
    expect(page.locator(".counts")).to_contain_text("not finite in 2 optimizer steps")
    tops = [page.locator(part).bounding_box()["y"] for part in (".conclusion", "#timeline", "#profile", "#spike")]
    assert tops == sorted(tops) and page.evaluate("scrollY") == 0
    titles = page.locator("#timeline .annotation-text").all_text_contents()
    assert titles[:4] == ["Reward", "Entropy", "Response length", "Gradient norm"]
    assert [shape["x0"] for shape in page.evaluate("byId('timeline').layout.shapes")] == [24, 30]
    assert not plotted(page, "timeline", "spike without a record")  # Step 20 is ordinary.

    # Zeros, and the one value between them, lie within the axis.
    norm = plotted(page, "timeline", "dead")[-1]
    low, high = page.evaluate("byId('timeline').layout.yaxis.range")
    heights = dict(zip(norm["customdata"], norm["y"], strict=True))
    assert 10**low < heights[0] < heights[0.5] < 10**high
    assert "0" in page.locator("#timeline .ytick").all_text_contents()

    expect(page.locator("#profile .high")).to_contain_text(["under 0.00170%2.0%"])
    assert plotted(page, "profile-chart", "under 0.001")[0]["y"] == [0.2] * 5 + [0.7] * 4
    page.select_option("#profile-step", "10")
    expect(page.locator("#profile .profile")).to_contain_text("under 0.00120%2.0%")
    expect(page.locator(".summary")).to_contain_text("Step 33,")
    expect(page.locator("#spikes a b")).to_have_text(["Step 12", "Step 33", "Step 36"])
    expect(page.locator(".warning")).to_have_count(1)


def test_the_metric_chart_is_never_empty_or_misnamed(visit):
    health = [health_line(step) for step in (1, 2)]
    for line in health:  # As on TRL without vLLM.
        line["metrics"] = {"gradloc/discrepancy/std": None, "gradloc/health/advantage_size": 0.7, "gradloc/probes": 3}
    page = visit(health=health)

    def shows(name, value):
        expect(page.locator("#metric option:checked")).to_have_text(name)
        page.wait_for_function("value => byId('metric-chart').data[0].y[0] === value", arg=value)

    shows("Advantage size", 0.7)
    page.select_option("#metric", label="Probe passes")
    shows("Probe passes", 3)
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body[data-ready]")
    shows("Probe passes", 3)
    page.go_back()
    shows("Advantage size", 0.7)


@pytest.mark.parametrize(("shift", "name"), [(0.4, "Policy shift within a batch"), (None, "Size of the last update")])
def test_the_metric_chart_opens_with_the_evidence_that_the_cause_rests_on(visit, shift, name):
    metrics = {"gradloc/update/policy_shift": shift, "gradloc/update/estimated_kl": 0.2, "gradloc/probes": 3}
    conclusion = {"state": "at_risk", "cause": "step_size", "since_step": 1}
    page = visit(health=[health_line(1) | {"metrics": metrics, "conclusion": conclusion}])
    expect(page.locator("#metric option:checked")).to_have_text(name)


def test_a_link_names_its_step_and_carries_the_filter(visit, tmp_path):
    page = visit(*every_kind())
    listed = page.locator("#spikes a b")
    page.select_option("#cause", "unknown")
    expect(listed).to_have_text(["Step 27", "Step 31"])
    page.locator("#spikes a").last.click()
    expect(page.locator(".headline")).to_contain_text("backed off")
    page.select_option("#verdict", "tokens")
    expect(page.locator("#spike")).to_have_text("No spike fits this filter.")
    page.go_back()
    expect(listed).to_have_text(["Step 27", "Step 31"])
    assert sorted(page.url.split("#")[1].split("&")) == ["cause=unknown", "step=31"]

    # The same link holds when the page is written again with an earlier spike.
    (tmp_path / "run/spike_early.json").write_text(
        (tmp_path / "run/spike_0.json").read_text().replace(": 7,", ": 1,", 1)
    )
    assert main(["report", str(tmp_path / "run"), "--output", str(tmp_path / "report.html")]) == 0
    reload(page)
    expect(listed).to_have_text(["Step 27", "Step 31"])
    expect(page.locator("#cause")).to_have_value("unknown")
    expect(page.locator(".summary")).to_contain_text("Step 31,")
    page.locator("#filter").click()
    expect(listed).to_have_count(8)
    page.evaluate("location.hash = 'step=99'")
    expect(page.locator("#absent")).to_contain_text("No spike of step 99")


def test_the_list_is_one_tab_stop(visit):
    page = visit(*every_kind())
    page.focus("#cause")
    page.keyboard.press("Tab")
    expect(page.locator("#spikes")).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(page.locator(".summary")).to_contain_text("Step 12, epoch 0, mini-batch 0")
    page.keyboard.press("Tab")
    assert page.evaluate("byId('spike').contains(document.activeElement)")


def test_a_link_scrolls_to_its_token_in_a_narrow_window(visit):
    page = visit(*every_kind())
    page.set_viewport_size({"width": 380, "height": 600})
    page.evaluate("location.hash = 'step=12&item=2'")
    for _ in range(2):
        expect(page.locator(".blamed:visible mark.focus")).to_have_attribute("title", "position 880")
        expect(page.locator(".blamed:visible mark.focus")).to_be_in_viewport()
        page.evaluate("scrollTo(0, 0)")
        reload(page)


def test_a_recurring_token_or_sample_opens_that_very_one_and_all_are_offered(visit, tmp_path):
    tokens = [f" w{index}" for index in range(12)]

    def spike(step, order):
        return full(step, tokens, culprits=[blamed_token(tokens, p, token_id=p, sample={"id": f"q{p}"}) for p in order])

    # So many spikes leave room for the details of only 4 culprits in each.
    page = visit([spike(1, range(12)), spike(2, range(11, -1, -1)), *(minimal(step) for step in range(3, 500))])
    page.locator("[data-kind=token] .more").click()
    page.locator("[data-kind=token] button", has_text="w10").click()
    for step in (1, 2):
        expect(page.locator(".summary")).to_contain_text(f"Step {step},")
        expect(page.locator(".blamed:visible mark.focus")).to_have_text(" w10")
        expect(page.locator(".blamed:visible mark.focus")).to_be_in_viewport()
        page.keyboard.press("j")
    page.locator("[data-kind=sample] button", has_text="q5").click()
    expect(page.locator(".blamed:visible .caption")).to_contain_text("id q5")
    for table in ("samples", "recurring", "culprits"):
        with page.expect_download() as started:
            page.locator(f"[data-table={table}]").click()
        assert main(["export", str(tmp_path / "run"), "--table", table, "--output", str(tmp_path / "table.csv")]) == 0
        assert started.value.path().read_bytes() == (tmp_path / "table.csv").read_bytes()


def test_inputs_that_share_a_figure_show_it_once_and_measured_heat_says_so(visit):
    measured = full(4, profile=profile(4), remainder_verdict="diffuse")
    measured["texts"][0]["shades_source"] = "measured"
    measured["explanation"] += " The remainder is diffuse."
    page = visit([shared_inputs(8), measured])
    assert page.locator(".choices").inner_text().count("82.5%") == 1
    assert len(set(page.locator(".choices button").all_text_contents())) == 8
    expect(page.locator(".blamed:visible .heading")).to_contain_text("one of 8 inputs whose rows together hold 82.5%")
    page.keyboard.press("j")
    expect(page.locator(".blamed:visible .scale")).to_contain_text("measured")
    expect(page.locator("#spike")).to_contain_text("The remainder is diffuse.")
    expect(page.locator("#spike .facet").first).to_be_visible()


def test_an_abandoned_attempt_is_drawn_and_listed_apart(visit):
    page = visit(*rolled_back(), address="#step=4&repeat=1")
    expect(page.locator(".counts")).to_contain_text("2 spikes in 5 logged steps.")
    expect(page.locator("#spikes .abandoned b")).to_have_text(["Step 4", "Step 5", "Step 6", "Step 7"])
    expect(page.locator(".blamed:visible mark.focus")).to_have_attribute("title", "position 9")
    assert plotted(page, "timeline", "abandoned attempt")[0]["x"][:5] == [4, 4.5, 5, 5.5, 6]
    assert plotted(page, "timeline", "run")[0]["x"][-1] == 5.5
    expect(page.locator("[data-kind=token] .number")).to_have_text("2")


def test_two_runs_are_laid_over_each_other(visit, tmp_path):
    sound, dead = dying_run(tmp_path / "sound", steps=31), dying_run(tmp_path / "dead")
    log = sound / "bisect_dump/health.jsonl"
    *same, last = map(json.loads, log.read_text().splitlines())
    last["metrics"]["gradloc/health/entropy"] = 1.2
    write_run(log.parent, health=[*same, last])
    page = visit(folders=[sound, dead])
    expect(page.locator(".parting h1")).to_contain_text("first part at step 31, in entropy (1.2 against 0.8")
    assert [len(plotted(page, "timeline", name)) for name in ("sound", "dead")] == [4, 4]
    expect(page.locator("nav h2")).to_have_text("Spikes of dead")
    legend = set(page.locator("#timeline .legendtext").all_text_contents())
    assert {"threshold (dead)", "spike (dead)", "onset of trouble (dead): step 30"} <= legend


def test_markup_stays_text_and_nothing_overflows_a_phone(visit):
    records, health = every_kind()
    records[0]["profile"] = profile(7)
    health[-1]["conclusion"] = {"state": "failed", "cause": "a", "explanation": "b", "advice": {"overrides": ["c"]}}
    page = visit(*with_markup([records, health, [profile_file(1), profile_file(2)]]))
    assert MARKUP_AS_TEXT in page.locator("mark.focus").text_content()
    point_at(page, "spike", 0)
    expect(page.locator("#timeline .hovertext")).to_contain_text('</script><b id="x">')
    page.set_viewport_size({"width": 380, "height": 800})
    for index in range(len(records)):
        expect(page.locator(f"#row-{index}")).to_have_attribute("aria-selected", "true")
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
    expect(page.locator("#row-0")).to_have_attribute("aria-setsize", "1000")
    assert page.locator(".blamed:visible .response :is(span, mark)").count() == 400
    expect(page.locator("#left-out")).to_contain_text("15,600 response tokens")
    expect(page.locator(".blamed:visible mark.focus")).to_have_text(response(16_000)[9_000])
    expect(page.locator(".blamed:visible .gap").first).to_have_text("8,900 tokens left out")
    for step in (500, 999):  # A row is made when the list is scrolled to it.
        page.evaluate("part => byId('spikes').scrollTo(0, part * byId('spikes').scrollHeight)", step / 1_000)
        page.locator("#spikes a", has_text=f"Step {step} ").click()
        expect(page.locator(".summary")).to_contain_text(f"Step {step},")
    expect(page.locator(".headline")).to_have_text('The token " so" caused this spike')


def test_spikes_that_were_not_searched_take_no_room_from_one_that_was(visit):
    backed_off = (minimal(step, verdict="unattributed", culprits=[]) for step in range(1, 100))
    page = visit([full(0, ["the first", *response(6_000)], [5_000]), *backed_off])
    expect(page.locator(".response span").first).to_have_text("the first")


def test_a_long_log_keeps_its_extremes_and_says_what_it_leaves_out(visit, monkeypatch):
    monkeypatch.setattr("gradloc._tools.report.page._MOST_BYTES", 0)
    monkeypatch.setattr("gradloc._tools.report.page._LEAST_FOR_DOWNLOADS", 2_000)
    health = [health_line(step) for step in range(9_000)]
    for step, norm in ((1_234, 0.0), (4_321, 77.0), (7_777, "inf")):
        health[step]["steps"][0]["grad_norm"] = norm
    page = visit([full()], health)
    norm = plotted(page, "timeline", "run")[0]
    drawn = dict(zip(norm["x"], norm["customdata"], strict=True))
    assert len(drawn) < 4_500 and [drawn[step] for step in (1_234, 4_321, 7_777)] == [0, 77, None]
    expect(page.locator("#about-curves")).to_contain_text("lowest and highest")
    expect(page.locator("[data-table=samples]")).to_be_enabled()
    expect(page.locator("#downloads p").last).to_contain_text("too large for this page: run gradloc export")


def test_a_run_without_spikes_still_has_its_timeline(visit):
    page = visit([{"format_version": 2}], [health_line(1), health_line(2, warning="Entropy is collapsing.")])
    expect(page.locator(".counts")).to_have_text("No spikes in 2 logged steps, 1 warning.")
    expect(page.locator(".skipped")).to_contain_text("spike_0.json: from a newer format")
    expect(page.locator("#health")).to_contain_text("Entropy is collapsing.")
    assert page.evaluate("document.getElementById('timeline').data[0].x") == [1, 1.5, 2, 2.5]


def test_an_empty_folder_gets_a_helpful_line(visit):
    expect(visit().locator("h1")).to_contain_text("grad_norm_threshold")


def test_bad_paths_are_refused_and_nothing_is_lost(tmp_path, capsys):
    write_run(tmp_path, [minimal()], [health_line(1)])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for folder, output, message in [
        (".", "spike_0.json", "the run's own data"),
        (".", "profile_0.json", "the run's own data"),
        (".", "health.jsonl", "the run's own data"),
        (".", "spike_0.json/report.html", "Cannot write"),
        ("absent", "report.html", "does not exist"),
    ]:
        assert main(["report", str(tmp_path / folder), "--output", str(tmp_path / output)]) == 2
        assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
