"""Hooks for hosts that offer none."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `around(original, ...)`.

    On an instance, this goes around whatever subclasses do, and leaves other instances alone. On a class, `around`
    receives the instance after `original`.
    """
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
