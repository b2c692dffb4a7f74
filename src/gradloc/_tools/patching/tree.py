"""Bring a verl tree to the patched or the stock state, judging each file by its content alone."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import PINNED_COMMIT, PINNED_VERSION, PatchError, diff, files, git, released_patches, shipped_patch

# The patch that was last applied, kept so that a later version can take it out. The folder hides itself from git.
RECEIPT_FOLDER = "verl/.gradloc"
_RECEIPT = f"{RECEIPT_FOLDER}/applied.patch"
_RECEIPT_IGNORE = f"{RECEIPT_FOLDER}/.gitignore"


class Flags(NamedTuple):
    """The command's options that decide what a file must hold."""

    reverse: bool = False
    force: bool = False
    discard_previous: bool = False


_NO_FLAGS = Flags()


@dataclass
class _Plan:
    """What a run would do to the tree."""

    writes: dict[Path, bytes | None] = field(default_factory=dict)
    upgrade: bool = False  # Whether the tree holds another version of the patch.
    kept: list[str] = field(default_factory=list)  # The files that keep lines from a patch of the user's own.


class _Misfit(PatchError):
    """A file of the tree is not as the patch needs it."""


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
        return not _plan(find_root(folder), shipped_patch().read_bytes(), _NO_FLAGS).writes
    except PatchError:
        return False


def update(folder: Path, patch: bytes, flags: Flags = _NO_FLAGS, *, check: bool = False) -> str:
    """Apply, upgrade or remove the patch, and say what happened. With `check`, write nothing."""
    root = find_root(folder)
    try:
        plan = _plan(root, patch, flags)
    except _Misfit as misfit:
        raise _refusal(root, patch, flags, misfit) from None
    # While a user's own patch stays in untouched, so does its receipt, which --discard-previous needs.
    if not check and (plan.writes or not plan.kept):
        _write(root, plan.writes, None if flags.reverse else patch)
    if plan.writes:
        verb, count = "reversed" if flags.reverse else "upgraded" if plan.upgrade else "applied", len(plan.writes)
        outcome = f"{'can be ' if check else ''}{verb}: {count} file{'s' * (count > 1)} in {root}"
    else:
        outcome = f"{'not applied, so nothing to reverse' if flags.reverse else 'already applied'}: {root}"
    if plan.kept:
        outcome += f"; the changes that your own patch made to {', '.join(plan.kept)} are kept"
    return outcome


def _write(root: Path, writes: dict[Path, bytes | None], receipt: bytes | None) -> None:
    notes = {root / _RECEIPT_IGNORE: None if receipt is None else b"*\n", root / _RECEIPT: receipt}
    notes = {path: content for path, content in notes.items() if files.read(path) != content}
    if writes:
        files.write_all({**writes, **notes})
    else:
        with contextlib.suppress(OSError):  # A read-only tree in the right state is no failure.
            files.write_all(notes)
    for path, content in {**writes, **notes}.items():
        if content is None:
            _remove_empty_parents(path, root)


def _remove_empty_parents(path: Path, root: Path) -> None:
    with contextlib.suppress(OSError):
        for parent in list(path.relative_to(root).parents)[:-1]:
            (root / parent).rmdir()


def _plan(root: Path, patch: bytes, flags: Flags) -> _Plan:
    changes = diff.parse(patch)
    releases = [diff.parse(path.read_bytes()) for path in released_patches()]
    receipt = files.read(root / _RECEIPT)
    previous: dict[str, diff.Change] = {}
    if receipt and receipt != patch:
        with contextlib.suppress(PatchError):  # Without it the files are still judged by their content.
            previous = diff.parse(receipt)
    if not (root / "verl/workers/actor/dp_actor.py").exists() and _newer_version(root):
        raise _Misfit("it has no dp_actor.py")

    plan = _Plan()
    for name in sorted(set(changes).union(previous, *releases)):
        change, before = changes.get(name), previous.get(name)
        removable = [release[name] for release in releases if name in release] + ([change] if change else [])
        known = removable + ([before] if before else [])
        # Lines that only a user's own patch has are treated as edits made by hand.
        own = before is not None and not flags.discard_previous and _has_more(before, removable)
        on_disk = files.read(root / name)
        crlf = diff.has_crlf(on_disk) and not any(c.starts_from(on_disk) or c.ends_at(on_disk) for c in known)
        content = on_disk.replace(b"\r\n", b"\n") if on_disk and crlf else on_disk

        held, stock = _take_out(content, removable if own else known)
        if change:
            wanted = _wanted(content, stock, change, flags)
        elif before and not (own or held or flags.force or before.starts_from(content)):
            raise _Misfit(f"{name} was edited since an earlier version of the patch changed it")
        else:
            wanted = stock
        if wanted != content:
            plan.writes[root / name] = wanted.replace(b"\n", b"\r\n") if wanted and crlf else wanted
        plan.upgrade |= held is not None and (held != change or before is not None)
        if own and not any(c.starts_from(stock) for c in known):
            plan.kept.append(name)
    return plan


