"""Stop reading while there is still memory to say so. A container or a Slurm job at its limit is killed in silence."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import TypeVar

_CHECK_EVERY = 256  # lines or records, which is a few megabytes
_USABLE_PART = 0.85  # The rest is for what is read between two checks, and for the output.

_Item = TypeVar("_Item")


@cache
def limit() -> int:
    """The bytes that this process may use: the least of the machine's memory, its container's and `ulimit -v`."""
    import proclimits
    import psutil

    limits = [psutil.virtual_memory().total]
    if (budget := proclimits.get_memory_budget()) is not None:
        limits.append(budget.limit)
    with suppress(ImportError):  # Windows
        import resource

        limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return int(min(each for each in limits if each > 0))


def within_limit(items: Iterable[_Item]) -> Iterator[_Item]:
    """Raises MemoryError once the process is near its limit, whoever keeps the items."""
    for number, item in enumerate(items, 1):
        if number % _CHECK_EVERY == 0:
            import psutil

            if psutil.Process().memory_info().rss > _USABLE_PART * limit():
                raise MemoryError
        yield item
