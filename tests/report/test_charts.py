"""The page's conclusion and charts, in a real browser."""

import json
import random
from itertools import pairwise

import pytest
from playwright.sync_api import expect
from report.made_up import (
    MARKUP_AS_TEXT,
    dying_run,
    every_kind,
    full,
    health_line,
    minimal,
    profile,
    profile_file,
    rolled_back,
    with_markup,
    write_run,
)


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


def plotted(page, chart, name):
    return page.evaluate("([id, name]) => byId(id).data.filter((trace) => trace.name === name)", [chart, name])


def test_a_dead_run_opens_with_its_conclusion_curves_and_profile(visit, tmp_path):
    page = visit(folders=[dying_run(tmp_path / "dead")])
    expect(page.locator("h1")).to_have_text("The run has failed since step 30")
    expect(page.locator(".events")).to_contain_text("the reward fell")
    expect(page.locator(".checkpoint")).to_contain_text("is 29. The last good checkpoint is global_step_24.")
    expect(page.locator(".counts")).to_contain_text("not finite in 2 optimizer steps")
    tops = [page.locator(part).bounding_box()["y"] for part in (".conclusion", "#timeline", "#profile", "#spike")]
    assert tops == sorted(tops) and page.evaluate("scrollY") == 0
    titles = page.locator("#timeline .annotation-text").all_text_contents()
    assert [title.split("   ")[0] for title in titles] == ["Reward", "Entropy", "Response length", "Gradient norm"]
    assert [shape["x0"] for shape in page.evaluate("byId('timeline').layout.shapes")][:2] == [24, 30]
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
    expect(page.locator(".warning code")).to_have_text(["failed (unknown)", "engine_mismatch"])


def test_the_metric_chart_is_never_empty_or_misnamed(visit):
    health = [health_line(step) for step in (1, 2)]
    for line in health:  # As on TRL without vLLM.
        line["metrics"] = {"gradloc/discrepancy/std": None, "gradloc/health/advantage_size": 0.7, "gradloc/probes": 3}
    page = visit(health=health)

    def shows(name, value):
        expect(page.locator("#metric option:checked")).to_have_text(name)
        page.wait_for_function("value => byId('metric-chart').data[0].y[0] === value", arg=value)

    shows("Mean size of the advantages", 0.7)
    page.select_option("#metric", label="Probe passes")
    shows("Probe passes", 3)
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body[data-ready]")
    shows("Probe passes", 3)
    page.go_back()
    shows("Mean size of the advantages", 0.7)


def test_a_trainers_log_gets_its_curves_with_each_onset_and_nothing_of_spikes(visit, tmp_path):
    noise = random.Random(0)
    rows = [
        f"{step},{noise.gauss(0.8 if step < 120 else 0.1, 0.15)},{noise.gauss(0.3 if step < 80 else 7, 0.02)},1"
        for step in range(1, 201)
    ]
    (tmp_path / "log.csv").write_text("\n".join(["step,reward,entropy,<b id=x>", *rows]) + "\n")
    page = visit(folders=[tmp_path / "log.csv"])
    expect(page.locator(".events li")).to_contain_text(["the entropy rose", "the reward fell"])
    expect(page.locator("#timeline .annotation-text")).to_contain_text(["reward_fall from", "entropy_rise from"])
    shapes = page.evaluate("byId('timeline').layout.shapes")
    onsets = {shape["yref"]: shape["x0"] for shape in shapes if shape["type"] == "rect"}
    assert onsets == pytest.approx({"y2 domain": 120, "y domain": 80}, abs=2)
    (mean,) = plotted(page, "timeline", "mean of 21 points")
    assert mean["y"][50] == pytest.approx(sum(float(row.split(",")[1]) for row in rows[40:61]) / 21, abs=1e-3)
    expect(page.locator(".basis")).to_contain_text("did not use: <b id=x>")
    text = page.locator("body").inner_text().replace(str(tmp_path), "").lower()
    assert [word for word in ("spike", "warning", "profile", "prompts and responses") if word in text] == []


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
    expect(page.locator(".parting h1")).to_contain_text("first part at step 31, in entropy (1.2 against 0.01")
    assert [len(plotted(page, "timeline", name)) for name in ("sound", "dead")] == [4, 4]
    expect(page.locator("nav h2")).to_have_text("Spikes of dead")
    legend = set(page.locator("#timeline .legendtext").all_text_contents())
    assert {"threshold (dead)", "spike (dead)", "onset of trouble (dead): step 30"} <= legend


def test_markup_stays_text_and_nothing_overflows_a_phone(visit):
    records, health = every_kind()
    records[0]["profile"] = profile(7)
    page = visit(*with_markup([records, health, [profile_file(1), profile_file(2)]]), address="#step=7")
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
    expect(page.locator(".downloads p").last).to_contain_text("too large for this page: run gradloc export")


def test_a_run_without_spikes_still_has_its_timeline(visit):
    page = visit([{"format_version": 2}], [health_line(1), health_line(2, warning="Entropy is collapsing.")])
    expect(page.locator(".counts")).to_have_text("No spikes in 2 logged steps, 1 warning.")
    expect(page.locator(".skipped")).to_contain_text("spike_0.json: from a newer format")
    expect(page.locator("#health")).to_contain_text("Entropy is collapsing.")
    assert page.evaluate("document.getElementById('timeline').data[0].x") == [1, 1.5, 2, 2.5]
