"""A platform on which vLLM's CUDA wheel serves on CPU. `vllm_run.py` registers it, for one run.

The scheduler, the paged cache, the models, the sampler and LoRA are vLLM's own. Only its kernels are replaced.
"""

from typing import Any

from vllm.platforms.cpu import CpuPlatform


class TorchPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """Those in the wheel need CUDA's driver."""

    @classmethod
    def get_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return "gradloc._tools.demo.cpu_vllm_attention.Backend"

    def is_sleep_mode_available(self) -> bool:
        """verl asks for sleep mode, and vLLM checks this before `check_and_update_config` can turn it off."""
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode  # That module imports the platform.

        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]  # Each layer then takes its plain torch path.
        vllm_config.cache_config.cpu_kvcache_space_bytes = 2**27  # This is enough for the demo.
        if vllm_config.model_config is not None:
            vllm_config.model_config.enable_sleep_mode = False  # It needs CUDA's allocator.
