"""A run's warnings: each change of its conclusion, and what else GradLoc logged, with the advice that still stands."""

from dataclasses import dataclass
from typing import get_args

from gradloc._names import CauseName
from gradloc._record import Conclusion
from gradloc._tools.report.run import Run

_FIRST, _LAST = 5, 15  # of a conclusion that keeps changing
_CAUSES = get_args(CauseName)


@dataclass(frozen=True)
class Notice:
    """`standing` says what has become of its advice."""

    step: int
    name: str
    text: str
    standing: str = ""
    stands: bool = False


def notices(run: Run) -> list[Notice]:
    found = run.diagnosis
    turns = list(zip(found.history, found.told, strict=True))
    while turns and not (turns[0][1].cause or turns[0][1].advice.text):  # So far there was nothing to warn of.
        del turns[0]
    changes = []
    for index, (turn, then) in enumerate(turns):
        name = turn.state.replace("_", " ") + (f" ({turn.cause})" if turn.cause else "")
        if index < len(turns) - 1:
            changes.append(Notice(turn.step, name, then.explanation, *_standing(then, found.conclusion)))
        else:
            standing = "Its advice stands." if found.conclusion.advice.text else ""
            changes.append(Notice(turn.step, name, "This is the conclusion at the top.", standing, stands=True))
    if left_out := changes[_FIRST:-_LAST]:
        more = f"The conclusion changed {len(left_out):,} more times, up to step {left_out[-1].step}."
        changes[_FIRST:-_LAST] = [Notice(left_out[0].step, "", f"{more} `gradloc explain --json` lists each.")]
    covered = {turn.cause or "no_progress" for turn, _ in turns if turn.cause or turn.state == "flat"}
    replaced = "This was said in training. The conclusion at the top replaces it."
    logged = [
        Notice(each.steps[0], each.rule, f"{each.first} {each.again}".strip(), replaced * (each.rule in _CAUSES))
        for each in run.warnings
        if each.rule not in covered
    ]
    return sorted(changes + logged, key=lambda each: each.step)


def _standing(then: Conclusion, now: Conclusion) -> tuple[str, bool]:
    if now.advice.text and then.advice == now.advice:
        return "Its advice is that at the top, and stands.", True
    return (f"Its advice no longer stands: {then.advice.text}" if then.advice.text else ""), False
