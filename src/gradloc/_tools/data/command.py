"""`gradloc prepare-data`: questions and answers in, verl's training and validation files out."""

import argparse
import hashlib
import io
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from gradloc._text import printable
from gradloc._tools.patching.files import write_all

_INSTRUCTION = "Work through the problem, then give the final answer in \\boxed{}."
_QUESTION_COLUMNS = ("question", "problem", "prompt")
_ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "solution")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|csv|tsv|txt|xlsx?|gz|zip|zst)$", re.IGNORECASE)
_SPACE = re.compile(r"[\s\ufeff]*")

Row = dict[str, Any]


class _DataError(Exception):
    """Input that cannot be used; the message names the cause and the cure."""


@dataclass(frozen=True)
class _Table:
    name: str
    rows: list[tuple[str, Any]]  # Each with its place, as the user would look for it.


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gradloc prepare-data",
        description="Write train.parquet and val.parquet for verl, with the data source math_verify.",
    )
    add = parser.add_argument
    add("source", help="a JSON Lines, JSON or parquet file, or a data set's hub name or folder")
    add("--output", type=Path, default=Path("data"), metavar="DIR", help="default: data")
    add("--question-column", metavar="NAME", help=f"default: the first of {', '.join(_QUESTION_COLUMNS)}")
    add("--answer-column", metavar="NAME", help=f"default: the first of {', '.join(_ANSWER_COLUMNS)}")
    add("--subset", metavar="NAME", help="the data set's subset, if it has several")
    add("--split", metavar="NAME", help="the data set's split to train on; default: train, or its only one")
    validation = parser.add_mutually_exclusive_group().add_argument
    validation("--val", metavar="SOURCE", help="validate on another file or data set")
    validation("--val-split", metavar="NAME", help="validate on another split of the same data set")
    validation("--val-size", type=int, metavar="N", help="questions to hold out; default: 5%%, from 1 to 500")
    add("--instruction", default=_INSTRUCTION, metavar="TEXT", help="added after each question; '' adds nothing")
    add("--skip-invalid", action="store_true", help="leave out rows with no usable question or answer")
    add("--overwrite", action="store_true", help="replace the files in the output folder")
    try:
        _prepare(parser.parse_args(argv))
    except (_DataError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f"error: {error}; run `pip install pyarrow datasets`", file=sys.stderr)
        return 1
    return 0


def _prepare(options: argparse.Namespace) -> None:
    outputs = [options.output.expanduser() / name for name in ("train.parquet", "val.parquet")]
    for output in filter(Path.exists, outputs):
        if any(output.resolve() == Path(name).expanduser().resolve() for name in (options.source, options.val) if name):
            raise _DataError(f"{output} is also the input; choose another --output")
        if not options.overwrite:
            raise _DataError(f"{output} exists; pass --overwrite, or choose another --output")

    train = _convert(_read(options.source, options.subset, options.split), options)
    if options.val:
        val = _convert(_read(options.val, None, None), options)
    elif options.val_split:
        val = _convert(_read(options.source, options.subset, options.val_split), options)
    else:
        train, val = _hold_out(train, options.val_size)
    shared = len(set(map(_question_key, train)) & set(map(_question_key, val)))
    if shared:
        print(f"warning: {shared} validation questions are also in the training data", file=sys.stderr)

    write_all({output: _parquet(rows) for output, rows in zip(outputs, (train, val), strict=True)})
    for output, rows in zip(outputs, (train, val), strict=True):
        print(printable(f"wrote {len(rows)} rows to {output}"))


def _read(source: str, subset: str | None, split: str | None) -> _Table:
    path = Path(source).expanduser()
    if source and path.exists() and not path.is_dir():
        if subset or split:
            raise _DataError(f"{source} is a file and has no subsets or splits; for a validation file use --val")
        content = path.read_bytes()
        rows = _parquet_rows(content, source) if content.startswith(b"PAR1") else _json_rows(content, source)
        return _Table(source, list(rows))
    if not source or not (path.is_dir() or (_HUB_NAME.fullmatch(source) and not _FILE_NAME.search(source))):
        raise _DataError(f"'{source}' does not exist; give a JSON Lines or parquet file, or a hub name as owner/name")

    import datasets

    try:
        splits = datasets.load_dataset(str(path), subset)
    except Exception as error:  # The library raises many kinds, from the network to the file format.
        reason = " ".join(str(error.__cause__ or error).split())
        raise _DataError(f"{source} is no file, nor a data set that loads: {reason}; check it and --subset") from None
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise _DataError(f"{source} has no split '{split}'; choose among {', '.join(splits)}")
    return _Table(f"{source}[{split}]", [(f"row {n}", row) for n, row in enumerate(splits[split].to_list())])


def _parquet_rows(content: bytes, source: str) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read()
    except pyarrow.ArrowException as error:
        raise _DataError(f"{source} is a damaged parquet file ({error}); get it again") from None
    return ((f"row {number}", row) for number, row in enumerate(table.to_pylist()))


def _json_rows(content: bytes, source: str) -> Iterator[tuple[str, Any]]:
    """Objects one after another, on any number of lines each, or in an array."""
    try:
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _DataError(f"{source}, line {line}: not UTF-8 text; save the file as UTF-8 JSON Lines") from None
    decoder = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal)  # No digit of an answer is lost.
    start, end, line = 0, 0, 1
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _DataError(
                f"{source}, line {line}: not JSON ({error.msg} at line {error.lineno}, column {error.colno}); "
                "give one JSON object on each line, or a parquet file"
            ) from None
        if isinstance(value, list):
            yield from ((f"item {number} of the array at line {line}", row) for number, row in enumerate(value))
        else:
            yield f"line {line}", value


