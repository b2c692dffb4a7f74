import json
import subprocess
import sys


def test_the_tiny_demo_finds_what_it_planted(tmp_path):
    command = [sys.executable, "-m", "gradloc", "demo", "--host", "trl", "--tiny", "--output", str(tmp_path)]
    result = subprocess.run(
        [*command, "on_spike=drop", "learning_rate=1e-7"], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Planted fault:" in result.stdout and "Step 1: mean reward" in result.stdout
    planted = json.loads((tmp_path / "planted.json").read_text())
    (record,) = (json.loads(path.read_text()) for path in tmp_path.glob("bisect_dump/spike_*.json"))
    (culprit,) = record["culprits"]
    found = culprit | culprit["sample"] | {"global_step": record["global_step"]}
    assert planted == {name: found[name] for name in ("global_step", "index", "position", "token_id", "token_text")}
    assert (record["host"], record["remedy"]["action"]) == ("trl 1.21.0", "dropped")
    assert (tmp_path / "report.html").exists()
