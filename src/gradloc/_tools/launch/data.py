"""The checks of the data files, and of the reward that they ask for."""

import ast
import json
import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

MAKE_DATA = "`gradloc prepare-data` makes both files from your questions and answers"
_STOCK_MANAGERS = ("naive", "dapo", "prime", "batch")


def inspect(config: Any, verl: Path) -> tuple[list[str], int | None]:
    """The problems, and the number of training rows if it can be known."""
    data = config.data
    if data.custom_cls.path:
        return [], None  # That class decides what a data file is.
    wanted = [data.prompt_key, data.reward_fn_key, "reward_model.ground_truth"]
    problems, totals = [], []
    sources: set[str] = set()
    for files, flag in ((data.train_files, "--train-files"), (data.val_files, "--val-files")):
        paths = [files] if isinstance(files, str) else list(files or [])
        counts = []
        if not paths:
            problems.append(f"no file is named for {flag}. {MAKE_DATA}")
        for path in paths:
            if "://" in path:
                continue
            if not os.path.isfile(path):
                problems.append(f"{path} does not exist: name your data with {flag}. {MAKE_DATA}")
                continue
            try:
                rows, columns, found = _describe(path, data.reward_fn_key)
            except (OSError, ValueError) as error:
                problems.append(f"{path} cannot be read ({error}). {MAKE_DATA}")
                continue
            counts.append(rows)
            sources |= found
            if absent := [column for column in wanted if column not in columns]:
                problems.append(f"{path} has no column {', '.join(absent)}. {MAKE_DATA}")
            elif not rows:
                problems.append(f"{path} has no rows. {MAKE_DATA}")
        totals.append(sum(counts) if len(counts) == len(paths) else None)
    training_rows, batch = totals[0], data.train_batch_size
    if training_rows and isinstance(batch, int) and training_rows < batch:
        problems.append(
            f"the training data has {training_rows} rows, fewer than data.train_batch_size={batch}: lower that"
        )
    return [*problems, *_rewards(config, verl, sources)], training_rows


def _describe(path: str, source_column: str) -> tuple[int, set[str], set[str]]:
    """The number of rows, the columns (nested ones as `outer.inner`) and the data sources."""
    import pyarrow
    from pyarrow import parquet

    if path.endswith(".parquet"):
        file = parquet.ParquetFile(path)
        rows, schema = file.metadata.num_rows, file.schema_arrow
        sources = [value for column in file.read(columns=[source_column]) for value in column.unique().to_pylist()]
    elif path.endswith(".json"):
        text = Path(path).read_text(encoding="utf-8-sig").strip()
        entries = json.loads(text) if text.startswith("[") else [json.loads(row) for row in text.split("\n") if row]
        if not all(isinstance(entry, dict) for entry in entries):
            raise ValueError("a row is not a JSON object")
        rows, schema = len(entries), pyarrow.Table.from_pylist(entries[:1]).schema
        sources = [entry.get(source_column) for entry in entries]
    else:
        raise ValueError("verl reads only .parquet and .json")
    columns = {part.name for field in schema for part in (field, *field.flatten())}
    return rows, columns, set(map(str, sources)) if source_column in columns else set()


def _rewards(config: Any, verl: Path, sources: set[str]) -> Iterator[str]:
    reward = config.reward_model
    if config.custom_reward_function.path or reward.enable:
        return
    own_manager = config.reward_manager.source != "register" or reward.get("reward_loop_source") == "importlib"
    if own_manager or reward.reward_manager not in _STOCK_MANAGERS:
        return
    if "math_verify" in sources and not find_spec("math_verify"):
        yield "the data source math_verify needs its package: pip install math-verify"
    has_reward = _reward_lookup(verl)
    if unknown := sorted(source for source in sources if not has_reward(source)):
        named = ", ".join(map(repr, unknown[:5])) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")
        yield (
            f"verl has no reward function for the data source {named}: set the column {config.data.reward_fn_key} "
            "to math_verify if the answers are mathematical, or give custom_reward_function.path=FILE"
        )


def _reward_lookup(verl: Path) -> Callable[[str], bool]:
    """Ask this verl's own `default_compute_score`, so that a source which the user has added to it counts.

    Importing its module would import torch and Ray, so the function is compiled alone. For a source that it knows, it
    then fails at the scorer's import and scores nothing. For any other it raises NotImplementedError.
    """
    path = verl / "utils" / "reward_score" / "__init__.py"
    module = ast.parse(path.read_bytes())
    module.body = [node for node in module.body if getattr(node, "name", None) == "default_compute_score"]
    namespace: dict[str, Any] = {"__builtins__": {"NotImplementedError": NotImplementedError}}

    def has_reward(source: str) -> bool:
        try:
            exec(compile(module, path, "exec"), namespace)
            namespace["default_compute_score"](source, "", "")
        except Exception as error:
            return not isinstance(error, NotImplementedError)
        return True

    return has_reward
