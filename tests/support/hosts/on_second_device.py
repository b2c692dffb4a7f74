"""TRL and verl 0.9.1 on the simulated accelerator. Only that device's ranks import this."""

import contextlib
import copy
from importlib import import_module
from unittest import mock

from accelerate import Accelerator
from transformers import TrainingArguments

from gradloc._backends.parking import local
from support import second_device
from support.hosts import scene as scenes
from support.hosts.cpu_platform import CpuPlatform
from support.second_device import DEVICE

# isort: split
from verl.workers.engine.fsdp import transformer_impl


def _for_trl():
    set_up = TrainingArguments.device.fget
    return [
        mock.patch.object(Accelerator, "device", DEVICE),
        mock.patch.object(TrainingArguments, "device", property(lambda args: set_up(args) and DEVICE)),
    ]


def _for_plugin():
    engine = transformer_impl.FSDPEngine
    shard = engine._build_fsdp_module
    return [
        mock.patch.multiple(CpuPlatform, device_name=DEVICE.type, current_device=lambda _: DEVICE),
        mock.patch.object(transformer_impl, "device_name", DEVICE.type),
        mock.patch.object(transformer_impl, "fsdp2_load_full_state_dict"),  # a lone rank has all weights already
        mock.patch.object(engine, "_build_fsdp_module", lambda self, module: shard(self, module.to(DEVICE))),
    ]


def _unobserved(tensor):
    """What the test itself reads must not count as a wait."""
    return getattr(local(tensor), "held", local(tensor))


def train(host, scene, job):
    """The host's result, and the device's books."""
    if host == "on_trl":  # the test's trainer hands these to TRL as they are
        scene = copy.copy(scene)
        scene.advantages = scene.advantages.to(DEVICE)
    with contextlib.ExitStack() as stack:
        for patch in _for_trl() if host == "on_trl" else _for_plugin():
            stack.enter_context(patch)
        stack.enter_context(mock.patch.object(scenes, "local", _unobserved))
        books = stack.enter_context(second_device.fresh_books())
        return import_module(f"support.hosts.{host}").train(scene, job), books
