"""Hooks that note which experts a torch model's routers pick, and that hold a replay to them.

A router picks with `topk`. Moved weights, or a kernel that rounds differently, can flip a close choice, and the output
then jumps. So a replay takes the recorded experts, with its own weights for them.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradloc._backends.layers import layer_of, plain_name
from gradloc._backends.recorded import UNGUARDED, RecordedPass
from gradloc._backends.routes import Routes, compact

Picks = dict[str, list[list[Tensor]]]
"""For each routing module, and each time that it ran, the indices from each of its `topk` calls."""

_ROUTING = re.compile(r"moe(block|mlp|layer)?$|router$|gating$|moegate$", re.IGNORECASE)
# A load-balancing loss repeats the routers' choices outside them. The whole model then counts as a routing module.
_WHOLE = ""


def routing_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By layer, the outermost modules that have `experts`, or are named like a block of experts or like a router."""
    found: dict[str, nn.Module] = {}

    def visit(name: str, module: nn.Module) -> None:
        if _ROUTING.search(type(module).__name__) or "experts" in module._modules:
            layer = layer_of(f"{name}.weight")
            found[plain_name(name) if layer in found else layer] = module
        else:
            for child, each in module.named_children():
                visit(f"{name}.{child}".lstrip("."), each)

    visit("", model)
    return {_WHOLE: model, **found} if found and model not in found.values() else found


@contextmanager
def watching_routers(
    modules: Mapping[str, nn.Module], recorded: RecordedPass, picks: Picks, *, hold: bool
) -> Iterator[None]:
    """Inside, the modules' choices are noted and never changed; or, with `hold`, they are the noted ones."""
    mode = _Picking(recorded.routes, picks, hold, UNGUARDED if hold else recorded.guard)
    with ExitStack() as hooks:
        hooks.callback(mode.close)
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(mode.begin, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(mode.end, name), always_call=True))
        yield


@dataclass
class _Call:
    """One call of a routing module. Its last `topk` picks the experts; earlier ones pick groups of them."""

    name: str
    picked: list[Tensor] = field(default_factory=list)
    scores: Tensor | None = None


class _Picking(TorchFunctionMode):
    """It sees every torch function, so it is active only while a routing module runs."""

    def __init__(self, routes: Routes, picks: Picks, hold: bool, guard: AbstractContextManager[None]) -> None:
        super().__init__()
        self._routes, self._picks, self._hold, self._guard = routes, picks, hold, guard
        self._open: list[_Call] = []

    def begin(self, name: str, module: nn.Module, _: Any, options: dict[str, Any]) -> None:
        with self._guard:
            if name != _WHOLE or _balances_load(module, options):
                if not self._open:
                    self.__enter__()
                self._open.append(_Call(name))

    def end(self, name: str, *_: Any) -> None:
        if not self._open or self._open[-1].name != name:
            return
        call = self._open.pop()
        if not self._open:
            self.__exit__(None, None, None)
        if call.picked and not self._hold:
            self._picks.setdefault(name, []).append(call.picked)
            if name != _WHOLE and call.scores is not None:
                with self._guard:
                    self._routes.keep(name, call.picked[-1], call.scores)

    def close(self) -> None:
        """An interrupt ends a module's call without its hooks."""
        if self._open:
            self._open.clear()
            self.__exit__(None, None, None)

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        result = function(*args, **options)
        if function is torch.topk or function is Tensor.topk:
            with self._guard:
                return self._after_topk(result, args, options)
        return result

    def _after_topk(self, result: Any, args: Any, options: Any) -> Any:
        scores, dim = args[0] if args else options["input"], args[2] if len(args) > 2 else options.get("dim", -1)
        call = self._open[-1]
        call.picked.append(compact(result.indices, scores.shape[dim]))
        call.scores = scores.detach() if dim in (-1, scores.dim() - 1) else None
        if not self._hold or (indices := self._noted(call)) is None:
            return result
        indices = indices.long()
        return type(result)((scores.gather(dim, indices), indices))

    def _noted(self, call: _Call) -> Tensor | None:
        """What the latest `topk` gave in the recorded pass. None if this is another pass, which the prober reports."""
        index, now, runs = len(call.picked) - 1, call.picked[-1], self._picks.get(call.name, [])
        alike = [run for run in runs if len(run) > index and run[index].shape == now.shape]
        if not alike:
            return None
        # A module that ran several times is recomputed in another order, so a run is told by what it picked.
        run = alike[0] if len(alike) == 1 else max(alike, key=lambda run: int((run[index] == now).sum()))
        if run is runs[0] and index == len(run) - 1 and call.name in self._routes.choices:
            return self._routes.choices[call.name].experts.reshape(now.shape)
        return run[index]


def _balances_load(model: nn.Module, options: Mapping[str, Any]) -> bool:
    """Whether a transformers model has been asked for its routers' logits, from which it computes that loss."""
    config = getattr(getattr(model, "module", model), "config", None)
    return bool(options.get("output_router_logits") or getattr(config, "output_router_logits", False))
