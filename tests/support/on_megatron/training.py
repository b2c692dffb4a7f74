"""Train a scene on one layout. Options are the names in `_SIZES` and in `train`, or keys of the actor's config."""

import contextlib
import functools
import gc
import hashlib
import io
import json
import logging
import os
import sys
import warnings
from importlib import import_module
from importlib.metadata import version
from unittest import mock

import support.on_megatron.stand_ins as stand_ins

# isort: split
import pytest
import torch
import torch.distributed as dist
from hydra import compose, initialize_config_module
from mbridge.models.qwen2 import Qwen2Bridge
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.transformer_block import TransformerBlock
from omegaconf import OmegaConf
from verl.utils.megatron_utils import load_megatron_model_to_gpu

from gradloc._backends.megatron.model import optimizers_in
from gradloc._backends.megatron.state import replaced
from gradloc._tools.demo.megatron_run import WITHOUT_KERNELS
from gradloc.hosts._megatron import MegatronWatch
from gradloc.hosts._verl_settings import KEYS
from support.hosts.scene import NO_CLIPPING, ROWS, _fingerprint
from support.on_megatron.scene import Result

host = import_module(f"support.on_megatron.{'patched' if version('verl') == '0.7.0' else 'plugin'}")
stand_ins.allow_float32()
gc.freeze()  # verl collects garbage in each update, and would walk every imported object
_ACTOR = "actor_rollout_ref.actor"
_SIZES = {"tp": "tensor_model", "pp": "pipeline_model", "vpp": "virtual_pipeline_model", "cp": "context"}
_SIZES |= {"ep": "expert_model", "etp": "expert_tensor"}
_current = []


