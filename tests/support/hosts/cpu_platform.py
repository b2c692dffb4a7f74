"""Importing this lets verl 0.9.1's FSDP engine run on CPU. It replaces what needs a GPU and nothing else."""

import contextlib
import os

import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform
from verl.utils import import_utils


class _Device:
    """`torch.cpu`, with the functions that verl expects of `torch.cuda`."""

    get_rng_state, set_rng_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)
    manual_seed = staticmethod(torch.manual_seed)

    def __getattr__(self, name):
        return (lambda *_, **__: 0) if "memory" in name or name == "empty_cache" else getattr(torch.cpu, name)

    def mem_get_info(self, *_):
        return 0, 0

    def get_device_name(self, *_):
        return "CPU"


class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = _Device()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass

    def nvtx_range(self, msg):
        return contextlib.nullcontext()


set_platform(CpuPlatform())
_init_utils._check_module_states_for_sync_module_states = lambda module_states: None  # gloo can broadcast these
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # the key under which the FSDP engine is registered
import_utils.is_trl_available = lambda: False  # wherever TRL is installed, verl imports a class that TRL 1.21 lacks
