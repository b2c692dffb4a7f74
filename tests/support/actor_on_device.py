"""verl 0.7.0's actor on the simulated accelerator, or on the CPU for comparison. Only that device's ranks import it."""

import contextlib
import functools
from unittest import mock

from torch.distributed.device_mesh import init_device_mesh
from verl.workers.actor import dp_actor

from support import actor, second_device


@functools.cache
def _mesh(shape, names):
    return init_device_mesh(second_device.DEVICE.type, shape, mesh_dim_names=names)


@contextlib.contextmanager
def on_second_device(**options):
    """Inside, a `Run` trains there. Its `Case` has to be made outside."""
    device, shard = second_device.DEVICE, actor.shard
    with (
        mock.patch.multiple(actor, device=lambda: device, mesh=_mesh),
        mock.patch.object(actor, "shard", lambda model, setup: shard(model.to(device), setup)),
        mock.patch.object(dp_actor, "get_device_id", lambda: device),
        mock.patch.dict(actor.stock_actor_class()._forward_micro_batch.__globals__, get_device_id=lambda: device),
        second_device.fresh_books(**options) as books,
    ):
        yield books
