"""From a sentence of the page to its curve and to what the model wrote, in a real browser."""

import json
import re
from importlib import import_module

import pytest
from playwright.sync_api import expect
from pyarrow import parquet
from report.made_up import dying_run, every_kind, full, health_line, minimal, write_run
from support.curves import around, ramp, together

from gradloc._cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def real(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eventful")
    ranks(2, lambda: import_module("support.eventful_run").train(folder))
    return folder


def levels(page, chart):
    return page.evaluate(
        "id => byId(id).data.filter((each) => each.name === 'level').map((each) => each.text[1])", chart
    )


def test_a_real_run_shows_its_parts_and_each_number_of_a_symptom_is_one_click_away(visit, real):
    page = visit(folders=[real])
    titles = [each.split("   ")[0] for each in page.locator("#timeline .annotation-text").all_text_contents()]
    assert titles[:4] == ["Reward", "Validation score", "Reward part answer", "Reward part format"]
    for name in ("the reward fell", "the validation score fell"):
        sentence = page.locator(".events li", has_text=name)
        sentence.locator(".curve").first.click()
        expect(page.locator("#metric option:checked")).to_have_text(name[4:-5].capitalize())
        expect(page.locator("#metric-chart")).to_be_in_viewport()
        assert levels(page, "metric-chart") == list(re.search(r"from (\S+) to (\S+)\.", sentence.inner_text()).groups())


def test_a_click_on_a_step_of_a_real_run_puts_the_responses_before_and_after_side_by_side(visit, real):
    page = visit(folders=[real])
    expect(page.locator(".sides .chosen")).to_have_count(2)
    x = page.evaluate("() => { const { xaxis } = byId('timeline')._fullLayout; return xaxis.c2p(30) }")
    page.locator("#timeline .nsewdrag").first.click(position={"x": x, "y": 5}, force=True)
    expect(page.locator("#before h3")).to_contain_text("Before step 30")
    before, after = (int(page.locator(f"#{side} h3").inner_text().split()[-1]) for side in ("before", "after"))
    assert before < 30 <= after and "at=30" in page.url
    left, right = (page.locator(side).bounding_box() for side in ("#before", "#after"))
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    (file,) = real.glob(f"bisect_dump/responses*{after:06}*")
    kept = json.loads(file.read_text())["responses"]
    assert set(page.locator("#after .kept > .text").all_text_contents()) == {each["response"]["text"] for each in kept}
    page.fill("#at", "0")
    page.keyboard.press("Enter")
    expect(page.locator("#before")).to_contain_text("No responses were kept before step 0.")


def test_what_recurs_in_a_real_run_is_opened_and_its_download_takes_the_sample_out(visit, real, tmp_path):
    page = visit(folders=[real])
    expect(page.locator("#spikes .abandoned b")).to_have_text(["Step 9"])
    expect(page.locator("[data-kind=layer] button", has_text="the output layers")).to_contain_text("2")  # the NaNs
    page.locator("[data-kind=token] button", has_text="<b>boom</b>").click()
    expect(page.locator(".blamed:visible mark.focus")).to_have_attribute("title", "position 1000")
    expect(page.locator(".blamed:visible .caption")).to_contain_text("rank 1, row 2")
    with page.expect_download() as started:
        page.locator("[data-table=samples]").click()
    started.value.save_as(tmp_path / started.value.suggested_filename)
    rows = [{"id": f"{index:04}", "question": f"What is {index} + 1?", "answer": index + 1} for index in range(30, 50)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    exclude = ["--exclude", str(tmp_path / "samples.csv"), "--output", str(tmp_path / "data")]
    assert main(["prepare-data", str(tmp_path / "sums.jsonl"), *exclude]) == 0
    left = [row for file in tmp_path.glob("data/*.parquet") for row in parquet.read_table(file).to_pylist()]
    assert {each["extra_info"]["id"] for each in left} == {each["id"] for each in rows} - {"0042"}


@pytest.mark.parametrize("shift", [0.4, None])
def test_the_number_of_a_cause_is_on_the_curve_that_it_rests_on(visit, shift):
    def metrics(step):
        wild = 10 if step == 7 else 1
        return {"gradloc/update/policy_shift": shift and wild * shift, "gradloc/update/estimated_kl": 0.2 * wild**2}

    page = visit(health=[health_line(step) | {"metrics": metrics(step)} for step in range(1, 20)])
    expect(page.locator(".conclusion .cause")).to_have_text("step_size")
    page.locator(".explanation .curve").click()
    expect(page.locator("#metric option:checked")).to_have_text("KL divergence of one batch's updates")
    quoted = re.search(r"up to (\S+) nats", page.locator(".explanation").inner_text())[1]
    assert levels(page, "metric-chart") == levels(page, "timeline") == [quoted]
    drawn = page.evaluate("byId('metric-chart').data[0].customdata")
    assert min(drawn) == pytest.approx(float(quoted), rel=0.01) and max(drawn) > 50 * float(quoted)


def test_a_healthy_run_with_a_spike_says_so_at_the_top(visit, tmp_path, capsys):
    rewards = around(ramp(0.2, 0.9, 40))
    health = [health_line(step, [0] * (step == 12)) for step in range(1, 41)]
    for line, values in zip(health, rewards, strict=True):
        line["metrics"] = {"gradloc/health/reward": values["reward"]}
    page = visit([full(12, grad_norm=8.0 * 1377)], health)
    expect(page.locator("h1")).to_have_text("The run is healthy, but it had 1 spike")
    expect(page.locator(".largest")).to_contain_text("at step 12, was 1,377 times its threshold")
    page.locator(".largest a").click()
    expect(page.locator("#spike mark.focus")).to_be_in_viewport()
    expect(page.locator("#responses")).to_contain_text("No responses were kept.")
    assert main(["explain", str(tmp_path / "run")]) == 0 and "1,377 times" in " ".join(capsys.readouterr().out.split())


def test_each_change_of_a_plain_logs_conclusion_is_listed_with_the_advice_that_stands(visit, tmp_path):
    rows = together(
        around(ramp(0.2, 0.8, 30) + [0.8] * 10 + [0.1] * 10 + [0.8] * 70),
        around([0.3] * 100 + [7] * 20, name="entropy"),
    )
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(row | {"step": n}) + "\n" for n, row in enumerate(rows, 1)))
    page = visit(folders=[tmp_path / "log.jsonl"])
    expect(page.locator(".warning code")).to_have_text(["failed (unknown)", "healthy", "at risk (unknown)"])
    expect(page.locator(".warning").first.locator(".outdated")).to_contain_text("no longer stands: Read some responses")
    expect(page.locator(".standing")).to_have_count(1)
    expect(page.locator("#responses")).to_contain_text("a trainer's log holds none")


