"""These tests run in both environments, each time on the verl that is installed there.

They need a pytest run of their own, `make test-megatron`, since the stand-ins for a GPU would reach other tests' ranks.
To keep them short, a test that hardly depends on the host is marked `on` one verl. `EVERY_TEST=1` runs it on both.
"""

import itertools
import os
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest
from support.hosts.scene import TAU, Job

# verl imports Megatron wherever it can, which takes seconds. So the Makefile installs it off the environment's path.
MEGATRON = str(Path(sys.prefix, "megatron"))
sys.path.append(MEGATRON)
os.environ["PYTHONPATH"] += os.pathsep + MEGATRON
RANKS = 4


def pytest_configure(config):
    config.addinivalue_line("markers", "on(verl): the version of verl on which the test runs by default")


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("on")) and mark.args[0] != version("verl") and not os.environ.get("EVERY_TEST"):
        pytest.skip(f"it runs on verl {mark.args[0]}")


@pytest.fixture(scope="session")
def ranks():
    from support.ranks import RankPool

    with pytest.MonkeyPatch.context() as patch, RankPool(preload=["support.on_megatron.training"]) as pool:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield pool.run


@pytest.fixture
def train(ranks, tmp_path):
    """Trains on four ranks, one step on each scene, by default with GradLoc on at `TAU`, and returns the results."""
    numbers = itertools.count()

    def run(scenes, settings=(), *, folder=None, **options):
        settings = None if settings is None else {"grad_norm_threshold": TAU, **dict(settings)}
        job = Job(folder or tmp_path / str(next(numbers)), settings, options=options)
        return ranks(RANKS, lambda: import_module("support.on_megatron.training").train(scenes, job))

    return run
