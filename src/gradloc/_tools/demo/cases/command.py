"""`gradloc demo --case NAME`: a real run with one mistake in its set-up, and GradLoc's conclusion on it."""

import contextlib
import io
import logging
import shlex
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from hydra.errors import HydraException
from rich.console import Console

from gradloc._text import printable
from gradloc._tools.demo.cases.ranks import run_on_ranks
from gradloc._tools.demo.host import DemoError
from gradloc._tools.patching.copy import patched_copy
from gradloc._tools.report import explain

_TASK, _SEED, _TIMEOUT_SECONDS = "sorting", 100, 900


def run_case(name: str, dump: Path, overrides: Sequence[str], console: Console, make_room: Callable[[], None]) -> int:
    """`overrides` are verl's, so that the run can be repeated with advice. Bad input leaves an earlier run alone."""
    with tempfile.TemporaryDirectory(prefix="gradloc-demo-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sys.path.insert(0, str(patched_copy(Path(scratch))))
        # These import verl, so the patched copy has to lead the path first.
        from gradloc._tools.demo.cases.mistakes import CASES, LATE_START
        from gradloc._tools.demo.cases.tasks import TASKS
        from gradloc._tools.demo.cases.training import Training, configure

        if name == "list":
            console.print("\n".join(f"{key:<22}{each.text}" for key, each in CASES.items()))
            return 0
        if name not in CASES:
            raise DemoError(f"there is no case {name!r}. Choose one of: {', '.join(CASES)}")
        case = CASES[name]
        start = LATE_START if case.can_start_late else 1
        recipe = case.recipe(task=_TASK, seed=_SEED, start=start, overrides=list(overrides))
        try:
            configure(recipe, dump)
        except HydraException as error:
            raise DemoError(f"verl does not take these settings: {error}") from None
        make_room()
        console.print("GRPO on CPU with verl's actor and a tiny model that learns to sort.")
        console.print(f"From step {start}, the set-up has a deliberate mistake. GradLoc is not told which.")
        console.print(case.text, style="yellow")
        torch.set_num_threads(1)
        TASKS[_TASK].model()  # here, so that the ranks share the warm start

        def train() -> None:
            logging.getLogger("gradloc").addFilter(lambda entry: "Record:" not in entry.getMessage())
            with contextlib.redirect_stdout(io.StringIO()):
                run = Training(recipe, dump)
            for data, reward in run.batches():
                run.update(data)
                if dist.get_rank() == 0 and recipe.step % 5 == 0:
                    console.print(f"Step {recipe.step}: {reward:.0%} of the responses are right")

        try:
            run_on_ranks(recipe.ranks, train, _TIMEOUT_SECONDS)
        except RuntimeError as error:
            raise DemoError(f"the run ended early, as {error}") from None
    console.print()
    console.print(printable(f"$ gradloc explain {shlex.quote(str(dump))}"))
    return explain.main([str(dump)])
