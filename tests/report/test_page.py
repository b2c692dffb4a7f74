"""The page's spikes, links and downloads, in a real browser."""

from playwright.sync_api import expect
from report.made_up import (
    OVERRIDES,
    blamed_token,
    every_kind,
    full,
    health_line,
    minimal,
    profile,
    response,
    shared_inputs,
    write_run,
)

from gradloc._cli import main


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


def reload(page):
    page.reload()
    page.wait_for_selector("body[data-ready]")


def test_a_link_names_its_step_and_carries_the_filter(visit, tmp_path):
    page = visit(*every_kind())
    listed = page.locator("#spikes a b")
    page.select_option("#cause", "token_mismatch")
    expect(listed).to_have_text(["Step 7", "Step 12"])
    page.locator("#spikes a").last.click()
    expect(page.locator(".headline")).to_contain_text("3 tokens")
    page.select_option("#verdict", "diffuse")
    expect(page.locator("#spike")).to_have_text("No spike fits this filter.")
    page.go_back()
    expect(listed).to_have_text(["Step 7", "Step 12"])
    assert sorted(page.url.split("#")[1].split("&")) == ["cause=token_mismatch", "step=12"]

    # The same link holds when the page is written again with an earlier spike.
    (tmp_path / "run/spike_early.json").write_text(
        (tmp_path / "run/spike_5.json").read_text().replace(": 27,", ": 1,", 1)
    )
    assert main(["report", str(tmp_path / "run"), "--output", str(tmp_path / "report.html")]) == 0
    reload(page)
    expect(listed).to_have_text(["Step 7", "Step 12"])
    expect(page.locator("#cause")).to_have_value("token_mismatch")
    expect(page.locator(".summary")).to_contain_text("Step 12,")
    page.locator("#filter").click()
    expect(listed).to_have_count(8)
    page.evaluate("location.hash = 'step=99'")
    expect(page.locator("#missing")).to_contain_text("no spike of step 99")


def test_the_list_is_one_tab_stop(visit):
    page = visit(*every_kind(), address="#step=7")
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


def test_what_recurs_beyond_the_room_is_said_to_be_left_out(visit, monkeypatch):
    monkeypatch.setattr("gradloc._tools.report.page._MOST_RECURRING", 10)
    monkeypatch.setattr("gradloc._tools.report.detail._MOST_LINKED", 6)
    tokens = [f" w{index}" for index in range(12)]
    culprits = [blamed_token(tokens, place, token_id=place) for place in range(12)]
    page = visit([full(1, tokens, culprits=culprits), full(2, tokens, culprits=culprits), *map(minimal, range(3, 500))])
    expect(page.locator("#unlisted")).to_contain_text("has 3 more")
    page.locator("[data-kind=token] .more").click()
    page.locator("[data-kind=token] button", has_text="w8").click()
    expect(page.locator(".blamed:visible mark.focus")).to_have_text(" w8")
    expect(page.locator("#elsewhere")).to_be_hidden()
    page.keyboard.press("j")
    expect(page.locator("#elsewhere")).to_be_visible()
    with page.expect_download() as started:
        page.locator("[data-table=recurring]").click()
    assert b"w11" in started.value.path().read_bytes()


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
