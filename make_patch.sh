#!/usr/bin/env bash
# Rewrite patches/gradloc.patch and its checksum from a verl repository. Needs only Python and git.
#   bash make_patch.sh --repo DIR [--base REF] [--head REF] [--output F]
set -euo pipefail

here=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
PYTHONPATH="$here/src/gradloc/_tools" exec python3 -m patching.regenerate "$@"
