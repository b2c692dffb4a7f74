#!/usr/bin/env bash
# The same as `gradloc launch`: GRPO on patched verl, with GradLoc on. `--help` lists the options.
set -euo pipefail

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
    echo "error: $python is not Python 3.10 or newer; activate verl's environment, or set PYTHON to its interpreter" >&2
    exit 1
fi

# In a checkout the package need not be installed. In a wheel this script lies inside it.
here=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")
if [[ -d $here/src/gradloc ]]; then
    export PYTHONPATH=$here/src${PYTHONPATH:+:$PYTHONPATH}
fi

exec "$python" -m gradloc._tools.launch "$@"
