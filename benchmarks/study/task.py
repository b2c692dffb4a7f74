"""The task, the model that learns it, and its sampler.

A prompt names one of four maps and a place on it. The response is a walk, and earns 1 if every step follows a road.
The warm start imitates a teacher whose maps have false roads, which only the reward can reveal.
"""

import copy
import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

PLACES, MAPS, ROADS, FALSE_ROADS = 16, 4, 4, 2
# Token ids: the places, the maps, and one spare id for the planted dead embedding row.
SPARE = PLACES + MAPS
PROMPT = 2
_TEACHER_SUCCESS = 0.3
_WARM_START_STEPS = 400

_ORDER = torch.rand(MAPS, PLACES, PLACES, generator=torch.Generator().manual_seed(0)).argsort(-1)
_IS_ROAD = _ORDER < ROADS
_IS_FALSE_ROAD = (_ORDER >= ROADS) & (_ORDER < ROADS + FALSE_ROADS)


@dataclass
class Rollout:
    input_ids: Tensor
    mask: Tensor
    log_probs: Tensor
    rewards: Tensor


def draw_prompts(count: int, generator: torch.Generator) -> Tensor:
    maps = torch.randint(PLACES, SPARE, (count,), generator=generator)
    return torch.stack([maps, torch.randint(PLACES, (count,), generator=generator)], dim=1)


def reward(input_ids: Tensor, mask: Tensor) -> Tensor:
    walk = input_ids[:, PROMPT - 1 :]
    places = walk.clamp(max=PLACES - 1)
    on_road = _IS_ROAD[input_ids[:, :1] - PLACES, places[:, :-1], places[:, 1:]] & (walk[:, 1:] < PLACES)
    return (on_road | (mask == 0)).all(1).float()


@torch.no_grad()
def roll_out(model: LlamaForCausalLM, prompts: int, group: int, length: int, generator: torch.Generator) -> Rollout:
    """Sample `group` walks for each prompt. Each prompt's walks end after between `length / 2` and `length` steps."""
    ids = [draw_prompts(prompts, generator).repeat_interleave(group, 0)]
    lengths = torch.randint(length // 2, length + 1, (prompts, 1), generator=generator).repeat_interleave(group, 0)
    cache, chosen = DynamicCache(), []
    for _ in range(length):
        # A collapsed model can overflow. Its samples are then arbitrary, and the run goes on.
        log_probs = model(ids[-1], past_key_values=cache).logits[:, -1].float().nan_to_num(0, 0, 0).log_softmax(-1)
        ids.append(torch.multinomial(log_probs.exp(), 1, generator=generator))
        chosen.append(log_probs.gather(1, ids[-1]))
    input_ids, mask = torch.cat(ids, 1), (torch.arange(length) < lengths).long()
    return Rollout(input_ids, mask, torch.cat(chosen, 1), reward(input_ids, mask))


@torch.no_grad()
def copy_rounded(model: LlamaForCausalLM, into: LlamaForCausalLM, bits: int) -> None:
    """Refresh a sampler whose matrices hold `bits`-bit integers, with one scale for each row."""
    for source, target in zip(model.parameters(), into.parameters(), strict=True):
        unit = source.abs().amax(-1, keepdim=True).clamp_min(1e-30) / (2 ** (bits - 1) - 1)
        target.copy_((source / unit).round() * unit if source.ndim == 2 else source)


def warm_model(length: int) -> LlamaForCausalLM:
    """A fresh copy of the warm start for walks of up to `length` steps."""
    return copy.deepcopy(_warm_start(length))


@functools.cache
def _warm_start(length: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0)
    config = LlamaConfig(
        vocab_size=SPARE + 1,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        rms_norm_eps=1e-12,
        initializer_range=0.1,
        tie_word_embeddings=False,
    )
    model = LlamaForCausalLM(config)
    right = _TEACHER_SUCCESS ** (1 / (0.75 * length))
    teacher = _IS_ROAD * right / ROADS + _IS_FALSE_ROAD * (1 - right) / FALSE_ROADS
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, _WARM_START_STEPS)
    for _ in range(_WARM_START_STEPS):
        ids = draw_prompts(384 // length, generator)
        maps = ids[:, :1] - PLACES
        for _ in range(length - 1):
            ids = torch.cat([ids, torch.multinomial(teacher[maps[:, 0], ids[:, -1]], 1, generator=generator)], 1)
        log_probs = model(ids, use_cache=False).logits[:, PROMPT - 1 :].log_softmax(-1)
        loss = -(teacher[maps, ids[:, PROMPT - 1 :]] * log_probs[..., :PLACES]).sum(-1).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model
