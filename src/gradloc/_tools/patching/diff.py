"""A patch as one change for each file, applied to bytes in memory. `None` stands for an absent file."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from . import PatchError, git

_SECTION = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_HEADER = re.compile(rb"diff --git a/(.+) b/\1\n((?:(?!@@|GIT binary patch).*\n)*)")
_INDEX = re.compile(rb"^index ([0-9a-f]{7,40})\.\.([0-9a-f]{7,40})(?: 100644| 100755)?$", re.MULTILINE)
# A file's own lines may end in CRLF, but git never writes these so.
_CONVERTED = re.compile(rb"^(diff --git|index|@@) .*\r$", re.MULTILINE)
_HUNK = re.compile(rb"@@ -(\d+)")
_NOT_CONTENT = re.compile(rb"^(old mode |new file mode (?!100644)|index .* 1[26]0000$)", re.MULTILINE)


def blob_id(content: bytes | None) -> str:
    """The id that git gives this content."""
    if content is None:
        return "0" * 40
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def has_crlf(content: bytes | None) -> bool:
    """Whether this is text with Windows line ends throughout."""
    return content is not None and b"\0" not in content and 0 < content.count(b"\r\n") == content.count(b"\n")


@dataclass(frozen=True)
class Change:
    """What a patch does to one file. The ids may be abbreviated, and are empty if the patch gives none."""

    path: str
    text: bytes
    old_id: str
    new_id: str

    def starts_from(self, content: bytes | None) -> bool:
        return bool(self.old_id) and blob_id(content).startswith(self.old_id)

    def ends_at(self, content: bytes | None) -> bool:
        return bool(self.new_id) and blob_id(content).startswith(self.new_id)

    def edits(self) -> Counter[tuple[int, bytes]]:
        """The lines that it adds and removes, with their places in the base. A binary change is one edit."""
        edits: Counter[tuple[int, bytes]] = Counter()
        place = None
        for line in self.text.split(b"\n"):
            hunk = _HUNK.match(line)
            if hunk:
                place = int(hunk[1])
            elif place is not None:
                if line.startswith((b"+", b"-")):
                    edits[place, line] += 1
                place += not line.startswith((b"+", b"\\"))
        return edits or Counter([(0, self.text)])

    def apply(self, content: bytes | None, *, reverse: bool = False) -> bytes | None:
        """Return the changed content, or raise `git.GitError` if a hunk does not fit."""
        with tempfile.TemporaryDirectory(prefix="gradloc-") as scratch:
            file = Path(scratch, self.path)
            if content is not None:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            flags = ["--whitespace=nowarn", *(["--reverse"] if reverse else [])]
            git.run(Path(scratch), "apply", *flags, stdin=self.text, scratch=True)
            return file.read_bytes() if file.exists() else None


def as_git_wrote_it(patch: bytes) -> bytes:
    """The patch without the byte order mark and the line ends that an editor may have given it."""
    patch = patch.decode("utf-8-sig", "surrogateescape").encode("utf-8", "surrogateescape")
    if _CONVERTED.search(patch):
        patch = patch.replace(b"\r\n", b"\n")
    return patch if patch.endswith(b"\n") else patch + b"\n"


def parse(patch: bytes) -> dict[str, Change]:
    """Split a git diff by file."""
    patch = as_git_wrote_it(patch)
    changes: dict[str, Change] = {}
    for section in _SECTION.split(patch)[1:]:
        header = _HEADER.match(section)
        first = section.splitlines()[0].decode(errors="replace")
        if not header and b"\nsimilarity index " not in section:
            raise PatchError(f"the patch is damaged: spaces or line ends were changed at '{first}'; get it again")
        if not header or _NOT_CONTENT.search(header[2]):
            raise PatchError(f"the patch may only add, edit and delete plain files, but has '{first}'")
        path = os.fsdecode(header[1])
        if ":" in path or {"", ".", "..", ".git"} & set(re.split(r"[/\\]", path.lower())):
            raise PatchError(f"the patch names {path}, which is not a file of the verl tree")
        if path in changes:
            raise PatchError(f"the patch changes {path} twice; make it one diff with make_patch.sh")
        index = _INDEX.search(header[2])
        old_id, new_id = (index[1].decode(), index[2].decode()) if index else ("", "")
        changes[path] = Change(path, section, old_id, new_id)
    if not changes:
        raise PatchError("the patch is empty or is not a git diff in UTF-8; get it again unchanged")
    _require_whole(patch, len(changes))
    return changes


def _require_whole(patch: bytes, found: int) -> None:
    """A file whose `diff --git` line is missing or spoilt would otherwise be left out in silence."""
    with tempfile.TemporaryDirectory(prefix="gradloc-") as scratch:
        try:
            listed = git.run(Path(scratch), "apply", "--numstat", "-z", stdin=patch, scratch=True).count(b"\0")
        except git.GitError as error:
            raise PatchError(f"the patch is damaged ({error.reason}); get it again unchanged") from None
    # git itself overlooks such a file if it is empty or binary, but its `index` line is still there.
    present = max(listed, len(_INDEX.findall(patch)))
    if present != found:
        raise PatchError(
            f"the patch is damaged: only {found} of its {present} files begin with a `diff --git` line; "
            "get it again unchanged"
        )
