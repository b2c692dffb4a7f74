"""These tests run in both environments, each time on the hosts that are installed there."""

import itertools
import os
from importlib import import_module
from importlib.util import find_spec

import pytest
from support.hosts.scene import TAU, Job

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
NEWER = find_spec("trl") is not None
# The module of support.hosts, the number of ranks, and the host's options.
HOSTS = {
    "trl-one-process": ("on_trl", 1, {}),
    "trl-ddp": ("on_trl", 2, {}),
    "trl-fsdp2": ("on_trl", 2, {"fsdp2": True}),
    "verl-0.9.1-fsdp1": ("on_plugin", 2, {"strategy": "fsdp"}),
    "verl-0.9.1-fsdp2": ("on_plugin", 2, {"strategy": "fsdp2"}),
    "verl-0.7.0-fsdp1": ("on_patch", 2, {"strategy": "fsdp"}),
    "verl-0.7.0-fsdp2": ("on_patch", 2, {"strategy": "fsdp2"}),
}
INSTALLED = [name for name, (module, _, _) in HOSTS.items() if (module != "on_patch") == NEWER]

if NEWER:

    @pytest.fixture(scope="session")
    def ranks():
        from support.ranks import RankPool

        with RankPool(preload=["support.hosts.on_plugin", "support.hosts.on_trl"], mix_devices=True) as pool:
            yield pool.run
else:
    collect_ignore_glob = ["test_trl*.py", "test_plugin*.py"]


@pytest.fixture(params=[name for name in INSTALLED if name in ("trl-ddp", "verl-0.9.1-fsdp2", "verl-0.7.0-fsdp1")])
def host(request):
    """Each host once, for what does not depend on how the model is spread over ranks."""
    return request.param


@pytest.fixture(params=INSTALLED)
def every_setup(request):
    return request.param


@pytest.fixture
def train(ranks, tmp_path):
    """Trains on a host, by default with GradLoc on at `TAU`, and returns each rank's result."""
    numbers = itertools.count()

    def run(host, scene, settings=(), *, steps=1, folder=None, **options):
        module, size, defaults = HOSTS[host]
        settings = None if settings is None else {"grad_norm_threshold": TAU, **dict(settings)}
        job = Job(folder or tmp_path / str(next(numbers)), settings, steps, defaults | options)
        return ranks(size, lambda: import_module(f"support.hosts.{module}").train(scene, job))

    return run
