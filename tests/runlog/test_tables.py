"""CSV and JSON as loops, spreadsheets and exports write them."""

import json
import math

import pytest
from support.logs import read, reward, rewards, series, trainer_state, trl_entry

from gradloc._runlog import json_logs
from gradloc._runlog.errors import Unusable

CLEAN = "step,reward,response_length\n1,0.25,1234.5\n2,-0.50,987.5\n3,0.75,1000.5\n"
SAVED = {
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "no last line end": CLEAN.strip(),
    "decimal commas": "step;reward;response_length\n1;0,25;1.234,5\n2;-0,50;987,5\n3;0,75;1 000,5\n",
    "formatted": 'Step , Reward , Response_Length\n1.0,25%,"1,234.5"\n2.0,−50%,987.5\n3.0, 7.5E-01 ,"1,000.5"\n',
    "title, gaps and totals": "My run,,\n\n" + CLEAN.replace("\n2", "\n,,\n2") + "Mean,0.17,1074\n",
    "accounting": CLEAN.replace("-0.50", "(0.50)"),
    "sorted by reward": "step,reward,response_length\n3,0.75,1000.5\n1,0.25,1234.5\n2,-0.50,987.5\n",
    "pandas": ",step,reward,response_length\n0,1,0.25,1234.5\n1,2,-0.5,987.5\n2,3,0.75,1000.5\n",
    "joined, with other columns": CLEAN.partition("3,0.75")[0] + "response_length,step,reward\n1000.5,3,0.75\n",
    "long": "step,tag,value\n1,reward,.25\n2,reward,-.5\n3,reward,.75\n"
    "1,response_length,1234.5\n2,response_length,987.5\n3,response_length,1000.5\n",
    "steps within epochs": "epoch,step,reward,response_length\n0,1,0.25,1234.5\n0,2,-0.5,987.5\n1,1,0.75,1000.5\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, way):
    log = read(tmp_path, SAVED[way], "run.csv")
    assert series(log) == {1: 0.25, 2: -0.5, 3: 0.75}
    assert series(log, "length") == {1: 1234.5, 2: 987.5, 3: 1000.5}


@pytest.mark.parametrize(
    "text, columns, cure",
    [
        ('step,reward\n1,"1,234"\n', {}, "line 2.*decimals or thousands"),
        ("step,reward,reward\n1,1,2\n", {}, "two columns named 'reward'"),
        ("step,payoff\n1,1\n", {}, "payoff.*--metric reward=COLUMN"),
        ("step,payoff,loss\n1,1,1\n", {"reward": "payof"}, "'payof'.*payoff"),
        (CLEAN, {"rewart": "reward"}, "no metric named 'rewart'"),
        ("Step,a - reward,b - reward\n1,1,2\n", {}, "2 runs side by side: a, b.*--metric"),
        (b"PK\x03\x04...", {}, "as CSV"),
        (b"\x80\x02\x00\xff" * 99, {}, "no step of training"),
        ("", {}, "is empty"),
        (trainer_state([], every=500), {}, "logging_steps was 500"),
    ],
)
def test_what_cannot_be_used_gets_its_cure(tmp_path, text, columns, cure):
    with pytest.raises(Unusable, match=cure):
        read(tmp_path, text, "run.csv", **columns)


def test_columns_of_ones_own(tmp_path):
    log = read(tmp_path, "tick,payoff,gpu\n5,1,0\n10,oops,0\n15,3,0\n", "run.csv", reward="payoff", step="tick")
    assert (series(log), log.unknown_columns) == ({5: 1, 15: 3}, ["gpu"])
    assert "line 3: 'oops'" in log.notes[0]


def test_a_last_value_without_a_line_end_counts_if_it_has_all_its_digits(tmp_path):
    start = "step,reward\n1,0.75\n2,0.053125\n3,"
    assert series(read(tmp_path, start + "0.71875", "run.csv"))[3] == 0.71875
    cut = read(tmp_path, start + "0.718", "run.csv")
    assert list(series(cut)) == [1, 2] and "may be cut short" in cut.notes[0]


def test_rows_without_steps_are_counted(tmp_path):
    log = read(tmp_path, "reward,loss\n0.5,1\n0.6,1\n", "run.csv")
    assert series(log) == {1: 0.5, 2: 0.6} and "counted" in log.notes[0]


def test_rows_of_samples_are_averaged_but_not_those_of_runs(tmp_path):
    assert series(read(tmp_path, "step,reward\n1,0\n1,1\n2,1\n2,2\n", "run.csv")) == {1: 0.5, 2: 1.5}
    log = read(tmp_path, "run,step,reward\na,1,0\nb,1,1\na,2,1\nb,2,2\n", "run.csv")
    assert series(log) == {1: 1, 2: 2} and "2 runs" in log.notes[0]


def test_the_export_of_a_wandb_chart(tmp_path):
    columns = [
        f"{run} - {tag}{end}" for run in ("a - 1", "b") for tag in ("_step", "train/reward") for end in ("", "__MIN")
    ]
    rows = [["train/global_step", *columns], [5, 20, 20, 0.5, 0, 20, 20, 0.7, 0], [10, 40, 40, 0.6, 0, "", "", "", ""]]

    def export(width):
        return "\n".join(",".join(f'"{cell}"' for cell in row[:width]) for row in rows)

    log = read(tmp_path, export(5), "wandb_export.csv")
    assert (series(log), log.unknown_columns, log.notes) == ({5: 0.5, 10: 0.6}, [], [])
    assert series(read(tmp_path, export(9), "wandb_export.csv", reward="b - train/reward")) == {5: 0.7}


@pytest.mark.parametrize(
    "name, metric", [("run-a_b-tag-actor_grad_norm", "grad_norm"), ("critic_score_mean", "reward")]
)
def test_the_export_of_a_tensorboard_chart(tmp_path, name, metric):
    assert series(read(tmp_path, "Wall time,Step,Value\n17e8,1,0.5\n", f"{name}.csv"), metric) == {1: 0.5}


def lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def test_json_lines_of_a_loop(tmp_path):
    entries = [
        {"model": "x", "lr": 1e-6},
        {"type": "eval", "step": 0, "reward": 0.1},
        {"type": "train", "step": 1, "metrics": {"reward": "0.5", "actor": {"entropy": 2}}},
        {"type": "train", "step": 2, "reward": 0.6},
        {"step": 2, "reward": math.nan, "eval_reward": 0.2},
    ]
    log = read(tmp_path, lines(entries[:3]) + '{"step": 2, "rew\n' + lines(entries[3:]), "metrics.jsonl")
    assert (series(log), series(log, "validation")) == ({1: 0.5, 2: 0.6}, {0: 0.1, 2: 0.2})
    assert series(log, "entropy") == {1: 2} and "line 4" in log.notes[0]


def test_wandbs_own_count_gives_way_to_the_trainers(tmp_path):
    entries = [{"_step": 0, "score": 9}]
    for step in (1, 2):
        entries += [{"_step": 3 * step, "train/global_step": step, "train/reward": reward(step)}]
        entries += [{"_step": 3 * step + 1, "entropy": 2}]
    log = read(tmp_path, lines(entries), "wandb-history.jsonl")
    assert (series(log), series(log, "entropy")) == (rewards([1, 2]), {1: 2, 2: 2})


def test_ms_swift(tmp_path):
    (tmp_path / "args.json").write_text(json.dumps({"rlhf_type": "grpo", "beta": 0.04}))
    entries = [trl_entry(step) | {"global_step/max_steps": f"{step}/50"} for step in (1, 5)]
    entries += [{"train_runtime": 1, "train_loss": 7, "global_step/max_steps": "6/50"}]
    log = read(tmp_path, lines([*entries, {"global_step": 6, "log_history": entries}]), "logging.jsonl")
    assert (series(log), log.host, log.planned_steps, log.config["beta"]) == (rewards([1, 5]), "ms-swift", 50, 0.04)
    assert [row.step for row in log.rows] == [1, 5]


def test_a_trainer_state_is_read_in_pieces_and_up_to_where_it_breaks_off(tmp_path, monkeypatch):
    monkeypatch.setattr(json_logs, "_PIECE", 300)
    text = trainer_state(range(1, 41))
    log = read(tmp_path, text, "trainer_state.json")
    assert (series(log), log.host, log.planned_steps, log.notes) == (rewards(range(1, 41)), "trl", 200, [])
    cut = read(tmp_path, text.partition('"step": 31')[0], "trainer_state.json")
    assert series(cut) == rewards(range(1, 31)) and "breaks off" in cut.notes[0]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        [{"step": 2, "reward": 0.5}, {"step": 4, "reward": 0.6}],
        {"name": "x", "history": [{"step": 2, "reward": 0.5}, {"step": 4, "reward": 0.6}]},
        {"steps": [2, 4], "rewards": [0.5, 0.6], "eval_reward": [0.1]},
        {"log_history": [{"step": 2, "reward": 0.5}, {"step": 4, "reward": 0.6}]},
    ],
)
def test_other_shapes_of_json(tmp_path, document, indent):
    assert series(read(tmp_path, json.dumps(document, indent=indent), "metrics.json")) == {2: 0.5, 4: 0.6}