def _has_more(change: diff.Change, others: Sequence[diff.Change]) -> bool:
    """Whether it makes an edit that none of the others makes."""
    elsewhere: Counter[tuple[int, bytes]] = Counter()
    for other in others:
        elsewhere |= other.edits()
    return bool(change.edits() - elsewhere)


def _take_out(content: bytes | None, versions: Sequence[diff.Change]) -> tuple[diff.Change | None, bytes | None]:
    """The version of a change that the content holds, if any, and the content without it."""
    if not any(version.starts_from(content) for version in versions):
        # The largest goes first: where one version includes another, both seem to be applied.
        for version in sorted(versions, key=lambda c: (c.ends_at(content), sum(c.edits().values())), reverse=True):
            if content is not None or version.ends_at(None):
                with contextlib.suppress(git.GitError):
                    return version, version.apply(content, reverse=True)
    return None, content


def _wanted(content: bytes | None, stock: bytes | None, change: diff.Change, flags: Flags) -> bytes | None:
    """What a file that the patch changes must hold. `stock` is its content without any version of the patch."""
    if flags.reverse:
        if stock == content and not change.starts_from(stock):
            raise _Misfit(f"{change.path} is neither the base nor a file that the patch can be taken out of")
        return stock
    try:
        patched = change.apply(stock)
    except git.GitError:
        if change.starts_from(stock):
            raise PatchError(f"the patch is damaged in its part for {change.path}; get it again") from None
        state = "is missing" if content is None else "differs from the base, and the patch does not fit it"
        raise _Misfit(f"{change.path} {state}") from None
    if change.starts_from(stock):
        if not change.ends_at(patched):
            raise PatchError(f"the patch does not give the {change.path} that it promises; regenerate it")
    elif not flags.force and patched != content:
        raise _Misfit(f"{change.path} {'differs from the base' if change.old_id else 'has no base named in the patch'}")
    return patched


def _newer_version(root: Path) -> str | None:
    version = (files.read(root / "verl/version/version") or b"").decode(errors="replace").strip()
    return version if _numbers(version) > _numbers(PINNED_VERSION) else None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _refusal(root: Path, patch: bytes, flags: Flags, misfit: PatchError) -> PatchError:
    """The cause, with the flags that cure it. Each is tried on the whole tree before it is advised."""
    version = _newer_version(root)
    if version:
        return PatchError(
            f"{root} holds verl {version}, and the patch is for {PINNED_VERSION} ({misfit}); on verl 0.9.1 use the "
            "plugin, which needs no patch: install gradloc, and add ++actor_rollout_ref.actor.grad_norm_threshold=auto"
        )

    def obstacle(**more: bool) -> PatchError | None:
        try:
            _plan(root, patch, flags._replace(**more))
        except PatchError as error:
            return error
        return None

    cures = [f"restore verl {PINNED_VERSION} (commit {PINNED_COMMIT[:7]})"]
    despite_force = obstacle(force=True)
    if despite_force is None:
        cures.append("pass --force to keep your edits and go on")
    discarding = "to lose the changes of the last patch applied here, which is not a released one"
    if obstacle(discard_previous=True) is None:
        cures.append(f"pass --discard-previous {discarding}")
    elif despite_force and obstacle(force=True, discard_previous=True) is None:
        cures.append(f"pass --force --discard-previous {discarding}, and keep your other edits")
    if despite_force and not isinstance(despite_force, _Misfit):
        return despite_force
    return PatchError(f"in {root}, {despite_force or misfit}; {', or '.join(cures)}")
