import json
import os
import subprocess
import sys
import unicodedata

import pytest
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
    response,
    rolled_back,
    shared_inputs,
    with_markup,
    write_run,
)

from gradloc._cli import main


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments, status=0, columns=400):
        monkeypatch.setenv("COLUMNS", str(columns))
        assert main(["show", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


def test_the_table_has_a_row_for_each_spike(tmp_path, show):
    out = show(write_run(tmp_path, *every_kind()), columns=80).out
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert "8 spikes in 40 logged steps (1 without a record here), 1 warning." in rows
    assert "The gradient was not finite in 1 optimizer step (step 22)." in rows
    assert '12 0/0 412 8 tokens token_mismatch " of" +2' in rows
    assert "12 0/1 412 8 sequence advantage_outlier rank 1, row 2" in rows
    assert "22 0/0 NaN 8 tokens nonfinite <padding>" in rows
    assert "31 0/0 412 8 not_searched not_searched –" in rows
    assert "step 5 discrepancy: Trainer and rollout are drifting apart." in rows
    assert "not_searched there was no time, disk space or memory for a search" in rows
    assert "diffuse the spike is spread over the batch" in rows


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (7, ["12 apples⟦ ,⟧ so 4", "162,755 times as likely", "importance weight", "index 41"]),
        (12, ["mini-batch 0", "3 tokens caused", "mini-batch 1", "1 whole response caused"]),
        (18, ['explodes at the input token " many"', "How⟦ many⟧ apples"]),
        (22, ["⟦<padding>⟧", "response position 90 (padding)", "NaN"]),
        (27, ["No small set", "Everything grew together.", "set rollout.calculate_log_probs=True"]),
        (31, ["searches backed off"]),
    ],
)
def test_a_step_in_full(tmp_path, show, step, expected):
    out = show(write_run(tmp_path, *every_kind()), "--step", step).out
    assert [text for text in expected if text not in out] == []


def test_overrides_stay_on_one_line_in_a_narrow_terminal(tmp_path, show):
    out = show(write_run(tmp_path, [full(positions=(2, 9))]), "--step", 3, columns=40).out
    assert [line.strip() for line in out.splitlines()].count(" ".join(OVERRIDES)) == 1


def test_a_character_split_over_tokens_is_marked_whole(tmp_path, show):
    out = show(write_run(tmp_path, [full(tokens=["答", "", "", "案", "是"], positions=[1])]), "--step", 3).out
    assert "答⟦案⟧是" in out
    assert "<77: part of a character>" in out


def test_a_minimal_record_shows_from_its_path(tmp_path, show):
    file = write_run(tmp_path, [minimal(complete=False)]) / "spike_0.json"
    out = show(file).out
    assert 'The token " so" caused this spike' in out
    assert "ended early" in out
    assert "None" not in out


def test_damaged_texts_leave_the_rest_of_the_record(tmp_path, show):
    out = show(write_run(tmp_path, [full(texts=[{"tokens": 1}])]), "--step", 3).out
    assert "The texts in spike_0.json are left out: damaged" in out
    assert "apples⟦ ,⟧ so" in out


def test_markup_and_control_characters_stay_text(tmp_path, show):
    records, health = every_kind()
    folder = write_run(tmp_path / "a\x1bb", with_markup([records[0], *records[2:]]), with_markup(health))
    (folder / "spike_\x1b[2J.json").write_text("{")
    for arguments in ([], *(["--step", step] for step in (7, 12, 18, 22, 27, 31))):
        out, err = show(folder, *arguments, columns=900)
        assert MARKUP_AS_TEXT in out
        assert {c for c in out + err if unicodedata.category(c).startswith("C")} == {"\n"}


def test_json_gives_the_records_as_stored_and_nothing_else(tmp_path, show):
    records = [with_markup(full(2, grad_norm="nan")), minimal(4, future=[1])]
    write_run(tmp_path, [*records, {"format_version": 9}])
    out, err = show(tmp_path, "--json")
    assert json.loads(out) == [{"file": f"spike_{index}.json", **record} for index, record in enumerate(records)]
    assert out.isascii()
    assert "spike_2.json: from a newer format" in err
    assert [record["global_step"] for record in json.loads(show(tmp_path, "--json", "--step", 4).out)] == [4]


def test_folders_without_spikes(tmp_path, show):
    assert "grad_norm_threshold" in show(tmp_path).out
    assert json.loads(show(tmp_path, "--json").out) == []
    assert "does not exist" in show(tmp_path / "absent", status=2).err
    assert "spike_0.json: damaged" in show(write_run(tmp_path / "bad", [[]]), status=2).err
    assert "No spikes in 1 logged step.\n" in show(write_run(tmp_path, health=[health_line(1)])).out


def test_a_step_without_a_record_says_where_to_look(tmp_path, show):
    write_run(tmp_path, *every_kind())
    assert "nearest steps with one: 7, 12, 18" in show(tmp_path, "--step", 8, status=1).err
    assert "Step 35 spiked" in show(tmp_path, "--step", 35, status=1).err


