"""Note which experts Megatron's routers pick, hold a replay to them, and get hold of the routers' own losses."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradloc._backends.megatron.state import replaced
from gradloc._backends.recorded import RecordedPass
from gradloc._backends.routes import Routes, compact

Counted = dict[str, Tensor]
"""By layer, the experts that a loss for balance has counted. It picks them anew, with no bias or replay."""

_BELOW_ALL_SCORES = 1e4


@contextmanager
def noting_routes(routers: Mapping[str, Any], recorded: RecordedPass, counted: Counted | None) -> Iterator[None]:
    """Read each router's result, so that it makes no difference how it came about. Fill `counted`, if it is given."""

    def routing(layer: str, router: Any, own: Callable[..., Any], logits: Tensor, *args: Any, **options: Any) -> Any:
        result = own(logits, *args, **options)
        with recorded.guard:
            note(layer, router, logits, result[1])
        return result

    def note(layer: str, router: Any, logits: Tensor, taken: Tensor) -> None:
        scores = logits.detach().float().view_as(taken)
        if counted is not None:
            counted[layer] = compact(scores.topk(router.topk).indices, scores.shape[1])
        if router.expert_bias is not None:
            scores = scores.sigmoid() + router.expert_bias
        # Where a full expert has dropped a token, that expert is the best of those that were not taken.
        experts = torch.where(taken, scores, scores - _BELOW_ALL_SCORES).topk(router.topk).indices
        recorded.routes.keep(layer, experts, scores)

    with _around_routing(routers, routing):
        yield


@contextmanager
def holding_routes(routers: Mapping[str, Any], routes: Routes, counted: Counted | None) -> Iterator[None]:
    """Inside, the routers take the recorded experts, with their own weights for them.

    Args:
        counted: give it for a forward pass alone, in which the routers then compute their losses as in training.
    """

    def routing(layer: str, router: Any, own: Callable[..., Any], *args: Any, **options: Any) -> Any:
        # Under routing replay the router picks no experts, unless a mask leaves some positions to it.
        replay = vars(router.router_replay) if getattr(router, "router_replay", None) else {}
        forced = replay.get("router_replay_action") is not None and replay.get("target_replay_mask") is None
        with (
            # Either would pick by other means than one call of `topk`.
            replaced(router.config, "moe_router_group_topk", None),
            replaced(router.config, "moe_router_fusion", False),
            replaced(router, "layer_number", None),  # a router without a number logs no loss
            torch.enable_grad() if counted is not None else ExitStack(),
            _Picks(None if forced else routes.choices[layer].experts, (counted or {}).get(layer)),
        ):
            return own(*args, **options)

    with _around_routing(routers, routing):
        yield


@contextmanager
def seeing_losses(see: Callable[[Tensor], bool]) -> Iterator[None]:
    """Call `see` with each loss that a router adds. It says whether that loss goes into the backward pass."""
    attach = MoEAuxLossAutoScaler.apply

    def apply(activation: Tensor, loss: Tensor) -> Tensor:
        return attach(activation, loss) if see(loss) else activation

    with replaced(MoEAuxLossAutoScaler, "apply", staticmethod(apply)):
        yield


def loss_factor() -> Tensor:
    """The cotangent that the latest schedule has given those losses."""
    return MoEAuxLossAutoScaler.main_loss_backward_scale.clone().reshape(())


@contextmanager
def _around_routing(routers: Mapping[str, Any], around: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer, router in routers.items():
            stack.enter_context(replaced(router, "routing", partial(around, layer, router, router.routing)))
        yield


class _Picks(TorchFunctionMode):
    """Active for one call of one router. Its first `topk` picks the experts, and any other is for a loss."""

    def __init__(self, experts: Tensor | None, counted: Tensor | None) -> None:
        super().__init__()
        self._experts, self._counted = experts, counted

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), options: Any = None) -> Any:
        result = function(*args, **(options or {}))
        if function is not torch.topk and function is not Tensor.topk:
            return result
        held, self._experts = self._counted if self._experts is None else self._experts, None
        return result if held is None else type(result)((args[0].gather(-1, held.long()), held.long()))
