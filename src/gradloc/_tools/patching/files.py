"""Change several files, or none."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path


def read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def write_all(contents: Mapping[Path, bytes | None]) -> None:
    """Write the files in order, deleting those that map to `None`. On any failure, put everything back.

    Files are replaced, never rewritten: installers such as uv link them to a cache that other environments share.
    """
    drafts: dict[Path, Path] = {}
    backups: dict[Path, Path] = {}
    with contextlib.ExitStack() as undo:
        for path, content in contents.items():
            if content is not None:
                for folder in reversed(path.parents):
                    if not folder.exists():
                        folder.mkdir()
                        undo.callback(folder.rmdir)
                drafts[path] = _spare_name(path, undo)
                drafts[path].write_bytes(content)
                if path.exists():
                    shutil.copymode(path, drafts[path])
            if os.path.lexists(path):
                backups[path] = _spare_name(path, undo)
                shutil.copy2(path, backups[path], follow_symlinks=False)
        for path in contents:
            if path in backups:
                undo.callback(os.replace, backups[path], path)
            else:
                undo.callback(path.unlink, missing_ok=True)
            if path in drafts:
                os.replace(drafts[path], path)
            else:
                path.unlink(missing_ok=True)
        undo.pop_all()
    for backup in backups.values():
        backup.unlink()


def _spare_name(path: Path, undo: contextlib.ExitStack) -> Path:
    spare = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    undo.callback(_discard, spare)
    return spare


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):  # The error that is being undone says more.
        path.unlink()
