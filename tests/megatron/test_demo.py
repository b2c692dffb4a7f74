"""The demo on Megatron: verl's whole trainer, on a Ray of its own, through `gradloc launch --backend megatron`."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest


@pytest.mark.skipif(version("verl") != "0.7.0", reason="the demo runs on verl 0.7.0")
def test_the_demo_finds_what_it_planted(tmp_path):
    arguments = [sys.executable, "-m", "gradloc", "demo", "--host", "megatron", "--output", tmp_path]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            shown, _ = process.communicate(timeout=600)
        finally:
            process.terminate()  # Unlike a kill, this lets the demo end its trainer.
    assert process.returncode == 0 and "GradLoc found the planted token" in shown, shown
    (record,) = (json.loads(path.read_text()) for path in tmp_path.glob("bisect_dump/spike_*.json"))
    assert (record["cause"], record["probes"]) == ("token_mismatch", 1)
    assert "decoder.layers.1" in record["layers"]["names"] and record["culprits"][0]["evidence"]["router_margin"] >= 0
    assert "Training goes on" not in (tmp_path / "train.log").read_text()
