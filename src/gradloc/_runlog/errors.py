"""Why a log could not be read."""

import shlex
import sys
from pathlib import Path


class Unusable(Exception):
    """The log cannot be used. The message gives the reason and the cure, and may quote the log."""


class NoLog(Unusable):
    """The folder holds no trainer's log."""


def missing_library(path: Path, product: str, library: str) -> Unusable:
    install = shlex.join([sys.executable, "-m", "pip", "install", library])
    return Unusable(f"{path} is a log of {product}, and reading it needs {product}'s library. Install it: {install}")
