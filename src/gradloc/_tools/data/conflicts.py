"""Find questions that come more than once with answers that differ."""

from collections.abc import Iterator

import numpy

from gradloc._tools.data.output import Spool
from gradloc._tools.data.reward import Checker

_NAMED = 5


def conflicts(spool: Spool, checker: Checker) -> Iterator[str]:
    """Lines that count the conflicts and name the first few. Answers that the reward takes as equal are none."""
    order = numpy.lexsort((spool.truths, spool.questions))
    questions, truths = spool.questions[order], spool.truths[order]
    repeated, differs = questions[1:] == questions[:-1], truths[1:] != truths[:-1]
    # Only the first row with each answer to such a question is read again.
    chosen = numpy.zeros(len(order), dtype=bool)
    chosen[order] = numpy.isin(questions, questions[1:][repeated & differs]) & numpy.append(True, ~repeated | differs)
    if not chosen.any():
        return

    first: dict[int, str | None] = {}
    named: list[str] = []
    count = 0
    rows = (row for batch in spool.select(chosen) for row in batch.drop_columns("prompt").to_pylist())
    for question, row in zip(map(int, spool.questions[chosen]), rows, strict=True):
        truth, place = row["reward_model"]["ground_truth"], f"{row['extra_info']['source']}, {row['place']}"
        if question not in first:
            first[question] = f"{truth}\0{place}"  # One string takes half the memory of a pair.
        elif earlier := first[question]:
            earlier_truth, _, earlier_place = earlier.partition("\0")
            if not checker.agree(truth, earlier_truth):
                first[question] = None
                count += 1
                if count <= _NAMED:
                    named.append(f"{earlier_place} has {earlier_truth:.60}, and {place} has {truth:.60}")
    if count:
        yield f"{count} questions are repeated with conflicting answers; all their rows are kept"
        yield from named
