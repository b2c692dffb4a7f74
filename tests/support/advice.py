"""What the tests of each host's advice share."""

import ast
from pathlib import Path

import gradloc
from gradloc import Settings

OWN_SETTINGS = {
    **{"on_spike": "drop", "layer_clip": True, "bisect_budget_steps": 512},
    **{"max_time_share": 0.5, "grad_norm_threshold": "auto"},
}
"""A value for each of GradLoc's own settings that advice can change. Their effects are tested where they are built."""


def on_a_rank(check):
    """Makes a test of a function that needs the host's imports and a process group."""

    def test(ranks, tmp_path):
        ranks(1, check, *[tmp_path][: check.__code__.co_argcount])

    return test


def advised_changes():
    """Each change that an `Option` or `lower` names in the source."""
    found = set()
    for path in Path(gradloc.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and getattr(call.func, "id", None) in ("Option", "lower"):
                named = [*call.args[1:2], *(each.value for each in call.keywords if each.arg != "value")]
                found |= {each.value for each in named if isinstance(each, ast.Constant)}
    return found


def assert_each_has_a_test(host, tests):
    """A change's test bears its name. The learning rate has tests of its own, since they have to resume a run."""
    advised = advised_changes()
    own = {change for change in advised if hasattr(Settings(), change)}
    assert own == set(OWN_SETTINGS)
    assert advised - own <= {*host.MEASURES, *host.NUMBERS}
    changes = (advised - own - {"learning_rate"}) | set(host.MEASURES)
    assert [change for change in changes if not any(name.startswith(f"test_{change}_") for name in tests)] == []
