import json
import shutil

import pyarrow
import pytest
from huggingface_hub import constants, utils
from launch.launching import NO_GPU_STACK, ROW, dry_run, launch
from pyarrow import parquet

from gradloc._tools.launch import model
from gradloc._tools.launch.preflight import compose


@pytest.fixture(autouse=True)
def hub_cache(tmp_path_factory):
    """An empty cache, and no way to the hub."""
    cache = tmp_path_factory.mktemp("hub")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        utils.reset_sessions()  # A session reads the offline switch when it is made.
        model._folder.cache_clear()
        yield cache
    utils.reset_sessions()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A working folder with sound data where the launcher looks for it, and unsound files beside that."""
    folder = tmp_path_factory.mktemp("launch")
    (folder / "data").mkdir()
    tables = {
        "data/train": [ROW] * 64,
        "data/val": [ROW],
        "unprepared": [{"question": "1 + 1?", "answer": "2"}],
        "no_truth": [ROW | {"reward_model": {"style": "rule"}}],
        "stock": [ROW | {"data_source": name} for name in ("openai/gsm8k", "aime2025", "taco", "searchR1_nq")],
        "mine": [ROW, ROW | {"data_source": "my_sums"}],
    }
    for name, rows in tables.items():
        parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{name}.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([ROW]).slice(0, 0), folder / "empty.parquet")
    (folder / "broken.parquet").write_text("not parquet")
    (folder / "rows.jsonl").write_text(json.dumps(ROW))
    (folder / "rows.json").write_text(f"{json.dumps(ROW)}\n" * 64)
    (folder / "mine.json").write_text(json.dumps(tables["mine"]))
    return folder


@pytest.fixture
def check(folder):
    """Run `gradloc launch --check`, and return its problems and its notes."""

    def run(*arguments):
        result = launch("--check", *NO_GPU_STACK, *arguments, cwd=folder)
        lines = result.stderr.splitlines()
        problems = [line for line in lines if line.startswith("error: ")]
        assert (result.returncode, result.stdout) == ((1, "") if problems else (0, "The checks found no problem.\n"))
        return problems, "\n".join(line for line in lines if line.startswith("note: "))

    return run


@pytest.fixture
def config_of(patched_verl):
    return lambda *arguments, **options: compose(patched_verl / "verl", dry_run(*arguments, **options))


@pytest.fixture
def own_verl(patched_verl, tmp_path):
    """A patched tree that a test may edit."""
    shutil.copytree(patched_verl / "verl", tmp_path / "own" / "verl", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "own"
