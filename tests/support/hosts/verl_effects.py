"""What a config does on the installed verl: its own loss, advantages, corrections and requests, on small input."""

import ast
import asyncio
import contextlib
import copy
import functools
import io
import warnings
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import verl
from hydra import compose, initialize_config_module
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from verl import DataProto
from verl.experimental.agent_loop import agent_loop
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.trainer.ppo.utils import need_critic
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass

from gradloc._diagnose.advice import Option, advise
from gradloc.hosts._verl_host import PluginHost, VerlHost
from gradloc.hosts._verl_settings import read_settings

PATCHED = version("verl") == "0.7.0"
HOST = VerlHost if PATCHED else PluginHost
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
LENGTHS, WIDTH = (2, 3, 12, 12, 12, 5, 4, 4), 12
MASK = torch.arange(WIDTH) < torch.tensor(LENGTHS)[:, None]
_BASE = (
    *(f"{ACTOR}.ppo_mini_batch_size=8", f"{ACTOR}.ppo_micro_batch_size_per_gpu=2", f"{ACTOR}.use_torch_compile=False"),
    f"{ACTOR}.ppo_epochs=2",  # with one update on a batch, verl 0.7.0 takes the ratio to be 1
    *(f"{ACTOR}.ppo_max_token_len_per_gpu=30", f"++{ACTOR}.spike_detection=False"),
    *(f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.n=4", "algorithm.adv_estimator=grpo"),
)


@functools.cache
def _composed(megatron):
    name = "ppo_megatron_trainer" if megatron and PATCHED else "ppo_trainer"
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose(name, [*["model_engine=megatron"] * (megatron and not PATCHED), *_BASE])


def pasted(config, overrides):
    """By Hydra's own parser and rules. Composing each config anew would take ten times as long."""
    config = copy.deepcopy(config)
    ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(list(overrides)), config)
    return config


def configured(*overrides, megatron=False):
    return pasted(_composed(megatron), overrides)


def host_of(config):
    host = HOST("verl", read_settings(config.actor_rollout_ref.actor))
    host.config = host.values_in(config)
    return host


def follow(config, change, value=None):
    """How the advice came out, `pasted`, `in force` or `words`, and the config after it."""
    options = (Option("Do it.", change, value), Option("In force.", only_if_on=None if value is not None else change))
    advice = advise(options, host_of(config))
    if not advice.overrides:
        return "in force" if advice.text == "In force." else "words", config
    after = pasted(config, advice.overrides)
    assert not advise(options, host_of(after)).overrides, "it is advised again"
    return "pasted", after


def columns(**given):
    """A batch on which trainer, rollout and reference agree, unless `given` says otherwise."""
    names = ("log_probs", "old_log_probs", "rollout_log_probs", "ref_log_prob")
    batch = {name: torch.full(MASK.shape, -12.0) for name in names}
    return batch | {"advantages": torch.ones(MASK.shape), "response_mask": MASK.long()} | given


def coefficients(config, **given):
    """The size of the loss's derivative by each token's log-prob, and by its entropy."""
    batch, correction = columns(**given), config.algorithm.rollout_correction
    outputs = torch.stack([batch.pop("log_probs"), torch.ones(MASK.shape)]).requires_grad_()
    if not config.actor_rollout_ref.rollout.calculate_log_probs:
        del batch["rollout_log_probs"]
    elif correction.bypass_mode:
        batch["old_log_probs"] = batch["rollout_log_probs"]
    else:
        batch = dict(compute_rollout_correction_and_add_to_batch(DataProto.from_dict(batch), correction)[0].batch)
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        return (_patched_update if PATCHED else _plugin_update)(actor_of(config), batch, outputs).abs()


def actor_of(config):
    """The actor's config as a worker builds it. That takes far longer than a loss, so it is kept."""
    if "_actor" not in vars(config):
        alone = OmegaConf.create(OmegaConf.to_container(config.actor_rollout_ref.actor, resolve=True))
        vars(config)["_actor"] = omega_conf_to_dataclass(alone)
    return vars(config)["_actor"]


def _patched_update(config, batch, outputs):
    from verl.workers.actor.dp_actor import DataParallelPPOActor

    gradients = []

    class OnATable(DataParallelPPOActor):
        def _forward_micro_batch(self, micro_batch, **_):
            log_probs, entropy = outputs[:, micro_batch["input_ids"][:, 0]]
            return entropy, log_probs

        def _optimizer_step(self):
            gradients.append(outputs.grad.clone())
            return torch.ones(())

    ids = torch.arange(len(MASK))[:, None].expand(MASK.shape)
    batch |= {"input_ids": ids, "responses": ids, "position_ids": ids, "attention_mask": MASK.long()}
    actor = OnATable(config, torch.nn.Module(), torch.optim.SGD([outputs]))
    actor.gradloc = None  # a preset can turn it on, and it has no model to watch here
    actor.update_policy(DataProto.from_dict(batch, meta_info={"temperature": 1.0}))
    return gradients[0]


