"""For tests on the simulated accelerator: ranks of their own, and a comparison with the CPU's answers."""

from functools import partial

import pytest

from support.ranks import RankPool

# Clocks, identities, and sentences that hold rounded numbers.
_IGNORED = ("time", "seconds", "run", "attempt", "explanation")


def second_device_ranks(preload):
    """The body of a fixture like `ranks`. Other tests' ranks must not get that device."""
    with pytest.MonkeyPatch.context() as patch, RankPool(preload) as pool:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield pool.run


def assert_same_answers(found, expected, tolerance=1e-3):
    """The device's gradient norms are summed in another order, and a sweep's differences magnify that."""
    found, expected = dict(_leaves(found)), dict(_leaves(expected))
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    roughly = partial(pytest.approx, rel=tolerance, abs=1e-3, nan_ok=True)
    wanted = {path: roughly(each) if isinstance(each, float) else each for path, each in expected.items()}
    differing = {path: (found[path], each) for path, each in wanted.items() if found[path] != each}
    assert not differing, differing


def _leaves(value, path=""):
    if isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if not str(key).endswith(_IGNORED):
                yield from _leaves(each, f"{path}/{key}")
    else:
        yield path, value
