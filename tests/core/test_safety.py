"""Whatever goes wrong in GradLoc, training goes on unchanged and all ranks stay in step."""

import contextlib
import errno
import gc
import itertools
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import faults
from support.actor import Run, Setup
from support.case import Case
from support.trial import planted

from gradloc._backends import memory
from gradloc._backends.torch_backend import TorchPass


def failing(target, on_rank, *, call=1, error=None):
    """Make a function raise from its nth call on, on one rank alone."""

    @contextlib.contextmanager
    def sabotage(run):
        patcher, calls = mock.patch(target), itertools.count(1)
        original = patcher.get_original()[0]

        def replacement(*args, **kwargs):
            if dist.get_rank() == on_rank and next(calls) >= call:
                raise error or RuntimeError("planted failure")
            return original(*args, **kwargs)

        with mock.patch(target, replacement):
            yield

    return sabotage


def train_through(sabotage, fault=faults.several_culprits, setup=None, **settings):
    case, _, tau = planted(setup or Setup(rows=4), fault)
    run = Run(case, grad_norm_threshold=tau, **settings)
    with sabotage(run):
        for _ in range(2):
            run.update()
    ours, stock = run.state(), Run(case, stock=True)
    for _ in range(2):
        stock.update()
    warnings = [message for message in run.messages if "Training goes on" in message]
    return {"identical": ours == stock.state(), "warnings": warnings, "records": run.records()}


def survived(results):
    assert all(result["identical"] for result in results)
    [warning] = [warning for result in results for warning in result["warnings"]]
    return warning, results[0]["records"]


@pytest.mark.parametrize(
    ("target", "rank", "call"),
    [
        ("gradloc._watcher.investigation.SpareMemory", 1, 1),
        ("gradloc._probe.census._rows", 0, 1),
        ("gradloc._backends.torch_backend.ParkedGrads", 1, 1),
        ("gradloc._watcher.investigation.find", 1, 1),
        ("gradloc._probe.tokens.TokenTable.mask", 1, 4),
        ("gradloc._backends.shards.ShardLayout.compare", 0, 3),
        ("gradloc._search.run._conclude", 1, 1),
        ("gradloc._probe.rows.RowView.text", 1, 1),
        ("gradloc._probe.evidence._medians", 1, 1),
    ],
)
def test_an_error_in_the_search_on_one_rank(ranks, target, rank, call):
    setup = Setup(rows=4, strategy="fsdp" if rank else "fsdp2")
    warning, records = survived(
        ranks(2, lambda: train_through(failing(target, rank, call=call), setup=setup), timeout=60)
    )
    assert f"rank {rank}: RuntimeError: planted failure" in warning
    assert [(each["verdict"], each["reason"]) for each in records] == [("unattributed", "error")] * 2


def test_an_error_in_one_ranks_probe_before_the_model_runs(ranks):
    sabotage = failing("gradloc._backends.torch_backend.TorchPass.forward_again", 1, call=2)
    warning, _ = survived(ranks(2, train_through, sabotage, timeout=60))
    assert "rank 1: RuntimeError: planted failure" in warning


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(
    "setup",
    [Setup(rows=4), Setup(rows=4, strategy="fsdp", use_orig_params=True, dtype="bfloat16", checkpointing="reentrant")],
    ids=["fsdp2", "fsdp"],
)
def test_running_out_of_memory_inside_the_sharded_model_on_one_rank(ranks, setup, where):
    @contextlib.contextmanager
    def sabotage(run):
        def fail(*_):
            if dist.get_rank() == 1 and torch._C._len_torch_dispatch_stack():  # only extra passes run under a mode
                raise torch.OutOfMemoryError("planted failure")

        def after(_, __, output):
            if where == "forward":
                fail()
            elif output.requires_grad:
                output.register_hook(fail)

        with run.model.model.layers[0].mlp.register_forward_hook(after):
            yield

    warning, records = survived(ranks(2, lambda: train_through(sabotage, faults.token_mismatch, setup), timeout=60))
    assert "rank 1: OutOfMemoryError: planted failure" in warning
    assert [each["reason"] for each in records] == ["error"] * 2
    assert "no memory" in records[0]["explanation"]


