"""From a source's rows to checked samples, a batch at a time."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

from gradloc._datafiles import prompts
from gradloc._datafiles.rows import DataError, Source, cell
from gradloc._text import printable
from gradloc._tools.data import answers
from gradloc._tools.data.reward import Checker

_BATCH = 2000
_PROGRESS_EVERY = 200_000
_BROKEN_QUESTION = "have a control character in the question, as when JSON has \\frac with one backslash"


@dataclass(frozen=True)
class Columns:
    """The names that one source uses."""

    question: str
    answer: str
    id: str | None


@dataclass(frozen=True)
class Sample:
    """A usable row. `index` counts from 0 in its source, and `place` is where a person would look for it."""

    source: str
    index: int
    place: str
    id: str | None
    prompt: list[dict[str, str]]
    truth: str


def warn(text: str) -> None:
    print(printable(f"warning: {text}"), file=sys.stderr)


def choose_columns(
    source: Source, questions: Sequence[str], answer_names: Sequence[str], ids: Sequence[str]
) -> Columns:
    """Of each list, the first name with a value in the first batch of rows. Later rows count only if none has one."""
    filled: set[str] = set()
    seen: dict[str, None] = {}
    unreadable, count = None, 0
    for count, (place, row) in enumerate(source.rows(), 1):
        filled.update(name for name in {*questions, *answer_names, *ids} - filled if cell(row, name) is not None)
        if count <= 100 and isinstance(row, dict):
            seen.update(dict.fromkeys(row))
        if isinstance(row, DataError):
            unreadable = unreadable or f"{source.name}, {place}: {row}"
        if count >= _BATCH and filled.intersection(questions) and filled.intersection(answer_names):
            break
    if not count:
        raise DataError(f"{source.name} has no rows")

    def first(names: Sequence[str]) -> str | None:
        return next((name for name in names if name in filled), None)

    def required(names: Sequence[str], flag: str) -> str:
        if name := first(names):
            return name
        if unreadable and not seen:
            raise DataError(unreadable)
        found = ", ".join(seen) or "(none)"
        raise DataError(f"{source.name} has no values under {' or '.join(names)}; give {flag} one of: {found:.300}")

    return Columns(required(questions, "--question-column"), required(answer_names, "--answer-column"), first(ids))


@dataclass(frozen=True)
class Converter:
    """Applies the command's options to each source, and reports on it once it is read."""

    instruction: str
    skip_invalid: bool
    checker: Checker

    def batches(self, source: Source, columns: Columns) -> Iterator[list[Sample]]:
        counts: Counter[str] = Counter()
        warnings: dict[str, str] = {}
        problem, example = "", ""
        rows = enumerate(source.rows())
        while read := [
            (place, self._sample(source.name, index, place, row, columns, counts))
            for index, (place, row) in islice(rows, _BATCH)
        ]:
            doubts = self.checker.doubts(sample.truth for _, sample in read if isinstance(sample, Sample))
            batch = []
            for place, sample in read:
                doubt = doubts.get(sample.truth) if isinstance(sample, Sample) else None
                if isinstance(sample, str) or (doubt and doubt.fatal):
                    problem = problem or f"{source.name}, {place}: {doubt.text if doubt else sample}"
                    continue
                batch.append(sample)
                example = example or sample.truth
                if doubt:
                    counts[doubt.text] += 1
                    warnings.setdefault(doubt.text, f"{place}: {sample.truth:.60}")
                if _is_broken(sample.prompt[-1]["content"]):
                    counts[_BROKEN_QUESTION] += 1
                    warnings.setdefault(_BROKEN_QUESTION, place)
            counts.update(read=len(read), kept=len(batch))
            if counts["read"] % _PROGRESS_EVERY == 0:
                print(printable(f"{source.name}: read {counts['read']} rows"), file=sys.stderr)
            yield batch

        tally = f"{counts['read'] - counts['kept']} of {counts['read']} rows"
        if not counts["kept"]:
            raise DataError(f"{problem}; no row is usable with the columns '{columns.question}' and '{columns.answer}'")
        if problem and not self.skip_invalid:
            raise DataError(f"{problem}; {tally} cannot be used: mend them, or pass --skip-invalid")
        if problem:
            warn(f"left out {tally}; the first is {problem}")
        for text, first in warnings.items():
            warn(f"{counts[text]} rows {text}; the first is {source.name}, {first}")
        ids = f", ids from '{columns.id}'" if columns.id else ""
        used = f"questions from '{columns.question}', answers from '{columns.answer}' (the first: {example:.60}){ids}"
        print(printable(f"{source.name}: {used}"))
        if counts["instructed"]:
            print(printable(f"{source.name}: {counts['instructed']} prompts say how to answer, and get no instruction"))

    def _sample(
        self, source: str, index: int, place: str, row: Any, columns: Columns, counts: Counter[str]
    ) -> Sample | str:
        """The row as a sample, or the reason why it cannot be used."""
        try:
            prompt = prompts.messages(_value(row, columns.question))
            truth = answers.ground_truth(_value(row, columns.answer))
            identity = id_text(_value(row, columns.id)) if columns.id else None
            # Half of a surrogate pair is valid in JSON, and cannot be written to parquet.
            "".join([truth, identity or "", *(text for message in prompt for text in message.values())]).encode()
        except (DataError, UnicodeEncodeError) as error:
            return str(error)
        if self.instruction == prompts.INSTRUCTION and prompts.says_how_to_answer(prompt):
            counts["instructed"] += 1
        elif self.instruction:
            prompt[-1]["content"] += f"\n\n{self.instruction}"
        return Sample(source, index, place, identity, prompt, truth)


def _is_broken(question: str) -> bool:
    # A line of a question may well start with "e" or "u", so line breaks prove nothing.
    text = question.replace("\n", " ")
    return not text.isprintable() and bool(answers.CONTROL.search(text) or answers.LOST_BACKSLASH.search(text))


def _value(row: Any, column: str) -> Any:
    value = row if isinstance(row, DataError) else cell(row, column)
    if isinstance(value, DataError):
        raise DataError(str(value))
    return value


def id_text(value: Any) -> str | None:
    """Ids are always text, so that sources can be mixed. pandas turns 7 into 7.0 in a column that has gaps."""
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        return answers.decimal_text(number) if number.is_finite() and abs(number.adjusted()) < 1000 else None
    return None if value is None else str(value).strip() or None
