"""Apply and regenerate the verl patch.

`apply_patch.py` and `make_patch.sh` load this folder as a package of its own, before anything is installed. So it
keeps to the standard library of Python 3.8 and to relative imports.
"""

from __future__ import annotations

import sys
from pathlib import Path

PINNED_COMMIT = "f9c855f7cf04d603c9546bc01776c74806a879c1"
PINNED_VERSION = "0.7.0"


class PatchError(Exception):
    """A failure whose message names the cause and the cure."""


def shipped_patch() -> Path:
    """GradLoc's own patch: inside the package in a wheel, at the top of a checkout otherwise."""
    package = Path(__file__).resolve().parents[2]
    home = package if (package / "patches").is_dir() else package.parent.parent
    return home / "patches" / "gradloc.patch"


def released_patches() -> list[Path]:
    """The patch of each release. The shipped one does not count: `make_patch.sh` writes a user's edits into it."""
    return sorted(shipped_patch().with_name("released").glob("*.patch"))


def checksum_beside(patch: Path) -> Path:
    return patch.with_name(patch.name + ".sha256")


def fail(error: object) -> int:
    """Print an error as one line that cannot act on the terminal, and return the exit status."""
    print("error:", one_line(error), file=sys.stderr)
    return 1


def one_line(text: object) -> str:
    return "".join(c if c.isprintable() else " " for c in str(text))
