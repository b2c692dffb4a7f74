"""What watching Megatron takes under either version of verl. Only a run on Megatron imports it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import (
    ChainedOptimizer,
    DistributedOptimizer,
    Float16OptimizerWithFloat16Params,
    FP32Optimizer,
)
from megatron.core.utils import get_model_config
from torch import Tensor, nn

from gradloc._backends.megatron.backend import Describe, MegatronBackend, bound
from gradloc._backends.megatron.model import language_models, optimizers_in
from gradloc._backends.megatron.passes import Forward
from gradloc._diagnose.advice import Host
from gradloc._watcher.monitor import Monitor
from gradloc._watcher.outcome import Outcome
from gradloc.hosts import _startup

_OPTIMIZERS = (ChainedOptimizer, DistributedOptimizer, Float16OptimizerWithFloat16Params, FP32Optimizer)
_MEGATRON = "actor_rollout_ref.actor.megatron"
# Fields of Megatron's config, each with what a probe could not do under it.
_UNSUPPORTED = {
    "fp8": "a probe would change FP8's scaling history",
    "fp4": "a probe would change FP4's scaling history",
    "mtp_num_layers": "the loss of multi-token prediction belongs to no token that GradLoc sees",
    "overlap_moe_expert_parallel_comm": "that schedule runs layers past GradLoc's hooks",
    "cuda_graph_impl": "a captured graph runs layers past GradLoc's hooks",
}


class MegatronWatch:
    """A monitor on a Megatron model. Every rank builds one at the same time."""

    def __init__(self, chunks: Sequence[nn.Module], optimizer: Any, host: Host) -> None:
        _startup.refuse(list(_problems(chunks, optimizer)))
        self._backend = MegatronBackend(chunks, optimizer)
        self._scaler, self._clip = _Scaler(optimizer), optimizers_in(optimizer)[0].config.clip_grad or None
        self.monitor, self.rank = Monitor(self._backend, host), self._backend.topology.rank
        self._host_step: Callable[..., Any]

    def tap(self, schedule: Callable[..., Any], describe: Describe) -> Callable[..., Any]:
        """The same schedule, with its passes recorded."""

        def tapped(**options: Any) -> Any:
            self._host_step = options["forward_step_func"]
            return self.monitor.record_all(partial(self._backend.record, schedule, describe, **options))

        return tapped

    def forward_of(self, micro_batch: Any) -> Forward:
        """The host's latest forward pass in training, on another micro-batch."""
        return bound(self._host_step, micro_batch)

    def finish_step(self, global_step: int, epoch: int) -> Outcome:
        outcome = self.monitor.finish_step(global_step, epoch=epoch, scaler=self._scaler, grad_clip=self._clip)
        if self.monitor.overflowed:
            # Megatron would skip this step and lower its scale, as is routine in float16, but verl would then raise.
            self._scaler.update()
            outcome = replace(outcome, apply=False)
        if not outcome.apply:
            self.withhold()
        return outcome

    def withhold(self) -> None:
        """Also call it for each step that runs after a stop."""
        self._backend.withhold()

    def check_norm(self, norm: Tensor | float | None) -> None:
        if norm is not None and self._clip is not None:  # without clipping, Megatron may compute no norm
            self.monitor.check_norm(norm)


class _Scaler:
    """Megatron's loss scalers, one for each optimizer, with the methods of torch's."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._scalers = [each.grad_scaler for each in optimizers_in(optimizer) if getattr(each, "grad_scaler", None)]

    def is_enabled(self) -> bool:
        return bool(self._scalers)

    def scale(self, outputs: Tensor) -> Tensor:
        return self._optimizer.scale_loss(outputs).reshape(outputs.shape)

    def get_backoff_factor(self) -> float:
        return float(getattr(self._scalers[0], "backoff_factor", 1))

    def update(self, new_scale: float | None = None) -> None:
        """Report an overflow. Megatron has its own rule for the new scale."""
        for scaler in self._scalers:
            scaler.update(True)


def check_examples(examples: object, replay_mode: object) -> None:
    if examples and replay_mode in ("R2", "R3"):
        _startup.refuse(["the routing replay has no routes for blame_wanted or blame_unwanted: leave those out"])


def _problems(chunks: Sequence[Any], optimizer: Any) -> Iterator[str]:
    config = get_model_config(chunks[0])
    for name, why in _UNSUPPORTED.items():
        if (value := getattr(config, name, None)) and value != "none":
            yield f"{name}={value}, but {why}. Turn it off under {_MEGATRON}, or turn GradLoc off"
    if not all(isinstance(chunk, DistributedDataParallel) for chunk in chunks):
        yield f"{type(chunks[0]).__name__} has no gradient buffers that GradLoc can read: turn Megatron's FSDP off"
    elif (
        chunks[0].ddp_config.use_distributed_optimizer
        and not optimizers_in(optimizer)[0].config.use_distributed_optimizer
    ):
        yield (
            "each rank gets only a part of the reduced gradient, but its optimizer applies all of it. "
            f"Set +{_MEGATRON}.override_ddp_config.use_distributed_optimizer=False, or use the distributed optimizer"
        )
    if not all(len(language_models(chunk)) == 1 for chunk in chunks):
        yield "a chunk of the model does not hold exactly one of Megatron's language models: turn GradLoc off"
    for each in (optimizer, *optimizers_in(optimizer)):
        if type(each) not in _OPTIMIZERS:
            yield f"{type(each).__name__} holds the gradient in its own way: use Megatron's distributed optimizer"
