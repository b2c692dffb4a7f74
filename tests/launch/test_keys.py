"""A GradLoc key, wherever it is given, either takes effect or is refused with its right spelling."""

import dataclasses
import re

import pytest
from launch.launching import ACTOR, ROLLOUT, dry_run
from omegaconf import OmegaConf

from gradloc import Settings
from gradloc._tools.launch import keys
from gradloc._tools.launch.preflight import compose
from gradloc.hosts._verl_settings import read_settings

NAMES = [field.name for field in dataclasses.fields(Settings)]
ON_THE_WAY = ["", "gradloc.", "actor.", "actor.gradloc.", "actor_rollout_ref.", "actor_rollout_ref.gradloc."]
ON_THE_WAY += [f"{ACTOR}.", f"{ACTOR}.gradloc."]
ELSEWHERE = ["actor_rollout_ref.ref.", f"{ROLLOUT}.", f"{ACTOR}.optim.", "trainer.", "algorithm.", "critic.", "data."]


def test_every_setting_has_a_place_that_the_actor_reads(config_of):
    config = config_of(*(f"{name}=marked" for name in NAMES))
    actor = config.actor_rollout_ref.actor
    assert [OmegaConf.select(config, keys.PLACES[name]) for name in NAMES] == ["marked"] * len(NAMES)
    with pytest.raises(ValueError) as refusal:
        read_settings(actor)
    texts = {"bisect_dump_dir", "blame_wanted", "blame_unwanted", "ignore"}
    assert {name for name in NAMES if f"{name}='marked'" not in str(refusal.value)} == texts
    assert "ignore: 'marked' is no cause" in str(refusal.value)


@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_a_setting_under_any_part_of_its_path_takes_effect(config_of, plus):
    wanted = config_of(f"{ACTOR}.gradloc.on_spike=drop", f"{ACTOR}.grad_norm_threshold=auto")
    settings = read_settings(wanted.actor_rollout_ref.actor)
    assert (settings.on_spike, settings.grad_norm_threshold) == ("drop", "auto")
    right = dry_run(*(f"{keys.PLACES[name]}=1" for name in NAMES))
    for parent in ON_THE_WAY:
        assert dry_run(*(f"{plus}{parent}{name}=1" for name in NAMES)) == right


def test_a_group_of_settings_and_a_deletion_take_effect_too(config_of):
    actor = config_of("+gradloc={on_spike:skip,max_culprits:3}", "~bisect_budget_steps").actor_rollout_ref.actor
    assert (actor.gradloc.on_spike, actor.gradloc.max_culprits, actor.gradloc.search) == ("skip", 3, "guided")
    assert "bisect_budget_steps" not in actor


@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_a_setting_elsewhere_is_refused_with_its_place(check, plus):
    parents = [*ELSEWHERE, *(f"{parent}gradloc." for parent in ELSEWHERE), "gradlock.", "GradLoc."]
    given = [(parent, name) for parent in parents for name in ("on_spike", "grad_norm_threshold")]
    problems, _ = check(*(f"{plus}{parent}{name}=1" for parent, name in given))
    assert problems == [f"error: nothing reads {at}{name}. GradLoc's key is {keys.PLACES[name]}" for at, name in given]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{ACTOR}.grad_norm_treshold=1", f"key is {ACTOR}.grad_norm_threshold"),
        (f"+{ACTOR}.gradloc.onspike=drop", f"key is {ACTOR}.gradloc.on_spike"),
        ("+on-spike=drop", f"key is {ACTOR}.gradloc.on_spike"),
        ("++trainer.gradloc_on_spike=drop", f"key is {ACTOR}.gradloc.on_spike"),
        ("+grad_loc.serch=bisect", f"key is {ACTOR}.gradloc.search"),
        (f"+{ROLLOUT}.search=bisect", f"key is {ACTOR}.gradloc.search"),
        ("+gradloc.threshold=3", f"key is {ACTOR}.grad_norm_threshold"),
        ("gradloc={grad_norm_threshold:3}", f"key is {ACTOR}.grad_norm_threshold"),
        ("+trainer={gradloc:{on_spike:drop}}", f"key is {ACTOR}.gradloc.on_spike"),
        ("+gradloc.enable=True", "GradLoc's keys are grad_norm_threshold"),
        ("gradloc=True", "a group of settings"),
        ("gradloc=drop", "a group of settings"),
    ],
)
def test_a_misspelt_setting_is_refused_with_its_spelling(check, override, message):
    (problem,), _ = check(override)
    assert message in problem


def test_no_key_of_verl_or_of_the_users_own_code_is_taken_for_a_setting(check, stock_verl):
    config = (stock_verl / "verl/trainer/config").rglob("*.yaml")
    classes = (stock_verl / "verl/workers/config").glob("*.py")
    names = {name for path in (*config, *classes) for name in re.findall(r"^ *(\w+):", path.read_text(), re.MULTILINE)}
    assert len(names) > 300 and not [name for name in names if keys.refusal(f"{ACTOR}.{name}")]
    assert check("+data.search=web", "+custom_reward_function.reward_kwargs.max_sequences=2")[0] == []


def test_a_setting_works_on_a_tree_whose_patch_is_older_than_it(check, own_verl):
    listing = own_verl / "verl/trainer/config/actor/actor.yaml"
    listing.write_text(listing.read_text().replace("  max_culprits: 16\n", ""))
    assert "max_culprits" not in compose(own_verl / "verl", []).actor_rollout_ref.actor.gradloc
    arguments = ("--repo", own_verl, f"{ACTOR}.gradloc.max_culprits=3")
    problems, notes = check(*arguments)
    assert not problems and "another version of GradLoc's patch" in notes
    assert read_settings(compose(own_verl / "verl", dry_run(*arguments)).actor_rollout_ref.actor).max_culprits == 3
