"""The demo on verl 0.7.0 with Megatron: as that on FSDP, but with a mixture whose experts lie on two ranks."""

from pathlib import Path

from gradloc._tools.demo import verl_run
from gradloc._tools.demo.host import Launch

NEEDS = (*verl_run.NEEDS, "megatron", "mbridge")
EXTRA = "megatron"
DESCRIPTION = "verl's trainer (Ray, two Megatron ranks with expert parallelism)"
MIXTURE = True

WITHOUT_KERNELS = {
    "use_cpu_initialization": True,
    "masked_softmax_fusion": False,
    "persist_layer_norm": False,
    "moe_grouped_gemm": False,
    "moe_permute_fusion": False,
    "gradient_accumulation_fusion": False,
}
_MEGATRON = "actor_rollout_ref.actor.megatron"

finished_step = verl_run.finished_step


def prepare(out: Path, model: Path, scratch: Path) -> Launch:
    backend = ["--backend=megatron", f"{_MEGATRON}.expert_model_parallel_size=2"]
    backend += [f"+{_MEGATRON}.override_transformer_config.{name}={value}" for name, value in WITHOUT_KERNELS.items()]
    launch = verl_run.prepare(out, model, scratch, backend)
    modules = f"gradloc._tools.demo.cpu_megatron,{launch.environment['VERL_USE_EXTERNAL_MODULES']}"
    return Launch(launch.command, launch.environment | {"VERL_USE_EXTERNAL_MODULES": modules})
