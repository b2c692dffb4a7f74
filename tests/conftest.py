"""Puts a patched copy of verl 0.7.0 first on the path. The installed one stays stock, for comparison."""

import importlib.metadata
import os
import runpy
import sys
from pathlib import Path

import pytest

from gradloc._tools.patching import PINNED_VERSION
from gradloc._tools.patching.copy import installed_verl, patched_copy

pytest.register_assert_rewrite("support")

TESTS = Path(__file__).parent
runpy.run_path(str(TESTS / "sitecustomize.py"))
# Environments would replace each other's copy, and CI runs that with vLLM beside the first.
PATCHED = TESTS.parent / "build" / ("patched-vllm" if any(importlib.metadata.distributions(name="vllm")) else "patched")
os.environ.setdefault("OMP_NUM_THREADS", "1")
_paths = [str(TESTS)]
# The other hosts' environment has a newer verl, which takes no patch.
if importlib.metadata.version("verl") == PINNED_VERSION:
    sys.path.insert(0, str(patched_copy(PATCHED)))
    _paths.append(str(PATCHED))
os.environ["PYTHONPATH"] = os.pathsep.join([*_paths, *filter(None, [os.environ.get("PYTHONPATH")])])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Ranks, the browser and the launcher's checks start other processes, which takes seconds."""
    for item in items:
        if {"ranks", "page", "check"} & set(item.fixturenames) or item.path.parent.name == "megatron":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def patched_verl():
    return PATCHED


@pytest.fixture(scope="session")
def stock_verl():
    return installed_verl().parent


@pytest.fixture(scope="session")
def ranks():
    """`ranks(count, function, *args)` runs the function on real ranks, and returns each one's result."""
    from support.ranks import RankPool

    with RankPool(preload=["support.actor"] if str(PATCHED) in sys.path else [], mix_devices=True) as pool:
        yield pool.run
