#!/usr/bin/env python3
"""Apply GradLoc's patch to verl. Needs only Python and git; `--help` lists the options."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Loaded apart from `gradloc`, which needs a newer Python than a system may have.
    sys.path.insert(0, str(Path(__file__).resolve().parent / "src" / "gradloc" / "_tools"))
    from patching.command import main

    sys.exit(main(sys.argv[1:], prog="apply_patch.py"))
