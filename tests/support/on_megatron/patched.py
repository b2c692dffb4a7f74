"""The Megatron worker of verl 0.7.0, with the patch."""

import gradloc._tools.demo.cpu_verl  # noqa: F401

# isort: split
import sys
from types import SimpleNamespace

import numpy as np
import torch
from verl import DataProto
from verl.utils.megatron.router_replay_patch import RouterReplay
from verl.workers.megatron_workers import ActorRolloutRefWorker

from support.hosts.scene import GROUP

CONFIG, DEFAULTS, REPLAY_MODE = ("ppo_megatron_trainer",), {}, "router_replay.mode"
torch.Tensor.pin_memory = torch.Tensor.clone  # verl offloads weights to a pinned copy, and then frees them


class Worker:
    def __init__(self, config):
        RouterReplay.router_instances.clear()  # of earlier models in this process
        self._worker, self._replay = ActorRolloutRefWorker(config, role="actor"), config.actor.router_replay.mode
        self._worker.init_model()
        self.chunks, self.optimizer = self._worker.actor_module, self._worker.actor_optimizer
        self.save = self._worker.save_checkpoint

    def load(self, folder):
        """verl imports Transformer Engine here, only to let torch unpickle its optimizer."""
        optimizers = SimpleNamespace(fused_adam=SimpleNamespace(FusedAdam=SimpleNamespace))
        sys.modules["transformer_engine"] = SimpleNamespace(pytorch=SimpleNamespace(optimizers=optimizers))
        try:
            self._worker.load_checkpoint(folder)
        finally:
            del sys.modules["transformer_engine"]

    def update(self, scene, rows):
        index = np.array([row // GROUP for row in rows], dtype=object)
        meta_info = {"temperature": 1.0, "global_token_num": [1]}
        data = DataProto.from_dict(scene.padded(rows), {"index": index}, meta_info=meta_info)
        return self._worker.update_actor(data).meta_info["metrics"]
