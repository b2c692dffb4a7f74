"""The patch's math_verify reward, with real worker processes."""

import contextlib
import importlib.util
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

ENDLESS = r"\boxed{9^{9^{9^{9}}}}"
CASES = [
    (r"So it is \boxed{0.5}.", r"\frac{1}{2}", 1.0),
    ("The answer is 1,000", "1000", 1.0),
    (r"$\boxed{(x+1)^2}$", "x^2+2x+1", 1.0),
    ("12", 12, 1.0),
    (r"\boxed{13}", "12", 0.0),
    ("", "12", 0.0),
    ("\0\n\ud800 {{{ \\boxed{", "12", 0.0),
]


@pytest.fixture(scope="module")
def source(patched_verl):
    return patched_verl / "verl/utils/reward_score/math_verify.py"


def workers(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            found += [child] if "_serve" in " ".join(child.cmdline()) else []
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def reward(source):
    """The module, with a pool of its own, and a function that lists that pool's workers."""
    others = set(workers())
    spec = importlib.util.spec_from_file_location("reward", source)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module.compute_score, lambda: set(workers()) - others
    for worker in set(workers()) - others:
        worker.kill()


def test_the_data_source_is_right_off_the_main_thread(patched_verl):
    from verl.utils.reward_score import default_compute_score

    with ThreadPoolExecutor(1) as pool:
        scores = list(pool.map(lambda case: default_compute_score("math_verify", *case[:2]), CASES))
    assert scores == [expected for _, _, expected in CASES]


def test_many_threads_share_a_few_light_workers(reward):
    score, pool_workers = reward
    with ThreadPoolExecutor(16) as pool:
        scores = list(pool.map(lambda n: score(f"\\boxed{{{n}}}", str(n - n % 2)), range(100)))
    assert scores == [1.0, 0.0] * 50
    started = pool_workers()
    assert 1 <= len(started) <= 4
    assert [score(*case[:2]) for case in CASES] == [expected for _, _, expected in CASES]
    assert pool_workers() == started
    if sys.platform == "linux":
        assert not any("libtorch" in area.path for area in started.pop().memory_maps())


def test_an_endless_answer_is_cut_off_and_its_worker_reclaimed(reward, tmp_path, monkeypatch, caplog):
    score, pool_workers = reward
    assert score("1", "1") == 1.0
    (worker,) = pool_workers()
    assert score(ENDLESS, "1", timeout_score=-1, timeout=0.3) == -1
    assert not psutil.pid_exists(worker.pid)
    assert "within 0.3 s" in caplog.text
    # The next worker takes longer to start than the answer may take.
    (tmp_path / "sitecustomize.py").write_text("import time; print('noise'); time.sleep(0.6)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert score("1", "1", timeout=0.5) == 1.0


def test_a_worker_that_died_while_idle_costs_no_answer(reward):
    score, pool_workers = reward
    score("1", "1")
    (worker,) = pool_workers()
    worker.kill()
    wait_until(lambda: gone(worker))
    assert score("1", "1") == 1.0


def test_a_forked_child_gets_its_own_worker(reward):
    score, pool_workers = reward
    score("1", "1")
    before = pool_workers()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(score(ENDLESS, "1", 7, timeout=0.1)))
    child.start()
    child.join(60)
    assert child.exitcode == 7
    assert pool_workers() == before


def test_a_missing_package_is_an_error(reward, tmp_path, monkeypatch):
    score, _ = reward
    (tmp_path / "math_verify.py").write_text("raise ModuleNotFoundError('math_verify')")
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(5):  # More often than the pool has places.
        with pytest.raises(ImportError, match="pip install math-verify"):
            score("1", "1")


@pytest.mark.parametrize("busy", [False, True])
def test_workers_do_not_outlive_a_killed_parent(source, tmp_path, busy):
    # No `__main__` guard: a worker that imported this script would start workers of its own.
    (tmp_path / "caller.py").write_text(
        f"import runpy; score = runpy.run_path({str(source)!r})['compute_score']\n"
        f"print(score('1', '1'), flush=True); score({ENDLESS!r}, '1', timeout=1) if {busy} else None; input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "caller.py"], **pipes) as parent:
        assert parent.stdout.readline() == b"1.0\n"
        (worker,) = workers(parent.pid)
        time.sleep(0.1)
        parent.kill()
    wait_until(lambda: gone(worker))
