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
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import PINNED_COMMIT, PatchError, checksum, checksum_beside, diff, fail, files, git, shipped_patch, tree

# verl's wheel and its checkout disagree on this file, so a change to it could apply to only one of them.
_VERSION_FILE = "verl/version/version"
# A repository made from the wheel has no .gitignore to keep these out.
_LITTER = re.compile(r"(^|/)(__pycache__|\.\w+_cache|[^/]+\.egg-info|\.gradloc)/|\.pyc$|(^|/)\.DS_Store$")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="make_patch.sh", description="Rewrite the patch and its checksum.")
    add = parser.add_argument
    add("--repo", required=True, type=Path, metavar="DIR", help="a git repository of verl")
    add("--base", metavar="REF", help=f"default: {PINNED_COMMIT[:7]}, or the first commit where that is absent")
    add("--head", metavar="REF", help="default: the working tree, new files included")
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
        candidates = _working_tree(repo, base_ids)
    else:
        head_ids = _blob_ids(repo, head)
        differing = [name for name in {*base_ids, *head_ids} if base_ids.get(name) != head_ids.get(name)]
        candidates = {name: _blob(repo, head_ids.get(name)) for name in differing}
    old: dict[str, bytes | None] = {}
    new: dict[str, bytes | None] = {}
    for name, content in candidates.items():
        if _LITTER.search(name) or repo / name in (output, checksum_beside(output)):
            continue
        before = _blob(repo, base_ids.get(name))
        if content and diff.has_crlf(content) and not diff.has_crlf(before):
            content = content.replace(b"\r\n", b"\n")
        if content != before:
            old[name], new[name] = before, content
    if _VERSION_FILE in new:
        raise PatchError(f"{_VERSION_FILE} differs between verl's wheel and checkout and cannot be patched; restore it")
    if not new:
        raise PatchError(f"{head or 'the working tree'} does not differ from {base}; {output} is left as it was")

    patch = _diff(old, new)
    changes = diff.parse(patch)
    if {name: change.apply(old[name]) for name, change in changes.items()} != new:
        raise PatchError(f"the new patch does not reproduce the changes; {output} is left as it was")
    listing = f"{checksum.digest_of(patch)}  {output.name}\n"
    files.write_all({output: patch, checksum_beside(output): os.fsencode(listing)})
    lines = [f"  {name}{'' if name.startswith('verl/') else ' (an installed verl may lack it)'}" for name in changes]
    return "\n".join([f"wrote {output} and its checksum, against {base}:", *lines])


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


def _working_tree(repo: Path, base_ids: Mapping[str, str]) -> dict[str, bytes | None]:
    """The files whose bytes are not those of the base."""
    listing = git.run(repo, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-per-directory=.gitignore")
    tags = {entry[2:]: entry[0] for entry in _entries(listing)}
    contents = {}
    for name in {*tags, *base_ids}:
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
    return contents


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
