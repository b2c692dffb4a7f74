"""The plugin's hooks on the passes of verl's Megatron engine."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from verl.workers.engine.megatron import transformer_impl

from gradloc._backends.base import Objective
from gradloc._backends.megatron.state import replaced
from gradloc._batch import MicroBatch
from gradloc._diagnose.rate import LearningRate
from gradloc._watcher.monitor import Monitor
from gradloc._watcher.outcome import Outcome
from gradloc.hosts import _startup
from gradloc.hosts._megatron import MegatronWatch, check_examples
from gradloc.hosts._verl_batch import Layout, describe
from gradloc.hosts._verl_engine import EngineHooks
from gradloc.hosts._wrapping import wrap


class MegatronEngineHooks(EngineHooks):
    """The engine hands all micro-batches of a step to Megatron's schedule, and that schedule is tapped."""

    ENGINE = transformer_impl.MegatronEngineWithLMHead
    _watch: MegatronWatch

    def __init__(self, worker: Any, *request: Any) -> None:
        super().__init__(worker, *request)
        if getattr(worker.engine_config, "dynamic_context_parallel", False):
            key = "actor_rollout_ref.actor.megatron.dynamic_context_parallel"
            _startup.refuse([f"dynamic context parallelism gives a row other peers in each pass: set {key}=False"])
        check_examples(self._examples, getattr(getattr(worker.engine_config, "router_replay", None), "mode", None))
        wrap(self._engine, "forward_backward_batch", self._run_batch)

    def _attach(self) -> Monitor:
        self._host.read_actor(self._config, LearningRate(self._engine.optimizer))
        self._watch = MegatronWatch(self._engine.module, self._engine.optimizer, self._host)
        return self._watch.monitor

    def _finish_step(self, epoch: int) -> Outcome:
        return self._watch.finish_step(self._global_step, epoch)

    def _objective(self, micro_batch: Any, layout: Layout, weights: Tensor) -> Objective:
        return Objective(self._watch.forward_of(micro_batch), layout.responses, weights)

    def _check_norm(self, norm: float) -> None:
        self._watch.check_norm(norm)

    def _run_batch(self, run: Callable[..., Any], data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        if forward_only:
            return run(data, loss_function, forward_only=True)
        self._note_rows(data)
        if self._stop is not None:
            output = run(data, loss_function, forward_only=False)
            self._watch.withhold()
            return output
        choose = transformer_impl.get_forward_backward_func

        def tapped(*args: Any, **options: Any) -> Callable[..., Any]:
            return self._watch.tap(choose(*args, **options), self._describe_and_cut)

        with replaced(transformer_impl, "get_forward_backward_func", tapped):
            return run(data, loss_function, forward_only=False)

    def _describe_and_cut(self, micro_batch: Any, count: int) -> tuple[MicroBatch, Callable[[Tensor], Tensor]]:
        """The engine undoes the schedule's division by the count."""
        layout = self._layout(micro_batch)
        self._note_options(micro_batch)
        return describe(micro_batch, layout, self._config, self._reward_fields), layout.responses
