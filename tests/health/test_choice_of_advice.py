"""Which remedy the evidence calls for. tests/hosts tests what each then does on a real host."""

from types import SimpleNamespace

import pytest

from gradloc import Settings
from gradloc._diagnose.advice import advise
from gradloc._diagnose.evidence import Evidence, Observed
from gradloc._diagnose.spike_causes import Case, cause_of
from gradloc._record import Culprit, Factor
from gradloc.hosts._verl_host import VerlHost

ACTOR = "actor_rollout_ref.actor"


def advice_for(top, config=(), *, ratio=1.0, row=1.0, weight=1.0, bypassed=False):
    """For a token whose factor `top` is 100 times the usual."""
    host = VerlHost("verl", Settings(spike_detection=True))
    host.config = {"algorithm.adv_estimator": "grpo", **dict(config)}
    facts = {"rollout_ratio": ratio, "row_rollout_ratio": row, "tokens_in_row": 1000}
    facts["old_log_probs_are_rollout"] = bypassed
    observed = Observed(
        entry=Culprit.__new__(Culprit),
        measure=SimpleNamespace(norm=1.0),
        values={"importance_weight": weight},
        facts=facts,
    )
    cause = cause_of(Case(observed, Evidence(), [], host, {top: Factor(100, 1, 100)}))
    return cause.name, advise(cause.options, host)


@pytest.mark.parametrize(
    ("top", "ratio", "weight", "preset"),
    [("importance_weight", 100, 100, "tis"), ("jacobian", 0.01, 1, "tis"), ("jacobian", 100, 1, None)],
)
def test_importance_weights_are_advised_only_where_they_would_shrink_the_token(top, ratio, weight, preset):
    cause, advice = advice_for(top, ratio=ratio, weight=weight)
    assert (cause, advice.preset, bool(advice.overrides)) == ("token_mismatch", preset, bool(preset))


def test_in_bypass_mode_a_large_ratio_is_left_to_the_clip():
    _, advice = advice_for("policy_ratio", {f"{ACTOR}.clip_ratio_c": 10}, ratio=8, bypassed=True)
    assert advice.overrides == [f"{ACTOR}.clip_ratio_c=3.0"]


@pytest.mark.parametrize(("row", "preset"), [(1.02, "seqclip"), (1.003, "tis")])
def test_a_mask_is_advised_only_for_a_row_that_it_would_take(row, preset):
    cause, advice = advice_for("importance_weight", row=row, weight=100)
    assert (cause, advice.preset) == ("sequence_mismatch", preset)


def test_where_no_setting_fits_the_advice_says_why_and_goes_on():
    _, advice = advice_for("aggregation_weight", {f"{ACTOR}.policy_loss.loss_mode": "sapo"})
    assert "sapo" in advice.text and advice.overrides == [f"{ACTOR}.gradloc.on_spike=drop"]
    _, advice = advice_for("advantage", {"algorithm.adv_estimator": "gae", f"{ACTOR}.rollout_n": 1})
    assert advice.text.startswith("With one response") and advice.text.endswith("in the reward function.")
    assert advice.overrides == []