def test_a_comparison_says_how_each_run_ended_and_offers_the_tables_of_both(visit, tmp_path):
    page = visit(folders=[dying_run(tmp_path / "sound", steps=29), dying_run(tmp_path / "dead")])
    expect(page.locator(".parting li")).to_contain_text(
        ["sound ends at step 29 as healthy", "dead ends at step 60 as failed"]
    )
    for number, (name, steps) in enumerate({"sound": 29, "dead": 60}.items()):
        with page.expect_download() as started:
            page.locator("[data-table=metrics]").nth(number).click()
        assert started.value.suggested_filename == f"{name}_metrics.csv"
        assert len(started.value.path().read_text().splitlines()) == steps + 1


def test_a_spike_that_was_not_searched_has_one_name_and_the_advice_for_the_runs_cause(visit, tmp_path, capsys):
    health = [health_line(step) | {"metrics": {"gradloc/pipeline/pass_gap": 0.5}} for step in range(1, 20)]
    own = {"cause": "unknown", "explanation": "It was not searched.", "advice": {"text": "Allow searches more time."}}
    unsearched = minimal(15, verdict="unattributed", reason="backed_off", culprits=[], **own)
    page = visit([full(3), unsearched], health, address="#step=15")
    for part in ("#spikes [aria-selected=true]", "#verdict", "#cause", "#spike .summary", "#spike .cause"):
        expect(page.locator(part)).to_contain_text("not_searched")
    assert not re.search("unknown|unattributed|backed_off", page.locator(".browser").text_content())
    expect(page.locator("#spike .advice")).to_contain_text("Make the two passes the same")
    assert main(["show", str(tmp_path / "run"), "--step", "15"]) == 0
    assert "Make the two passes the same" in " ".join(capsys.readouterr().out.split())


def test_counts_follow_the_other_filter_and_the_open_spike_stays(visit, tmp_path):
    page = visit(folders=[dying_run(tmp_path / "dead")])
    expect(page.locator(".summary")).to_contain_text("Step 33,")  # the first since the onset, and not in the address
    page.select_option("#verdict", "tokens")
    expect(page.locator("#filter")).to_be_visible()
    expect(page.locator(".summary")).to_contain_text("Step 33,")
    page.goto("about:blank")
    page = visit(folders=[write_run(tmp_path / "kinds", *every_kind())], address="#verdict=sequence")
    counts = page.locator("#cause option").all_text_contents()
    assert {"advantage_outlier (1)", "token_mismatch (0)"} <= set(counts)
    assert "tokens (3)" in page.locator("#verdict option").all_text_contents()


def test_a_link_to_anything_that_is_not_there_says_so(visit, tmp_path):
    page = visit(folders=[dying_run(tmp_path / "dead")], address="#step=33&metric=gradloc/health/reward&profile=10")
    expect(page.locator("#missing")).to_be_hidden()
    for key in (
        "step",
        "step=33&mini",
        "step=33&item",
        "metric",
        "profile",
        "facet",
        "cause",
        "verdict",
        "token",
        "at",
    ):
        page.evaluate("hash => (location.hash = hash)", f"{key}=7{len(key)}")
        expect(page.locator("#missing")).to_contain_text(f" 7{len(key)}.")
        page.evaluate("location.hash = 'step=12'")
        expect(page.locator("#missing")).to_be_hidden()
    page.evaluate("location.hash = 'stpe=12'")
    expect(page.locator("#missing")).to_contain_text("nothing called “stpe”")


def test_a_setting_never_breaks_inside_its_number(visit):
    advice = {"text": "Do it.", "overrides": ["a.long_key" * 5 + ".lr=1.25e-07"]}
    page = visit([minimal(culprits=[full()["culprits"][0] | {"advice": advice}])], address="#step=3")
    for width in range(300, 620, 16):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator("#spike .paste .value").evaluate("value => value.getClientRects().length") == 1
    assert page.locator("#spike .paste code").text_content() == advice["overrides"][0]


def test_the_page_names_what_works_against_a_target_with_its_worst_responses(visit, tmp_path):
    class Marked:
        def decode(self, ids):
            return "".join(f"<i id=x>{each}" for each in ids)

    import_module("support.blamed").train(tmp_path / "run", 30, tokenizer=Marked())
    page = visit(folders=[tmp_path / "run"])
    for part in (".conclusion", ".effects .explanation"):
        expect(page.locator(part)).to_contain_text("The data source `bad` works against `held out`")
    expect(page.locator("[data-facet=data_source] .named td").first).to_have_text("bad")
    expect(page.locator(".effects .kept > .text").first).to_contain_text("<i id=x>")
    assert page.locator("#x").count() == 0 and page.locator("[data-table=effects]").is_enabled()
