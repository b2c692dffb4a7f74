"""Examples from a file, as micro-batches of either verl."""

from typing import Any

import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor

from gradloc._diagnose.advice import Host
from gradloc.hosts._examples import Chat, Rows, chat_tokens
from gradloc.hosts._verl_host import THINKING


def render(host: Host, prompt: str | Chat) -> list[int]:
    options = {"enable_thinking": host.config[THINKING]} if THINKING in host.config else {}
    return chat_tokens(host.tokenizer, prompt, **options)


def padded(rows: Rows) -> TensorDict:
    """For verl 0.7.0."""
    columns = {name: getattr(rows, name) for name in ("input_ids", "attention_mask", "position_ids", "responses")}
    return TensorDict(columns, batch_size=len(rows.input_ids))


def options_of(micro_batch: TensorDict) -> dict[str, Any]:
    """What a jagged micro-batch holds for all of its rows, such as the temperature and how to pad."""
    found = {key: each.data for key in micro_batch.keys() if isinstance(each := micro_batch.get(key), NonTensorData)}  # noqa: SIM118
    temperature = micro_batch["temperature"]
    found["temperature"] = float(temperature.flatten()[0]) if isinstance(temperature, Tensor) else temperature
    return {key: value for key, value in found.items() if key not in ("max_response_len", "forced_max_seqlen")}


def jagged(rows: Rows, options: dict[str, Any]) -> TensorDict:
    """For today's verl."""
    from verl.utils import tensordict_utils

    real, start = rows.attention_mask.bool(), rows.input_ids.shape[1] - rows.weights.shape[1]
    columns = {
        "input_ids": (rows.input_ids, real),
        "position_ids": (rows.position_ids, real),
        "prompts": (rows.input_ids[:, :start], real[:, :start]),
        "responses": (rows.responses, real[:, start:]),
        **dict.fromkeys(("response_mask", "loss_mask"), (rows.attention_mask[:, start:], real[:, start:])),
    }
    nested: dict[str, Any] = {
        name: torch.nested.as_nested_tensor([row[kept] for row, kept in zip(*pair, strict=True)], layout=torch.jagged)
        for name, pair in columns.items()
    }
    return tensordict_utils.get_tensordict(nested, options)
