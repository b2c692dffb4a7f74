"""`gradloc apply` and `apply_patch.py`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import PINNED_VERSION, PatchError, checksum, checksum_beside, download, fail, one_line, shipped_patch, tree

_DETAILS = """\
The base is checked by the content of each file that the patch touches. CRLF
line ends are kept. Files are replaced, not rewritten, so a package cache that
they link to stays as it is. The last patch applied is kept in verl/.gradloc/.

Every checksum that you give must match. If you give none, F.sha256 beside a
local patch is used, and failing that the shipped checksum. The output of
sha256sum, shasum, openssl dgst, certutil and Get-FileHash is read as it is, if
it is UTF-8: in Windows PowerShell, write it with Out-File -Encoding utf8. Of
several lines, the one with the patch's file name counts. A patch that an editor
saved with CRLF or a byte order mark no longer matches its checksum.
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(f"{message}; see --help")
        sys.exit(2)


def main(argv: Sequence[str], prog: str = "gradloc apply") -> int:
    parser = _Parser(prog=prog, description=f"Apply GradLoc's patch to verl {PINNED_VERSION}.", allow_abbrev=False)
    parser.epilog, parser.formatter_class = _DETAILS, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--repo", required=True, metavar="DIR", help="a verl checkout, an unpacked wheel or site-packages")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--patch-file", metavar="F", help="a patch to use instead of the shipped one")
    source.add_argument("--patch-url", metavar="U", help="download the patch, within 30 s and 10 MiB")
    add("--patch-sha256", action="append", default=[], metavar="HEX", help="the patch's checksum")
    add("--sha256-file", action="append", default=[], metavar="PATH_OR_URL", help="a file that gives the checksum")
    add("--force", action="store_true", help="skip the check that the files are those of the base")
    add("--discard-previous", action="store_true", help="take out the last patch applied, even if it was your own")
    add("--no-verify", action="store_true", help="accept a patch with no checksum; any that you give must still match")
    add("--check", action="store_true", help="say what would happen, and change nothing")
    add("--reverse", action="store_true", help="take the patch out, and keep your own edits")
    options = parser.parse_args(argv)
    if "" in (options.repo, options.patch_file, options.patch_url, *options.sha256_file):
        parser.error("a path or URL is empty")
    try:
        patch = _verified_patch(options)
        flags = tree.Flags(options.reverse, options.force, options.discard_previous)
        print(one_line(tree.update(Path(options.repo), patch, flags, check=options.check)))
    except PatchError as error:
        return fail(error)
    except OSError as error:
        return fail(f"{error}; nothing was changed")
    return 0


def _verified_patch(options: argparse.Namespace) -> bytes:
    file = None
    if options.patch_url:
        patch, name = download.fetch(options.patch_url), download.redacted(options.patch_url).rpartition("/")[2]
    else:
        file = Path(options.patch_file).expanduser() if options.patch_file else shipped_patch()
        patch, name = file.read_bytes(), file.name

    for digest in options.patch_sha256:
        checksum.verify(patch, name, os.fsencode(digest), "--patch-sha256")
    for place in options.sha256_file:
        if download.is_url(place):
            checksum.verify(patch, name, download.fetch(place), download.redacted(place))
        else:
            verify_with_file(patch, name, Path(place).expanduser())
    if options.patch_sha256 or options.sha256_file or options.no_verify:
        return patch

    if file and checksum_beside(file).is_file():
        verify_with_file(patch, name, checksum_beside(file))
        return patch
    try:
        verify_with_file(patch, name, checksum_beside(shipped_patch()))
    except (PatchError, FileNotFoundError):
        raise PatchError(
            f"{name} has no checksum, and the shipped sha256 does not vouch for it; "
            "pass --patch-sha256 or --sha256-file, or --no-verify to go without"
        ) from None
    return patch


def verify_with_file(patch: bytes, name: str, listing: Path) -> None:
    checksum.verify(patch, name, listing.read_bytes(), str(listing))