def test_a_pass_that_cannot_be_unwound_ends_the_run_on_every_rank_and_leaves_a_record(ranks, tmp_path):
    def train():
        case, _, tau = planted(
            Setup(rows=2, offload="activations", model={"num_hidden_layers": 3}), faults.token_mismatch
        )
        run = Run(case, grad_norm_threshold=tau, bisect_dump_dir=str(tmp_path))

        def fail_in_probes(*_):
            if run.passes > 1 and dist.get_rank() == 1:
                raise torch.OutOfMemoryError("planted failure")

        run.model.model.layers[0].mlp.register_forward_hook(fail_in_probes)
        with pytest.raises(RuntimeError, match="Resume from a checkpoint"):
            run.update()
        return run.optimizer.state == {}

    assert ranks(2, train, timeout=60) == [True, True]
    [record] = [json.loads(path.read_text()) for path in tmp_path.glob("spike_*.json")]
    assert (record["reason"], record["complete"]) == ("interrupted", False)


def test_parking_goes_by_the_memory_that_is_free_now_and_by_the_limit_of_the_job():
    """The device's figures are made up: a card of 140 GB whose allocator once peaked near that."""
    books = {
        "mem_get_info": (100e9, 140e9),
        "memory_reserved": 30e9,
        "memory_allocated": 20e9,
        "max_memory_allocated": 139e9,
    }
    device = mock.Mock(**{f"{name}.return_value": value for name, value in books.items()})
    with mock.patch("torch.get_device_module", return_value=device):
        assert 80e9 < memory.device_room(torch.device("cuda"), needed=20e9) < 90e9
    with mock.patch("proclimits.get_memory_budget", return_value=mock.Mock(available=12345)):
        assert memory.host_room() == 12345


def test_an_error_in_the_diagnosis_keeps_the_culprits(ranks):
    _, records = survived(ranks(2, lambda: train_through(failing("gradloc._watcher.records.cause_of", 0)), timeout=60))
    assert [each["cause"] for each in records[0]["culprits"]] == ["unknown"] * 4


@pytest.mark.parametrize(
    "target", ["gradloc._backends.shards.ShardLayout.squares", "gradloc._measure.health.HealthSums.add"]
)
def test_an_error_on_the_quiet_path_on_one_rank(ranks, target):
    warning, _ = survived(ranks(2, lambda: train_through(failing(target, 1)), timeout=60))
    assert "planted failure" in warning


def test_a_failing_tokenizer(ranks):
    def break_tokenizer(run):
        run.actor.gradloc.set_tokenizer(object())
        return contextlib.nullcontext()

    warning, records = survived(ranks(2, train_through, break_tokenizer, timeout=60))
    assert "tokenizer" in warning
    assert all(each["token_text"] == f"<{each['token_id']}>" for each in records[0]["culprits"])


def test_an_unwritable_folder(ranks, tmp_path):
    (tmp_path / "file").touch()
    folder = str(tmp_path / "file" / "dump")
    warning, _ = survived(ranks(2, lambda: train_through(contextlib.nullcontext, bisect_dump_dir=folder), timeout=60))
    assert folder in warning


def test_a_full_disk_leaves_no_half_record(ranks, tmp_path):
    full = failing("os.fsync", 0, error=OSError(errno.ENOSPC, "No space left on device"))
    warning, _ = survived(ranks(2, lambda: train_through(full, bisect_dump_dir=str(tmp_path)), timeout=60))
    assert "No space" in warning
    assert [path.name for path in tmp_path.iterdir()] == ["health.jsonl"]


def short_of_memory(host_room):
    @contextlib.contextmanager
    def squeeze(run):
        with contextlib.ExitStack() as stack:
            if dist.get_rank() == 1:
                stack.enter_context(mock.patch("gradloc._backends.memory.device_room", return_value=0))
                stack.enter_context(mock.patch("gradloc._backends.memory.host_room", return_value=host_room))
            yield

    return squeeze


@pytest.mark.parametrize("setup", [Setup(), Setup(strategy="fsdp", use_orig_params=True)], ids=["fsdp2", "fsdp"])
def test_a_rank_short_of_device_memory_parks_its_gradient_on_the_host(ranks, setup):
    results = ranks(2, lambda: train_through(short_of_memory(1e12), faults.hidden_behind_large, setup), timeout=60)
    assert all(result["identical"] and not result["warnings"] for result in results)
    assert len(results[0]["records"][0]["culprits"]) == 2


