"""The responses that a run kept, and the two that show its trouble."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradloc._record import KeptResponse, KeptStep, KeptText
from gradloc._runlog.errors import Unusable
from gradloc._runlog.stored import decode, read
from gradloc._tools.report.run import Run
from gradloc._tools.report.words import number

_STEPS = 3  # kept steps on each side of an onset, among whose responses one is chosen
_LONGEST_EXCERPT = 400  # characters
NO_TOKENIZER = "These are token ids: GradLoc had no tokenizer in this run, or it failed."


@dataclass(frozen=True)
class Quote:
    """One response, and how it was `chosen` among those kept near its step."""

    step: int
    chosen: str
    kept: KeptResponse


@dataclass(frozen=True)
class Quotes:
    """`about` names the symptom or the cause. Either side is None if nothing was kept there, as the `note` says."""

    about: str
    before: Quote | None
    after: Quote | None
    note: str


_Found = list[tuple[int, KeptResponse]]
_Choice = tuple[str, Callable[[_Found], tuple[int, KeptResponse]]]


def _length(pair: tuple[int, KeptResponse]) -> int:
    return pair[1].response.length


def _rewarded(found: _Found) -> _Found:
    return sorted((each for each in found if each[1].reward is not None), key=lambda each: each[1].reward or 0) or found


_TYPICAL: _Choice = "of median length", lambda found: sorted(found, key=_length)[len(found) // 2]
_LONGEST: _Choice = "the longest", lambda found: max(found, key=_length)
_BEST: _Choice = "with the highest reward", lambda found: _rewarded(found)[-1]
_WORST: _Choice = "with the lowest reward", lambda found: _rewarded(found)[0]

# The troubles that can be seen in a text, and which response shows each, before and after.
_CAUSES: dict[str, tuple[_Choice, _Choice]] = {
    "competing_reward": (_BEST, _BEST),
    "same_response": (_TYPICAL, _TYPICAL),
    "dead_reward": (_BEST, _BEST),
    "random_reward": (_BEST, _BEST),
    "length_limit": (_TYPICAL, _TYPICAL),
    "unloaded_engine": (_TYPICAL, _TYPICAL),
    "no_signal": (_TYPICAL, _TYPICAL),
    "unsampled_tokens": (_TYPICAL, _TYPICAL),
}
_SYMPTOMS: dict[str, tuple[_Choice, _Choice]] = {
    "length_collapse": (_TYPICAL, _TYPICAL),
    "truncation": (_TYPICAL, _LONGEST),
    "length_growth": (_TYPICAL, _TYPICAL),
    "reward_fall": (_BEST, _WORST),
    "validation_fall": (_BEST, _BEST),
    "entropy_rise": (_TYPICAL, _TYPICAL),
    "kl_growth": (_TYPICAL, _TYPICAL),
    "entropy_collapse": (_TYPICAL, _TYPICAL),
}


def kept_at(run: Run, step: int) -> list[KeptResponse]:
    """A file that cannot be used is added to the run's `skipped`."""
    if (file := run.responses.get(step)) is None:
        return []
    try:
        return decode(read(file), KeptStep).responses
    except Unusable as error:
        if (said := f"{file.name}: {error}") not in run.skipped:
            run.skipped.append(said)
        return []


def quotes(run: Run) -> Quotes | None:
    """None unless the run is in a trouble that a text can show, and GradLoc was in it."""
    conclusion = run.diagnosis.conclusion
    if conclusion.cause is None or conclusion.since_step is None or not run.health:
        return None
    lasting = {each.name: each.since_step for each in run.diagnosis.symptoms if each.text in conclusion.explanation}
    if conclusion.cause in _CAUSES:
        about, since, (first, last) = conclusion.cause, conclusion.since_step, _CAUSES[conclusion.cause]
    elif name := next((name for name in _SYMPTOMS if name in lasting), None):
        about, since, (first, last) = name, lasting[name], _SYMPTOMS[name]
    else:
        return None
    steps = sorted(run.responses)
    # A trouble that was there from the start has still changed the responses since then.
    early = [step for step in steps if step < since][-_STEPS:]
    if since <= run.steps[0] and steps[1:]:
        early = steps[:1]
    late = [step for step in steps if step >= since and step not in early][-_STEPS:]
    before, after = _quote(run, early, first), _quote(run, late, last)
    sides = {f"before step {since}": before, f"from step {since} on": after}
    notes = [f"No responses were kept {side}." for side, each in sides.items() if each is None]
    notes += [NO_TOKENIZER] * any(each.kept.response.text is None for each in (before, after) if each)
    return Quotes(about, before, after, " ".join(notes))


def _quote(run: Run, steps: Iterable[int], choice: _Choice) -> Quote | None:
    if not (found := [(step, each) for step in steps for each in kept_at(run, step)]):
        return None
    words, choose = choice
    if choice in (_BEST, _WORST) and all(each.reward is None for _, each in found):
        words, choose = _TYPICAL
    step, kept = choose(found)
    return Quote(step, f"{words} among {len(found)} kept", kept)


def reward(kept: KeptResponse) -> str:
    """With its parts. It is empty if neither is known."""
    parts = ", ".join(f"{name} {number(value)}" for name, value in kept.reward_parts.items())
    return "" if kept.reward is None and not parts else number(kept.reward) + (parts and f" ({parts})")


def excerpt(kept: KeptText, *, whole: bool = False) -> str:
    """Its start and its end. It is the model's text, and not yet safe to print."""
    text = kept.text
    if text is None:
        ids = [f"<{each}>" for each in kept.token_ids or ()]
        ids.insert(len(ids) // 2, f" [{kept.omitted:,} tokens left out] " * bool(kept.omitted))
        text = "".join(ids)
    half = _LONGEST_EXCERPT // 2
    return text if whole or len(text) <= _LONGEST_EXCERPT else f"{text[:half]} [...] {text[-half:]}"
