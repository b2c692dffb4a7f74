"""The places in which Python keeps a value: an entry, an item, an attribute or a closure's variable."""

from types import CellType
from typing import Any, NamedTuple


class Slot(NamedTuple):
    """Reading and writing it runs none of a container's own code."""

    place: Any  # a dictionary, a list, a cell, a class, or an object with `__slots__`
    key: Any  # for a cell, its variable's name

    def read(self) -> Any:
        """None if it is empty."""
        return read(self.place, self.key)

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


def read(place: Any, key: Any) -> Any:
    """What `Slot(place, key)` holds. A walk reads far more places than it keeps."""
    kind = type(place)
    try:
        if issubclass(kind, dict):
            return dict.get(place, key)
        if issubclass(kind, list):
            return list.__getitem__(place, key)
        if kind is CellType:
            return place.cell_contents
        return vars(place)[key] if issubclass(kind, type) else object.__getattribute__(place, key)
    except (LookupError, AttributeError, ValueError):
        return None
