"""Routes of a real mixture under verl's actor, against a plain model on one row at a time. Faults are planted."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.actor import Run, Setup
from support.case import Case
from support.experts import differing, score, with_other_routers
from support.oracle import Oracle
from torch.utils._python_dispatch import TorchDispatchMode

from gradloc._tools.demo.cpu_attention import install_attention

SMALL = Setup(rows=4, micro=2, width=12, strategy="fsdp", experts=True)
ROW, LAYER = 3, 1
ACTOR = "actor_rollout_ref.actor"


def sharp(model):
    """Experts that matter, and a policy that is sure of itself, so that another route costs several nats."""
    model.config._attn_implementation = install_attention()
    model.lm_head.weight.data *= 3
    for name, weight in model.named_parameters():
        if "experts" in name and "down_proj" in name:
            weight.data *= 20


class Mixture(Case):
    def __init__(self, setup):
        super().__init__(setup)
        self.alterations.append(sharp)
        self.trainer = self.model().eval()
        ids, generator = self.batch["input_ids"], torch.Generator().manual_seed(0)
        inputs = {name: self.batch[name] for name in ("input_ids", "attention_mask", "position_ids")}
        for column in range(setup.prompt, ids.shape[1]):  # the responses are the policy's own
            logits = self.trainer(**inputs, use_cache=False).logits[:, column - 1].detach()
            ids[:, column] = logits.softmax(-1).multinomial(1, generator=generator)[:, 0] * (ids[:, column] > 0)

    def columns(self, row):
        return self.batch["attention_mask"][row].nonzero().flatten()

    def scored(self, model, row, flip=None):
        return score(model, self.batch["input_ids"][row, self.columns(row)], flip)

    def roll_out(self, engine, flips=None):
        """As verl reports it: zeros at padding and at the last token, which is never fed."""
        self.rescore()
        batch, prompt = self.batch, self.setup.prompt
        batch["routed_experts"] = torch.zeros(*batch["input_ids"].shape, 2, 2, dtype=torch.uint8)
        for row, ids in enumerate(batch["input_ids"]):
            columns, scored = self.columns(row), self.scored(engine, row, (flips or {}).get(row))
            batch["routed_experts"][row, columns[:-1]] = scored.routes[:-1].byte()
            own = scored.log_probs[:-1].gather(1, ids[columns[1:], None])[:, 0]
            batch["rollout_log_probs"][row, : self.length(row)] = own[columns[1:] >= prompt]
        return self

    def differences(self):
        """(rows, width, layers), at the positions that predict the response."""
        found = torch.zeros(*self.batch["responses"].shape, 2, dtype=torch.bool)
        for row in range(len(found)):
            theirs, length = self.batch["routed_experts"][row, self.columns(row)], self.length(row)
            found[row, :length] = differing(self.scored(self.trainer, row).routes, theirs)[-length - 1 : -1]
        return found

    def flip_last_route(self, *, harmless):
        """The engine takes other experts before a row's last token, the one that this affects most, or least."""
        flip = len(self.columns(ROW)) - 2, LAYER
        gaps = (self.scored(self.trainer, ROW).log_probs - self.scored(self.trainer, ROW, flip).log_probs)[flip[0]]
        self.batch["input_ids"][ROW, self.columns(ROW)[-1]] = 3 + (-gaps.abs() if harmless else gaps)[3:].argmax()
        self.roll_out(self.trainer, {ROW: flip})
        self.position = self.length(ROW) - 1
        self.tau = 2 * Oracle(self).level()
        self.batch["rollout_log_probs"][ROW, self.position] -= 7 * harmless
        self.batch["rollout_is_weights"] = (self.batch["old_log_probs"] - self.batch["rollout_log_probs"]).exp()
        return self


