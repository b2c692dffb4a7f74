"""What every host must do alike. All faults are planted, and the answers come from a plain model."""

import math

import pytest
from support.hosts.scene import GROUP, PROFILING, ROWS, TAU, Scene, assert_profiled, blamed, culprits

from gradloc._tools.demo.tiny_model import tiny_tokenizer

MICRO_BATCH = 2
ROUNDING = 1e-3  # float32, summed in another order


def normal_passes(results):
    return ROWS // len(results) // MICRO_BATCH


def test_a_healthy_step_costs_no_pass(train, host):
    scene = Scene()
    results = train(host, scene)
    (metrics,) = results[0].metrics
    assert results[0].records == []
    assert [each.passes for each in results] == [normal_passes(results)] * len(results)
    assert metrics["gradloc/spikes"] == metrics["gradloc/probes"] == 0
    assert metrics["gradloc/grad_norm"] == pytest.approx(float(scene.gradient().norm()), rel=ROUNDING)
    assert metrics["gradloc/norm_threshold"] == pytest.approx(scene.norm_threshold(), rel=1e-5)


def test_two_planted_tokens_are_the_culprits(train, every_setup):
    assert_found(train, every_setup, [(2, 0), (12, 23)], "guided", most_probes=4)


@pytest.mark.parametrize(("search", "most_probes"), [("guided", 1), ("bisect", 16)])
def test_one_planted_token_is_found_within_its_passes(train, host, search, most_probes):
    assert_found(train, host, [(13, 7)], search, most_probes)


def assert_found(train, host, tokens, search, most_probes):
    scene = Scene()
    for token in tokens:
        scene.plant_mismatch(*token)
    results = train(host, scene, {"search": search})
    (record,) = results[0].records
    assert (record["verdict"], record["global_step"], record["complete"]) == ("tokens", 1, True)
    assert culprits(results, record) == scene.tokens
    assert record["missing"] == []

    spike = scene.gradient()
    assert record["grad_norm"] == pytest.approx(float(spike.norm()), rel=ROUNDING)
    for row, culprit in zip(blamed(results, record["culprits"]), record["culprits"], strict=True):
        own, token_id = scene.token_gradient((row, culprit["position"])), int(scene.responses[row][culprit["position"]])
        assert culprit["token_grad_norm"] == pytest.approx(float(own.norm()) / scene.weight(row), rel=ROUNDING)
        assert culprit["share"] == pytest.approx(float(own @ spike / (spike @ spike)), abs=ROUNDING)
        assert (culprit["cause"], culprit["token_id"]) == ("token_mismatch", token_id)
        assert culprit["sample"]["index"] == row // GROUP
    (text,) = (each for each in record["texts"] if blamed(results, [each]) == [tokens[0][0]])
    assert text["token_ids"] == scene.responses[tokens[0][0]].tolist()
    assert text["prompt"].rstrip("\ufffd") == tiny_tokenizer().decode(scene.prompts[tokens[0][0]]).rstrip("\ufffd")

    assert 1 <= record["probes"] == results[0].metrics[0]["gradloc/probes"] <= most_probes
    assert [each.passes for each in results] == [
        normal_passes(results) + record["probes"] + record["replay_passes"]
    ] * len(results)


def test_a_planted_row_is_blamed_as_a_row(train, host):
    results = train(host, Scene().plant_advantage(9))
    (record,) = results[0].records
    assert (record["verdict"], record["cause"]) == ("sequence", "advantage_outlier")
    assert blamed(results, record["sequences"]) == [9]


def test_a_planted_embedding_is_blamed_as_an_input(train, host):
    results = train(host, Scene(dead_input=(6, 9)))
    (record,) = results[0].records
    assert (record["verdict"], blamed(results, record["inputs"])) == ("input", [6])
    assert record["inputs"][0]["response_position"] == 9


def test_training_is_bit_identical(train, every_setup):
    scene = Scene(attention_dropout=0.1).plant_mismatch(6, 3, nats=12)
    watched, plain = train(every_setup, scene, steps=3), train(every_setup, scene, None, steps=3)
    assert [record["verdict"] for record in watched[0].records] == ["tokens"] * 3
    assert len(plain[0].applied) == 3
    assert [each.state for each in watched] == [each.state for each in plain]
    assert_profiled(train(every_setup, scene, PROFILING, steps=3), plain)


def test_drop_applies_the_gradient_of_the_other_tokens(train, every_setup):
    assert_dropped(train, every_setup, nats=9)


def test_drop_survives_a_token_that_is_not_finite(train, host):
    assert_dropped(train, host, nats=math.inf)


def assert_dropped(train, host, nats):
    scene = Scene().plant_mismatch(10, 5, nats)
    results = train(host, scene, {"on_spike": "drop"})
    (record,), (applied,) = results[0].records, results[0].applied
    assert (record["remedy"]["action"], culprits(results, record)) == ("dropped", scene.tokens)
    assert applied == pytest.approx(scene.fingerprint_without_faults(), rel=ROUNDING)
    assert (
        results[0].passes
        == normal_passes(results) + record["probes"] + record["replay_passes"] + record["remedy"]["passes"]
    )
    assert results[0].metrics[0]["gradloc/dropped"] == 1


def test_skip_applies_nothing(train, every_setup):
    results = train(every_setup, Scene().plant_mismatch(1, 1), {"on_spike": "skip"}, steps=2)
    assert [record["remedy"]["action"] for record in results[0].records] == ["skipped"] * 2
    assert [each.applied for each in results] == [[]] * len(results)


def test_the_budget_bounds_the_passes(train, host):
    results = train(host, Scene().plant_mismatch(5, 11), {"search": "bisect", "bisect_budget_steps": 2})
    (record,) = results[0].records
    assert (record["complete"], record["culprits"], record["threshold"]) == (False, [], TAU)
    assert results[0].passes == normal_passes(results) + record["probes"] <= normal_passes(results) + 2
