"""`make_patch.sh`: rewrite the patch and its checksum from a verl repository.

The user's repository is only read. The diff is made in a scratch repository from the files' contents, so that no
setting, attribute, file mode or line-end conversion reaches the bytes.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from . import (
    PINNED_COMMIT,
    PatchError,
    checksum,
    checksum_beside,
    diff,
    fail,
    files,
    git,
    one_line,
    shipped_patch,
    tree,
)

# verl's wheel and its checkout disagree on this file, so a change to it could apply to only one of them.
_VERSION_FILE = "verl/version/version"
# A repository made from the wheel has no .gitignore to keep these out.
_LITTER = re.compile(r"(^|/)(__pycache__|\.\w+_cache|[^/]+\.egg-info|\.gradloc)/|\.pyc$|(^|/)\.DS_Store$")
# New files come only from verl/. Elsewhere lie a user's data and scripts, and hidden files such as .env may hold keys.
_NOT_SOURCE = re.compile(r"^(?!verl/)|/\.|(~|\.orig|\.rej|\.bak)$")
_DETAILS = """\
Edits to any file of the base are taken. New files are taken only from verl/,
without hidden files, backups and what a .gitignore excludes. Git's settings,
.git/info/exclude and a global ignore file have no effect. Keep your changes
under verl/, since an installed verl lacks most other files.

The repository is only read. The existing patch stays if the new one is empty,
does not apply, has another base, holds a link or touches verl/version/version.

A repository made from the wheel gives the same patch as verl's own:

  pip install --no-deps --no-compile --target verl-tree verl==0.7.0
  git -C verl-tree init && git -C verl-tree add . && git -C verl-tree commit -m base
  python apply_patch.py --repo verl-tree
