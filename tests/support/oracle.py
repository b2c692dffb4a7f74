"""The slow, plain answer: stock verl on an unsharded float32 model, with every other token's outputs detached."""

from dataclasses import replace

import torch
import torch.distributed as dist

from support.actor import actor_config, device, quiet_actor, stock_actor_class


def detach_all_but(actor, case, kept, seen=None):
    """Make an actor train on the `kept` tokens alone, with the same loss and the same denominators."""
    forward, all_ids = actor._forward_micro_batch, case.batch["input_ids"]

    def masked(inputs, **options):
        rows = [int((all_ids == ids.cpu()).all(dim=1).nonzero()) for ids in inputs["input_ids"]]
        if seen is not None:
            seen.append(rows)
        keep = kept[rows].to(device())
        outputs = forward(inputs, **options)
        return tuple(None if each is None else torch.where(keep, each, each.detach()) for each in outputs)

    actor._forward_micro_batch = masked


class Oracle:
    def __init__(self, case):
        self.case = case
        self.everything = torch.ones_like(case.batch["response_mask"]).bool()
        self._model = case.model().to(device())
        self._micro_batches = []
        self.steps = self.gradients(self.everything)
        """The whole gradient of each optimizer step. The weights do not move between them."""
        self.weights = self._weights()

    def mask(self, *, tokens=(), rows=()):
        mask = ~self.everything
        mask[list(rows)] = True
        for row, position in tokens:
            mask[row, position] = True
        return mask

    def gradient(self, kept, step=0):
        return self.gradients(kept)[step]

    def gradients(self, kept):
        setup, found = self.case.setup, []
        parameters = [each for each in self._model.parameters() if each.requires_grad]
        config = actor_config(replace(setup, ulysses=1, dtype="float32"))
        actor = quiet_actor(stock_actor_class(), config, self._model, torch.optim.SGD(parameters))

        def keep_gradient():
            pieces = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
            flat = torch.cat([piece.flatten() for piece in pieces]).double()
            dist.all_reduce(flat)
            found.append(flat.cpu() / dist.get_world_size())
            return flat.norm()

        self._micro_batches = []
        detach_all_but(actor, self.case, kept, self._micro_batches)
        actor._optimizer_step = keep_gradient
        torch.manual_seed(setup.seed + setup.data_rank)
        data = self.case.own_data()
        if "rollout_log_probs" in data.batch:  # only metrics read them, and those assert on a masked micro-batch
            del data.batch["rollout_log_probs"]
        actor.update_policy(data)
        return found

    def _weights(self):
        """Each token's aggregation weight, from the formulas."""
        setup, masks = self.case.setup, self.case.batch["response_mask"].double()
        mode = setup.config.get("loss_agg_mode", "token-mean")
        weights = torch.zeros_like(masks)
        for rows in self._micro_batches:
            mask = masks[rows]
            live_rows = mask.any(dim=1).sum()
            divisor = {
                "token-mean": mask.sum(),
                "seq-mean-token-sum": live_rows,
                "seq-mean-token-mean": live_rows * mask.sum(dim=1, keepdim=True),
                "seq-mean-token-sum-norm": setup.width,
            }["seq-mean-token-mean" if setup.loss in ("gspo", "sapo", "geo_mean") else mode]
            weights[rows] = (mask / divisor).nan_to_num() * len(rows) / (setup.mini or setup.rows) / setup.data_size
        weights = weights.to(device())
        dist.all_reduce(weights)
        return weights.cpu() / setup.ulysses

    def level(self):
        """The largest norm of any step, as a threshold that it would just meet."""
        updates = self.case.setup.rows // (self.case.setup.mini or self.case.setup.rows)
        return max(float(step.norm()) for step in self.steps) / float(self.weights.norm() / updates**0.5)