def test_with_no_memory_at_all_nobody_probes(ranks):
    _, records = survived(ranks(2, lambda: train_through(short_of_memory(0)), timeout=60))
    assert (records[0]["verdict"], records[0]["reason"], records[0]["probes"]) == ("unattributed", "no_memory", 0)


def collapse(steps, **settings):
    case, _, tau = planted(Setup(rows=2), faults.token_mismatch)
    run = Run(case, grad_norm_threshold=tau, always_search=3, **settings)
    metrics = [run.update() for _ in range(steps)]
    return metrics, run.records(), sum(path.stat().st_size for path in run.folder.glob("spike_*"))


def test_a_collapsing_run_backs_off_and_still_counts(ranks):
    metrics, records, _ = ranks(2, lambda: collapse(6, max_time_share=1e-6))[0]
    assert [each["reason"] for each in records] == [None] * 3 + ["backed_off"] * 3
    assert [each["gradloc/probes"] for each in metrics] == [1, 1, 1, 0, 0, 0]
    assert (metrics[-1]["gradloc/spikes_total"], metrics[-1]["gradloc/backed_off"]) == (6, 1)


def test_a_collapsing_run_keeps_to_its_disk_limit(ranks):
    metrics, records, size = ranks(2, lambda: collapse(10, max_time_share=1, max_disk_mb=0.02))[0]
    assert 3 <= len(records) < 10 and size <= 20_000
    assert (metrics[-1]["gradloc/spikes_total"], metrics[-1]["gradloc/probes"]) == (10, 0)


def test_nothing_outlives_its_step(ranks):
    def train():
        quiet = Case(Setup(rows=1, micro=1, width=8, prompt=4, model={"num_hidden_layers": 1}))
        spiking = Case(quiet.setup)
        faults.token_mismatch(spiking)
        run, sizes = Run(quiet, grad_norm_threshold="auto", max_time_share=1), []
        for step in range(1, 501):
            run.update(spiking if step % 25 == 20 else quiet)
            if step in (100, 500):
                gc.collect()
                alive = [type(each) for each in gc.get_objects()]
                hooks = sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in run.model.modules())
                state = run.actor.gradloc._monitor.state.state_dict()
                sizes.append((alive.count(TorchPass), alive.count(torch.Tensor), hooks, len(json.dumps(state))))
        return sizes, len(run.records())

    (early, late), spikes = ranks(1, train)[0]
    assert spikes == 20
    assert late[:3] == (0, *early[1:3]) and late[3] < 1.5 * early[3]


def test_state_resumes_from_a_folder_that_only_one_node_has(ranks, tmp_path):
    def resume():
        case, folder = Case(Setup(rows=2)), Path(tmp_path, f"node{dist.get_rank()}")
        settings = {"grad_norm_threshold": "auto", "auto_warmup_steps": 3, "layer_clip": True}
        first, second = Run(case, **settings), Run(case, **settings)
        first.optimizer.param_groups[0]["lr"] = 0.0  # a step's threshold depends on its probabilities too
        for _ in range(3):
            first.update()
        first.actor.gradloc.save(folder)
        second.actor.gradloc.load(folder)
        states = [run.actor.gradloc._monitor.state.layer_clip.state_dict() for run in (first, second)]
        assert states[0] == states[1]
        return first.update()["gradloc/threshold"], second.update()["gradloc/threshold"]

    assert len({threshold for pair in ranks(2, resume) for threshold in pair}) == 1
    assert not (tmp_path / "node1").exists()


def test_a_damaged_state_gives_a_warning_and_a_fresh_start(ranks, tmp_path):
    (tmp_path / "gradloc_state.json").write_text('{"format_version": 1, "trig')

    def resume():
        run = Run(Case(Setup(rows=2)), spike_detection=True)
        with mock.patch("gradloc._log.logger") as logger:
            run.actor.gradloc.load(tmp_path)
        return logger.warning.call_count, run.update()["gradloc/spikes"]

    assert ranks(2, resume) == [(1, 0), (0, 0)]
