"""Planted faults, each with its right answer. A fault changes a `Case` and returns what should be found."""

import contextlib
import math
from dataclasses import dataclass, replace

import torch

from gradloc._backends.parking import local
from support.case import MARK


@dataclass(frozen=True)
class Expected:
    verdict: str | None  # None: no spike
    cause: str | None = None
    tokens: tuple = ()  # (row, position in the response)
    rows: tuple = ()
    inputs: tuple = ()  # (row, position in input_ids)


def _token(case):
    row = case.any_row()
    return row, case.unsure_position(row)


def _mismatch(case, where, nats):
    case.batch["rollout_log_probs"][where] -= nats
    case.batch["rollout_is_weights"][where] *= math.exp(nats)


def _off_policy(case, **config):
    """With a single update the ratio is 1 by construction, unless verl is told to use the given log-probs."""
    case.configure(use_rollout_log_probs=True, **config)


def _at_mark(model, layer, change):
    """Apply `change(hidden, marked)` to a layer's output."""
    seen = {}
    model.get_input_embeddings().register_forward_hook(
        lambda _, args, __: seen.update(marked=args[0][..., None] == MARK)
    )
    layer.register_forward_hook(lambda _, __, output: change(output, seen["marked"]))


def _amplify_at_mark(model, layer, factor):
    def amplify(hidden, marked):
        if hidden.requires_grad:
            hidden.register_hook(lambda grad: torch.where(marked, grad * factor, grad))

    _at_mark(model, layer, amplify)


def _mark(case, places, alteration):
    for place in places:
        case.batch["input_ids"][place] = MARK
    case.alterations.append(alteration)
    case.rescore()


def token_mismatch(case, nats=7.0):
    token = _token(case)
    _mismatch(case, token, nats)
    return Expected("tokens", "token_mismatch", tokens=(token,))


def sequence_mismatch(case, nats=5.5):
    row = case.any_row()
    case.batch["rollout_log_probs"][row] -= nats / case.length(row)
    case.batch["rollout_is_weights"][row] = math.exp(nats)
    return Expected("sequence", "sequence_mismatch", rows=(row,))


def _stale(case, advantage, nats):
    token = _token(case)
    case.batch["old_log_probs"][token] -= nats
    case.batch["rollout_log_probs"][token] -= nats
    case.batch["advantages"][token[0]] = advantage * case.batch["response_mask"][token[0]]
    return token


def ratio_explosion(case, nats=7.0):
    _off_policy(case, clip_ratio_high=1e9)
    return Expected("tokens", "ratio_explosion", tokens=(_stale(case, 0.8, nats),))


def open_dual_clip(case):
    _off_policy(case, clip_ratio_c=1e9)
    return Expected("tokens", "ratio_explosion", tokens=(_stale(case, -0.8, 7.0),))


def clipped_ratio(case):
    _off_policy(case)
    _stale(case, 0.8, 11.5)
    return Expected(None)


def advantage_outlier(case, factor=2000.0):
    row = case.any_row()
    case.batch["advantages"][row] *= factor
    return Expected("sequence", "advantage_outlier", rows=(row,))


def kl_term(case, kind="mse"):
    case.configure(use_kl_loss=True, kl_loss_type=kind, kl_loss_coef=20.0)
    token = _token(case)
    case.batch["ref_log_prob"][token] += 20
    return Expected("tokens", "kl_term", tokens=(token,))


def clamped_kl(case):
    kl_term(case, "low_var_kl")
    return Expected(None)


def nan_advantage(case, name="advantages", value=math.nan):
    token = _token(case)
    case.batch[name][token] = value
    return Expected("tokens", "nonfinite", tokens=(token,))


def infinite_weight(case):
    return nan_advantage(case, "rollout_is_weights", math.inf)


def nan_under_geo_mean(case):
    case.setup = replace(case.setup, loss="geo_mean")
    return Expected("sequence", "nonfinite", rows=(nan_advantage(case).tokens[0][0],))


def infinite_old_log_prob(case):
    _off_policy(case)
    nan_advantage(case, "old_log_probs", -math.inf)
    return Expected(None)


def nan_in_padding(case):
    token = tuple(case.random.choice((case.batch["response_mask"] == 0).nonzero().tolist()))
    case.batch["advantages"][token] = math.nan
    return Expected("tokens", "nonfinite", tokens=(token,))


