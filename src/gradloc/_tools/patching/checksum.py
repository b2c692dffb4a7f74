"""Read a sha256 as sha256sum, shasum, openssl, certutil and PowerShell write it."""

from __future__ import annotations

import hashlib
import re

from . import PatchError, diff

# Older versions of certutil put a space between the bytes.
_DIGEST = re.compile(r"(?<![0-9a-z])(?:[0-9a-f]{64}|(?:[0-9a-f]{2} ){31}[0-9a-f]{2})(?![0-9a-z])", re.IGNORECASE)


def verify(patch: bytes, name: str, listing: bytes, source: str) -> None:
    """Check the patch called `name` against `listing`, which may give the checksums of other files too."""
    entries = [
        (found[0].replace(" ", "").lower(), line)
        for line in listing.decode("utf-8-sig", errors="replace").splitlines()
        if not line.lstrip().startswith("#")
        for found in [_DIGEST.search(line)]
        if found
    ]
    if not entries:
        raise PatchError(f"{source} holds no sha256; give 64 hexadecimal digits, and save a file as UTF-8, not UTF-16")
    mention = re.compile(rf"""(?:^|[\s*/\\("']){re.escape(name)}(?:$|[\s)"'])""")
    expected = {digest for digest, line in entries if mention.search(line)}
    if not expected:
        expected = {digest for digest, _ in entries}
        if len(expected) > 1:
            raise PatchError(f"{source} lists several checksums, none for {name}; pass its own with --patch-sha256")
    actual = digest_of(patch)
    for digest in sorted(expected - {actual}):
        converted = digest == digest_of(diff.as_git_wrote_it(patch))
        cure = (
            "an editor changed its line ends (CRLF) or added a BOM, so get it again unchanged"
            if converted
            else "get both again"
        )
        raise PatchError(f"sha256 mismatch: {name} has {actual}, but {source} says {digest}; {cure}")


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
