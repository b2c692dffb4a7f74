"""A micro-batch of TRL's `GRPOTrainer`, in GradLoc's terms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from gradloc._batch import MicroBatch
from gradloc.hosts._trl_rewards import Rewards, Score

_INDEX, _IDENTITIES = "gradloc_index", "gradloc_identities"
_SAMPLE_COLUMNS = ("index", "id", "uid", "data_source")

# For each loss, what it divides a token's term by before gradient accumulation. TRL has these only inline.
_Divisor = Callable[[Any, dict[str, Any], Tensor], Tensor | float]
_DIVISORS: dict[tuple[str, ...], _Divisor] = {
    ("grpo", "sapo"): lambda _, __, mask: len(mask) * mask.sum(dim=1, keepdim=True).clamp(min=1),
    ("bnpo",): lambda _, __, mask: mask.sum().clamp(min=1),
    ("dr_grpo",): lambda trainer, _, mask: len(mask) * trainer.max_completion_length,
    ("luspo",): lambda _, __, mask: len(mask),
    ("dapo", "cispo", "vespo"): lambda trainer, inputs, _: (
        inputs["num_items_in_batch"].clamp(min=1)
        / (trainer.accelerator.num_processes * trainer.args.steps_per_generation)
    ),
}
LOSS_TYPES = {name: divisor for names, divisor in _DIVISORS.items() for name in names}


class _Identity(NamedTuple):
    row: int
    sample: dict[str, Any]
    group: tuple[int, int] | None
    reward: float
    parts: dict[str, float]


class _Numbered(Dataset[dict[str, Any]]):
    def __init__(self, examples: Any) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self._examples[index], _INDEX: int(index)}


def numbered_loader(trainer: Any, make_loader: Callable[..., Any], dataset: Any, *args: Any, **options: Any) -> Any:
    """Let each training example carry its place in the data set through the sampler's shuffle."""
    sampler = options.get("sampler_fn")
    streamed = isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__")
    if streamed or not options.get("is_training") or sampler is None or trainer.args.remove_unused_columns:
        return make_loader(dataset, *args, **options)
    return make_loader(_Numbered(dataset), *args, **options | {"sampler_fn": lambda _: sampler(dataset)})


def generate_with_identities(
    trainer: Any, scoring: Rewards, generate: Callable[..., dict[str, Any]], examples: list[dict[str, Any]]
) -> dict[str, Any]:
    """Add a list to the generation batch, which TRL then shuffles and splits along with its tensors."""
    samples = [_sample(example) for example in examples]
    plain = [{name: value for name, value in each.items() if name != _INDEX} for each in examples]
    batch, scores = scoring.of(partial(generate, plain))
    if len(batch["completion_ids"]) != len(examples):  # a subclass has filtered the rows
        return batch
    first, args = trainer.accelerator.process_index * len(examples), trainer.args
    # TRL leaves a row without a score out of its group's mean and deviation.
    groups = [
        None if scores and math.isnan(scores[row].reward) else (trainer._step, (first + row) // trainer.num_generations)
        for row in range(len(examples))
    ]
    scores = scores or [Score(math.nan, {})] * len(examples)
    if args.gradient_accumulation_steps % args.steps_per_generation:
        # A step may hold only part of a group, whose spread would mislead.
        scores = [each._replace(reward=math.nan) for each in scores]
    batch[_IDENTITIES] = [_Identity(row, samples[row], groups[row], *score) for row, score in enumerate(scores)]
    return batch


def _sample(example: dict[str, Any]) -> dict[str, Any]:
    own = {name: example[name] for name in _SAMPLE_COLUMNS if isinstance(example.get(name), str | int)}
    return ({"index": example[_INDEX]} if _INDEX in example else {}) | own


def describe(trainer: Any, inputs: dict[str, Any]) -> MicroBatch:
    """TRL derives some evidence from the forward pass itself. `complete` fills that in afterwards."""
    mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
    accumulation = trainer.current_gradient_accumulation_steps * trainer.accelerator.gradient_accumulation_steps
    weights = mask.float() / (LOSS_TYPES[trainer.loss_type](trainer, inputs, mask) * accumulation)
    identities = inputs.get(_IDENTITIES)
    rows, samples, groups, rewards, parts = zip(*identities, strict=True) if identities else (None,) * 5
    # Unless TRL corrects for them, it never checks that a `rollout_func` gave a log-prob for each token.
    sampled = getattr(inputs.get("sampling_per_token_logps"), "shape", None) == mask.shape
    corrected = trainer.use_vllm and trainer.vllm_importance_sampling_correction
    old = inputs.get("old_per_token_logps")
    return MicroBatch(
        input_ids=torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1).int(),
        attention_mask=torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1).bool(),
        weights=weights,
        advantages=inputs["advantages"].reshape(len(mask), -1).expand_as(mask),
        old_log_probs=torch.zeros_like(weights) if old is None else old,
        rollout_log_probs=torch.zeros_like(weights) if sampled else None,
        importance_weights=torch.ones_like(weights) if corrected else None,
        ref_log_probs=inputs.get("ref_per_token_logps") if trainer.beta else None,
        rows=rows,
        samples=samples,
        groups=groups,
        rewards=None if rewards is None else torch.tensor(rewards),
        reward_parts={name: torch.tensor([row[name] for row in parts]) for name in parts[0]} if parts else None,
    )


class Scoring:
    """TRL's call of the model, for probes to repeat. It keeps the ids and the mask only in the batch's narrow types."""

    def __init__(
        self, score: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], batch: MicroBatch
    ) -> None:
        self._score, self._options = score, options
        self._first: tuple[Any, ...] | None = args
        self._args = list(args)
        self._types: dict[int, torch.dtype] = {}
        for index, narrow in ((1, batch.input_ids), (2, batch.attention_mask)):  # after the model
            if narrow is not None and index < len(args) and getattr(args[index], "shape", None) == narrow.shape:
                self._args[index], self._types[index] = narrow.copy_(args[index]), args[index].dtype

    def __call__(self) -> Any:
        args, self._first = self._first, None
        if args is None:
            args = tuple(each.to(self._types[at]) if at in self._types else each for at, each in enumerate(self._args))
        return self._score(*args, **self._options)


def complete(trainer: Any, inputs: dict[str, Any], batch: MicroBatch, log_probs: Tensor) -> None:
    old = batch.old_log_probs
    assert old is not None
    if inputs.get("old_per_token_logps") is None:  # on policy, TRL spares itself that pass
        old.copy_(log_probs)
    if batch.rollout_log_probs is not None:
        sampled = inputs["sampling_per_token_logps"]
        batch.rollout_log_probs.copy_(torch.where(sampled.isnan(), old, sampled))  # NaN: vLLM gave no score
        if batch.importance_weights is not None:
            gaps = torch.where(batch.weights > 0, old - batch.rollout_log_probs, 0)
            batch.importance_weights.copy_(_correction(trainer, gaps))


def _correction(trainer: Any, gaps: Tensor) -> Tensor:
    """The importance weights, as evidence for a cause. The gradient that is searched never depends on them."""
    level, treatment = trainer.vllm_importance_sampling_mode.split("_")
    ratios = (gaps.sum(dim=1, keepdim=True) if level == "sequence" else gaps).exp()
    low, high = trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max
    bounded = ratios.clamp(low or 0, math.inf if high is None else high)
    return bounded if treatment == "truncate" else torch.where(bounded == ratios, ratios, 0)
