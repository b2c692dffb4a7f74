"""Find the modules, tensors and random generators that a forward function can get at, without running it.

From each function the walk follows its closure and defaults, and the globals and attributes that its code names. So it
finds `self.rng` if the code says `rng`, and leaves the trainer's data loader alone.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from gradloc._backends.generators import generator_types

# Their code keeps no state of a user's. Only what a user has put into their objects is followed.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"} - {"__main__"}
# Python and torch call these without their names standing in the caller's code.
_IMPLIED = {"forward", "backward", "__call__", "__wrapped__", "__getitem__", "__next__", "__enter__", "__exit__"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_PLAIN = {str, bytes, int, float, bool, type(None)}
# A longer list is data. With the second bound, a walk takes under a second whatever it runs into.
_MOST_ITEMS, _MOST_OBJECTS = 1000, 300_000

Slot = tuple[dict[Any, Any] | CellType, Any]
"""Where an object is kept: a dictionary and a key, or a closure's cell."""


class Reach:
    """All that the `roots` lead to. With `hooks`, also what the hooks on modules and tensors lead to."""

    def __init__(self, roots: Iterable[Any], *, hooks: bool) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self.tensor_slots: list[Slot] = []
        self.generator_slots: list[Slot] = []
        self._hooks, self._generator_types = hooks, generator_types()
        self._names, self._seen = set(_IMPLIED), dict[int, Any]()
        self._spaces: dict[int, tuple[Mapping[str, Any], set[str], Any]] = {}  # each with its unread names and owner
        self._waiting = deque(roots)
        while self._waiting and len(self._seen) < _MOST_OBJECTS:
            each = self._waiting.popleft()
            if type(each) not in _PLAIN and id(each) not in self._seen:
                self._seen[id(each)] = each
                self._visit(each)
            if not self._waiting:
                self._read_named()
        del self._seen, self._spaces, self._waiting

    @property
    def leaves(self) -> list[Tensor]:
        """The tensors that can get a gradient. FSDP1 leaves stale views about, for which `is_leaf` raises."""
        return [each for each in self.tensors if each.requires_grad and each._base is None and each.is_leaf]

    def _visit(self, each: Any) -> None:
        kind, follow = type(each), self._waiting.extend  # `isinstance` would run a proxy's own code
        if issubclass(kind, Tensor):
            self.tensors.append(each)
            for table in (each._backward_hooks, each._post_accumulate_grad_hooks) if self._hooks else ():
                follow((table or {}).values())
        elif issubclass(kind, self._generator_types):
            self.generators.append(each)
        elif kind is FunctionType:
            self._visit_function(each)
        elif kind is CellType:
            self._note((each, None), held_in((each, None)))
        elif kind is MethodType:
            follow((each.__func__, each.__self__))
        elif issubclass(kind, partial):
            follow((each.func, each.args, each.keywords))
        elif kind in (property, staticmethod, classmethod):
            follow([each.fget if kind is property else each.__func__])
        elif issubclass(kind, ModuleType):
            if not _is_library((space := _attributes(each)).get("__name__")):
                self._open(space)
        elif issubclass(kind, type):
            follow(each.__bases__)
            if not _is_library(each.__module__):
                self._open(vars(each))
        else:
            self._visit_object(each)

    def _visit_function(self, function: FunctionType) -> None:
        self._waiting.extend((*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__))
        self._waiting.append(vars(function).get("__wrapped__"))
        if not _is_library(function.__globals__.get("__name__")):
            names = set(_names_in(function.__code__))
            self._names |= names
            for name in names & function.__globals__.keys():
                self._note((function.__globals__, name), function.__globals__[name])

    def _visit_object(self, each: Any) -> None:
        kind = type(each)
        if issubclass(kind, dict):
            for key, value in list(islice(dict.items(each), _MOST_ITEMS)):
                self._note((each, key), value)
        elif base := next((base for base in (list, tuple, deque) if issubclass(kind, base)), None):
            self._waiting.extend(list(islice(base.__iter__(each), _MOST_ITEMS)))  # type: ignore[attr-defined]
        elif issubclass(kind, nn.Module):
            self.modules.append(each)
            tables = [_attributes(each).get(name, {}) for name in ("_modules", "_parameters", *_HOOKS * self._hooks)]
            self._waiting.extend(value for table in tables for value in table.values())
        elif str(kind.__module__).startswith("torch."):  # such as an optimizer, or the inner state of FSDP
            return
        self._waiting.append(kind)
        self._open(_attributes(each))
        if "__slots__" in vars(kind) and not _is_library(kind.__module__):
            self._open(vars(kind), each)

    def _open(self, space: Mapping[str, Any], owner: Any = None) -> None:
        if space:
            self._spaces.setdefault(id(space), (space, set(space), owner))

    def _read_named(self) -> None:
        for space, unread, owner in self._spaces.values():
            for name in unread & self._names:
                unread.remove(name)
                value = space.get(name)
                if owner is not None and type(value) is MemberDescriptorType:
                    with suppress(AttributeError):  # the slot is empty
                        value = value.__get__(owner)
                self._note((space, name) if isinstance(space, dict) else None, value)

    def _note(self, slot: Slot | None, value: Any) -> None:
        if type(value) not in _PLAIN:
            self._waiting.append(value)
            if slot is not None and issubclass(type(value), Tensor):
                self.tensor_slots.append(slot)
            elif slot is not None and issubclass(type(value), self._generator_types):
                self.generator_slots.append(slot)


def held_in(slot: Slot) -> Any:
    """None if the slot is empty."""
    place, key = slot
    if isinstance(place, dict):
        return dict.get(place, key)
    with suppress(ValueError):
        return place.cell_contents
    return None


def put_in(slot: Slot, value: Any) -> None:
    place, key = slot
    if isinstance(place, dict):
        place[key] = value
    else:
        place.cell_contents = value


def bound_to(function: Any) -> list[Any]:
    """A function's own arguments and closure. Unlike a walk, this is cheap enough for every pass."""
    if isinstance(function, partial):
        return [*function.args, *function.keywords.values(), *bound_to(function.func)]
    if isinstance(function, FunctionType):
        return [*(function.__defaults__ or ()), *(held_in((cell, None)) for cell in function.__closure__ or ())]
    return []


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _attributes(each: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(each, "__dict__")
    except Exception:  # it has none, or is a proxy that makes one up
        return {}
    return found if type(found) is dict else {}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # as in `getattr(self, "rng")`
            yield constant
