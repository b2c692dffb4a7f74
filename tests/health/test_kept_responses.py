"""What the model wrote is kept within the disk limit, and `explain` quotes it."""

import pytest
from support.writer import AGAIN, HOSTILE, RIGHT, WRONG, Writer

from gradloc._cli import main
from gradloc._record import KeptResponse, KeptStep, KeptText, OfOneStep, Profile, TokenShare
from gradloc._storage import DumpFolder
from gradloc._thinning import kept_among
from gradloc._tools.report.load import load


@pytest.mark.parametrize("masked", [True, False])
def test_a_quiet_run_keeps_a_few_responses_every_ten_steps_without_a_pass(tmp_path, masked):
    run = Writer(tmp_path).run(19, masked=masked)
    kept, line = run.kept(), run.lines()[0]
    assert list(kept) == [1, 10] and run.passes == 19
    assert (kept[10]["format_version"], kept[10]["run"], kept[10]["attempt"]) == (1, line["run"], line["attempt"])
    assert len(kept[10]["responses"]) == 4
    for each in (*kept[1]["responses"], *kept[10]["responses"]):
        assert each["prompt"]["text"] == ("ask ask" if masked else "<pad> ask ask")
        assert each["response"]["text"] == ("right right" if each["reward"] else "wrong")
        assert (each["reward_parts"], each["sample"]) == ({"correct": each["reward"]}, {"index": each["row"]})


@pytest.mark.parametrize(("length", "omitted"), [(700, 0), (1024, 0), (1500, 476)])
def test_of_a_long_response_the_start_and_the_end_are_kept(tmp_path, length, omitted):
    run = Writer(tmp_path).run(1, right=0, wrong=[WRONG, *[AGAIN] * (length - 2), RIGHT], width=1600)
    for each in run.kept()[1]["responses"]:
        text = each["response"]["text"]
        assert (each["response"]["length"], each["response"]["omitted"]) == (length, omitted)
        assert text.startswith("wrong again") and text.endswith("again right") and "<pad>" not in text
        assert text.count("again") == length - omitted - 2 and ("476 tokens left out" in text) == bool(omitted)


def test_a_fall_is_quoted_from_before_and_after_and_the_text_stays_text(tmp_path, capsys):
    run = Writer(tmp_path).run(14).run(10, right=0.1, wrong=[HOSTILE, WRONG])
    assert {13, 14, 15, 16} <= {step for step, each in run.kept().items() if each["near_onset"]}
    quotes = run.explained(capsys)["responses"]
    before, after = quotes["before"], quotes["after"]
    assert quotes["about"] == "reward_fall" and before["step"] < 15 <= after["step"]
    assert before["kept"]["response"]["text"] == "right right" and "\x1b[2J" in after["kept"]["response"]["text"]
    for command in (["explain"], ["show"], ["show", "--step", "16"]):
        main([command[0], str(tmp_path), *command[1:]])
        out = capsys.readouterr().out
        assert r"\x1b[2J[bold]<b>\n  x=1" in out and "\x1b" not in out and "\n  x=1" not in out


def test_without_a_tokenizer_it_quotes_ids_and_says_so(tmp_path, capsys):
    quotes = Writer(tmp_path, tokenizer=None).run(14).run(8, right=0.1).explained(capsys)["responses"]
    assert quotes["after"]["kept"]["response"]["token_ids"] == [WRONG] and "no tokenizer" in quotes["note"]


def test_files_that_are_gone_or_damaged_are_said_to_be(tmp_path, capsys):
    run = Writer(tmp_path).run(14).run(8, right=0.1)
    for file in tmp_path.glob("responses_*"):
        file.write_text('{"format_ver')
    assert main(["explain", str(tmp_path)]) == 0
    said = capsys.readouterr()
    assert "No responses were kept before step 15" in said.out and "damaged" in said.err
    assert run.explained(capsys)["state"] == "failed"


def test_responses_of_abandoned_steps_are_not_the_runs(tmp_path):
    first = Writer(tmp_path / "dump").run(5)
    first.save(tmp_path)
    first.run(10).resumed(tmp_path, 5).run(3)
    assert sorted(load(tmp_path / "dump").responses) == [1, 6]


def test_a_tokenizer_that_fails_ends_no_run(tmp_path):
    run = Writer(tmp_path, tokenizer=object()).run(2)
    assert len(run.lines()) == 2 and all(each["response"]["token_ids"] for each in run.kept()[1]["responses"])


def _step(step, near_onset=False):
    response = KeptResponse(0, 0, KeptText(1, text="p"), KeptText(1, text="r" * 700))
    return KeptStep(format_version=1, attempt="a", global_step=step, near_onset=near_onset, responses=[response])


def test_a_long_run_thins_its_old_responses_and_keeps_its_start_its_end_and_its_onsets(tmp_path):
    said = []
    folder = DumpFolder(tmp_path, 0.4, said.append)
    for step in range(10, 5001, 10):
        folder.write_responses(_step(step, near_onset=step in (1230, 1240)))
    steps = [each.step for each in kept_among(file.name for file in tmp_path.iterdir())]
    assert 38_000 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 40_000 and len(said) == 1
    assert {10, 1230, 1240, 4980, 4990, 5000} <= set(steps)
    # However late an onset is found, a step before it is kept that is not much further back.
    assert all(after - before <= max(10, (5000 - before) / 2) for before, after in zip(steps, steps[1:], strict=False))


def test_responses_give_way_to_other_files(tmp_path):
    folder = DumpFolder(tmp_path, 0.02)
    folder.write_responses(_step(1))
    tokens = [TokenShare(rank=0, row=0, position=0, token_id=0, share=1)]
    step = {"format_version": 1, "global_step": 2, "epoch": 0, "mini_batch": 0, "grad_norm": 1.0}
    path = folder.write(OfOneStep(**step, profile=Profile(total=1, tokens=tokens)))
    folder.write_rows(path, bytes(19_500))
    folder.write_responses(_step(3))
    assert not list(tmp_path.glob("responses_*")) and sum(each.stat().st_size for each in tmp_path.iterdir()) <= 20_000
