import json
import math
import tracemalloc

import pytest
from report.made_up import at, full, health_line, minimal, rolled_back, write_run

from gradloc._cli import main
from gradloc._runlog.errors import Unusable
from gradloc._tools.report.load import load


def test_spikes_come_in_training_order_whatever_their_file_names(tmp_path):
    write_run(tmp_path, [minimal(10), minimal(9, mini_batch=1), minimal(9, epoch=1), minimal(9)])
    assert [spike.record.update for spike in load(tmp_path).spikes] == [(9, 0, 0), (9, 0, 1), (9, 1, 0), (10, 0, 0)]


def test_takes_the_checkpoint_folder_or_one_record(tmp_path):
    dump = write_run(tmp_path / "bisect_dump", [minimal(1), minimal(2)], [health_line(1)])
    run = load(tmp_path)
    assert (run.folder, len(run.spikes), len(run.health)) == (dump, 2, 1)
    assert [spike.record.global_step for spike in load(dump / "spike_1.json").spikes] == [2]


def test_a_missing_path_names_the_cure(tmp_path):
    with pytest.raises(Unusable, match="does not exist.*bisect_dump_dir"):
        load(tmp_path / "absent")


def test_non_finite_strings_become_numbers_but_token_texts_do_not(tmp_path):
    write_run(tmp_path, [full(tokens=["nan"], positions=[0], grad_norm="nan", remainder_norm="-inf", future=1)])
    record = load(tmp_path).spikes[0].record
    assert math.isnan(record.grad_norm)
    assert record.remainder_norm == -math.inf
    assert record.culprits[0].token_text == "nan"


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe\x00",
        b"[]",
        b"[" * 100_000,
        b'{"format_version": 1}',
        json.dumps(full()).encode()[:-40],
        json.dumps(minimal(culprits=[{"rank": "first"}])).encode(),
        json.dumps(minimal(grad_norm="large")).encode(),
    ],
    ids=["empty", "binary", "array", "deep", "no fields", "cut short", "bad culprit", "bad number"],
)
def test_a_damaged_record_is_named_and_skipped(tmp_path, content):
    write_run(tmp_path, [minimal()])
    (tmp_path / "spike_bad.json").write_bytes(content)
    run = load(tmp_path)
    assert len(run.spikes) == 1
    assert [entry.split(" (")[0] for entry in run.skipped] == ["spike_bad.json: damaged"]


@pytest.mark.parametrize("record", [minimal(format_version=2), {"format_version": 2, "culprits": "reshaped"}])
def test_a_newer_format_is_named_as_such(tmp_path, record):
    run = load(write_run(tmp_path, [record]))
    assert not run.spikes
    assert run.skipped[0].startswith("spike_0.json: from a newer format (version 2")


def test_only_the_last_health_line_may_be_half_written(tmp_path):
    lines = [json.dumps(health_line(step)) for step in range(4)]
    (tmp_path / "health.jsonl").write_text("\n".join([lines[0], lines[1][:30], lines[2], lines[3][:50]]))
    run = load(tmp_path)
    assert [line.global_step for line in run.health] == [0, 2]
    assert [entry.split(" (")[0] for entry in run.skipped] == ["health.jsonl, line 2: damaged"]


def test_a_resumed_run_keeps_both_records_and_warns_once(tmp_path):
    line = health_line(3, spikes=[0, 1], warning="Drifting.")
    run = load(write_run(tmp_path, [full(3, time="2026-01-03"), full(3, time="2026-01-02")], [line, line]))
    assert [spike.file.name for spike in run.spikes] == ["spike_1.json", "spike_0.json"]
    assert len(run.warnings) == 1
    assert run.unrecorded == {(3, 0, 1)}


