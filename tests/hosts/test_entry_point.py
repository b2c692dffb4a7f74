"""verl loads the plugin in every process, asked for or not."""

import subprocess
import sys


def test_loading_the_plugin_imports_no_host_and_no_torch():
    code = (
        "import sys; from importlib.metadata import entry_points;"
        "entry_points(group='verl.plugins')['gradloc'].load();"
        "print(sorted(sys.modules.keys() & {'torch', 'verl', 'trl', 'transformers', 'numpy'}))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "[]\n"
