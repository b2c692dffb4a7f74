"""See every operation of an extra pass: to undo its writes to older tensors, and to stop before its collectives."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradloc._backends.generators import setter_of
from gradloc._backends.lockstep import Lockstep
from gradloc._backends.parking import local

# What these write is their own working memory, or the gradient. Undoing it would take a copy of the model.
_FRAMEWORKS = ("torch.autograd", "torch.distributed", "torch.nn.parallel", "megatron.core.distributed")
# These only pass a call on, so the writer is their caller.
_GO_BETWEENS = (__name__, "torch._dynamo", "torch._compile", "torch._ops", "torch._tensor", "torch.overrides")
_HANDLERS = ("__torch_function__", "__torch_dispatch__")
# Under a mode, torch 2.9 compiles anew for every call, until it gives up on that function for the training too.
_MODES_RECOMPILE = torch.__version__ < "2.13"


class _Kind(NamedTuple):
    writes: tuple[tuple[int, str], ...]  # the arguments, by position and name
    has_out: bool
    allocates: bool
    draws: bool
    communicates: bool


@cache
def _kind_of(operation: Any) -> _Kind:
    if (schema := getattr(operation, "_schema", None)) is None:  # it takes functions, as flex attention does
        return _Kind((), has_out=False, allocates=True, draws=False, communicates=False)
    arguments = list(enumerate(schema.arguments))
    # Batch normalization does not declare that it updates its statistics.
    writes = [(at, each.name) for at, each in arguments if each.is_write or each.name.startswith("running_")]
    if torch.Tag.inplace_view in operation.tags or schema.name == "aten::record_stream":  # they change no value
        writes = []
    return _Kind(
        writes=tuple(writes),
        has_out=any(each.is_out for _, each in arguments),
        allocates=all(each.alias_info is None for each in schema.returns) or schema.name == "aten::lift_fresh",
        draws=any(each.name == "generator" for _, each in arguments),
        communicates=operation.namespace in ("c10d", "_c10d_functional"),
    )


class Operations(TorchDispatchMode):
    """It serves all passes of one search. A tensor is copied only when a pass is about to write to it.

    Args:
        known: tensors from before the search.
        gradients: those that passes are meant to write to.
    """

    supports_higher_order_operators = True

    def __init__(self, known: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
        super().__init__()
        self._known = set(map(_storage, known))
        self._scratch = {_storage(each) for each in gradients if each is not None}  # and all that passes allocate
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._generators: dict[int, Callable[[], object]] = {}
        self._lockstep: Lockstep | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled."""
        return True

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Around one pass. Its writes cannot wait for the end of the search, since a sweep moves weights in between."""
        try:
            yield
        finally:
            while self._copies:
                _, (tensor, value) = self._copies.popitem()  # the latest first, since views can overlap
                if tensor.untyped_storage().nbytes():  # or else its owner has freed it, as FSDP does
                    tensor.data.copy_(value)

    @contextmanager
    def seen(self, lockstep: Lockstep | None) -> Iterator[None]:
        """Around the host's code, inside `undone`."""
        self._lockstep = lockstep
        with self, torch.compiler.set_stance("eager_on_recompile") if _MODES_RECOMPILE else nullcontext():
            yield

    def restore_generators(self) -> None:
        """Those that the passes have drawn from by name. This finds the ones that no walk has."""
        while self._generators:
            self._generators.popitem()[1]()

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        kind, options = _kind_of(operation), options or {}
        if kind.communicates:
            with nullcontext() if self._lockstep is None else self._lockstep.collective(args):
                return operation(*args, **options)
        for at, name in kind.writes:
            for tensor in _tensors(args[at] if at < len(args) else options.get(name)):
                self._before_write(tensor, as_out=kind.has_out)
        if kind.draws:
            for each in (*args, *options.values()):
                if isinstance(each, torch._C.Generator):  # each call gets another object for the same generator
                    self._generators.setdefault(each._cdata, setter_of(each))  # type: ignore[attr-defined]
        result = operation(*args, **options)
        if kind.allocates:
            self._scratch.update(map(_storage, _tensors(result)))
        return result

    def _before_write(self, tensor: Tensor, *, as_out: bool) -> None:
        storage = _storage(tensor)
        # Compiled code allocates unseen, and then passes its activations as `out`.
        if not storage or storage in self._scratch or (as_out and storage not in self._known):
            return
        tensor = local(tensor)
        view = storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if view not in self._copies and not _writer().startswith(_FRAMEWORKS):
            self._copies[view] = tensor, tensor.detach().clone()


def _tensors(value: Any) -> Iterable[Tensor]:
    if isinstance(value, Tensor):
        return (value,)
    return [each for each in value if isinstance(each, Tensor)] if isinstance(value, tuple | list) else ()


def _storage(tensor: Tensor) -> int:
    """It is 0 for a tensor that has no single one."""
    tensor = local(tensor)
    if tensor.is_nested or not torch._C._has_storage(tensor):
        return 0
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def _writer() -> str:
    """The Python module that has called the present operation. In autograd's own threads there is none."""
    frame: Any = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_GO_BETWEENS) and frame.f_code.co_name not in _HANDLERS:
            return module
        frame = frame.f_back
    return "torch.autograd"
