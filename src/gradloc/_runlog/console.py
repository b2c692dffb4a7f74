"""What a trainer printed, among colour codes, Ray's prefixes, progress bars and whatever else was printed."""

import re
from collections.abc import Iterable

from gradloc._runlog.collector import Collector
from gradloc._runlog.entries import SURE_STEP, Entries, step_rank
from gradloc._runlog.printed_pairs import OTHER_COUNTER, STEP, PrintedPairs
from gradloc._runlog.trl_console import COUNTED, TrlConsole
from gradloc._runlog.verl_console import VerlConsole

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RAY_PREFIX = re.compile(r"\(\w[\w.]* pid=\d+[^)]*\)(\S*\[0m)? ")
# W&B cuts lines at 4,096 characters. A time stamp may have been added since, or colour codes removed.
_CUT_LENGTHS = range(4096 - 48, 4096 + 48)
_DICT_START = re.compile(r"""\{['"]""")
# A value counts only if what ends it is there too.
_DICT_ITEM = re.compile(r"""['"]([^'"]+)['"]: ?['"]?([^,'"{}\s]+)['"]?(?=[,}])""")
# pprint gives each item of a dict a line of its own.
_NEXT_ITEM = re.compile(r"""\s+['"]""")
# How Python and SLURM say why a job has ended.
_ERROR = re.compile(r"(?:\[rank\d+\]: )?([\w.]+(?:Error|Interrupt)\b.*)|.*\*\*\* (JOB \d+ .*CANCELLED.*) \*\*\*")
_QUOTED_CHARACTERS = 200


def read_console(lines: Iterable[str], into: Collector) -> Collector:
    """Each form of line is collected apart, so that a trainer's own go before what a reward function prints."""
    forms = verl_lines, numbered_dicts, plain_dicts, *printed = into, *(into.fresh() for _ in range(4))
    verl, trl = VerlConsole(verl_lines), TrlConsole(plain_dicts)
    dicts = _Dicts(numbered_dicts, trl)
    pairs = [PrintedPairs(form, counter) for form, counter in zip(printed, (STEP, OTHER_COUNTER), strict=True)]
    error, entries_before_error = "", [0] * len(forms)
    for raw in lines:
        line, speaker = (_ESCAPE.sub("", raw) if "\x1b" in raw else raw).rstrip(), ""
        if (prefix := _RAY_PREFIX.search(line)) and "step:" not in line[: prefix.start()]:
            line, speaker = line[prefix.end() :], prefix[0]
        maybe_cut = not raw.endswith("\n") or len(raw) in _CUT_LENGTHS
        if verl.take(line, maybe_cut) or dicts.take(line):
            continue
        for each in pairs:
            each.take(line.partition("%|")[2].partition("]")[2] if "%|" in line else line, speaker, maybe_cut)
        if found := _ERROR.match(line):
            error, entries_before_error = found[1] or found[2], [form.entries for form in forms]
    dicts.close()
    trl.close()
    for each in pairs:
        each.close()
    if plain_dicts.counted:
        plain_dicts.notes.append(COUNTED)
    best = max(forms, key=_promise)
    best.launch.planned_steps = best.launch.planned_steps or plain_dicts.launch.planned_steps
    best.rounded = True
    if error and best.entries == entries_before_error[forms.index(best)]:
        best.error = error[:_QUOTED_CHARACTERS]
    # Any program may print a step and a loss.
    return best if into.asked_for or best not in printed or "reward" in best.seen.values() else into.fresh()


class _Dicts:
    """Printed dicts. Those without a step go to `trl`, and so does the text around them, for its progress bars."""

    def __init__(self, numbered: Collector, trl: TrlConsole) -> None:
        self._numbered, self._named, self._trl = Entries(numbered), numbered.named, trl
        self._has_step: dict[tuple[str, ...], bool] = {}
        self._open: list[str] = []

    def take(self, line: str) -> bool:
        """Returns whether the line held a dict, or a part of one."""
        if not (self._open and _NEXT_ITEM.match(line)):
            self._finish()
            if not _DICT_START.search(line):
                self._trl.take_text(line)
                return False
        self._open.append(line)
        if not line.endswith(","):
            self._finish()
        return True

    def close(self) -> None:
        self._finish()
        self._numbered.close()

    def _finish(self) -> None:
        line, self._open = "".join(self._open), []
        if not (start := _DICT_START.search(line)):
            return
        self._trl.take_text(text := line[: start.start()])
        # A dict that was cut may have the next one joined to it.
        logged = dict(_DICT_ITEM.findall(line, max(start.start(), line.rfind("{'loss'"))))
        if (names := tuple(logged)) not in self._has_step:
            self._has_step[names] = any(step_rank(name, self._named) in SURE_STEP for name in names)
        # Before a dict of transformers, anything may have been printed without a line end.
        step = STEP.search(text)
        if self._has_step[names]:
            self._numbered.add(logged)
        elif step and ("epoch" not in logged or not text[step.end() :].strip(" :]|-")):
            self._numbered.add(logged | {"global_step": step[1]})
        elif "epoch" in logged or names[:1] == ("loss",):
            self._trl.take_dict(logged)
        self._trl.take_text(line[line.rfind("}") :])


def _promise(form: Collector) -> tuple[bool, ...]:
    """A known host counts even without steps, so that the user is told why there are none."""
    host, reward = bool(form.host or form.host_by_columns()), "reward" in form.seen.values()
    steps = form.has_steps
    return steps and host and reward, steps and host, steps and reward, host, steps
