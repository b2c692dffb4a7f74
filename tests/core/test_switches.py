"""Off, patched verl does without GradLoc. On, anything that would not work stops the run before training."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from support.actor import Run, Setup, actor_config, plain_model, quiet_actor
from support.case import Case
from verl.workers.actor.dp_actor import DataParallelPPOActor
from verl.workers.config.actor import load_gradloc

import gradloc
from gradloc import Settings
from gradloc.hosts._verl_settings import read_settings

ACTOR = "actor_rollout_ref.actor"


@pytest.fixture
def configure(patched_verl):
    def composed(*overrides, name="ppo_trainer"):
        with initialize_config_dir(str(patched_verl / "verl/trainer/config"), version_base=None):
            return compose(name, list(overrides))

    return composed


def start(config):
    return load_gradloc(config.actor_rollout_ref.actor).TrainerHooks(config)


def test_the_yaml_declares_every_setting_with_its_default(configure):
    actor = configure("trainer.default_local_dir=/runs/a").actor_rollout_ref.actor
    assert read_settings(actor) == Settings(bisect_dump_dir="/runs/a/bisect_dump")
    assert all(field.name in actor or field.name in actor.gradloc for field in dataclasses.fields(Settings))
    assert load_gradloc(actor) is None


def test_switched_off_it_trains_where_gradloc_cannot_be_imported(ranks):
    def train():
        case = Case(Setup(rows=2))
        hidden = {name: sys.modules[name] for name in sys.modules if name.partition(".")[0] == "gradloc"}
        sys.modules.update(dict.fromkeys([*hidden, "gradloc.hosts"]))
        try:
            metrics = Run(case, grad_norm_threshold=640.0, spike_detection=False).update()
            with pytest.raises(ImportError, match="Install it on every node, or set"):
                Run(case, grad_norm_threshold=640.0)
        finally:
            del sys.modules["gradloc.hosts"]
            sys.modules.update(hidden)
        return [name for name in metrics if "gradloc" in name], len(metrics["actor/grad_norm"])

    assert ranks(2, train)[0] == ([], 1)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([f"{ACTOR}.grad_norm_threshold=-1", f"{ACTOR}.gradloc.search=fast"], "(?s)a positive number.*guided, bisect"),
        ([f"{ACTOR}.grad_norm_threshold=0"], "a positive number"),
        ([f"{ACTOR}.grad_norm_threshold=atuo"], "auto or null"),
        ([f"{ACTOR}.spike_detection=True", "+gradloc.on_spike=drop"], "nothing reads gradloc: set actor_rollout_ref"),
        ([f"{ACTOR}.spike_detection=yes"], "True, False or null"),
        ([f"{ACTOR}.gradloc.on_spike=drop"], "needs spike detection"),
        ([f"{ACTOR}.spike_detection=True", f"+{ACTOR}.gradloc.serch=bisect"], "Did you mean search"),
        ([f"{ACTOR}.spike_detection=True", "trainer.use_legacy_worker_impl=disable"], "use_legacy_worker_impl=auto"),
    ],
)
def test_the_trainer_refuses_to_start(configure, overrides, words):
    with pytest.raises(ValueError, match=words):
        start(configure(*overrides))


def test_megatron_takes_the_same_settings_and_another_strategy_is_refused(configure):
    on = f"{ACTOR}.grad_norm_threshold=auto"
    fsdp, megatron = (
        configure(on, name=name).actor_rollout_ref.actor for name in ("ppo_trainer", "ppo_megatron_trainer")
    )
    assert (megatron.grad_norm_threshold, megatron.gradloc) == ("auto", fsdp.gradloc)
    with pytest.raises(ValueError, match="veomni has no hooks"):
        start(configure(on, f"{ACTOR}.strategy=veomni"))


def test_an_actor_subclass_without_the_hooks_is_refused(ranks, tmp_path):
    (tmp_path / "recipe.py").write_text(
        "from verl.workers.actor.dp_actor import DataParallelPPOActor as Base\n"
        "class Replaces(Base):\n    def update_policy(self, data):\n        return {}\n"
        "class Extends(Base):\n    def update_policy(self, data):\n        return super().update_policy(data)\n"
    )

    def build():
        sys.path.append(str(tmp_path))
        import recipe

        arguments = actor_config(Setup(), spike_detection=True), plain_model(Setup()), object()
        with pytest.raises(ValueError, match="Replaces.update_policy has no hooks"):
            quiet_actor(recipe.Replaces, *arguments)
        reference = quiet_actor(DataParallelPPOActor, *arguments[:2], None)
        return quiet_actor(recipe.Extends, *arguments).gradloc is not None, reference.gradloc

    assert ranks(1, build) == [(True, None)]


def test_a_recipe_takes_its_step_from_the_checkpoint_or_says_that_it_counts(ranks, tmp_path):
    def train(folder):
        case = Case(Setup(rows=2))
        run = Run(case, grad_norm_threshold=1e-3, bisect_budget_steps=0)
        if folder:
            run.actor.gradloc.load(folder)
        run.update()
        [record] = run.records()
        return record["global_step"], record["step_is_counted"], any("no step number" in each for each in run.messages)

    assert ranks(1, train, tmp_path / "global_step_200" / "actor") == [(201, False, False)]
    assert ranks(1, train, None) == [(1, True, True)]


def test_no_host_is_named_on_the_training_side():
    """`_runlog` reads the hosts' own logs, so it has to know them."""
    package = Path(gradloc.__file__).parent
    inner = [
        path
        for path in package.rglob("*.py")
        if not {"hosts", "_runlog", "_tools", "_cli.py"} & {*path.relative_to(package).parts}
    ]
    assert len(inner) > 40
    assert [path.name for path in inner if re.search(r"(?i)\b(verl|trl|vllm)\b", path.read_text())] == []


def test_the_training_side_imports_only_torch_and_the_standard_library():
    script = (
        "import sys, torch, torch.distributed.fsdp, torch.distributed.tensor\n"
        "before = set(sys.modules)\n"
        "from gradloc import Watcher\n"
        "new = {name.partition('.')[0] for name in set(sys.modules) - before}\n"
        "print(*sorted(new - set(sys.stdlib_module_names) - {'torch'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split() == ["gradloc"]
