"""Where in a micro-batch the positions that a model saw come from."""

import torch
from torch import Tensor

from gradloc._backends.devices import on_device
from gradloc._batch import MicroBatch


def places_of(fed: Tensor, batch: MicroBatch, sequence_slice: int) -> Tensor:
    """For each of the `fed` ids, its flat index in `input_ids`, or -1 for filler. It never waits for the device.

    Hosts feed rows as they are, moved to the left, or packed into one and perhaps cut among sequence-parallel
    peers. The first layout that reproduces the ids is the one in use. If none does, all is filler.
    """
    device, (rows, length) = fed.device, fed.shape
    found = torch.full_like(fed, -1, dtype=torch.long)
    if not batch.input_ids.numel():
        return found
    ids, mask = on_device(batch.input_ids, device), batch.attention_mask
    real = (torch.ones_like(ids) if mask is None else on_device(mask, device)).bool()
    index, columns = torch.arange(ids.numel(), device=device).view_as(ids), torch.arange(length, device=device)

    def without_padding(index: Tensor, real: Tensor, columns: Tensor) -> Tensor:
        ordered = index.gather(1, (~real).byte().argsort(dim=1, stable=True))
        return torch.where(columns < real.sum(dim=1, keepdim=True), ordered[:, columns % index.shape[1]], -1)

    layouts = []
    if rows == len(ids):
        # The last token predicts nothing, so some loops leave it out.
        layouts += [index[:, :length], without_padding(index, real, columns)]
    if rows == 1:
        start = (real.sum() > length) * sequence_slice * length  # a vision-language model is cut after its embedding
        layouts.append(without_padding(index.view(1, -1), real.reshape(1, -1), columns + start))
    for places in reversed(layouts):
        if places.shape == fed.shape:
            found = torch.where(((ids.flatten()[places] == fed) | (places < 0)).all(), places, found)
    return found
