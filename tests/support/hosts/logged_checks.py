"""Runs of `trl_logged` on ranks, and what must hold for each."""

import json
import subprocess
import sys
from importlib import import_module


def run(ranks, size, *args, **options):
    return ranks(size, lambda: import_module("support.hosts.trl_logged").run(*args, **options))


def explained(folder):
    command = [sys.executable, "-m", "gradloc", "explain", str(folder), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)


def assert_explain_agrees(folder, result):
    live, afterwards = result.lines[-1]["conclusion"], explained(folder)
    assert [afterwards[key] for key in ("state", "cause", "since_step")] == [
        live[key] for key in ("state", "cause", "since_step")
    ]
    assert afterwards["explanation"] == live["explanation"] and afterwards["advice"]["text"] == live["advice"]["text"]
    return afterwards


def assert_only_the_log_was_watched(result, reason):
    (notice,) = [each for each in result.messages if "watches only the metrics" in each]
    assert reason in notice and "finds no spikes" in notice
    assert [each for each in result.messages if "Training goes on" in each] == []
    norms = {each["step"]: each["grad_norm"] for each in result.logged if "grad_norm" in each}
    assert {line["global_step"]: line["metrics"]["grad_norm"] for line in result.lines} == norms
    assert all(line["log_only"] for line in result.lines)


def assert_the_fall_was_told(result):
    conclusion = result.lines[-1]["conclusion"]
    assert conclusion["state"] == "failed" and 22 <= conclusion["since_step"] <= 28
    assert any(
        warning["message"] in each for line in result.lines for warning in line["warnings"] for each in result.messages
    )
