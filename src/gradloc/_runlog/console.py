"""What a trainer printed, among colour codes, Ray's prefixes, progress bars and whatever else was printed."""

import re
from collections.abc import Iterable

from gradloc._runlog.cells import NUMBER
from gradloc._runlog.collector import Collector
from gradloc._runlog.entries import SURE_STEP, Entries, step_rank
from gradloc._runlog.trl_console import COUNTED, TrlConsole
from gradloc._runlog.verl_console import VerlConsole

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RAY_PREFIX = re.compile(r"\(\w[\w.]* pid=\d+[^)]*\)(\S*\[0m)? ")
# W&B cuts lines at 4,096 characters. A time stamp may have been added since, or colour codes removed.
_CUT_LENGTHS = range(4096 - 48, 4096 + 48)
_DICT_START = re.compile(r"""\{['"]""")
# A value counts only if what ends it is there too.
_DICT_ITEM = re.compile(r"""['"]([^'"]+)['"]: ?['"]?([^,'"{}\s]+)['"]?(?=[,}])""")
_STEP = re.compile(
    r"\b(?:global[_ ])?(?:step|iter|iteration)\b[\s:=#\[]*(\d+)(?:\s*/\s*(\d+))?(?![\d.])", re.IGNORECASE
)
# `reward=0.5`, `reward: 0.5` and `Mean reward: 0.5`.
_PAIR = re.compile(rf"(?<![\w/@.-])([A-Za-z][\w/@.-]*(?: [A-Za-z]\w*)?) ?[:=] *({NUMBER}%?)(?=[\s,;|)\]]|$)")


def read_console(lines: Iterable[str], into: Collector) -> Collector:
    """Each form of line is collected apart, so that a trainer's own go before what a reward function prints."""
    forms = verl_lines, numbered_dicts, plain_dicts, pairs = into, into.fresh(), into.fresh(), into.fresh()
    verl, trl, numbered = VerlConsole(verl_lines), TrlConsole(plain_dicts), Entries(numbered_dicts)
    step_columns: dict[tuple[str, ...], bool] = {}
    for raw in lines:
        line = (_ESCAPE.sub("", raw) if "\x1b" in raw else raw).rstrip()
        if (prefix := _RAY_PREFIX.search(line)) and "step:" not in line[: prefix.start()]:
            line = line[prefix.end() :]
        maybe_cut = not raw.endswith("\n") or len(raw) in _CUT_LENGTHS
        if verl.take(line, maybe_cut):
            continue
        start = _DICT_START.search(line)
        text = line[: start.start()] if start else line
        trl.take_text(text)
        step = _STEP.search(text)
        if start:
            # A dict that was cut may have the next one joined to it.
            logged = dict(_DICT_ITEM.findall(line, max(start.start(), line.rfind("{'loss'"))))
            if (names := tuple(logged)) not in step_columns:
                step_columns[names] = any(step_rank(name, into.named) in SURE_STEP for name in names)
            if step_columns[names] or (step and "epoch" not in logged):
                numbered.add(logged if step_columns[names] or not step else logged | {"global_step": step[1]})
            elif "epoch" in logged or names[:1] == ("loss",):
                trl.take_dict(logged)
            trl.take_text(line[line.rfind("}") :])
        elif step and "%|" not in line:
            _add_pairs(line, step, maybe_cut, pairs)
    numbered.close()
    trl.close()
    if plain_dicts.counted:
        plain_dicts.notes.append(COUNTED)
    for form in forms:
        form.rounded = True
    best = max(forms, key=_promise)
    # Any program may print a step and a loss.
    return best if into.asked_for or best is not pairs or "reward" in pairs.seen.values() else into.fresh()


def _promise(form: Collector) -> tuple[bool, ...]:
    """A known host counts even without steps, so that the user is told why there are none."""
    host, reward = bool(form.host or form.host_by_columns()), "reward" in form.seen.values()
    steps = form.has_steps
    return steps and host and reward, steps and host, steps and reward, host, steps


def _add_pairs(line: str, step: re.Match[str], maybe_cut: bool, into: Collector) -> None:
    """Lines such as `Step 5/100 | loss=0.1 | reward: 0.5`."""
    found = [pair for pair in _PAIR.finditer(line, step.end()) if not (maybe_cut and pair.end() == len(line))]
    held_out = "eval_" if re.search(r"\b(eval|evaluation|val|validation|test)\b(?!/)", line, re.IGNORECASE) else ""
    logged = {}
    for pair in found:
        words = pair[1].split()
        names = (held_out + "_".join(words), held_out + words[-1])
        logged[next((name for name in names if into.columns.metric_of(name)), names[0])] = pair[2]
    if values := into.numbers(logged):
        into.add_numbers(int(step[1]), values)
        into.launch.planned_steps = int(step[2]) if step[2] else into.launch.planned_steps
