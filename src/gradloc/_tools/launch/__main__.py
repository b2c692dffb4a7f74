"""What run_experiment.sh runs."""

import sys

from gradloc._tools.launch.command import main

sys.exit(main(sys.argv[1:], prog="run_experiment.sh"))
