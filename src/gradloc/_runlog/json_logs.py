"""JSON Lines, such as verl's file log and ms-swift's logging.jsonl, and JSON, such as trainer_state.json."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

from gradloc._runlog.cells import flat
from gradloc._runlog.collector import Collector
from gradloc._runlog.entries import Entries
from gradloc._runlog.errors import Unusable

# A list of entries is read in pieces of this many characters, and no entry is longer.
_PIECE = 1 << 20
# JSON of any other shape is read whole, which takes several times its size in memory.
_LARGEST_WHOLE_MB = 50
_LIST_START = re.compile(r'\A\s*\[(?=\s*\{)|"log_history"\s*:\s*\[')
_BETWEEN = re.compile(r"[\s,]*")
_STATE_SETTING = re.compile(r'"(max_steps|logging_steps|eval_steps|save_steps|train_batch_size)"\s*:\s*(\d+)\s*[,}]')
# Loggers put a step's numbers under one of these, which is no part of their names.
_WRAPPERS = ("data", "metrics", "logs", "stats")


def read_json_lines(lines: TextIO, path: Path, into: Collector) -> None:
    entries, damaged = Entries(into), []
    if not path.name.endswith((".jsonl", ".ndjson")) and not re.match(r"\s*\{.*\}\s*$", lines.readline(_PIECE)):
        return
    lines.seek(0)
    for place, line in enumerate(lines, 1):
        try:
            entry = json.loads(line.strip("\ufeff\0, \n"))
        except (ValueError, RecursionError):
            entry = None
            if line.strip() and line.endswith("\n"):  # The last line may still be being written.
                damaged.append(place)
        # ms-swift repeats the whole run in its last line.
        if isinstance(entry, dict) and "log_history" not in entry:
            entries.add(_columns(entry))
        if entries.hopeless:
            break
    entries.close()
    if damaged:
        into.notes.append(f"Lines that are not JSON are left out: {len(damaged)}, first line {damaged[0]}.")


def read_json(text: TextIO, path: Path, into: Collector) -> None:
    start, entries = text.read(_PIECE), Entries(into)
    if not re.match(r'\s*(\{\s*"|\[\s*\{)', start):
        return
    if found := _LIST_START.search(start):
        rest, closed = _read_list(start[found.end() :], text, entries)
        if not closed:
            into.notes.append(f"{path.name} breaks off before its end. The steps up to there are read.")
        if "log_history" in found[0]:
            into.host = "trl"
            settings = {name: int(value) for name, value in _STATE_SETTING.findall(start[: found.start()] + rest)}
            into.launch.config = settings
    elif path.stat().st_size > _LARGEST_WHOLE_MB << 20:
        raise Unusable(f"{path} is over {_LARGEST_WHOLE_MB} MB of JSON. Save it as JSON Lines, one line for each step.")
    else:
        whole = start + text.read()
        try:
            for entry in _entries_in(json.loads(whole)):
                entries.add(entry)
        except (ValueError, RecursionError):
            _read_list(whole, text, entries)  # A loop may have appended one indented entry for each step.
    entries.close()


def settings_beside(path: Path) -> dict[str, Any]:
    """The settings that ms-swift saves beside its log and in each checkpoint."""
    with suppress(OSError, ValueError):
        settings = json.loads(path.with_name("args.json").read_bytes())
        if isinstance(settings, dict):
            return flat(settings, ".")
    return {}


def _read_list(piece: str, text: TextIO, entries: Entries) -> tuple[str, bool]:
    """Returns what follows the list, and whether the list was complete."""
    decode, at = json.JSONDecoder().raw_decode, 0
    while not entries.hopeless:
        if len(piece) - at < _PIECE and (more := text.read(_PIECE)):
            piece, at = piece[at:] + more, 0
        at = _BETWEEN.match(piece, at).end()  # type: ignore[union-attr]  # It matches the empty string too.
        try:
            entry, at = decode(piece, at)
        except (ValueError, RecursionError):
            return piece[at:], piece.startswith("]", at)
        if isinstance(entry, dict):
            entries.add(_columns(entry))
    return "", True


def _columns(entry: dict[str, Any]) -> dict[str, Any]:
    if entry.keys() == {"step", "data"} and isinstance(data := entry["data"], dict):
        # verl's file logger writes NaN and infinity as null.
        entry["data"] = {column: math.nan if value is None else value for column, value in data.items()}
    for wrapper in _WRAPPERS:
        if isinstance(entry.get(wrapper), dict):
            entry = entry.pop(wrapper) | entry
    return flat(entry, "/") if dict in map(type, entry.values()) else entry


def _entries_in(document: Any) -> Iterator[dict[str, Any]]:
    """Loops save a list of entries under some name, an entry under each step, or a list for each metric."""
    if not isinstance(document, dict):
        return
    if all(step.isdecimal() and isinstance(entry, dict) for step, entry in document.items()):
        yield from ({"step": step} | _columns(document[step]) for step in sorted(document, key=int))
        return
    lists = {name: each for name, each in flat(_columns(document), "/").items() if isinstance(each, list) and each}
    if points := [point for name in lists for point in _points(name, lists)]:
        for step, at_step in groupby(sorted(points, key=itemgetter(0)), key=itemgetter(0)):
            yield {"step": step} | {name: value for _, name, value in at_step}
    elif of_entries := [each for each in lists.values() if isinstance(each[0], dict)]:
        yield from (_columns(entry) for entry in max(of_entries, key=len) if isinstance(entry, dict))
    elif lists:
        # A shorter list was logged less often, at steps that are not known.
        longest = max(map(len, lists.values()))
        lists = {name: each for name, each in lists.items() if len(each) == longest}
        yield from (dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))


def _points(name: str, lists: dict[str, list[Any]]) -> Iterator[tuple[float, str, Any]]:
    """The step, name and value of each point, where a metric has steps of its own, as in exports of TensorBoard."""
    metric, _, last = name.rpartition("/")
    cells = lists[name]
    if last == "values":
        name, cells = metric, list(zip(lists.get(f"{metric}/steps", []), cells, strict=False))
    for each in cells:
        named = isinstance(each, dict) and {key for key in each if "time" not in key} == {"step", "value"}
        cell = (each["step"], each["value"]) if named else each
        if isinstance(cell, list) and len(cell) == 3 and isinstance(cell[0], float):  # the time comes first
            cell = cell[1:]
        if isinstance(cell, list | tuple) and len(cell) == 2 and isinstance(cell[0], int):
            yield cell[0], name, cell[1]