def _plugin_update(config, batch, outputs):
    """The loss of each micro-batch, with the counts that the engine gives it. Each prompt has one token."""
    from verl.workers.utils.losses import ppo_loss

    def jagged(pieces):
        return torch.nested.as_nested_tensor(list(pieces), layout=torch.jagged)

    counts = {"dp_size": 1, "batch_num_tokens": int(batch["response_mask"].sum()), "global_batch_size": len(MASK)}
    for rows in torch.arange(len(MASK)).split(config.ppo_micro_batch_size_per_gpu):
        data = {name: jagged(column[row, MASK[row]] for row in rows) for name, column in batch.items()}
        data |= {"prompts": jagged(torch.zeros(1) for _ in rows), "responses": data["response_mask"]}
        log_probs, entropy = (
            jagged(torch.cat([each[row, MASK[row]], torch.zeros(1)]) for row in rows) for each in outputs
        )
        data = tensordict_utils.get_tensordict(data, counts)
        ppo_loss(config, {"log_probs": log_probs, "entropy": entropy}, data)[0].backward()
    return outputs.grad


def advantages(config):
    """For 32 prompts' responses, of which one has a reward of 1000 and the others 0 or 1."""
    size, algorithm = config.actor_rollout_ref.rollout.n, config.algorithm
    zeros = torch.zeros(32 * size, 2)
    rewards = zeros.clone()
    rewards[::2, -1], rewards[0, -1] = 1, 1000
    batch = {"token_level_rewards": rewards, "response_mask": zeros + 1}
    batch |= {"reward_baselines": zeros[:, 0]} if algorithm.adv_estimator == "remax" else {}
    batch |= {"values": zeros, "old_log_probs": zeros - 1, "sum_pi_squared": zeros + 0.5}
    batch |= {"prompts": zeros, "attention_mask": torch.ones(len(zeros), 4, dtype=torch.long)}
    groups = np.array([str(row // size) for row in range(len(zeros))], dtype=object)
    data = DataProto.from_dict(batch, {"uid": groups, "score": rewards.sum(dim=1).numpy()})
    by_std = algorithm.norm_adv_by_std_in_grpo
    return compute_advantage(data, algorithm.adv_estimator, 1.0, 1.0, size, by_std, algorithm).batch["advantages"]


def request(config):
    """The sampling parameters that the agent loop sends for a training prompt."""

    async def send(parameters, *_, **__):
        raise InterruptedError(parameters)

    worker = SimpleNamespace(config=config, rollout_config=config.actor_rollout_ref.rollout, _run_agent_loop=send)
    loop = getattr(agent_loop, "AgentLoopWorkerBase", agent_loop.AgentLoopWorker)
    generate = getattr(loop.generate_sequences, "__wrapped__", loop.generate_sequences)
    with pytest.raises(InterruptedError) as sent:
        asyncio.run(generate(worker, DataProto.from_dict({"prompts": torch.zeros(1, 1)})))
    return sent.value.args[0]


@functools.cache
def _server_arguments():
    source = Path(verl.__file__).parent / "workers/rollout/vllm_rollout/vllm_async_server.py"
    tables = (node for node in ast.walk(ast.parse(source.read_text())) if isinstance(node, ast.Dict))
    (table,) = (node for node in tables if "'logprobs_mode': " in ast.unparse(node))
    kept = [pair for pair in zip(table.keys, table.values, strict=True) if not pair[0] or pair[0].value in _ARGUMENTS]
    return ast.unparse(ast.Dict(*map(list, zip(*kept, strict=True))))


_ARGUMENTS = ("dtype", "logprobs_mode")


def engine(config):
    """What verl's server passes to vLLM. Its module needs vLLM, so its table of arguments is evaluated alone."""
    rollout = config.actor_rollout_ref.rollout
    return eval(
        _server_arguments(), {"self": SimpleNamespace(config=rollout), "engine_kwargs": rollout.engine_kwargs.vllm}
    )


def critic(config):
    with warnings.catch_warnings(action="ignore"):
        return need_critic(config) and (config.critic.loss_agg_mode, config.critic.get("loss_scale_factor"))


ASPECTS = {
    "loss": lambda config: coefficients(config).tolist(),
    "advantages": lambda config: advantages(config).tolist(),
    "sampling": lambda config: request(config) | {"logprobs": None},
    "engine": engine,
    "critic": critic,
}


def assert_nothing_else_changes(before, after, *changed):
    for name, aspect in ASPECTS.items():
        assert name in changed or after is before or aspect(before) == aspect(after), name
