"""The demo on verl 0.7.0 with the real vLLM: verl's own server, agent loop and weight sync, on CPU."""

from pathlib import Path

from gradloc._tools.demo import verl_run
from gradloc._tools.demo.host import Launch

NEEDS = (*verl_run.NEEDS, "vllm")
EXTRA = "gpu"
DESCRIPTION = "verl's trainer (Ray, two FSDP ranks, vLLM)"
MIXTURE = False

_PLUGIN = "gradloc_demo_cpu"
_ENGINE = (
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.dtype=float32",
    "ray_kwargs.ray_init.num_cpus=12",  # Each server takes one more, and verl waits for ever if there is none.
)
_ENVIRONMENT = {
    "VLLM_PLUGINS": _PLUGIN,
    "VLLM_CPU_KVCACHE_SPACE": "1",  # In GiB. vLLM warns without it, though the platform then takes less.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Binding is done by a compiled function that the wheel lacks.
    "TORCHDYNAMO_DISABLE": "1",  # Compiling would need a C++ compiler, and minutes.
}

finished_step = verl_run.finished_step


def prepare(out: Path, model: Path, scratch: Path) -> Launch:
    launch = verl_run.prepare(out, model, scratch)
    modules = f"gradloc._tools.demo.cpu_verl_vllm,{launch.environment['VERL_USE_EXTERNAL_MODULES']}"
    environment = launch.environment | register_platform(scratch) | {"VERL_USE_EXTERNAL_MODULES": modules}
    return Launch([*launch.command, *_ENGINE], environment)


def platform_class() -> str:
    """The entry point. vLLM calls it while it is half imported, so the class itself lies in another module."""
    return "gradloc._tools.demo.cpu_vllm.TorchPlatform"


def register_platform(folder: Path) -> dict[str, str]:
    """Make vLLM serve on CPU in a process that has `folder` on its path, and the returned variables set.

    vLLM finds platforms by entry points. One in GradLoc's own metadata would move every user's vLLM to the CPU, so the
    demo writes it beside its patched verl.
    """
    metadata = folder / f"{_PLUGIN}-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{_PLUGIN} = {__name__}:platform_class\n")
    return dict(_ENVIRONMENT)
