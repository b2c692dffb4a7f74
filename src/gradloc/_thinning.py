"""The names of the files of kept responses, and which of them a full folder can best do without."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_NAME = re.compile(r"responses_step(-?\d+)_(\w+?)(_onset)?\.json")
_NEAR_ONSET = 100  # a file near an onset stays until the gap that it leaves is this many times smaller than another's


class Kept(NamedTuple):
    """What a file's name says."""

    step: int
    attempt: str
    near_onset: bool
    name: str


def responses_name(step: int, attempt: str | None, *, near_onset: bool) -> str:
    return f"responses_step{step:06d}_{attempt}{'_onset' * near_onset}.json"


def kept_among(names: Iterable[str]) -> list[Kept]:
    """In the order of their steps."""
    matches = filter(None, map(_NAME.fullmatch, names))
    return sorted(Kept(int(each[1]), each[2], bool(each[3]), each[0]) for each in matches)


def least_needed(names: Iterable[str]) -> str | None:
    """The file that leaves the smallest gap for its age. The first and the last of an attempt go last.

    So recent steps stay dense, for an onset that has not been found yet, and the whole run stays covered.
    """
    attempts, needs = defaultdict(list), list[tuple[bool, float, str]]()
    for each in kept_among(names):
        attempts[each.attempt].append(each)
    for files in attempts.values():
        last = files[-1].step
        needs += [(True, each.step == files[0].step, each.name) for each in (files[0], files[-1])]
        for before, each, after in zip(files, files[1:], files[2:], strict=False):
            gap = (after.step - before.step) / (last - each.step + 1)
            needs.append((False, gap * (_NEAR_ONSET if each.near_onset else 1), each.name))
    return min(needs)[2] if needs else None
