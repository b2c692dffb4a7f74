"""An error of GradLoc's while it records costs that step its measurement, and nothing else. All are planted."""

from importlib import import_module
from importlib.util import find_spec

import pytest
from support.hosts.scene import TAU, Job, Scene
from support.sabotage import ON_TORCH, assert_survived, failing_in_turn

# By the module of support.hosts, what that host does for GradLoc around a forward pass.
OF_HOST = {
    "on_patch": ["verl_actor.sample_in", "verl_actor.agg_loss"],
    "on_plugin": [
        "_verl_batch.no_padding_2_padding",
        "_verl_batch.agg_loss",
        "_verl_batch.Layout.responses",
        "_verl_batch.Layout.with_responses",
    ],
    "on_trl": ["_trl_batch.describe", "_trl_batch._correction"],
}
INSTALLED = ["on_plugin", "on_trl"] if find_spec("trl") else ["on_patch"]


@pytest.mark.parametrize("on_ranks", [(1,), (0, 1)], ids=["on one rank", "on all"])
@pytest.mark.parametrize("host", INSTALLED)
def test_training_goes_on_unchanged(ranks, tmp_path, host, on_ranks):
    own = [f"gradloc.hosts.{name}" for name in OF_HOST[host]]
    in_hooks = ON_TORCH if host == "on_patch" else ON_TORCH[-2:]  # the backend is the same for all three
    targets = [*own, *in_hooks] if len(on_ranks) == 1 else own[:1]
    scene = Scene(num_hidden_layers=1).plant_mismatch(6, 3)

    def train():
        module, steps = import_module(f"support.hosts.{host}"), len(targets) + 1
        with failing_in_turn(targets, on_ranks) as measured:
            result = module.train(scene, Job(tmp_path / "on", {"grad_norm_threshold": TAU}, steps))
        return measured, result, module.train(scene, Job(tmp_path / "off", None, steps))

    assert_survived(targets, on_ranks, *map(list, zip(*ranks(2, train), strict=True)))
