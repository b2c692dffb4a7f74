"""The worker of verl 0.9.1 with its Megatron engine, to which the plugin attaches."""

from support.hosts.on_plugin import batch_of

# isort: split
import torch
from verl.utils import tensordict_utils
from verl.utils.megatron.router_replay_patch import RouterReplay
from verl.workers.engine.megatron.transformer_impl import MegatronEngine
from verl.workers.engine_workers import ActorRolloutRefWorker

from gradloc.hosts._wrapping import wrap

CONFIG, REPLAY_MODE = ("ppo_trainer", ["model_engine=megatron"]), "megatron.router_replay.mode"
DEFAULTS = {"megatron.vanilla_mbridge": True}  # the other loader needs Transformer Engine
# verl sums this count in place, and relies on the move to a GPU to copy it out of the batch.
wrap(MegatronEngine, "_routed_num_tokens", lambda own, *args: own(*args).clone())


class Worker:
    def __init__(self, config):
        RouterReplay.router_instances.clear()  # of earlier models in this process
        self._worker, self._actor = ActorRolloutRefWorker(config, role="actor"), config.actor
        self._worker.init_model()
        engine = self._worker.actor.engine
        self.chunks, self.optimizer = engine.module, engine.optimizer
        self.save, self.load = self._worker.save_checkpoint, self._worker.load_checkpoint

    def update(self, scene, rows):
        actor, size = self._actor, self._actor.ppo_mini_batch_size
        sizes = {"mini_batch_size": size, "global_batch_size": size, "epochs": actor.ppo_epochs}
        how = {"calculate_entropy": actor.entropy_coeff != 0, "dataloader_kwargs": {"shuffle": actor.shuffle}}
        batch = batch_of(scene, rows, legacy=False, **sizes, **how)
        if scene.rollout_routes is not None:
            routes = [scene.rollout_routes[row].to(torch.uint8) for row in rows]
            batch["routed_experts"] = torch.nested.as_nested_tensor(routes, layout=torch.jagged)
        output = self._worker.update_actor(batch)
        return None if output is None else tensordict_utils.get(output, "metrics")