def activation_overflow(case):
    row, position = _token(case)

    def overflow(model):
        _at_mark(
            model,
            model.model.layers[1].mlp,
            lambda hidden, marked: hidden * torch.where(marked, math.inf, 1).to(hidden),
        )

    case.batch["input_ids"][row, case.setup.prompt + position - 1] = MARK
    case.rescore()
    case.alterations.append(overflow)
    return Expected("sequence", "nonfinite", rows=(row,))


def dead_embedding(case, places=None, factor=1e-3):
    def shrink(model):
        embedding = model.get_input_embeddings()
        if embedding.padding_idx == MARK:  # as in the pretrained model; that row would get no gradient
            embedding.padding_idx = None
        with torch.no_grad():
            embedding.weight[MARK] *= factor
        for module in model.modules():
            if hasattr(module, "variance_epsilon"):
                module.variance_epsilon = 1e-6 * factor**2

    if places is None:
        row, position = _token(case)
        places = [(row, case.setup.prompt + position - 1)]
    _mark(case, places, shrink)
    return Expected("input", "layer_explosion", inputs=tuple(places))


def dead_embedding_in_prompt(case):
    return dead_embedding(case, [(case.any_row(), case.setup.prompt - 3)])


def dead_embedding_in_every_row(case):
    return dead_embedding(case, [(row, case.setup.prompt - 3) for row in range(len(case.batch["input_ids"]))])


def shallow_amplifier(case, factor=1000.0, token=None):
    row, position = token or _token(case)
    place = (row, case.setup.prompt + position - 1)
    _mark(case, [place], lambda model: _amplify_at_mark(model, model.model.layers[0], factor))
    return Expected("input", "layer_explosion", inputs=(place,))


def hidden_token(case, factor=1000.0):
    """The whole model amplifies one loss token, which its weights do not show. No layer stands out."""
    row, position = _token(case)
    place = (row, case.setup.prompt + position - 1)
    _mark(case, [place], lambda model: _amplify_at_mark(model, model.lm_head, factor))
    return Expected("tokens", None, tokens=((row, position),))


def steep_tokens(case, count=5, factor=1000.0):
    """At a few positions the logits are the same, but far steeper in the output layer's weights.

    The forward pass really has that slope. Neither the tokens' weights nor the signal at the embedding show it.
    """
    tokens = [
        (row, case.unsure_position(row)) for row in case.random.sample(range(len(case.batch["input_ids"])), count)
    ]

    def steepen(model):
        start, seen = model.lm_head.weight.detach().clone(), {}
        model.lm_head.register_forward_pre_hook(lambda _, args: seen.update(hidden=args[0].detach()))

        def change(logits, marked):
            moved = torch.nn.functional.linear(seen["hidden"], model.lm_head.weight - start.to(model.lm_head.weight))
            return logits + marked * factor * moved

        _at_mark(model, model.lm_head, change)

    _mark(case, [(row, case.setup.prompt + position - 1) for row, position in tokens], steepen)
    return Expected("tokens", None, tokens=tuple(tokens))


def backward_only_tokens(case, count=5, factor=5000.0):
    """The output layer's weights get far too much from a few positions. No forward pass or signal shows it."""
    tokens = [
        (row, case.unsure_position(row)) for row in case.random.sample(range(len(case.batch["input_ids"])), count)
    ]

    def amplify(model):
        seen = {}
        model.lm_head.register_forward_pre_hook(lambda _, args: seen.update(hidden=args[0].detach()))

        def change(logits, marked):
            again = torch.nn.functional.linear(seen["hidden"], model.lm_head.weight)
            return logits + marked * factor * (again - again.detach())

        _at_mark(model, model.lm_head, change)

    _mark(case, [(row, case.setup.prompt + position - 1) for row, position in tokens], amplify)
    return Expected("tokens", None, tokens=tuple(tokens))


def hidden_tokens_in_one_row(case):
    row = case.any_row()
    tokens = [(row, position) for position in sorted(case.random.sample(range(case.length(row)), 3))]
    places = [(row, case.setup.prompt + position - 1) for _, position in tokens]
    _mark(case, places, lambda model: _amplify_at_mark(model, model.lm_head, 5000))
    return Expected("tokens", None, tokens=tuple(tokens))


def backward_pass_grows(case):
    def amplify(_, __, logits):
        if logits.requires_grad:
            logits.register_hook(lambda grad: 20 * grad)

    case.alterations.append(lambda model: model.lm_head.register_forward_hook(amplify))
    return Expected("diffuse")


