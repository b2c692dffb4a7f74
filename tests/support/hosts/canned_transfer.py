"""A weight transfer for the canned rollout. Name it in `checkpoint_engine.custom_backend_module`."""

from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry


@CheckpointEngineRegistry.register("canned")
class Transfer(CheckpointEngine):
    """Takes NCCL's place between a trainer and a rollout on other devices. These answers need no weights."""

    def __init__(self, **_):
        pass

    prepare = init_process_group = finalize = __init__

    @classmethod
    def build_topology(cls, *_):
        return {}, {}

    async def send_weights(self, weights, **_):
        list(weights)

    def receive_weights(self, **_):
        return []
