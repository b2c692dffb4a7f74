"""What keeps GradLoc from searching one of TRL's trainers, each with the reason and the cure."""

import inspect
from typing import Any

import trl
from packaging.version import Version

from gradloc._settings import Settings
from gradloc.hosts._trl_batch import LOSS_TYPES

TAP = "_get_per_token_logps_and_entropies"
# The tests run on both. Older versions weigh tokens in another way: luspo before 1.10.0, and dapo, cispo and vespo
# before 1.9.1.
OLDEST, NEWEST = "1.10.0", "1.21.0"


def searchable_base(trainer: Any) -> type | None:
    """The class of TRL's that the trainer derives from, if GradLoc knows its loss."""
    return next((each for each in (trl.GRPOTrainer, trl.RLOOTrainer) if isinstance(trainer, each)), None)


def refusals(trainer: Any, settings: Settings, problems: list[str]) -> list[str]:
    """Given the `problems` that prevent a search, what to say if the settings ask for more than watching the log."""
    asked = [f"on_spike={settings.on_spike}"] * (settings.on_spike != "report")
    asked += [f"{name}={value}" for name in ("layer_clip", "blame_every") if (value := getattr(settings, name))]
    refused = []
    if asked and problems:
        refused = [f"{' and '.join(asked)} cannot work without the gradient. Leave that out, or mend this:", *problems]
    if settings.use_configured_lr and _uses_deepspeed(trainer):
        refused.append("use_configured_lr=True cannot work, since DeepSpeed restores the rate itself: leave it out")
    return refused


def problems_with(trainer: Any) -> list[str]:
    if Version(trl.__version__) < Version(OLDEST):  # Such a trainer may lack the attributes that are read below.
        return [
            f"TRL {trl.__version__} is too old, and its losses weigh tokens in another way: "
            f"run `pip install 'trl>={OLDEST}'`"
        ]
    if (base := searchable_base(trainer)) is None:
        return [f"the loss of {type(trainer).__name__} cannot be tapped, as those of GRPOTrainer and RLOOTrainer can"]
    args, accelerator, problems = trainer.args, trainer.accelerator, []
    backend = accelerator.distributed_type.value
    if _uses_deepspeed(trainer):
        problems.append("DeepSpeed keeps gradients in its own buffers and steps inside backward: use DDP or FSDP")
    elif backend in ("MEGATRON_LM", "XLA"):
        problems.append(f"under {backend} a micro-batch cannot be run again: use DDP or FSDP")
    if args.n_gpu > 1:
        problems.append("DataParallel runs copies of the model that GradLoc cannot see: use `accelerate launch`")
    if len(devices := _devices_of(trainer)) > 1:
        problems.append(
            f"the model is spread over several devices ({', '.join(devices)}), and GradLoc needs one for each process: "
            "start the script with `accelerate launch` or `torchrun`, or show it one GPU with CUDA_VISIBLE_DEVICES=0, "
            "and give no device_map. FSDP fits a model that is too large for one GPU"
        )
    parallel = accelerator.parallelism_config
    for kind, size in {"tensor": "tp_size", "context": "cp_size", "sequence": "sp_size"}.items():
        if getattr(parallel, size, 1) > 1:
            problems.append(f"{kind} parallelism gives several ranks the same rows: set {size}=1")
    optimizer = getattr(args.optim, "value", args.optim)
    if "lomo" in optimizer or "layerwise" in optimizer:
        problems.append(
            f"optim={optimizer} updates the weights during backward, so a probe would train: choose another"
        )
    # In newer versions of TRL, Liger supplies only the layers' kernels, and the loss can be tapped.
    if args.use_liger_kernel and hasattr(trainer, "compute_liger_loss"):
        problems.append("Liger's fused loss has no per-token log-probs to tap: set use_liger_kernel=False")
    if base is trl.GRPOTrainer and trainer.loss_type not in LOSS_TYPES:
        problems.append(f"the token weights of loss_type={trainer.loss_type} are unknown: use {', '.join(LOSS_TYPES)}")
    if bypassing := _class_with_own_forward(type(trainer), base):
        problems.append(untapped(bypassing, 0))
    return problems


def untapped(trainer_class: type, calls: int) -> str:
    return (
        f"the loss of {trainer_class.__name__} calls {TAP} {calls} times, so it cannot be tapped: "
        "take its log-probs from exactly one such call"
    )


def _uses_deepspeed(trainer: Any) -> bool:
    backend = trainer.accelerator.distributed_type.value
    return bool(trainer.is_deepspeed_enabled or trainer.args.deepspeed or backend == "DEEPSPEED")


def _devices_of(trainer: Any) -> list[str]:
    """Where this process keeps the model. Without a launcher, TRL loads it with `device_map="auto"`."""
    places = set((getattr(trainer.model, "hf_device_map", None) or {}).values())
    # FSDP may leave weights on the CPU or on no device until it shards them.
    if len(places) < 2 and not trainer.is_fsdp_enabled:
        places = {parameter.device for parameter in trainer.model.parameters()}
    return sorted(map(str, places))


def _class_with_own_forward(trainer_class: type, base: type) -> type | None:
    """A subclass whose loss neither calls the tapped method nor the loss that it overrides."""
    for each in trainer_class.__mro__[: trainer_class.__mro__.index(base)]:
        if vars(each).keys() & {"compute_loss", "_compute_loss"}:
            try:
                source = inspect.getsource(each)
            except (OSError, TypeError):
                continue
            if not any(call in source for call in (TAP, ".compute_loss", "._compute_loss")):
                return each
    return None