def _convert(table: _Table, options: argparse.Namespace) -> list[Row]:
    question = _choose_column(table, options.question_column, _QUESTION_COLUMNS, "--question-column")
    answer = _choose_column(table, options.answer_column, _ANSWER_COLUMNS, "--answer-column")
    converted: list[Row] = []
    problems = []
    for index, (place, row) in enumerate(table.rows):
        try:
            prompt, truth = _prompt(_cell(row, question), options.instruction), _final_answer(_cell(row, answer))
            json.dumps([prompt, truth], ensure_ascii=False).encode()
        except (_DataError, UnicodeEncodeError) as error:
            problems.append(f"{table.name}, {place}: {error}")
            continue
        converted.append(
            {
                "data_source": "math_verify",
                "prompt": prompt,
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": truth},
                "extra_info": {"index": index, "source": table.name},
            }
        )
    tally = f"{len(problems)} of {len(table.rows)} rows"
    if not converted:
        raise _DataError(f"{problems[0]}; no row is usable with the columns '{question}' and '{answer}'")
    if problems and not options.skip_invalid:
        raise _DataError(f"{problems[0]}; {tally} cannot be used: mend them, or pass --skip-invalid")
    if problems:
        print(printable(f"warning: left out {tally}; the first is {problems[0]}"), file=sys.stderr)
    example = converted[0]["reward_model"]["ground_truth"]
    print(printable(f"{table.name}: questions from '{question}', answers from '{answer}' (the first: {example:.60})"))
    return converted


def _choose_column(table: _Table, given: str | None, usual: Sequence[str], flag: str) -> str:
    if not table.rows:
        raise _DataError(f"{table.name} has no rows")
    names = [given] if given else usual
    for name in names:
        if any(_cell(row, name) is not None for _, row in table.rows):
            return name
    found = ", ".join(dict.fromkeys(key for _, row in table.rows[:100] if isinstance(row, dict) for key in row))
    raise _DataError(f"{table.name} has no values under {' or '.join(names)}; give {flag} one of: {found or '(none)'}")


def _cell(row: Any, column: str) -> Any:
    """The row's value, or None. Letter case is free, and a dot reaches into a nested object."""
    if not isinstance(row, dict):
        return None
    if column in row:
        return row[column]
    for key, value in row.items():
        if key.strip().lower() == column.lower():
            return value
    outer, dot, inner = column.partition(".")
    return _cell(_cell(row, outer), inner) if dot else None


def _prompt(question: Any, instruction: str) -> list[Row]:
    if not question:
        raise _DataError("the question is missing")
    given = question if isinstance(question, list) else [{"role": "user", "content": question}]
    messages = [{"role": _cell(message, "role"), "content": _cell(message, "content")} for message in given]
    if not all(isinstance(value, str) for message in messages for value in message.values()):
        raise _DataError("the question is neither text nor a list of messages with a role and text content")
    if messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
        raise _DataError("the question is blank, or its last message is not the user's")
    asked_already = instruction == _INSTRUCTION and "\\boxed{}" in messages[-1]["content"]
    if instruction and not asked_already:
        messages[-1]["content"] += f"\n\n{instruction}"
    return messages


def _final_answer(answer: Any) -> str:
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, int | float | Decimal) and not isinstance(answer, bool):
        number = Decimal(str(answer))
        if not number.is_finite() or abs(number.adjusted()) > 1000:
            raise _DataError(f"the answer is {answer}")
        # Never an exponent: math-verify would read the e of 1e-07 as Euler's number.
        return re.sub(r"\.0*$", "", f"{number:f}")
    if answer is not None and not isinstance(answer, str):
        raise _DataError(f"the answer {answer!r:.60} is not one text or number")
    text = (answer or "").strip()
    if marked := re.search(r"(?:^|\s)####([^\n]*)$", text):
        text = marked[1].strip()
    elif boxes := set(_boxes(text)):
        if len(boxes) > 1:
            raise _DataError("the answer holds several different boxed results")
        text = boxes.pop()
    if not text:
        raise _DataError("the answer is missing")
    if len(re.findall(r"(?<!\S)[^\W\d_]{2,}(?!\S)", text)) > 8:
        raise _DataError(f"the answer {text!r:.60} reads as a worked solution, with no boxed or #### result")
    return text


def _boxes(text: str) -> Iterator[str]:
    for opening in re.finditer(r"\\boxed\s*\{", text):
        depth, rest = 1, text[opening.end() :]
        for token in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if depth == 0:
                yield rest[: token.start()].strip()
                break
        else:
            raise _DataError("the answer has a box that never closes")


def _question_key(row: Row) -> bytes:
    return hashlib.sha256(json.dumps(row["prompt"]).encode()).digest()


def _hold_out(rows: list[Row], size: int | None) -> tuple[list[Row], list[Row]]:
    """Choose by a hash of the question: the same on every run, and repeats of a question stay on one side."""
    keys = [_question_key(row) for row in rows]
    questions = sorted(set(keys))
    size = min(max(len(questions) // 20, 1), 500) if size is None else size
    if not 0 < size < len(questions):
        raise _DataError(
            f"cannot hold out {size} of {len(questions)} distinct questions, as training and validation each need "
            "one; change --val-size, or give --val"
        )
    held = set(questions[:size])
    pairs = list(zip(rows, keys, strict=True))
    return [row for row, key in pairs if key not in held], [row for row, key in pairs if key in held]


def _parquet(rows: list[Row]) -> bytes:
    import pyarrow
    import pyarrow.parquet

    buffer = io.BytesIO()
    # In small groups, since pyarrow cannot read back a nested column whose group passes 2 GB.
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer, row_group_size=10_000)
    return buffer.getvalue()
