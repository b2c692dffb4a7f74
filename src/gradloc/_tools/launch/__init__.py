"""`gradloc launch`: build the trainer's command, check it, and run it. Imports neither torch nor verl."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2]


def shipped(name: str) -> Path:
    """One of the project's files: inside the package in a wheel, at the top of a checkout otherwise."""
    return PACKAGE / name if (PACKAGE / name).exists() else PACKAGE.parents[1] / name
