"""Importing this lets verl 0.7.0's trainer run on CPU. Name it in `VERL_USE_EXTERNAL_MODULES`.

It replaces what needs a GPU and nothing else. `verl_run.py` has the overrides that go with it.
"""

import functools
import gc
from typing import Any

import torch
import torch.distributed
from torch.distributed.fsdp import _init_utils
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from gradloc._tools.demo.cpu_attention import install_attention, install_padding
from gradloc._tools.demo.cpu_rollout import CpuReplica, CpuRollout


def _complete_cpu_module() -> None:
    """verl calls on `torch.cpu` what it would call on `torch.cuda`."""
    functions: dict[str, Any] = {
        "get_rng_state": torch.get_rng_state,
        "set_rng_state": torch.set_rng_state,
        "manual_seed": torch.manual_seed,
        "empty_cache": lambda: None,
    }
    for name in ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"):
        functions[name] = lambda: 0
    for name, function in functions.items():
        if not hasattr(torch.cpu, name):
            setattr(torch.cpu, name, function)


def _use_gloo() -> None:
    """verl's workers ask for gloo and NCCL, both for the CPU."""
    initialize = torch.distributed.init_process_group

    @functools.wraps(initialize)
    def on_gloo(backend: str | None = None, *arguments: Any, **options: Any) -> None:
        initialize("gloo", *arguments, **options)

    torch.distributed.init_process_group = on_gloo


def _allow_fsdp() -> None:
    """FSDP1 refuses to broadcast CPU weights, which gloo can do, and pins offloaded ones, which takes a GPU."""
    _init_utils._check_module_states_for_sync_module_states = lambda module_states: None
    torch.Tensor.pin_memory = lambda self, device=None: self  # type: ignore[assignment, method-assign, return-value]


_complete_cpu_module()
_use_gloo()
_allow_fsdp()
install_padding()
install_attention()
_ROLLOUT_REGISTRY["cpu", "async"] = f"{CpuRollout.__module__}.{CpuRollout.__name__}"
RolloutReplicaRegistry.register("cpu", lambda: CpuReplica)
gc.freeze()  # verl collects garbage twice in each step, and would walk every imported object each time.
