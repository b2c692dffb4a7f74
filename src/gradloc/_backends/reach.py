"""Find the modules, tensors and random generators that a forward function can get at, without running it.

From each function the walk follows its closure and defaults, and the globals and attributes that its code names. So it
finds `self.rng` if the code says `rng`, and leaves the trainer's data loader alone.
"""

import dis
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

from torch import Tensor, nn

from gradloc._backends.generators import generator_types
from gradloc._backends.slots import Slot, read

# Their code keeps no state of a user's. Only what a user has put into their objects is followed.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"} - {"__main__"}
# Python and torch call these without their names standing in the caller's code.
_IMPLIED = {"forward", "backward", "__call__", "__wrapped__", "__getitem__", "__next__", "__enter__", "__exit__"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_PLAIN = {str, bytes, int, float, bool, type(None)}
# A longer container is probably data, so it comes last, and only its beginning is read.
_SHORT, _MOST_ITEMS = 32, 1000
# The walk ends after so many objects, or so many of the data. That bounds its time whatever it runs into.
_MOST_OBJECTS, _MOST_DATA = 300_000, 10_000


class Reach:
    """All that the `roots` lead to, also through the hooks on modules and tensors."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self.tensor_slots: list[Slot] = []
        self.generator_slots: list[Slot] = []
        self.number_slots: list[Slot] = []
        """Those of floats and NumPy's values."""
        numpy = sys.modules.get("numpy")
        self._number_types = (float, numpy.ndarray, numpy.floating) if numpy else (float,)
        self._generator_types, self._codes = generator_types(), list[CodeType]()
        self._kept_types = (*self._number_types, *self._generator_types, Tensor)
        self._names, self._seen = set(_IMPLIED), dict[int, Any]()
        self._unread: dict[str, list[Any]] = {}  # by a name that no code has said yet, the places that have it
        self._globals_read: dict[int, set[str]] = {}  # by the identity of a module's globals
        self._data = deque[tuple[Any, Any]]()
        global_hooks = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        self._waiting = deque([*roots, *global_hooks])
        self._walk(_MOST_OBJECTS)
        most = len(self._seen) + _MOST_DATA
        for _ in range(_MOST_DATA):
            if self._data:
                self._note(*self._data.popleft())
                self._walk(most)
        del self._seen, self._unread, self._globals_read, self._waiting, self._data

    @property
    def leaves(self) -> list[Tensor]:
        """The tensors that can get a gradient. FSDP1 leaves stale views about, for which `is_leaf` raises."""
        return [each for each in self.tensors if each.requires_grad and each._base is None and each.is_leaf]

    @cached_property
    def assigned(self) -> set[Any]:
        """The names and keys that the code assigns to, or into."""
        return {name for code in self._codes for name in _assigned_in(code)}

    def _walk(self, most: int) -> None:
        waiting, seen = self._waiting, self._seen
        while waiting and len(seen) < most:
            each = waiting.popleft()
            if id(each) not in seen and type(each) not in _PLAIN:
                seen[id(each)] = each
                self._visit(each)

    def _visit(self, each: Any) -> None:
        kind, follow = type(each), self._waiting.extend  # `isinstance` would run a proxy's own code
        if kind is FunctionType:
            follow((each.__defaults__, each.__kwdefaults__, vars(each).get("__wrapped__")))
            if each.__closure__:
                for cell, name in _closure(each):
                    self._note(cell, name)
            self._visit_code(each.__code__, each.__globals__)
        elif issubclass(kind, Tensor):
            if not issubclass(kind, nn.UninitializedParameter | nn.UninitializedBuffer):
                self.tensors.append(each)
                for table in (each._backward_hooks, each._post_accumulate_grad_hooks):
                    follow((table or {}).values())
        elif issubclass(kind, self._generator_types):
            self.generators.append(each)
        elif kind is GeneratorType:
            if (frame := each.gi_frame) is not None:
                follow(list(frame.f_locals.values()))
                self._visit_code(frame.f_code, frame.f_globals)
        elif kind is MethodType:
            follow((each.__func__, each.__self__))
        elif issubclass(kind, (BuiltinMethodType, MethodWrapperType)):
            follow([each.__self__])
        elif issubclass(kind, partial):
            follow((each.func, each.args, each.keywords))
        elif kind in (property, staticmethod, classmethod):
            follow([each.fget if kind is property else each.__func__])
        elif issubclass(kind, ModuleType):
            if not _is_library((space := _attributes(each)).get("__name__")):
                self._open(space, space)
        elif issubclass(kind, type):
            follow(each.__bases__)
            if not _is_library(each.__module__):
                self._open(each, vars(each))
        else:
            self._visit_object(each)

    def _visit_code(self, code: CodeType, its_globals: dict[str, Any]) -> None:
        if _is_library(its_globals.get("__name__")):
            return
        self._codes.append(code)
        names = _names_in(code)
        for name in names - self._names:
            self._names.add(name)
            for place in self._unread.pop(name, ()):
                self._note(place, name)
        done = self._globals_read.setdefault(id(its_globals), set())
        for name in (dict.keys(its_globals) & names) - done:
            done.add(name)
            self._note(its_globals, name)

    def _visit_object(self, each: Any) -> None:
        kind = type(each)
        if issubclass(kind, dict):
            self._open_container(each, list(islice(dict.keys(each), _MOST_ITEMS)))
        elif issubclass(kind, list):
            self._open_container(each, range(min(list.__len__(each), _MOST_ITEMS)))
        elif base := next((base for base in (tuple, deque) if issubclass(kind, base)), None):
            items = list(islice(base.__iter__(each), _MOST_ITEMS))  # type: ignore[attr-defined]
            self._open_container(items, range(len(items)))
        elif issubclass(kind, nn.Module):
            self.modules.append(each)
            tables = [_attributes(each).get(name, {}) for name in ("_modules", "_parameters", "_buffers", *_HOOKS)]
            self._waiting.extend(value for table in tables for value in table.values())
        elif str(kind.__module__).startswith("torch."):  # such as an optimizer, or the inner state of FSDP
            return
        self._waiting.append(kind)
        self._open(space := _attributes(each), space)
        if "__slots__" in vars(kind) and not _is_library(kind.__module__):
            members = (item for base in kind.__mro__ for item in vars(base).items())
            self._open(each, [name for name, value in members if type(value) is MemberDescriptorType])

    def _open_container(self, container: Any, keys: Collection[Any]) -> None:
        if len(keys) <= _SHORT:
            for key in keys:
                self._note(container, key)
        elif len(self._data) < _MOST_DATA:
            self._data.extend((container, key) for key in keys)

    def _open(self, place: Any, names: Iterable[str]) -> None:
        for name in list(names):
            if name in self._names:
                self._note(place, name)
            else:
                self._unread.setdefault(name, []).append(place)

    def _note(self, place: Any, key: Any) -> None:
        if (kind := type(value := read(place, key))) in _PLAIN and kind is not float:
            return
        if not issubclass(kind, self._kept_types):
            self._waiting.append(value)
        elif issubclass(kind, self._number_types):
            self.number_slots.append(Slot(place, key))
        else:
            self._waiting.append(value)
            (self.tensor_slots if issubclass(kind, Tensor) else self.generator_slots).append(Slot(place, key))


def bound_to(function: Any) -> list[Any]:
    """A function's own arguments and closure. Unlike a walk, this is cheap enough for every pass."""
    if isinstance(function, partial):
        return [*function.args, *function.keywords.values(), *bound_to(function.func)]
    if isinstance(function, FunctionType):
        return [*(function.__defaults__ or ()), *(read(*each) for each in _closure(function))]
    return []


def _closure(function: FunctionType) -> Iterator[tuple[Any, str]]:
    return zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _attributes(each: Any) -> dict[str, Any]:
    base = threading.local if issubclass(type(each), threading.local) else object
    try:
        found = base.__getattribute__(each, "__dict__")
    except Exception:  # it has none, or is a proxy that makes one up
        return {}
    return found if type(found) is dict else {}


def _names_in(code: CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if type(constant) is str:  # as in `getattr(self, "rng")`
            names.add(constant)
        elif type(constant) is CodeType:
            names |= _names_in(constant)
    return names


def _assigned_in(code: CodeType) -> Iterator[str]:
    """For `stats["mean"] = x` these are all the names on its line."""
    line_starts, on_this_line = dict(dis.findlinestarts(code)), list[str]()
    for instruction in dis.get_instructions(code):
        if instruction.offset in line_starts:
            on_this_line = []
        if instruction.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            yield instruction.argval
        elif instruction.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            yield from on_this_line
        elif isinstance(instruction.argval, str):
            on_this_line.append(instruction.argval)
        elif isinstance(instruction.argval, CodeType):
            yield from _assigned_in(instruction.argval)
