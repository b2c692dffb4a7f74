"""Hold a mixture of experts to the routes of the recorded pass.

A router picks its experts with `topk`. Moved weights, or a kernel that rounds differently, can flip a close choice, and
the output then jumps. So the choices are kept, and a replay takes the same experts with its own weights for them.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Routes = dict[nn.Module, list[Tensor]]
"""For each routing module, the result of each of its `topk` calls."""

_ROUTING = re.compile(r"moe(block|mlp|layer)?$|router$|gating$|moegate$", re.IGNORECASE)


def routing_modules(model: nn.Module) -> list[nn.Module]:
    """The outermost modules whose class is named like a block of experts, or like a router."""
    if _ROUTING.search(type(model).__name__):
        return [model]
    return [module for child in model.children() for module in routing_modules(child)]


@contextmanager
def holding_routes(modules: Sequence[nn.Module], routes: Routes) -> Iterator[None]:
    """Inside, each module takes the choices that `routes` has for it, and adds those that it lacks."""
    active: list[_Choices] = []

    def before(module: nn.Module, _: Any) -> None:
        active.append(_Choices(routes.setdefault(module, [])).__enter__())

    def after(*_: Any) -> None:
        if active:
            active.pop().__exit__(None, None, None)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(before))
            hooks.enter_context(module.register_forward_hook(after, always_call=True))
        yield


class _Choices(TorchFunctionMode):
    """Active for one call of one routing module."""

    def __init__(self, kept: list[Tensor]) -> None:
        super().__init__()
        self._kept, self._calls = kept, 0

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function not in (torch.topk, Tensor.topk):
            return function(*args, **options)
        call, self._calls = self._calls, self._calls + 1
        result = function(*args, **options)
        if call == len(self._kept):
            self._kept.append(result.indices.to(torch.int32))
            return result
        if self._kept[call].shape != result.indices.shape:
            return result  # not the recorded pass, which the prober reports
        scores, dim = args[0] if args else options["input"], args[2] if len(args) > 2 else options.get("dim", -1)
        indices = self._kept[call].long()
        return type(result)((scores.gather(dim, indices), indices))
