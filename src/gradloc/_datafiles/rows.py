"""What every reader gives, and how a column is found in it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

QUESTION_COLUMNS = ("question", "problem", "prompt")
ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "solution")
ID_COLUMNS = ("id", "uid", "uuid", "unique_id", "problem_id", "question_id", "extra_info.id")


class DataError(Exception):
    """Input that cannot be used. The message names the cause and the cure."""


# Each row comes with its place, as the user would look for it. A row that could not be read is a `DataError`.
Rows = Iterator[tuple[str, Any]]
# Each call starts again at the first row.
Reader = Callable[[], Rows]


@dataclass(frozen=True)
class Source:
    """A file, or one split of a data set, under the name that its rows carry into records."""

    name: str
    rows: Reader


def cell(row: Any, column: str) -> Any:
    """The row's value, or None. A dot reaches into a nested object."""
    if not isinstance(row, dict):
        return None
    if column in row:
        return row[column]
    wanted = plain_name(column)
    for key, value in row.items():
        if plain_name(key) == wanted:
            return value
    outer, dot, inner = column.partition(".")
    return cell(cell(row, outer), inner) if dot else None


def plain_name(column: str) -> str:
    """A column's name without its letter case, spaces, hyphens and underscores: `Final Answer` is `final_answer`."""
    return "".join(column.lower().replace("_", "").replace("-", "").replace("\ufeff", "").split())


def has_column(names: Iterable[str], wanted: Sequence[str]) -> bool:
    starts = {plain_name(part) for column in wanted for part in (column, column.partition(".")[0])}
    return any(plain_name(name) in starts for name in names)