@pytest.mark.parametrize("with_times", [True, False])
def test_what_a_rollback_abandoned_is_marked_and_not_counted(tmp_path, with_times):
    records, health = ([each | ({} if with_times else {"time": None}) for each in part] for part in rolled_back())
    run = load(write_run(tmp_path, records, health))
    marks = [(spike.record.global_step, spike.abandoned) for spike in run.spikes]
    assert marks == [(2, False), (4, True), (4, False), (5, True), (6, True), (7, True)]
    assert [line.global_step for line in run.health] == [1, 2, 3, 4, 5]
    assert (run.warnings, run.nonfinite, run.unrecorded) == ([], set(), set())


def test_a_record_of_the_step_in_progress_stands(tmp_path):
    records, health = rolled_back()
    run = load(write_run(tmp_path, [*records, at(220, full(6, mini_batch=1))], health))
    assert [spike.record.update for spike in run.alarms] == [(2, 0, 0), (4, 0, 0), (6, 0, 1)]


def test_a_step_that_was_killed_and_then_taken_quietly_leaves_no_alarm(tmp_path):
    run = load(write_run(tmp_path, [at(10, full(2))], [at(5, health_line(1)), at(90, health_line(2))]))
    assert [spike.abandoned for spike in run.spikes] == [True]


def test_damage_at_the_end_of_a_long_log_has_its_true_line_number(tmp_path):
    lines = ["{" if step in (997, 999) else json.dumps(health_line(step)) for step in range(1, 1_001)]
    (tmp_path / "health.jsonl").write_text("\n".join(lines) + "\n")
    (tmp_path / "spike_bad.json").write_text("{")
    said = [entry.split(": damaged")[0] for entry in load(tmp_path).skipped]
    assert said == ["health.jsonl, line 997 and 1 more", "spike_bad.json"]


def test_a_line_too_long_to_hold_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr("gradloc._runlog.health._LONGEST_LINE", 1_000)
    run = load(write_run(tmp_path, health=[health_line(1), health_line(2, warning="x" * 5_000), health_line(3)]))
    assert [line.global_step for line in run.health] == [1, 3] and "line 2: damaged (longer" in run.skipped[0]


