"""The places in which Python keeps a value: an entry, an item, an attribute or a closure's variable."""

from contextlib import suppress
from types import CellType
from typing import Any, NamedTuple


class Slot(NamedTuple):
    """Reading and writing it runs none of a container's own code."""

    place: Any  # a dictionary, a list, a cell, a class, or an object with `__slots__`
    key: Any  # for a cell, its variable's name

    def read(self) -> Any:
        """None if it is empty."""
        place, kind = self.place, type(self.place)
        with suppress(LookupError, AttributeError, ValueError):
            if issubclass(kind, dict):
                return dict.get(place, self.key)
            if issubclass(kind, list):
                return list.__getitem__(place, self.key)
            if kind is CellType:
                return place.cell_contents
            return vars(place)[self.key] if issubclass(kind, type) else object.__getattribute__(place, self.key)
        return None

    def write(self, value: Any) -> None:
        place, kind = self.place, type(self.place)
        if issubclass(kind, dict):
            dict.__setitem__(place, self.key, value)
        elif issubclass(kind, list):
            list.__setitem__(place, self.key, value)
        elif kind is CellType:
            place.cell_contents = value
        elif issubclass(kind, type):
            type.__setattr__(place, self.key, value)
        else:
            object.__setattr__(place, self.key, value)
