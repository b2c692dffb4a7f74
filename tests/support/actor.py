"""verl's real actor, patched or stock, around a real sharded model. It runs on every rank."""

import contextlib
import functools
import hashlib
import importlib.util
import io
import json
import logging
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
)
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from verl.utils import activation_offload, fsdp_utils
from verl.utils.ulysses import set_ulysses_sequence_parallel_group
from verl.workers.actor import dp_actor
from verl.workers.config import FSDPActorConfig, FSDPEngineConfig, PolicyLossConfig

from gradloc._backends.parking import local
from gradloc._tools.demo.cpu_attention import install_attention, install_padding
from gradloc._tools.demo.tiny_model import tiny_model, tiny_tokenizer
from gradloc._tools.patching.copy import installed_verl

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
warnings.filterwarnings("ignore", message=".*(autocast|NO_SHARD|GradScaler).*")


@dataclass(frozen=True)
class Setup:
    """Sizes are for each data-parallel rank."""

    seed: int = 0
    rows: int = 8
    micro: int = 2
    mini: int | None = None
    prompt: int = 8
    width: int = 48
    strategy: str = "fsdp2"
    dtype: str = "float32"
    use_orig_params: bool = False
    replicas: int = 1
    ulysses: int = 1
    remove_padding: bool = False
    sdpa: bool = False
    checkpointing: str | None = None  # "plain" or "reentrant"
    offload: str | None = None  # "policy", "activations" or "between steps"
    lora: bool = False
    experts: bool = False
    multi_turn: bool = False
    pretrained: str | None = None
    loss: str = "vanilla"
    correction: dict = field(default_factory=dict)  # for the loss bypass_mode
    model: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)

    @property
    def data_size(self):
        return dist.get_world_size() // self.ulysses

    @property
    def data_rank(self):
        return dist.get_rank() // self.ulysses


def device():
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _all_to_all(outputs, inputs, group=None, async_op=False):
    sent = torch.stack(inputs)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    for output, piece in zip(outputs, received, strict=True):
        output.copy_(piece)


# Ulysses uses the list form, which gloo lacks in the GPU stack's older torch.
if torch.__version__ < "2.13" and not torch.cuda.is_available():
    dist.all_to_all = _all_to_all


@functools.cache
def mesh(shape, names):
    return init_device_mesh(device().type, shape, mesh_dim_names=names)