def test_the_lines_of_a_log_are_not_kept_in_memory(tmp_path):
    metrics = {f"gradloc/{index}": 0.5 for index in range(100)}
    write_run(tmp_path, health=[health_line(step) | {"metrics": metrics} for step in range(1_000)])
    list(load(tmp_path).log.rows)  # for what is imported on first use
    tracemalloc.start()
    try:
        assert sum(len(row.line.metrics) for row in load(tmp_path).log.rows) == 100_000
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "health.jsonl").stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("command", [["explain"], ["show"], ["report"], ["export", "--table", "metrics"]], ids=str)
def test_near_its_memory_limit_a_command_refuses_and_names_it(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(write_run(tmp_path, health=[health_line(step) for step in range(300)]))
    monkeypatch.setattr("gradloc._runlog.memory.limit", lambda: 8 << 20)
    assert main([*command, "."]) == 2
    assert "8 MiB of memory" in capsys.readouterr().err


def test_a_log_that_is_rewritten_while_it_is_read_says_so(tmp_path):
    run = load(write_run(tmp_path, health=[health_line(1), health_line(2)]))
    (tmp_path / "health.jsonl").write_text("")
    with pytest.raises(Unusable, match="rewritten while it was being read"):
        list(run.log.rows)


def test_a_renamed_copy_of_the_health_log_opens(tmp_path):
    copy = (write_run(tmp_path, health=[health_line(1)]) / "health.jsonl").rename(tmp_path / "yesterday.jsonl")
    assert len(load(copy).health) == 1


def updates_of(steps, spiking, *, counting_on, start=0, total=0):
    """Records and lines of a loop that closes each of `steps` after every update. `spiking` holds places in `steps`.

    Unless it is `counting_on`, each update is mini-batch 0, as earlier releases wrote it.
    """
    records, health = [], []
    for place, step in enumerate(steps):
        spike, second = place in spiking, start + place // 3  # several updates may fall within a second
        total += spike
        own = {"mini_batch": steps[:place].count(step) * counting_on, "grad_norm": 400.0 + second if spike else 2.0}
        metrics = {"gradloc/spikes": spike + 0.0, "gradloc/spikes_total": total, "gradloc/health/reward": place}
        line = health_line(step, warning=f"Update {place}.") | {"metrics": metrics}
        health.append(at(second, line | {"steps": [own | {"epoch": 0, "spike": spike}]}))
        records += [at(second, full(step, **own))] * spike
    return records, health


@pytest.mark.parametrize("counting_on", [True, False], ids=["today", "earlier releases"])
def test_several_updates_under_one_number_are_one_step(tmp_path, counting_on):
    steps = [1] * 4 + [2] * 4 + [3] * 4 + [4] * 2
    run = load(write_run(tmp_path, *updates_of(steps, {4, 5, 7, 10}, counting_on=counting_on)))
    assert (run.rollbacks, run.unrecorded, len(run.warnings[0].steps)) == ([], set(), 14)
    assert [spike.record.update for spike in run.alarms] == [(2, 0, 0), (2, 0, 1), (2, 0, 3), (3, 0, 2)]
    assert [len(line.steps) for line in run.health] == [4, 4, 4, 2]
    assert run.health[1].metrics == {"gradloc/spikes": 3, "gradloc/spikes_total": 3, "gradloc/health/reward": 5.5}


@pytest.mark.parametrize("counting_on", [True, False], ids=["today", "earlier releases"])
@pytest.mark.parametrize("resumed_at", [2, 3])
def test_such_a_run_can_still_be_rolled_back(tmp_path, counting_on, resumed_at):
    first = updates_of([1, 1, 2, 2, 3, 3], {1, 4}, counting_on=counting_on)
    steps = [2, 2, 3, 3][2 * (resumed_at - 2) :]
    again = updates_of(steps, {len(steps) - 1}, counting_on=counting_on, start=100, total=1)
    run = load(write_run(tmp_path, first[0] + again[0], first[1] + again[1]))
    assert [[line.global_step for line in each.abandoned] for each in run.rollbacks] == [list(range(resumed_at, 4))]
    marks = [(spike.record.update, spike.abandoned) for spike in run.spikes]
    assert (marks, run.unrecorded) == ([((1, 0, 1), False), ((3, 0, 0), True), ((3, 0, 1), False)], set())


@pytest.mark.parametrize("steps", [[1, 1], [1, 1, 2], [1, 2, 2, 3, 3], [1, 2, 3, 3, 3, 3]], ids=str)
def test_a_step_that_was_taken_again_after_each_crash_is_a_rollback(tmp_path, steps):
    run = load(write_run(tmp_path, *updates_of(steps, (), counting_on=False)))
    assert len(run.rollbacks) == len(steps) - len(set(steps))


def test_a_loop_that_closes_a_step_after_each_update_and_then_resumes(tmp_path):
    from support.toy import Toy

    toy = Toy(tmp_path, grad_norm_threshold=200, on_spike="report")

    def update(step, weight=1):
        toy.global_step = step - 1
        toy.step(weight=weight)

    update(1)
    toy.watcher.save(tmp_path / "checkpoint")
    for weight in (1e5, 1, 1e5, 1e5):
        update(2, weight)
    run = load(tmp_path)
    assert [spike.file.name for spike in run.alarms] == [f"spike_step000002_epoch0_mini{n}.json" for n in (0, 2, 3)]
    assert (run.rollbacks, [len(line.steps) for line in run.health]) == ([], [1, 4])

    toy.watcher.load(tmp_path / "checkpoint")
    for _ in range(4):
        update(2)
    run = load(tmp_path)
    assert (len(run.rollbacks), [len(line.steps) for line in run.health], run.alarms) == (1, [1, 4], [])