def test_the_commands_load_nothing_heavy_and_survive_an_ascii_terminal(tmp_path):
    write_run(tmp_path, [full(tokens=["答", "案"], positions=[1])])
    script = """
import sys
from gradloc._cli import main
assert main(["show", ".", "--step", "3"]) == 0
assert not {"jinja2", "plotly"} & set(sys.modules)
assert main(["report", "."]) == 0
assert not {"torch", "numpy", "verl"} & set(sys.modules)
"""
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "\\u6848" in done.stdout
    assert "\\u2588" not in done.stdout
    assert (tmp_path / "gradloc_report.html").is_file()


def in_order(text, *parts):
    places = [" ".join(text.split()).index(part) for part in parts]
    return places == sorted(places)


@pytest.mark.parametrize("name", ["global_step_{}", "checkpoint-{}"])
def test_a_dead_run_opens_with_its_conclusion(tmp_path, show, name):
    for folder in list(dying_run(tmp_path).glob("global_step_*")):
        folder.rename(tmp_path / name.format(folder.name.split("_")[-1]))
    out = show(tmp_path).out
    checkpoint = f"last good checkpoint is {tmp_path / name.format(24)}"
    assert in_order(
        out,
        "Failed, since step 30",
        "What happened",
        "the reward fell",
        "Cause:",
        "What to do",
        checkpoint,
        "Reward",
        "step 30 ^",
        "under 0.001 2.0% 70.0% 20.0%",
        "token_mismatch",
        "Not checked",
    )
    assert out.count("the reward fell") == 1
    assert "3 spikes in 60 logged steps, 1 warning." in out
    assert "1 optimizer step that GradLoc looked at, judged ordinary" in out and "unattributed" not in out
    assert "not finite in 2 optimizer steps (step 58)" in out
    assert "zero in 18 optimizer steps (steps 50 to 60)" in out
    assert out.count("The gap has grown") == 1 and "Given 4 times, last at step 46" in out
    assert "No alarm" in show(tmp_path, "--step", 20).out
    assert "under 0.001" in show(tmp_path, "--step", 35).out


def test_checkpoints_from_after_the_onset_are_not_called_good(tmp_path, show):
    dying_run(tmp_path)
    for step in (8, 16, 24):
        (tmp_path / f"global_step_{step}").rmdir()
    assert "from after the trouble began: the earliest is global_step_32" in show(tmp_path).out


def test_cause_and_advice_come_first_and_the_path_on_request(tmp_path, show):
    advice = {"text": "Cap them.", "overrides": ["mode='token'", "cap=(1, 2)"], "syntax": "python"}
    record = full(advice=advice, profile=profile(3), remainder_verdict="diffuse", step_is_counted=True)
    out = show(write_run(tmp_path, [record]), "--step", 3).out
    assert in_order(out, "token_mismatch", "mode='token', cap=(1, 2),", "Culprit", "Where the gradient lies")
    assert "still over the threshold and diffuse" in out and "sent no step number" in out
    assert "the likeliest token" not in out
    assert "the likeliest token" in show(tmp_path, "--step", 3, "--path").out


def test_terms_are_explained_where_they_appear(tmp_path, show):
    out = show(write_run(tmp_path, [full(profile=profile(3, rare=0.9))]), "--step", 3).out
    assert "trainer's over rollout engine's probability: 162,755" in out
    assert "Probability: what the trainer gives the token" in out


def test_a_term_that_holds_the_whole_gradient_is_shown(tmp_path, show):
    alone = profile(3)
    alone["facets"]["term"] = [{"label": "auxiliary", "share": 1.0, "token_share": 1.0}]
    assert in_order(show(write_run(tmp_path, [full(profile=alone)]), "--step", 3).out, "auxiliary", "under 0.001")


def test_a_replay_is_offered_only_where_the_rows_were_saved(tmp_path, show):
    folder = write_run(tmp_path, [full()])
    assert "gradloc replay" not in show(folder, "--step", 3).out
    (folder / "spike_0.safetensors").touch()
    out = show(folder, "--step", 3).out
    assert f"gradloc replay {folder / 'spike_0.json'} --model" in out
    assert "importance weight: the correction for" in out


def test_repeats_are_folded(tmp_path, show):
    tokens = response(200)
    culprits = [blamed_token(tokens, position, token_id=position, share=0.005) for position in range(132)]
    records = [shared_inputs(132) | {"mini_batch": index} for index in range(30)]
    write_run(tmp_path, [*records, full(4, tokens, culprits=culprits)])
    out = show(tmp_path, "--step", 3, columns=120).out
    assert len(out.splitlines()) < 150
    assert out.count(OVERRIDES[0] + " ") == 1
    assert "one of 132 inputs whose rows together hold 82.5%" in out and "28 more of the same" in out
    assert len(show(tmp_path, "--step", 4, columns=120).out.splitlines()) < 120
    assert show(tmp_path, "--step", 4, "--all").out.count("Culprit") == 132
    assert (show(tmp_path).out.count('" many" +131'), show(tmp_path, "--all").out.count('" many" +131')) == (11, 30)


def test_an_abandoned_attempt_is_marked_and_counted_apart(tmp_path, show):
    out = show(write_run(tmp_path, *rolled_back())).out
    assert "2 spikes in 5 logged steps." in out
    assert "went back to step 4, and abandoned an attempt at steps 4 to 6" in out
    assert out.count("(abandoned)") == 4
    assert [each.get("abandoned") for each in json.loads(show(tmp_path, "--json", "--step", 4).out)] == [True, None]