"""


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="make_patch.sh", description="Rewrite the patch and its checksum.")
    parser.epilog, parser.formatter_class = _DETAILS, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--repo", required=True, type=Path, metavar="DIR", help="a git repository of verl")
    add("--base", metavar="REF", help=f"default: {PINNED_COMMIT[:7]}, or the first commit where that is absent")
    add("--head", metavar="REF", help="default: the working tree, with its new files under verl/")
    add("--output", type=Path, default=shipped_patch(), metavar="F", help="default: patches/gradloc.patch")
    options = parser.parse_args(argv)
    try:
        print(regenerate(tree.find_root(options.repo), options.base, options.head, options.output.resolve()))
    except (PatchError, OSError) as error:
        return fail(error)
    return 0


def regenerate(repo: Path, base: str | None, head: str | None, output: Path) -> str:
    base = _default_base(repo) if base is None else base
    base_ids = _blob_ids(repo, base)
    if not base_ids:
        raise PatchError(f"{base} has no files under {repo}; give --repo a git repository that tracks verl")
    _require_same_base(output, base, base_ids)

    if head is None:
        candidates, left_out = _working_tree(repo, base_ids)
    else:
        head_ids = _blob_ids(repo, head)
        left_out = _not_source(head_ids, base_ids)
        differing = [name for name in {*base_ids, *head_ids} - left_out if base_ids.get(name) != head_ids.get(name)]
        candidates = {name: _blob(repo, head_ids.get(name)) for name in differing}

    def is_litter(name: str) -> bool:
        return bool(_LITTER.search(name)) or repo / name in (output, checksum_beside(output))

    omissions = _omissions([name for name in left_out if not is_litter(name)])
    old: dict[str, bytes | None] = {}
    new: dict[str, bytes | None] = {}
    for name, content in candidates.items():
        if is_litter(name):
            continue
        before = _blob(repo, base_ids.get(name))
        if content and diff.has_crlf(content) and not diff.has_crlf(before):
            content = content.replace(b"\r\n", b"\n")
        if content != before:
            old[name], new[name] = before, content
    if _VERSION_FILE in new:
        raise PatchError(f"{_VERSION_FILE} differs between verl's wheel and checkout and cannot be patched; restore it")
    if not new:
        reason = f"{head or 'the working tree'} does not differ from {base}; {output} is left as it was"
        raise PatchError(" ".join([f"{reason}.", *omissions]))

    patch = _diff(old, new)
    changes = diff.parse(patch)
    if {name: change.apply(old[name]) for name, change in changes.items()} != new:
        raise PatchError(f"the new patch does not reproduce the changes; {output} is left as it was")
    listing = f"{checksum.digest_of(patch)}  {output.name}\n"
    files.write_all({output: patch, checksum_beside(output): os.fsencode(listing)})
    lines = [f"wrote {output} and its checksum, against {base}:"]
    for name in changes:
        note = " (new)" if old[name] is None else "" if name.startswith("verl/") else " (an installed verl may lack it)"
        lines.append(f"  {name}{note}")
    return "\n".join(map(one_line, lines + omissions))


def _not_source(names: Collection[str], base_ids: Mapping[str, str]) -> set[str]:
    return {name for name in names if name not in base_ids and _NOT_SOURCE.search(name)}


def _omissions(names: Sequence[str]) -> list[str]:
    """The lines that name the new files that are left out. A crowded folder, such as one of checkpoints, takes one."""
    if not names:
        return []
    folders = Counter(name.partition("/")[0] for name in names)
    crowded = {folder for folder, count in folders.items() if count > 5 and folder != "verl"}
    entries = [name for name in names if name.partition("/")[0] not in crowded]
    entries += [f"{folder}/ ({folders[folder]} files)" for folder in crowded]
    heading = "Left out, as new files that are outside verl/, hidden, backups or ignored by git:"
    return [heading, *(f"  {entry}" for entry in sorted(entries))]


def _default_base(repo: Path) -> str:
    try:
        git.run(repo, "cat-file", "-e", PINNED_COMMIT)
    except git.GitError:
        return git.run(repo, "rev-list", "--first-parent", "--max-parents=0", "HEAD").decode().strip()
    return PINNED_COMMIT


def _require_same_base(output: Path, base: str, base_ids: Mapping[str, str]) -> None:
    """A patch against another base would not apply where the present one does."""
    try:
        present = diff.parse(files.read(output) or b"")
    except PatchError:
        return
    for name, change in present.items():
        if not base_ids.get(name, diff.blob_id(None)).startswith(change.old_id):
            raise PatchError(
                f"{name} in {base} is not the file that {output} starts from, so the new patch would not apply where "
                "that one does; give the right --base, or another --output"
            )


def _blob_ids(repo: Path, ref: str) -> dict[str, str]:
    try:
        commit = git.run(repo, "rev-parse", "--verify", f"{ref}^{{commit}}").decode().strip()
    except git.GitError as error:
        raise PatchError(f"'{ref}' is not a commit; fetch it or name another ({error})") from None
    entries = [entry.split("\t", 1) for entry in _entries(git.run(repo, "ls-tree", "-r", "-z", commit))]
    return {name: details.split()[2] for details, name in entries if details.split()[1] == "blob"}


def _blob(repo: Path, blob_id: str | None) -> bytes | None:
    return None if blob_id is None else git.run(repo, "cat-file", "blob", blob_id)


def _entries(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _working_tree(repo: Path, base_ids: Mapping[str, str]) -> tuple[dict[str, bytes | None], set[str]]:
    """The files whose bytes are not those of the base, and the names of the new files that are left out unread."""
    listing = git.run(repo, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-per-directory=.gitignore")
    tags = {entry[2:]: entry[0] for entry in _entries(listing)}
    ignored = git.run(repo, "ls-files", "-z", "--others", "--ignored", "--exclude-per-directory=.gitignore", "verl")
    left_out = _not_source(tags, base_ids) | (set(_entries(ignored)) - set(base_ids))
    contents = {}
    for name in {*tags, *base_ids} - left_out:
        path = repo / name
        if tags.get(name) == "M":
            raise PatchError(f"{name} has an unresolved merge conflict; resolve it first")
        content = path.read_bytes() if path.is_file() else None
        if path.is_symlink():
            if diff.blob_id(os.fsencode(os.readlink(path))) != base_ids.get(name):
                raise PatchError(f"{name} is a link, which the patch cannot hold; remove it or add it to .gitignore")
        elif content is None and tags.get(name) == "S":
            continue  # A sparse checkout left it out.
        elif diff.blob_id(content) != base_ids.get(name):
            contents[name] = content
    return contents, left_out


def _diff(old: Mapping[str, bytes | None], new: Mapping[str, bytes | None]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="gradloc-") as scratch:

        def run(*arguments: str, stdin: bytes = b"") -> bytes:
            return git.run(Path(scratch), "-c", "core.quotePath=false", *arguments, stdin=stdin, scratch=True)

        run("init", "--quiet", "--template=")
        trees = []
        for side in (old, new):
            run("read-tree", "--empty")
            for name, content in side.items():
                if content is not None:
                    blob_id = run("hash-object", "-w", "--stdin", stdin=content).decode().strip()
                    run("update-index", "--add", "--cacheinfo", "100644", blob_id, name)
            trees.append(run("write-tree").decode().strip())
        return run("diff-tree", "-r", "-p", "--binary", "--full-index", "--no-renames", *trees)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
