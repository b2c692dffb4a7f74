"""Lets TRL correct for the sampler's log-probs on CPU. It does so only with vLLM, which needs a GPU."""

from types import SimpleNamespace
from typing import Any


def stand_in_for_vllm(trainer: Any) -> None:
    """Make a trainer treat the log-probs of its `rollout_func` as vLLM's. Its loss stays as it is."""
    trainer.use_vllm = trainer.args.use_vllm = True
    trainer.vllm_generation = SimpleNamespace(sync_weights=lambda: None, sleep=lambda: None)
    trainer._last_loaded_step = None
