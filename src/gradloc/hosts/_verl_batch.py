"""A jagged micro-batch of verl's engine, in GradLoc's terms. It is read while it is still on the CPU."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from verl.trainer.ppo.core_algos import agg_loss
from verl.utils import tensordict_utils
from verl.workers.utils.padding import no_padding_2_padding

from gradloc._backends.devices import on_device
from gradloc._batch import MicroBatch
from gradloc.hosts._verl_rewards import FIELDS_KEY, RewardFields, rewards_in
from gradloc.hosts._verl_settings import ROW_KEY, sample_in

# verl's trainer fills a batch up to a size that it can divide. Of what marks those rows, only their uid gets here.
_FILLER_UID = re.compile("pad[0-9a-f]{32}")


class Layout:
    """Where the response's tokens lie in outputs that cover prompt and response, with all rows end to end."""

    def __init__(self, micro_batch: Any, device: torch.device) -> None:
        ids = micro_batch["input_ids"]
        # Counted from 1, so that padding gets the spare slot 0. verl's own slicing says which place goes where.
        places = no_padding_2_padding(torch.arange(1, len(ids.values()) + 1, device=ids.device), micro_batch)
        lengths = (places > 0).sum(dim=1, keepdim=True)
        self.device, self.width = device, places.shape[1]
        self._first_places, self._lengths = on_device(places[:, :1].clone(), device), on_device(lengths, device)

        starts, stops = ids.offsets()[:-1, None], ids.offsets()[1:, None]
        splits = stops - lengths
        columns = splits + torch.arange(-int((splits - starts).max()), self.width, device=ids.device)
        attended = (columns >= starts) & (columns < stops)
        self.input_ids = on_device((ids.values()[columns * attended] * attended).int(), device)
        self.attention_mask = on_device(attended, device)
        self._firsts: list[int] = (starts - columns[:, :1]).flatten().tolist()

    @property
    def _places(self) -> Tensor:
        """They are worked out each time, since a layout is kept until its step ends."""
        columns = torch.arange(self.width, device=self.device)
        return (self._first_places + columns) * (columns < self._lengths)

    def responses(self, jagged: Tensor) -> Tensor:
        """(rows, width), with zeros as padding."""
        places = self._places
        return pad(jagged.values(), (1, 0)).gather(0, places.flatten()).view_as(places)

    def with_responses(self, jagged: Tensor, responses: Tensor) -> Tensor:
        """The same values as `jagged`, but the response's gradient passes through `responses`."""
        values = pad(jagged.values(), (1, 0)).scatter(0, self._places.flatten(), responses.flatten())
        return torch.nested.nested_tensor_from_jagged(values[1:], jagged.offsets())  # type: ignore[attr-defined]

    def padded(self, column: Tensor | None) -> Tensor | None:
        """A column of the batch that covers the response. The legacy trainer's are padded already."""
        if column is not None and column.is_nested:
            column = torch.nested.to_padded_tensor(column, 0, (column.shape[0], self.width))
        return None if column is None else on_device(column, self.device)

    def by_input(self, jagged: Tensor) -> Tensor:
        """A column over prompt and response, in the layout of `input_ids` and on the CPU. Rows may end early."""
        padded = jagged.values().new_zeros(*self.input_ids.shape, *jagged.shape[2:])
        for row, first, part in zip(padded, self._firsts, jagged.unbind(), strict=True):
            row[first : first + len(part)] = part[: len(row) - first]
        return padded


def describe(micro_batch: Any, layout: Layout, config: Any, fields: RewardFields) -> MicroBatch:
    def column(name: str) -> Any:
        return layout.padded(micro_batch.get(name, None))

    listed = {name: _listed(micro_batch, name) for name in ("index", "uid", "data_source", "extra_info")}
    names = {name: values for name, values in listed.items() if values is not None}
    rewards = layout.padded(rewards_in(micro_batch))
    groups = [str(uid) for uid in names["uid"]] if "uid" in names else None
    filler = [_FILLER_UID.fullmatch(uid) is not None for uid in groups or ()]
    return MicroBatch(
        input_ids=layout.input_ids,
        attention_mask=layout.attention_mask,
        weights=_weights(column("response_mask").bool(), micro_batch, config),
        advantages=column("advantages"),
        old_log_probs=column("old_log_probs"),
        rollout_log_probs=column("rollout_log_probs"),
        importance_weights=column("rollout_is_weights"),
        ref_log_probs=column("ref_log_prob") if config.use_kl_loss else None,
        rows=_listed(micro_batch, ROW_KEY),
        samples=[sample_in(names, row) for row in range(len(micro_batch))],
        groups=groups,
        rewards=None if rewards is None else rewards.sum(dim=-1),
        reward_parts=fields.parts(_reward_fields(micro_batch), len(micro_batch)),
        filler_rows=torch.tensor(filler) if any(filler) else None,
        rollout_routes=_rollout_routes(micro_batch, layout, config),
    )


def _reward_fields(micro_batch: Any) -> dict[str, list[Any]]:
    """The legacy trainer has a column for each field, and today's keeps each row's fields together."""
    if names := tensordict_utils.get(micro_batch, FIELDS_KEY):
        return {name: values for name in names if (values := _listed(micro_batch, name)) is not None}
    extras = _listed(micro_batch, "extra_fields") or ()
    rows = [(each.get("reward_extra_info") if isinstance(each, dict) else None) or {} for each in extras]
    return {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}


def _rollout_routes(micro_batch: Any, layout: Layout, config: Any) -> Tensor | None:
    """Under the routing replay R2, the same column holds the trainer's own routes from its scoring pass."""
    routes, replay = micro_batch.get("routed_experts", None), getattr(config.get("megatron"), "router_replay", None)
    if routes is None or getattr(replay, "mode", None) == "R2":
        return None
    return layout.by_input(routes) if routes.is_nested else routes


def _listed(micro_batch: Any, name: str) -> list[Any] | None:
    values = tensordict_utils.get(micro_batch, name)
    if isinstance(values, Tensor):
        values = [each.tolist() for each in values.unbind()]
    return values if isinstance(values, list) and len(values) == len(micro_batch) else None


def _weights(mask: Tensor, micro_batch: Any, config: Any) -> Tensor:
    """Differentiate verl's own aggregation, so that there is no second copy of it."""
    loss = config.policy_loss.get("loss_mode", "vanilla")
    sizes = {name: micro_batch[name] for name in ("dp_size", "batch_num_tokens", "global_batch_size")}
    if loss == "geo_mean":  # a plain mean over the micro-batch's rows
        sizes = {"global_batch_size": len(mask)}
    mode = "seq-mean-token-mean" if loss in ("sapo", "geo_mean") else config.loss_agg_mode
    ones = torch.ones(mask.shape, device=mask.device, requires_grad=True)
    total = agg_loss(ones, mask, mode, loss_scale_factor=config.loss_scale_factor, **sizes)
    return torch.where(mask, torch.autograd.grad(total, ones)[0], 0)