def train(scenes, job):
    """One global step on each scene, with the model of the first."""
    options, rank = dict(job.options), dist.get_rank()
    sizes = {f"{name}_parallel_size": options.pop(short) for short, name in _SIZES.items() if short in options}
    refused, save, load, replay = (options.pop(name, None) for name in ("refused", "save", "load", "replay"))
    with_optimizer = options.pop("with_optimizer", False)
    _arrange(sizes)
    launch = {"RANK": rank, "WORLD_SIZE": dist.get_world_size(), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    os.environ.update({name: str(value) for name, value in launch.items()})
    if rank == 0:
        scenes[0].save(job.folder / "model")
    dist.barrier()

    overrides = WITHOUT_KERNELS | options.pop("transformer", {})
    data_rank, each = parallel_state.get_data_parallel_rank(), ROWS // parallel_state.get_data_parallel_world_size()
    values = {"ppo_micro_batch_size_per_gpu": each // 2, "loss_agg_mode": "seq-mean-token-mean"}
    values["megatron.dtype"] = "float32"
    values |= {"ppo_mini_batch_size": ROWS, "optim.clip_grad": NO_CLIPPING, "optim.total_training_steps": 10}
    values["optim.lr"] = 1e-7  # so that the oracle holds for later steps too
    values |= {f"megatron.{name}": size for name, size in sizes.items()} | host.DEFAULTS | options
    values |= {f"megatron.override_transformer_config.{name}": value for name, value in overrides.items()}
    values |= {host.REPLAY_MODE: replay} if replay else {}
    if job.settings is not None:
        settings = {"bisect_dump_dir": str(job.folder / "bisect_dump"), **job.settings}
        values |= {name if name in KEYS else f"gradloc.{name}": value for name, value in settings.items()}
    config = _composed().copy()
    for key, value in values.items():
        OmegaConf.update(config, f"{_ACTOR}.{key}", value, force_add=True)
    config = config.actor_rollout_ref
    config.model.path, config.rollout.log_prob_micro_batch_size_per_gpu = str(job.folder / "model"), 2
    config.model.use_remove_padding = config.actor.megatron.use_remove_padding

    result = Result(data_rank, list(range(data_rank * each, (data_rank + 1) * each)))
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"), _listening(result):
        if refused:
            return _refusal(config, refused)
        with mock.patch.dict(Qwen2Bridge._DIRECT_MAPPING):  # a tied model would change it for all later ones
            worker = host.Worker(config)
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        if load:  # Megatron's own files of an optimizer's state need Transformer Engine's Adam
            if with_optimizer:
                worker.optimizer.load_state_dict(torch.load(f"{load}/{rank}.pt", weights_only=False))
            worker.load(load)
        result.before = _digest(_model_state(worker))
        with _counting(worker, result):
            for scene in scenes:
                with scene.while_training(worker.chunks):
                    result.metrics.append(worker.update(scene, result.received))
        if save:
            worker.save(save)
            if with_optimizer:
                torch.save(worker.optimizer.state_dict(), f"{save}/{rank}.pt")
    _describe_state(worker, result)
    dist.barrier()
    for name, kind in (("records", "spike"), ("profiles", "profile")):
        paths = sorted(job.folder.glob(f"bisect_dump/{kind}_*.json"))
        setattr(result, name, [json.loads(path.read_text()) for path in paths])
    return result


def _refusal(config, fields):
    """Why GradLoc refuses these fields of Megatron's config. They need a GPU, so they are set on the built model."""
    attach = MegatronWatch.__init__

    def with_fields(watch, chunks, *args):
        vars(chunks[0].config).update(fields)
        attach(watch, chunks, *args)

    with replaced(MegatronWatch, "__init__", with_fields), pytest.raises(ValueError) as refusal:
        host.Worker(config)
    return str(refusal.value)


@functools.cache
def _composed():
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose(*host.CONFIG)


class _GroupOnSharedThread(dist.ProcessGroupGloo):
    """Each of gloo's groups would poll in a thread of its own. Megatron makes dozens, and keeps old ones alive."""

    device = staticmethod(functools.cache(lambda: dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")))

    def __init__(self, store, rank, size, timeout):
        options = dist.ProcessGroupGloo._Options()
        options._devices, options._timeout, options._threads = [self.device()], timeout, 1
        super().__init__(store, rank, size, options)


def _arrange(sizes):
    if _current == [sizes]:
        return
    parallel_state.destroy_model_parallel()
    dist.barrier()
    for group in [each for each in dist.distributed_c10d._world.pg_map if each is not dist.group.WORLD]:
        dist.destroy_process_group(group)
    with replaced(dist.distributed_c10d, "ProcessGroupGloo", _GroupOnSharedThread):
        parallel_state.initialize_model_parallel(**sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    _current[:] = [sizes]


@contextlib.contextmanager
def _listening(result):
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda entry: result.messages.append(entry.getMessage())
    logging.getLogger("gradloc").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("gradloc").removeHandler(handler)


@contextlib.contextmanager
def _counting(worker, result):
    def count_pass(*_):
        result.passes += torch.is_grad_enabled()

    def step(own=worker.optimizer.step):
        weights = [weight for each in optimizers_in(worker.optimizer) for weight in each.get_parameters()]
        before = [each.detach().clone() for each in weights]
        outcome = own()
        total = _fingerprint((new.grad, old) for new, old in zip(weights, before, strict=True) if new.grad is not None)
        dist.all_reduce(total)
        result.applied.append(total.tolist())
        result.norms.append(outcome[1] and float(outcome[1]))
        return outcome

    def counted(own, *args, **options):
        result.collectives += sys._getframe(1).f_globals["__name__"].startswith("gradloc.")
        return own(*args, **options)

    first = next(each for each in worker.chunks[0].modules() if isinstance(each, TransformerBlock))
    with contextlib.ExitStack() as stack:
        stack.enter_context(first.register_forward_pre_hook(count_pass))
        stack.enter_context(replaced(worker.optimizer, "step", step))
        for name in ("all_reduce", "all_gather_object", "broadcast_object_list", "broadcast", "barrier"):
            stack.enter_context(replaced(dist, name, functools.partial(counted, getattr(dist, name))))
        yield


def _model_state(worker):
    if not all(each.untyped_storage().size() for each in worker.chunks[0].parameters()):
        load_megatron_model_to_gpu(worker.chunks)
    return [each for chunk in worker.chunks for each in (*chunk.parameters(), *chunk.module.buffers())]


def _describe_state(worker, result):
    for chunk in (each for each in worker.chunks if each.ddp_config.overlap_param_gather):
        chunk.start_param_sync(force_sync=True)  # or else other ranks' new weights come with the next pass
    tensors = _model_state(worker)
    result.weights, result.loss_scale = _digest(tensors), float(worker.optimizer.get_loss_scale())
    for inner in (each.optimizer for each in optimizers_in(worker.optimizer) if each.optimizer is not None):
        tensors += [weight for group in inner.param_groups for weight in group["params"]]
        tensors += [each for state in inner.state.values() for each in state.values()]
    generators = tensor_parallel.get_cuda_rng_tracker().get_states().values()
    result.state = _digest([*tensors, torch.get_rng_state(), *generators])


def _digest(tensors):
    data = (each.detach().clone().flatten().view(torch.uint8).numpy().tobytes() for each in tensors)
    return hashlib.sha256(b"".join(data)).hexdigest()
