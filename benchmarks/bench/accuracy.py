"""A sweep's shares on the pretrained model in bfloat16, against float32 on a plain copy. This runs on every rank."""

from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist
from support.actor import device

from gradloc._probe.sweep import Sweep

from .stage import PRETRAINED, Stage, healthy_case


def sweep_against_oracle(seed, width, oracle, strategies, folder):
    case = healthy_case(replace(PRETRAINED, seed=seed, width=width), folder)
    exact, results = true_shares(case, oracle), []
    for strategy in strategies:
        case.setup = replace(case.setup, strategy=strategy)
        results.append({"seed": seed, "oracle": oracle, "strategy": strategy, **compare(Stage(case), exact)})
    return results


def compare(stage, exact):
    """Profile one ordinary step. A profile lists only the largest tokens, so all shares are taken from the sweep."""
    run, sweeps = Sweep.run, []

    def keeping(*args):
        sweeps.append(run(*args))
        return sweeps[-1]

    with mock.patch.object(Sweep, "run", keeping):
        stage.cast("guided", profile_every=1).update()
    [swept] = sweeps
    shares = _live_of_all_ranks(stage.case, torch.cat([sum(terms.values()) for terms in swept.shares]))
    return {
        "tokens": len(shares),
        "correlation": float(torch.corrcoef(torch.stack([shares, exact]))[0, 1]),
        "total": float(shares.sum()),
        "largest": float(exact.max()),
        "largest_right": bool(shares.argmax() == exact.argmax()),
        "worst_error": float((shares - exact).abs().max()),
        "step_length": swept.step_length,
        "attempts": swept.passes // (2 * len(swept.shares)),
    }


def true_shares(case, oracle):
    """By a `backward` pass for each token, or by `forward`-mode differentiation, which gives the same in one pass."""
    setup, model = case.setup, case.model().to(device()).eval()
    model.set_attn_implementation("eager")  # the fused attention has no forward-mode derivative
    weights, own = dict(model.named_parameters()), _own(case)

    def log_probs(values, row):
        ids = own["input_ids"][row][own["attention_mask"][row].bool()].to(device())
        count = int(own["response_mask"][row].sum())
        options = {"use_cache": False, "logits_to_keep": count + 1}
        logits = torch.func.functional_call(model, values, (ids[None],), options).logits[0, :-1]
        return logits.log_softmax(dim=-1).gather(-1, ids[-count:, None])[:, 0]

    # The loss is a mean over each micro-batch's tokens. Factors that all tokens have in common cancel in a share.
    counts = own["response_mask"].view(-1, setup.micro * setup.width).sum(dim=1).repeat_interleave(setup.micro)
    cotangents = [(-own["advantages"][row] / counts[row])[mask.bool()] for row, mask in enumerate(own["response_mask"])]
    for row, each in enumerate(cotangents):
        log_probs(weights, row).backward(each.to(device()))
    whole = {name: each.grad for name, each in weights.items()}
    for each in whole.values():
        dist.all_reduce(each)

    def along_whole(gradient):
        return sum(float(a.flatten() @ b.flatten()) for a, b in zip(gradient, whole.values(), strict=True))

    shares = torch.zeros(own["response_mask"].shape, dtype=torch.float64)
    for row, each in enumerate(cotangents):
        if oracle == "backward":
            gradients = (
                torch.autograd.grad(y, [*weights.values()], retain_graph=True) for y in log_probs(weights, row)
            )
            slopes = torch.tensor([along_whole(gradient) for gradient in gradients])
        else:
            with torch.no_grad():
                slopes = torch.func.jvp(lambda values, row=row: log_probs(values, row), (weights,), (whole,))[1].cpu()
        shares[row, : len(each)] = each * slopes
    return _live_of_all_ranks(case, shares / along_whole(whole.values()))


def _own(case):
    return case.own_data().batch


def _live_of_all_ranks(case, shares):
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, shares[_own(case)["response_mask"].bool()])
    return torch.cat(by_rank)
