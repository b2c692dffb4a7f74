"""verl 0.7.0's actor: patched with GradLoc on, stock without."""

import numpy as np
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from verl import DataProto
from verl.workers.actor.dp_actor import DataParallelPPOActor

from gradloc._tools.demo.tiny_model import tiny_tokenizer
from support.actor import Setup, actor_config, quiet_actor, shard, stock_actor_class
from support.hosts.scene import GROUP, NO_CLIPPING, observing, own_rows


def train(scene, job):
    rows = own_rows()
    config = {"loss_agg_mode": "seq-mean-token-mean", "grad_clip": NO_CLIPPING}
    setup = Setup(rows=len(rows), config=config, **job.options)
    model = shard(scene.model(), setup)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    torch.manual_seed(rows[0])
    with observing(job) as result:
        if job.settings is None:
            actor = quiet_actor(stock_actor_class(), actor_config(setup), model, optimizer)
        else:
            config = actor_config(setup, bisect_dump_dir=str(job.folder / "bisect_dump"), **job.settings)
            actor = quiet_actor(DataParallelPPOActor, config, model, optimizer)
            actor.gradloc.set_tokenizer(tiny_tokenizer())
        if setup.dtype == "float16":  # verl's own scaler switches itself off without CUDA
            actor.scaler = ShardedGradScaler("cpu", init_scale=1024)
        result.received, index = rows, np.array([row // GROUP for row in rows], dtype=object)
        for _ in range(job.steps):
            data = DataProto.from_dict(scene.padded(rows), {"index": index}, meta_info={"temperature": 1.0})
            result.metrics.append(actor.update_policy(data))
    return result
