"""A patched copy of the installed verl, which itself stays as it is."""

from __future__ import annotations

import fcntl
import importlib.metadata
import importlib.util
import shutil
import tempfile
from pathlib import Path

from . import PINNED_VERSION, PatchError, checksum, checksum_beside, files, shipped_patch, tree
from .command import verify_with_file

_STAMP = ".gradloc-copy"


def installed_verl() -> Path:
    """The folder of the installed `verl` package, found without importing it."""
    # The distribution comes first, because a patched copy may already lead `sys.path`.
    for distribution in importlib.metadata.distributions(name="verl"):
        package = Path(str(distribution.locate_file("verl")))
        if (package / "__init__.py").is_file():
            return package.resolve()
    spec = importlib.util.find_spec("verl")
    if spec is None or spec.origin is None:
        raise PatchError(f"verl is not installed; install verl=={PINNED_VERSION}")
    return Path(spec.origin).resolve().parent


def patched_copy(destination: Path) -> Path:
    """Make `destination/verl` a patched copy of the installed verl. Returns `destination`, absolute, for `sys.path`.

    Several processes may call this at once. A copy that is up to date is left alone.
    """
    destination = destination.resolve()
    source, target = installed_verl(), destination / "verl"
    if source == target:
        raise PatchError(f"{target} is the installed verl itself; choose another folder for the copy")
    destination.mkdir(parents=True, exist_ok=True)
    patch = shipped_patch().read_bytes()
    verify_with_file(patch, shipped_patch().name, checksum_beside(shipped_patch()))
    stamp = _fingerprint(source) + checksum.digest_of(patch).encode()
    with open(destination / f"{_STAMP}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        found = files.read(target / _STAMP)
        if found is None and target.exists():
            raise PatchError(f"{target} exists and is not GradLoc's copy; move it, or choose another folder")
        if found != stamp:
            with tempfile.TemporaryDirectory(dir=destination) as scratch:
                draft = Path(shutil.copytree(source, Path(scratch, "verl")))
                (draft / _STAMP).write_bytes(stamp)
                tree.update(Path(scratch), patch)
                if target.exists():
                    target.rename(Path(scratch, "outdated"))
                draft.rename(target)
        tree.update(destination, patch)
    return destination


def _fingerprint(package: Path) -> bytes:
    entries = [
        (str(path), status.st_size, status.st_mtime_ns)
        for path in sorted(package.rglob("*"))
        if "__pycache__" not in path.parts and path.is_file()
        for status in [path.stat()]
    ]
    return checksum.digest_of(ascii(entries).encode()).encode()
