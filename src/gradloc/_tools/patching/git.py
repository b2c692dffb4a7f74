"""Run git where neither the user's settings nor a surrounding repository can change the result."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from . import PatchError


class GitError(PatchError):
    """git ran and refused."""

    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(f"git failed in {folder}: {reason}")
        self.reason = reason


def run(folder: Path, *arguments: str, stdin: bytes = b"", scratch: bool = False) -> bytes:
    """Return git's output. A `scratch` folder is ours: git sees no settings there and nothing above it."""
    environment = {name: value for name, value in os.environ.items() if not _redirects_git(name, scratch)}
    if scratch:
        above = str(folder.resolve().parent)
        nowhere = str(folder / ".git" / "no-home")
        environment.update(HOME=nowhere, XDG_CONFIG_HOME=nowhere, GIT_CEILING_DIRECTORIES=above)
        environment.update(GIT_CONFIG_NOSYSTEM="1", GIT_ATTR_NOSYSTEM="1")
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=environment, input=stdin, capture_output=True)
    except FileNotFoundError:
        raise PatchError("git is not on PATH; install it") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise GitError(folder, reason)
    return done.stdout


def _redirects_git(name: str, scratch: bool) -> bool:
    # Reading the user's repository may need their `safe.directory`, which GIT_CONFIG_* can carry.
    return name.startswith("GIT_") and name != "GIT_EXEC_PATH" and (scratch or not name.startswith("GIT_CONFIG"))
