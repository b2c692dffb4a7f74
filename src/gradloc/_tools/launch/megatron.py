"""The checks that Megatron's parallel sizes fit the GPUs and the model."""

from collections.abc import Iterator
from typing import Any

from gradloc._tools.launch import model
from gradloc._tools.launch.rules import divides, is_count

_TENSOR, _PIPELINE, _CONTEXT = "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"
_VIRTUAL, _EXPERT = "virtual_pipeline_model_parallel_size", "expert_model_parallel_size"
_EXPERT_TENSOR = "expert_tensor_parallel_size"
# With any of these, the stages need not have equally many layers.
_UNEVEN = (
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
    "pipeline_model_parallel_layout",
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def counts(actor: Any) -> dict[str, Any]:
    """The sizes that must be whole numbers, by their names in a message. Two of them may be null."""
    names = [_TENSOR, _PIPELINE, _CONTEXT, _EXPERT]
    names += [name for name in (_VIRTUAL, _EXPERT_TENSOR) if actor.megatron[name] is not None]
    return {f"actor.megatron.{name}": actor.megatron[name] for name in names}


def peers(actor: Any) -> int:
    """How many ranks hold the same rows."""
    return int(actor.megatron[_TENSOR] * actor.megatron[_PIPELINE] * actor.megatron[_CONTEXT])


def problems(config: Any, gpus: int, gpus_name: str) -> Iterator[str]:
    actor = config.actor_rollout_ref.actor
    sizes = actor.megatron
    tensor, stages, experts = sizes[_TENSOR], sizes[_PIPELINE], sizes[_EXPERT]
    yield from divides(peers(actor), "Megatron's tensor, pipeline and context sizes multiplied", gpus, gpus_name)
    if experts > 1 or sizes[_EXPERT_TENSOR]:
        name = f"Megatron's expert, pipeline and expert-tensor sizes multiplied, the last being {_TENSOR} if unset"
        yield from divides(experts * stages * (sizes[_EXPERT_TENSOR] or tensor), name, gpus, gpus_name)
    if sizes[_VIRTUAL] and stages == 1:
        yield f"a virtual pipeline needs a real one: raise actor.megatron.{_PIPELINE}, or set {_VIRTUAL}=null"
    if sizes[_CONTEXT] > 1 and not sizes.use_remove_padding:
        yield "context parallelism needs packed rows: set actor.megatron.use_remove_padding=True"
    yield from _against_model(sizes, model.architecture(str(config.actor_rollout_ref.model.path), download=True))


def micro_batch_problems(actor: Any, count: int) -> Iterator[str]:
    """`count` is how many micro-batches of a fixed size a rank has in a mini-batch."""
    if actor.megatron[_VIRTUAL]:
        name = "under a virtual pipeline, a rank's number of micro-batches"
        yield from divides(actor.megatron[_PIPELINE], f"actor.megatron.{_PIPELINE}", count, name)


def _against_model(sizes: Any, fields: dict[str, Any]) -> Iterator[str]:
    heads = next((name for name in ("num_key_value_heads", "num_attention_heads") if is_count(fields.get(name))), None)
    if heads:
        yield from divides(sizes[_TENSOR], f"actor.megatron.{_TENSOR}", fields[heads], f"the model's {heads}")
    uneven = any(sizes.override_transformer_config.get(name) for name in _UNEVEN)
    if is_count(layers := fields.get("num_hidden_layers", 0)) and not uneven:
        name = f"actor.megatron.{_PIPELINE}" + (", times its virtual size" if sizes[_VIRTUAL] else "")
        yield from divides(sizes[_PIPELINE] * (sizes[_VIRTUAL] or 1), name, layers, "the model's num_hidden_layers")
    if experts := next((fields[name] for name in _EXPERT_COUNTS if is_count(fields.get(name))), None):
        yield from divides(sizes[_EXPERT], f"actor.megatron.{_EXPERT}", experts, "the model's number of experts")
        if sizes[_TENSOR] > 1 and not sizes.sequence_parallel:
            yield "experts under tensor parallelism need actor.megatron.sequence_parallel=True: set it"
    elif fields and sizes[_EXPERT] > 1 and not any("expert" in name and fields[name] for name in fields):
        yield f"the model has no experts: set actor.megatron.{_EXPERT}=1"
