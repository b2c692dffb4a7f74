"""Bring a verl tree to the patched or the stock state, judging each file by its content alone."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from . import PINNED_COMMIT, PINNED_VERSION, PatchError, diff, files, git, shipped_patch

# The patch that was last applied, kept so that a later version can take it out. The folder hides itself from git.
RECEIPT_FOLDER = "verl/.gradloc"
_RECEIPT = f"{RECEIPT_FOLDER}/applied.patch"
_RECEIPT_IGNORE = f"{RECEIPT_FOLDER}/.gitignore"


def find_root(folder: Path) -> Path:
    """The folder that holds the `verl` package, given that folder or the package itself."""
    folder = folder.expanduser().resolve()
    if not folder.is_dir():
        raise PatchError(f"{folder} is not a folder; give --repo a verl checkout or site-packages")
    if (folder / "verl").is_dir():
        return folder
    if folder.name == "verl" and (folder / "__init__.py").is_file():
        return folder.parent
    raise PatchError(f"{folder} holds no verl package; give --repo a verl checkout or site-packages")


def is_patched(folder: Path) -> bool:
    """Whether the verl in `folder` holds the shipped patch, and no other version of it. Other edits may be there."""
    try:
        return not _plan(find_root(folder), shipped_patch().read_bytes(), reverse=False, force=False)[0]
    except PatchError:
        return False


def update(folder: Path, patch: bytes, *, reverse: bool = False, force: bool = False, check: bool = False) -> str:
    """Apply, upgrade or remove the patch, and say what happened. With `check`, write nothing."""
    root = find_root(folder)
    writes, upgrade = _plan(root, patch, reverse=reverse, force=force)
    if not check:
        receipt = {root / _RECEIPT_IGNORE: b"*\n", root / _RECEIPT: patch}
        notes = {path: None if reverse else content for path, content in receipt.items()}
        notes = {path: content for path, content in notes.items() if files.read(path) != content}
        if writes:
            files.write_all({**writes, **notes})
        else:
            with contextlib.suppress(OSError):  # A read-only tree in the right state is no failure.
                files.write_all(notes)
        for path, content in {**writes, **notes}.items():
            if content is None:
                _remove_empty_parents(path, root)
    if not writes:
        return f"{'not applied, so nothing to reverse' if reverse else 'already applied'}: {root}"
    verb = "reversed" if reverse else "upgraded" if upgrade else "applied"
    return f"{'can be ' if check else ''}{verb}: {len(writes)} file{'s' * (len(writes) > 1)} in {root}"


def _remove_empty_parents(path: Path, root: Path) -> None:
    with contextlib.suppress(OSError):
        for parent in list(path.relative_to(root).parents)[:-1]:
            (root / parent).rmdir()


def _plan(root: Path, patch: bytes, *, reverse: bool, force: bool) -> tuple[dict[Path, bytes | None], bool]:
    """The files that must change, and whether they hold an earlier version of the patch."""
    changes = diff.parse(patch)
    receipt = files.read(root / _RECEIPT)
    earlier: dict[str, diff.Change] = {}
    if receipt and receipt != patch:
        with contextlib.suppress(PatchError):  # Without it the files are still judged by their content.
            earlier = diff.parse(receipt)
    if not (root / "verl/workers/actor/dp_actor.py").exists() and _newer_version(root):
        raise _refusal(root, "it has no dp_actor.py")

    writes: dict[Path, bytes | None] = {}
    upgrade = False
    for name in sorted({*changes, *earlier}):
        change, before = changes.get(name), earlier.get(name)
        on_disk = files.read(root / name)
        exact = any(c.starts_from(on_disk) or c.ends_at(on_disk) for c in (change, before) if c)
        crlf = diff.has_crlf(on_disk) and not exact
        content = on_disk.replace(b"\r\n", b"\n") if on_disk and crlf else on_disk
        wanted = _wanted(root, content, change, before, reverse=reverse, force=force)
        if wanted != content:
            writes[root / name] = wanted.replace(b"\n", b"\r\n") if wanted and crlf else wanted
        upgrade |= before is not None and not before.starts_from(content)
    return writes, upgrade


def _wanted(
    root: Path,
    content: bytes | None,
    change: diff.Change | None,
    earlier: diff.Change | None,
    *,
    reverse: bool,
    force: bool,
) -> bytes | None:
    """What one file must hold, given this version's change to it and the earlier version's."""
    if change is None:
        assert earlier is not None
        if earlier.starts_from(content):
            return content
        for stock in _undone(content, earlier):
            return stock
        if force:
            return content
        raise _refusal(root, f"{earlier.path} was edited since an earlier version of the patch changed it")

    if change.ends_at(content):
        return change.apply(content, reverse=True) if reverse else content
    stock = content
    if not change.starts_from(content):
        # The earlier version goes first: where it is a superset of this one, this one seems to be applied too.
        stock = next(_undone(content, earlier, change), content)
    try:
        patched = stock if reverse else change.apply(stock)
    except git.GitError:
        if change.starts_from(stock):
            raise PatchError(f"the patch is damaged in its part for {change.path}; get it again") from None
        state = "is missing" if content is None else "differs from the base, and the patch does not fit it"
        raise _refusal(root, f"{change.path} {state}") from None
    if change.starts_from(stock):
        if not reverse and not change.ends_at(patched):
            raise PatchError(f"the patch does not give the {change.path} that it promises; regenerate it")
        return patched
    if reverse and stock == content:
        raise _refusal(root, f"{change.path} is neither the base nor a file that the patch can be taken out of")
    if force or reverse or patched == content:
        return patched
    state = "differs from the base" if change.old_id else "has no base named in the patch"
    raise _refusal(root, f"{change.path} {state}", cure="pass --force to keep your edits and patch it anyway")


def _undone(content: bytes | None, *changes: diff.Change | None) -> Iterator[bytes | None]:
    """The content without each of the changes that it holds."""
    for change in changes:
        if change is not None:
            try:
                yield change.apply(content, reverse=True)
            except git.GitError:
                continue


def _newer_version(root: Path) -> str | None:
    version = (files.read(root / "verl/version/version") or b"").decode(errors="replace").strip()
    return version if _numbers(version) > _numbers(PINNED_VERSION) else None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _refusal(root: Path, reason: str, cure: str = "") -> PatchError:
    version = _newer_version(root)
    if version:
        return PatchError(
            f"{root} holds verl {version}, and the patch is for {PINNED_VERSION} ({reason}); on verl 0.9.1 use the "
            "plugin, which needs no patch: install gradloc and follow its README"
        )
    restore = f"restore verl {PINNED_VERSION} (commit {PINNED_COMMIT[:7]})"
    return PatchError(f"in {root}, {reason}; {restore}{', or ' + cure if cure else ''}")