@functools.cache
def stock_actor_class():
    spec = importlib.util.spec_from_file_location("stock_actor", installed_verl() / "workers/actor/dp_actor.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert not hasattr(module, "load_gradloc"), "the installed verl has to stay unpatched"
    return module.DataParallelPPOActor


def plain_model(setup):
    install_padding()
    # Building sdpa's mask takes longer than a tiny model's whole pass.
    attention = "sdpa" if setup.sdpa or (setup.pretrained and not setup.remove_padding) else install_attention()
    if setup.pretrained:
        return AutoModelForCausalLM.from_pretrained(setup.pretrained, attn_implementation=attention)
    model = tiny_model(setup.seed, attn_implementation=attention, initializer_range=0.1, **setup.model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(setup.seed)
        if setup.experts:
            fields = {key: value for key, value in model.config.to_dict().items() if key != "model_type"}
            # Few enough that every micro-batch uses them all: stock FSDP2 crashes when ranks use different ones.
            model = Qwen3MoeForCausalLM(
                Qwen3MoeConfig(**fields, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
            )
        if setup.lora:
            model.enable_input_require_grads()
            model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    return model


def shard(model, setup):
    world, dtype = dist.get_world_size(), DTYPES[setup.dtype]
    hybrid = setup.replicas > 1
    layout = mesh((setup.replicas, world // setup.replicas), ("ddp", "fsdp")) if hybrid else mesh((world,), ("fsdp",))
    if setup.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": setup.checkpointing == "reentrant"})
    if setup.strategy == "fsdp":
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp_utils.get_fsdp_wrap_policy(model, is_lora=setup.lora),
            device_id=device(),
            device_mesh=layout,
            sharding_strategy=ShardingStrategy.HYBRID_SHARD if hybrid else ShardingStrategy.FULL_SHARD,
            mixed_precision=MixedPrecision(dtype, torch.float32, torch.float32),
            use_orig_params=setup.use_orig_params,
        )
    else:
        options = {"mesh": layout, "mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}
        if setup.offload == "policy":
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device().type != "cpu")
        fsdp_utils.apply_fsdp2(model, options, {})
    if setup.offload == "activations":
        if device().type == "cpu":  # there is no pinned memory to copy to
            activation_offload.SynchronizedGroupOffloadHandler.offload = staticmethod(
                lambda tensor, pin_memory=True: (tensor.device, tensor.clone())
            )
        activation_offload.enable_activation_offloading(model, setup.strategy, bool(setup.checkpointing))
    return model


def actor_config(setup, **settings):
    top = {name: settings.pop(name) for name in list(settings) if name in FSDPActorConfig.__dataclass_fields__}
    policy_loss = PolicyLossConfig(loss_mode=setup.loss)
    policy_loss.rollout_correction = setup.correction
    return FSDPActorConfig(
        strategy=setup.strategy,
        rollout_n=1,
        ppo_mini_batch_size=setup.mini or setup.rows,
        ppo_micro_batch_size_per_gpu=setup.micro,
        use_torch_compile=False,
        use_remove_padding=setup.remove_padding,
        ulysses_sequence_parallel_size=setup.ulysses,
        fsdp_config=FSDPEngineConfig(dtype=setup.dtype),
        policy_loss=policy_loss,
        gradloc=settings,
        **setup.config | top,
    )


def quiet_actor(actor_class, config, model, optimizer):
    with contextlib.redirect_stdout(io.StringIO()):
        return actor_class(config, model, optimizer)


class Run:
    """One actor with its own model, optimizer and dump folder. `settings` are GradLoc's, by their plain names."""

    def __init__(self, case, *, stock=False, **settings):
        self.case, setup = case, case.setup
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(settings.setdefault("bisect_dump_dir", f"{self._scratch.name}/dump"))
        self.model = shard(case.model(), setup)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)
        actor_class = stock_actor_class() if stock else dp_actor.DataParallelPPOActor
        self.actor = quiet_actor(actor_class, actor_config(setup, **settings), self.model, self.optimizer)
        if setup.dtype == "float16":  # verl's own scaler switches itself off without CUDA
            self.actor.scaler = ShardedGradScaler(device().type, init_scale=1024)
        if getattr(self.actor, "gradloc", None):
            self.actor.gradloc.set_tokenizer(tiny_tokenizer())
        self.passes = 0
        self.model.register_forward_pre_hook(self._count)
        self.messages = []
        torch.manual_seed(setup.seed + setup.data_rank)

    def _count(self, *_):
        self.passes += 1

    def update(self, case=None):
        case = case or self.case
        setup, handler = case.setup, logging.Handler()
        handler.emit = lambda entry: self.messages.append(entry.getMessage())
        logging.getLogger("gradloc").addHandler(handler)
        logging.getLogger("gradloc").propagate = False
        if setup.ulysses > 1:
            set_ulysses_sequence_parallel_group(mesh((setup.data_size, setup.ulysses), ("dp", "sp"))["sp"].get_group())
        try:
            with case.while_training(self):
                return self.actor.update_policy(case.own_data())
        finally:
            set_ulysses_sequence_parallel_group(None)
            logging.getLogger("gradloc").removeHandler(handler)
            if setup.offload == "between steps":
                fsdp_utils.offload_fsdp_model_to_cpu(self.model, empty_cache=False)
                if device().type != "cpu":
                    fsdp_utils.load_fsdp_model_to_gpu(self.model)

    def records(self):
        """On every rank, though only rank 0 writes."""
        found = [[json.loads(path.read_text()) for path in sorted(self.folder.glob("spike_*.json"))]]
        dist.broadcast_object_list(found)
        return found[0]

    def state(self):
        """Digests of this rank's weights, optimizer state and random state."""
        moments = [each for state in self.optimizer.state.values() for each in state.values()]
        random = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_available() else [])]
        return {"weights": digest(self.model.parameters()), "optimizer": digest(moments), "random": digest(random)}


def digest(tensors):
    summary = hashlib.sha256()
    for tensor in tensors:
        summary.update(local(tensor).detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return summary.hexdigest()
