"""From engine to trainer: a policy samples its own tokens through an engine that has a planted mistake, or none."""

import json
import math
import random
from functools import partial

import pytest
import torch
from support.curves import diagnosed
from torch import nn

import gradloc
from gradloc._diagnose.conclusion import RunDiagnosis
from gradloc._runlog.log import Row
from gradloc.hosts._trl_host import TrlHost
from gradloc.hosts._verl_host import PluginHost

VOCABULARY, ROWS, GROUP, WIDTH, START = 40, 64, 8, 12, 5
GOOD = VOCABULARY // 2  # a response is paid for its share of the tokens under this


def logits_of(table, ids):
    """The next token depends on the last one and on the prompt, which is the first."""
    return table[0][ids] + table[1][ids[:, :1]]


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.prompt = nn.Embedding(VOCABULARY, VOCABULARY), nn.Embedding(VOCABULARY, VOCABULARY)

    def table(self):
        return 1.5 * torch.stack([self.last.weight, self.prompt.weight])

    def forward(self, ids):
        return logits_of(self.table(), ids[:, :-1]).log_softmax(-1)


class Loop:
    """`weights` picks the engine's from the history; `reshape` changes its logits, and `edit` the trainer's rows."""

    def __init__(self, folder, *, rollout=True, corrected=False, entropy=False, **settings):
        torch.manual_seed(0)
        self.model, self.folder, self.history = Policy(), folder, []
        self.rollout, self.corrected, self.entropy = rollout, corrected, entropy
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.03)
        settings |= {"grad_norm_threshold": 1e9, "bisect_dump_dir": folder}
        self.watcher = gradloc.Watcher(self.model, gradloc.Settings(**settings))

    def run(self, steps, **mistake):
        for _ in range(steps):
            self.step(**mistake)
        return self

    def sample(self, table, reshape):
        ids, scores = torch.randint(VOCABULARY, (ROWS // GROUP, 1)).repeat_interleave(GROUP, 0), []
        for _ in range(WIDTH):
            rounded = logits_of(table, ids)[:, -1] + 0.05 * torch.randn(ROWS, VOCABULARY)
            every = reshape(rounded, ids).log_softmax(-1)
            ids = torch.cat([ids, torch.multinomial(every.exp(), 1)], 1)
            scores.append(every.gather(1, ids[:, -1:]))
        return ids, torch.cat(scores, 1)

    def log_probs(self, ids):
        return self.model(ids).gather(2, ids[:, 1:, None])[..., 0]

    def step(self, weights=lambda history: history[-1], reshape=lambda logits, ids: logits, edit=lambda ids: None):
        self.history.append(self.model.table().detach())
        ids, rollout = self.sample(weights(self.history), reshape)
        rewards = (ids[:, 1:] < GOOD).float().mean(1).view(-1, GROUP)
        advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)).view(-1, 1)
        edit(ids)
        with torch.no_grad():
            old, every = self.log_probs(ids), self.model(ids)
        importance = (old - rollout).exp().clamp(max=2) if self.corrected else None
        self.batch = batch = gradloc.MicroBatch(
            input_ids=ids,
            weights=torch.full((ROWS, WIDTH), 1 / ROWS / WIDTH),
            advantages=advantages.expand(-1, WIDTH),
            old_log_probs=old,
            rollout_log_probs=rollout if self.rollout else None,
            importance_weights=importance,
            rewards=rewards.flatten(),
            groups=[row // GROUP for row in range(ROWS)],
        )
        log_probs = self.watcher.record(partial(self.log_probs, ids), batch)
        (-batch.weights * advantages * (1 if importance is None else importance) * log_probs).sum().backward()
        self.watcher.finish_step(len(self.history))
        self.optimizer.step()
        self.optimizer.zero_grad()
        entropy = float(-(every.exp() * every).sum(-1).mean())
        self.metrics = self.watcher.finish_batch({"entropy": entropy} if self.entropy else {})

    def conclusions(self):
        return [json.loads(line)["conclusion"] for line in (self.folder / "health.jsonl").read_text().splitlines()]

    def causes(self):
        return {each["cause"] for each in self.conclusions()} - {None}


def top_k(logits, ids):
    return logits.masked_fill(logits < logits.topk(20).values[:, -1:], -math.inf)


def presence_penalty(logits, ids):
    return logits - 0.7 * torch.zeros_like(logits).scatter_(1, ids, 1)


def other_prompt(ids):
    ids[:GROUP, 0] = (ids[:GROUP, 0] + 1) % VOCABULARY


def foreign_tokens(ids):
    ids[:, -3:] = torch.randint(VOCABULARY, (ROWS, 3))


def behind(batches):
    return lambda history: history[max(len(history) - 1 - batches, 0)]


MISTAKES = {
    "no weights": ("unloaded_engine", {"weights": lambda history: 0.02 * torch.randn_like(history[0])}),
    "a part of the weights": (
        "engine_changed",
        {"weights": lambda history: history[-1] * torch.tensor([[[1]], [[0]]])},
    ),
    "top-k": ("truncated_sampling", {"reshape": top_k}),
    "a temperature": ("temperature_mismatch", {"reshape": lambda logits, ids: logits / 0.7}),
    "a presence penalty": ("sampling_penalty", {"reshape": presence_penalty}),
    "one group's prompt": ("prompt_mismatch", {"edit": other_prompt}),
}


@pytest.mark.parametrize(("cause", "mistake"), MISTAKES.values(), ids=MISTAKES)
def test_each_mistake_is_named_and_dated_within_three_steps_through_rounding_noise(tmp_path, cause, mistake):
    loop = Loop(tmp_path).run(START).run(3, **mistake)
    assert loop.causes() == {cause} and loop.conclusions()[-1]["since_step"] == START + 1


def test_an_engine_that_goes_back_to_an_early_checkpoint_is_stale_from_that_step(tmp_path):
    loop = Loop(tmp_path).run(20).run(4, weights=lambda history: history[0])
    assert loop.causes() == {"stale_rollout"} and loop.conclusions()[-1]["since_step"] == 21


@pytest.mark.parametrize("settings", [{}, {"expected_lag": 8}], ids=["unknown", "declared"])
def test_an_uncorrected_lag_is_named_for_as_long_as_it_lasts(tmp_path, settings):
    loop = Loop(tmp_path, **settings).run(40, weights=behind(8)).run(14)
    causes = [each["cause"] for each in loop.conclusions()]
    assert set(causes[12:40]) == {"stale_rollout"} and causes[-1] is None
    assert "importance weights" in loop.conclusions()[39]["advice"]["text"]


def test_a_declared_lag_with_importance_weights_is_sound(tmp_path):
    assert not Loop(tmp_path, corrected=True, expected_lag=4).run(30, weights=behind(4)).causes()


def test_an_engine_that_keeps_its_weights_is_stale_whatever_lag_is_declared(tmp_path):
    loop = Loop(tmp_path, corrected=True, expected_lag=1).run(25, weights=lambda history: history[0])
    assert loop.causes() == {"stale_rollout"}


@pytest.mark.parametrize("rise", ["warm_up", None])
def test_a_declared_lags_gap_may_grow_as_the_learning_rate_does(rise):
    diagnosis = RunDiagnosis(PluginHost("", gradloc.Settings(expected_lag=2)))
    for step in range(1, 41):
        values = {"_watched": 1, "gap": 0.01 * step} | ({rise: step / 40} if rise else {})
        cause = diagnosis.take(Row(step, values)).cause
    assert cause == (None if rise else "stale_rollout")


@pytest.mark.parametrize("sound_steps", [0, START])
def test_foreign_tokens_are_found_without_rollout_log_probs(tmp_path, sound_steps):
    """From the first step on, that takes the entropy."""
    loop = Loop(tmp_path, rollout=False, entropy=not sound_steps).run(sound_steps).run(3, edit=foreign_tokens)
    assert loop.causes() == {"unsampled_tokens"} and loop.conclusions()[-1]["since_step"] == sound_steps + 1


def test_the_policys_own_samples_are_as_surprising_as_its_entropy_says(tmp_path):
    assert not Loop(tmp_path, rollout=False, entropy=True).run(15).causes()


def test_harder_data_raises_the_share_of_unlikely_tokens_and_is_no_mistake():
    def steps(share, surprise):
        return [{"unsampled_share": share, "surprise": surprise, "tokens": 1e6}] * 10

    assert diagnosed(steps(0.001, 0.3) + steps(0.008, 0.9)).conclusion.cause is None
    assert diagnosed(steps(0.001, 0.3) + steps(0.008, 0.4)).conclusion.cause == "unsampled_tokens"


def test_missing_probability_is_judged_by_its_standard_error():
    def cause(seed, missing):
        draw, error = random.Random(seed), 0.01
        values = {"gap": 0.05, "gap_one_sided": 0.0, "missing_mass_error": error}
        found = diagnosed([values | {"missing_mass": draw.gauss(missing, error)} for _ in range(60)])
        return {turn.cause for turn in found.history} - {None}

    assert not any(cause(seed, 0) for seed in range(20))
    assert all(cause(seed, 0.025) == {"truncated_sampling"} for seed in range(20))


@pytest.mark.parametrize(("rows_apart", "cause"), [(0, "one_rank"), (0.06, "prompt_mismatch")])
def test_a_loud_rank_is_not_blamed_for_prompts_that_differ(rows_apart, cause):
    values = {"loudest_rank": 1, "loudest_rank_gain": 9, "rows_apart_share": rows_apart, "gap_of_other_rows": 0.03}
    found = diagnosed([values | {"gap_of_rows_apart": 3.0 * bool(rows_apart)}] * 6)
    assert {turn.cause for turn in found.history} - {None} == {cause}


def test_the_measures_equal_their_definitions(tmp_path):
    loop = Loop(tmp_path).run(1, reshape=presence_penalty, edit=other_prompt)
    ours, theirs = (each.double().clamp(min=-15) for each in (loop.batch.old_log_probs, loop.batch.rollout_log_probs))
    gap, rows = ours - theirs, loop.batch.input_ids.tolist()
    apart = gap.abs().clamp(max=1).sum(1) > 2
    unsure = ours.maximum(theirs) < -0.004
    odds = [each.exp().logit()[unsure] for each in (ours, theirs)]
    repeated = torch.tensor([[row[at] in row[:at] for at in range(1, WIDTH + 1)] for row in rows])[unsure].double()
    level = torch.stack([odds[0] + odds[1], torch.ones_like(repeated)], 1)
    both = torch.stack([odds[0] - odds[1], repeated], 1)
    likely = (odds[0] - odds[1])[ours.maximum(theirs)[unsure] > math.log(0.5)]

    def rms(values):
        return values.square().mean().sqrt()

    expected = {
        "missing_mass": 1 - gap.exp().mean(),
        "missing_mass_error": gap.exp().std(correction=0) / gap.numel() ** 0.5,
        "surprise": -ours.mean(),
        "surprise_error": ours.std(correction=0) / gap.numel() ** 0.5,
        "rows_apart_share": apart.double().mean(),
        "gap_of_rows_apart": rms(gap[apart]),
        "gap_of_other_rows": rms(gap[~apart]),
        "gap_at_first_token": rms(gap[:, 0]) / rms(gap[:, 1:]),
        "engine_flatness": -theirs.mean() / math.log(VOCABULARY),
        "gap_with_repeats": (both - level @ torch.linalg.lstsq(level, both).solution).T.corrcoef()[0, 1],
        "likely_one_sided": likely.sum() / likely.abs().sum(),
        "uncorrected_share": 1,
    }
    found = {name: loop.metrics[f"gradloc/pipeline/{name}"] for name in expected}
    assert found == pytest.approx({name: float(value) for name, value in expected.items()}, 1e-6)


V1 = {"use_v1": True, "v1": {"trainer_mode": "sync", "sampler": {"max_off_policy_threshold": 3}}}


@pytest.mark.parametrize(
    ("config", "lag"),
    [
        ({"trainer": V1}, 0),
        ({"trainer": V1 | {"v1": V1["v1"] | {"trainer_mode": "separate_async"}}}, 3),
        ({"trainer": V1, "rollout": {"nnodes": 1}}, 1),
        ({"trainer": V1, "rollout": {"nnodes": 1}, "async_training": {"staleness_threshold": 0.5}}, 2),
    ],
    ids=["synchronous", "separate_async", "one step off", "fully async"],
)
def test_verl_fills_in_the_lag_unless_the_settings_do(config, lag):
    hosts = [PluginHost("", gradloc.Settings(expected_lag=each)) for each in (None, 5)]
    for host in hosts:
        host.read_driver(json.dumps(PluginHost.values_in(config)), 1.0)
    assert [host.engine_lag for host in hosts] == [lag, 5]


def test_trls_reuse_of_a_generation_is_a_lag_that_does_not_excuse_a_gap():
    host = TrlHost("", gradloc.Settings())
    host.config = {"steps_per_generation": 4, "num_iterations": 2, "gradient_accumulation_steps": 2}
    assert (host.expected_lag, host.engine_lag) == (3, 0)