def culprit_in_a_collapse(case):
    case.batch["advantages"] *= 20
    return token_mismatch(case, 12)


def short_response(case):
    """Needs micro-batches of one long row, and the `auto` threshold."""
    row = case.any_row()
    case.batch["response_mask"][row, 2:] = 0
    return Expected("sequence", "aggregation_weight", rows=(row,))


def everything_grows(case):
    case.batch["advantages"] *= 50
    return Expected("diffuse", "unknown")


def everything_grows_alike(case):
    batch, prompt = case.batch, case.setup.prompt
    batch["input_ids"][:, prompt:] = 7 * batch["attention_mask"][:, prompt:]
    batch["advantages"] = batch["advantages"].abs() * 10
    case.rescore()
    return Expected("diffuse")


def glitch(case, value=1e3):
    @contextlib.contextmanager
    def corrupt_once(run):
        step = run.actor.gradloc.step if getattr(run.actor, "gradloc", None) else None
        inner = step or run.actor._optimizer_step

        def corrupted(*args):
            local(next(run.model.parameters()).grad).view(-1)[:5] += value
            return inner(*args)

        owner, name = (run.actor.gradloc, "step") if step else (run.actor, "_optimizer_step")
        setattr(owner, name, corrupted)
        yield
        delattr(owner, name)

    case.while_training = corrupt_once
    return Expected("unattributed", "not_reproducible")


def nan_glitch(case):
    return glitch(case, math.nan)


def several_culprits(case):
    """On the first and last rank, in different micro-batches, and at both ends of one row."""
    last = len(case.batch["input_ids"]) - 1
    tokens = [(0, 0), (0, case.length(0) - 1), (last, case.unsure_position(last)), (3, case.unsure_position(3))]
    for token in tokens:
        _mismatch(case, token, 6.2 + case.random.random() / 2)
    return Expected("tokens", "token_mismatch", tokens=tuple(tokens))


def small_behind_large(case):
    large, small = (
        (row, case.unsure_position(row)) for row in case.random.sample(range(len(case.batch["input_ids"])), 2)
    )
    _mismatch(case, large, 7 + math.log(10_000))
    _mismatch(case, small, 7)
    return Expected("tokens", "token_mismatch", tokens=(large, small))


def hidden_behind_large(case):
    small = hidden_token(case).tokens[0]
    row = (small[0] + 3) % len(case.batch["input_ids"])
    large = (row, case.unsure_position(row))
    _mismatch(case, large, 7 + math.log(10_000))
    return Expected("tokens", "token_mismatch", tokens=(large, small))


def cancelling_pair(case):
    batch, shared = case.batch, case.setup.prompt + 6
    for name in ("input_ids", "attention_mask"):
        batch[name][1, :shared] = batch[name][0, :shared]
    case.rescore()
    batch["advantages"][0, 5], batch["advantages"][1, 5] = 5000, -5000
    return Expected(None)


def culprit_beside_cancelling_pair(case):
    cancelling_pair(case)
    row = case.random.randrange(2, len(case.batch["input_ids"]))
    token = (row, case.unsure_position(row))
    _mismatch(case, token, 7)
    return Expected("tokens", "token_mismatch", tokens=(token,))


def culprit_beside_certain_token(case):
    """The larger weight is on a token that the model is nearly sure of."""
    row, position = _token(case)
    column = case.setup.prompt + position
    boost = torch.nn.functional.one_hot(case.batch["input_ids"][row, column], case.model().config.vocab_size) * 22
    _mark(
        case,
        [(row, column - 1)],
        lambda model: _at_mark(model, model.lm_head, lambda logits, marked: logits + marked * boost.to(logits)),
    )
    _mismatch(case, (row, position), 10)
    other = (row + 1) % len(case.batch["input_ids"])
    token = (other, case.unsure_position(other))
    _mismatch(case, token, 7)
    return Expected("tokens", "token_mismatch", tokens=(token,))


def masked_micro_batch(case):
    case.batch["response_mask"][: case.setup.micro] = 0
    return Expected(None)


def idle_rank(case):
    case.batch["response_mask"][-case.setup.rows :] = 0
    return Expected(None)


def no_advantages(case):
    case.batch["advantages"] *= 0
    return Expected(None)
