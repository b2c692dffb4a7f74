"""What is stored is strict, whole and never overwritten, and the samples of each format version still open."""

import errno
import fcntl
import json
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gradloc._cli import main
from gradloc._log import Log
from gradloc._record import HealthLine, Layers, Record
from gradloc._storage import DiskLimit, DumpFolder
from gradloc._tools.demo.tiny_model import tiny_tokenizer
from gradloc._watcher.decoding import Decoder

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
STEP = {"format_version": 1, "global_step": 7, "epoch": 0, "mini_batch": 1, "grad_norm": 1.0}
RECORD = STEP | {"verdict": "diffuse", "culprits": [], "sequences": [], "inputs": []}


def test_a_resumed_run_overwrites_no_record(tmp_path):
    layers = Layers(spike=[math.nan, math.inf, -math.inf])
    paths = [DumpFolder(tmp_path, 1).write(Record(**RECORD, probes=run, layers=layers)) for run in range(3)]
    records = [json.loads(path.read_text(), parse_constant=pytest.fail) for path in paths]
    assert [record["probes"] for record in records] == [0, 1, 2]
    assert records[0]["layers"]["spike"] == ["nan", "inf", "-inf"]
    assert sorted(tmp_path.iterdir()) == sorted(paths)


def test_a_kill_during_a_write_leaves_no_record(tmp_path):
    script = (
        "import os, signal, sys\n"
        "from gradloc._record import Record\nfrom gradloc._storage import DumpFolder\n"
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)\n"
        f"DumpFolder(sys.argv[1], 1).write(Record(**{RECORD}))"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], timeout=60).returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("spike_*"))


def test_a_cut_line_in_the_health_log_does_not_spoil_the_next(tmp_path):
    (tmp_path / "health.jsonl").write_text('{"format_version":1,"glo')
    DumpFolder(tmp_path, 1).append_health(HealthLine(format_version=1, global_step=2))
    assert json.loads((tmp_path / "health.jsonl").read_text().splitlines()[1])["global_step"] == 2


def record(step, **changes):
    return Record(**RECORD | {"global_step": step} | changes)


def test_lines_of_writers_at_once_stay_whole(tmp_path):
    def write(run):
        folder, metrics = DumpFolder(tmp_path, 1), {f"{run}{index}": 0.5 for index in range(2_000)}
        for step in range(20):
            folder.append_health(HealthLine(format_version=1, run=run, global_step=step, metrics=metrics))

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, "abc"))
    lines = [json.loads(line) for line in (tmp_path / "health.jsonl").read_text().splitlines() if line]
    assert all([line["global_step"] for line in lines if line["run"] == run] == list(range(20)) for run in "abc")


def test_a_stuck_writer_does_not_hold_up_another(tmp_path):
    with open(tmp_path / "health.jsonl", "ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        DumpFolder(tmp_path, 1).append_health(HealthLine(format_version=1, global_step=2))
    assert json.loads((tmp_path / "health.jsonl").read_text())["global_step"] == 2


def test_two_writers_share_one_limit(tmp_path):
    folders = [DumpFolder(tmp_path, 0.02), DumpFolder(tmp_path, 0.02)]
    with pytest.raises(DiskLimit):
        for step in range(100):
            folders[step % 2].write(record(step))
    assert 19_000 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 20_000


def test_each_deleted_file_is_named_at_once_and_in_the_health_log(tmp_path):
    said = []
    folder = DumpFolder(tmp_path, 0.02, said.append)
    for step in range(3):
        folder.write_rows(folder.write(record(step)), bytes(5_000))
    saved = {file.name for file in tmp_path.glob("*.safetensors")}
    for step in range(3, 20):
        folder.write(record(step))
    deleted = saved - {file.name for file in tmp_path.glob("*.safetensors")}
    assert len(deleted) == 2 and {name for name in saved if name in " ".join(said)} == deleted
    for step in (20, 21):
        folder.append_health(HealthLine(format_version=1, global_step=step))
    lines = map(json.loads, (tmp_path / "health.jsonl").read_text().splitlines())
    assert [[each["message"] for each in line["warnings"]] for line in lines] == [said, []]


@pytest.mark.parametrize("full", ["disk", "max_disk_mb"])
def test_a_search_whose_record_does_not_fit_is_not_said_to_have_died(tmp_path, monkeypatch, full):
    from support.toy import Toy

    def fill(descriptor):
        if any(tmp_path.glob("out/spike_*")):  # once the search has begun
            raise OSError(errno.ENOSPC, "No space left on device")

    toy = Toy(tmp_path / "out", grad_norm_threshold=200, on_spike="skip", max_disk_mb=1 if full == "disk" else 0.002)
    if full == "disk":
        monkeypatch.setattr(os, "fsync", fill)
    assert toy.step(weight=1e5).spike
    (stored,) = toy.records()
    assert (stored["reason"], stored["remedy"]["action"]) == ("no_disk", "skipped")
    assert ("No space left" if full == "disk" else full) in stored["explanation"]
    assert "memory" not in json.dumps(stored)


def test_a_record_that_cannot_even_be_shortened_is_deleted_and_named(tmp_path):
    said = []
    folder = DumpFolder(tmp_path, 0.001, said.append)
    begun = folder.write(record(1, reason="interrupted"))
    with pytest.raises(DiskLimit):
        folder.write(record(1, explanation="x" * 1_000), begun)
    assert not begun.exists() and begun.name in said[0]


def test_version_1_records_and_health_log_open(tmp_path, capsys):
    assert main(["show", str(VERSION_1)]) == 0
    shown = capsys.readouterr()
    assert all(verdict in shown.out for verdict in ("tokens", "sequence", "input", "diffuse", "unattributed"))
    assert not shown.err
    assert main(["report", str(VERSION_1), "--output", str(tmp_path / "page.html")]) == 0


def test_version_1_health_log_gets_a_conclusion(capsys):
    assert main(["explain", str(VERSION_1), "--json"]) == 0
    conclusion = json.loads(capsys.readouterr().out)
    assert conclusion.keys() >= {"state", "cause", "since_step", "last_good_step", "explanation", "advice"}
    assert "6 of 9 optimizer steps were spikes" in conclusion["explanation"]


def test_a_health_log_with_conclusions_opens(tmp_path, capsys):
    sample = str(VERSION_1.with_name("health-1"))
    assert main(["explain", sample, "--json"]) == 0
    conclusion = json.loads(capsys.readouterr().out)
    assert (conclusion["state"], conclusion["cause"]) == ("failed", "step_size")
    assert main(["report", sample, "--output", str(tmp_path / "page.html")]) == 0
    assert not capsys.readouterr().err


def test_characters_that_span_tokens_stay_whole():
    tokenizer, text = tiny_tokenizer(), "a 数学\n🙂b"
    ids, decoder = tokenizer.encode(text), Decoder(tokenizer, Log(0))
    assert decoder.pieces(ids) == ["a", " ", "", "", "数", "", "", "学", "\n", "", "", "", "🙂", "b"]
    assert decoder.around(ids[:2], ids[2], ids[3:]) == ("a ", "数", "学\n🙂b")
    assert decoder.pieces([ids[2], ids[0]]) == ["\ufffd", "a"]


def test_control_characters_stay_text_in_the_log(caplog):
    Log(0).say("\x1b[2J\n\u202e")
    assert caplog.messages == [r"GradLoc: \x1b[2J\n\u202e"]
