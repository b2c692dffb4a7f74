"""What verl's maintainers would check before merging the patch."""

import os
import re
import shutil
import subprocess
import sys

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from gradloc._tools.patching import diff, shipped_patch
from gradloc._tools.patching.copy import installed_verl

# The CPU test files in verl's wheel that need no Ray cluster.
VERL_TESTS = [
    "test_base_config_on_cpu.py",
    "test_protocol_on_cpu.py",
    "test_protocol_v2_on_cpu.py",
    "trainer/config/test_algo_config_on_cpu.py",
    "trainer/config/test_legacy_config_on_cpu.py",
    "trainer/ppo/test_core_algos_on_cpu.py",
    "trainer/ppo/test_metric_utils_on_cpu.py",
]
KEY = re.compile(r"\s*\w+:")


def test_verls_own_tests_pass(patched_verl, tmp_path):
    # They look for the configs under the working folder, as in a checkout.
    shutil.copytree(installed_verl().parent / "tests", tmp_path / "tests")
    (tmp_path / "verl").symlink_to(patched_verl / "verl")
    files = [tmp_path / "tests" / name for name in VERL_TESTS]
    assert not [file for file in files if re.search(r"\bray\b", file.read_text())], "these would start Ray"
    # The two comparisons with the legacy configs read YAML files that the wheel leaves out.
    options = ["-q", "-p", "no:cacheprovider", "--disable-warnings", "-k", "not matches_legacy"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]


def badly_laid_out(text):
    """The keys that lack a comment above or a blank line below, or that have a comment beside them."""
    lines = ["", *text.splitlines(), ""]
    return [
        line.strip()
        for above, line, below in zip(lines, lines[1:], lines[2:], strict=False)
        if KEY.match(line) and (not above.strip().startswith("#") or below.strip() or " #" in line)
    ]


def test_added_yaml_keys_follow_the_comment_rules(patched_verl):
    assert badly_laid_out("# good\na: 1\n\nb: 1\n\n# c\nc: 1 # c\n\n# d\nd: 1\n# e\n") == ["b: 1", "c: 1 # c", "d: 1"]
    for name in diff.parse(shipped_patch().read_bytes()):
        if name.endswith(".yaml") and "_generated" not in name:
            stock = badly_laid_out((installed_verl().parent / name).read_text())
            assert badly_laid_out((patched_verl / name).read_text()) == stock, name


def test_generated_configs_are_in_step(patched_verl):
    folder = patched_verl / "verl/trainer/config"
    for name in ("ppo_trainer", "ppo_megatron_trainer"):
        with initialize_config_dir(str(folder), version_base=None):
            composed = OmegaConf.to_yaml(compose(name))
        assert (folder / f"_generated_{name}.yaml").read_text().partition("\n\n")[2].strip() == composed.strip()