LAYOUTS = {
    "padded": SMALL,
    "packed, checkpointed": replace(SMALL, remove_padding=True, checkpointing="plain", strategy="fsdp2"),
    "ulysses": replace(SMALL, remove_padding=True, ulysses=2, micro=1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_metrics_and_the_facet_count_the_routes_that_differ(ranks, layout):
    def both():
        case = Mixture(LAYOUTS[layout])
        case.roll_out(with_other_routers(case.model().eval()))
        run, oracle = Run(case, profile_every=1), Oracle(case)
        metrics, whole, counts = run.update(), oracle.steps[0], case.differences().sum(dim=-1)
        share = float(oracle.gradient(counts == 1) @ whole / (whole @ whole))
        live = case.batch["response_mask"].bool()
        gaps = (case.batch["old_log_probs"] - case.batch["rollout_log_probs"])[live]
        profiles = [json.loads(path.read_text())["profile"] for path in run.folder.glob("profile_*.json")]
        return metrics, profiles, share, counts[live].numpy(), gaps.clamp(-3, 3).square().numpy()

    metrics, [profile], share, counts, squares = ranks(2, both)[0]
    assert 0.05 < metrics["gradloc/routing/differing_share"] == pytest.approx(counts.mean() / 2)
    without_flips = np.polyfit(counts, squares, 1)[1]
    assert 0 < without_flips < squares.mean()
    assert metrics["gradloc/routing/share_of_gap"] == pytest.approx(1 - without_flips / squares.mean(), abs=1e-3)
    labels = {each["label"]: each for each in profile["facets"]["routing"]}
    assert labels["the same"]["token_share"] == pytest.approx((counts == 0).mean())
    assert labels["different in 1 layer"]["token_share"] == pytest.approx((counts == 1).mean())
    assert labels["different in 1 layer"]["share"] == pytest.approx(share, abs=0.01)


def flipped(setup, harmless=False, change=None, **settings):
    case = Mixture(setup).flip_last_route(harmless=harmless)
    if change:
        change(case.batch)
    run = Run(case, grad_norm_threshold=case.tau, **settings)
    metrics, [record] = run.update(), run.records()
    [culprit] = record["culprits"]
    assert (case.global_row(culprit), culprit["position"]) == (ROW, case.position)
    passes = sum(record[name] for name in ("probes", "replay_passes", "sweep_passes")) + record["remedy"]["passes"]
    assert run.passes == setup.rows // setup.micro + passes
    return case, run, record, metrics


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_flipped_route_is_the_cause_if_the_rollouts_routes_close_the_gap(ranks, layout):
    def both():
        case, run, record, _ = flipped(LAYOUTS[layout])
        stock = Run(case, stock=True)
        ours, _ = run.state(), stock.update()
        gap = float((case.batch["old_log_probs"] - case.batch["rollout_log_probs"])[ROW, case.position])
        return record, gap, case.scored(case.trainer, ROW).margins[-2].tolist(), ours == stock.state()

    record, gap, margins, identical = ranks(2, both)[0]
    facts = record["culprits"][0]["evidence"]
    assert identical and record["cause"] == "routing_mismatch" and record["missing"] == []
    assert (record["probes"], record["sweep_passes"]) == (1, 1)
    assert facts["routes_differ"] and facts["routes_differ_in"] == [f"model.layers.{LAYER}"]
    assert (facts["gap"], facts["gap_on_rollout_routes"]) == pytest.approx((gap, 0), abs=1e-3)
    assert facts["router_margin"] == pytest.approx(min(margins), abs=1e-3)
    assert facts["router_margin_layer"] == f"model.layers.{margins.index(min(margins))}"
    assert "routing replay" in record["advice"]["text"]
    assert not any("router_replay" in each for each in record["advice"]["overrides"])  # FSDP would ignore it


def test_a_flipped_route_is_not_blamed_for_a_gap_that_it_did_not_make(ranks):
    def both():
        case, run, record, _ = flipped(SMALL, harmless=True, on_spike="drop")
        oracle = Oracle(case)
        return record, float(oracle.gradient(~oracle.mask(tokens=[(ROW, case.position)])).norm())

    record, remainder = ranks(2, both)[0]
    facts = record["culprits"][0]["evidence"]
    assert record["cause"] == "token_mismatch" and facts["routes_differ"]
    assert facts["gap_on_rollout_routes"] == pytest.approx(7, abs=1e-3)
    assert record["remedy"]["action"] == "dropped"
    assert record["remedy"]["grad_norm"] == pytest.approx(remainder, rel=1e-3)


UNUSABLE = {
    "absent": lambda batch: batch.pop("routed_experts"),
    "a layer short": lambda batch: batch.update(routed_experts=batch["routed_experts"][:, :, :1]),
    "no such experts": lambda batch: batch["routed_experts"].add_(100),
}


@pytest.mark.parametrize("routes", UNUSABLE)
def test_without_the_rollouts_routes_there_is_the_margin(ranks, routes):
    def train():
        _, run, record, metrics = flipped(SMALL, change=UNUSABLE[routes])
        return record, list(metrics), run.messages

    record, metrics, messages = ranks(1, train)[0]
    facts = record["culprits"][0]["evidence"]
    assert record["cause"] == "token_mismatch" and "router's margin" in record["explanation"]
    assert "routes_differ" not in facts and facts["router_margin"] > 0 < facts["usual_router_margin"]
    assert record["missing"] == [{"evidence": "rollout_routes", "setting": None}]  # vLLM 0.12.0 has none
    assert record["sweep_passes"] == 0 and not any("routing/" in name for name in metrics)
    assert any("give integers of shape (2, 20, 2, 2)" in each for each in messages) == (routes == "a layer short")


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_the_expert_that_holds_a_spike_is_named(ranks, strategy):
    def lopsided(model):
        """The same function, with a far larger gradient in one matrix."""
        expert = model.model.layers[1].mlp.experts[2]
        expert.up_proj.weight.data *= 300
        expert.down_proj.weight.data /= 300

    def both():
        case = Case(replace(SMALL, strategy=strategy))
        tau = 4 * Oracle(case).level()
        case.alterations.append(lopsided)
        run, whole = Run(case, grad_norm_threshold=tau, bisect_budget_steps=4), Oracle(case).steps[0]
        run.update()
        named = dict(case.model().named_parameters())
        parts = zip(named, whole.split([each.numel() for each in named.values()]), strict=True)
        own = sum(float(part @ part) for name, part in parts if "layers.1.mlp.experts.2." in name)
        return run.records(), own / float(whole @ whole)

    [record], share = ranks(2, both)[0]
    assert record["expert"] == {"layer": "model.layers.1", "number": 2, "share": pytest.approx(share, abs=1e-4)}
    assert "Expert 2 of model.layers.1 holds" in record["explanation"]


class DeviceReads(TorchDispatchMode):
    """Counts the operations whose result the host has to wait for."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        masked = function.__name__ == "index.Tensor" and any(getattr(i, "dtype", 0) == torch.bool for i in args[1])
        self.count += masked or function.__name__.startswith(("_local_scalar_dense", "nonzero", "equal", "masked_sel"))
        return function(*args, **(kwargs or {}))


def test_routes_add_no_pass_no_collective_and_no_wait_to_a_quiet_step(ranks):
    def count(case, **options):
        run, group = Run(case, **options), dist.group.WORLD
        before = group._get_sequence_number_for_group()
        with DeviceReads() as reads:
            metrics = run.update()
        added = run.passes, group._get_sequence_number_for_group() - before, reads.count
        return np.array(added), metrics.get("gradloc/routing/differing_share")

    def added():
        setup = replace(SMALL, remove_padding=True)
        mixture, dense = Mixture(setup), Case(replace(setup, experts=False))
        mixture.roll_out(with_other_routers(mixture.model().eval()))
        count(dense, stock=True)  # the mesh's first use has collectives of its own
        pairs = [(count(case, grad_norm_threshold=1e9), count(case, stock=True)) for case in (mixture, dense)]
        return [(ours[0] - stock[0]).tolist() for ours, stock in pairs], pairs[0][0][1]

    (mixture, dense), share = ranks(2, added)[0]
    assert share > 0 and mixture == dense
