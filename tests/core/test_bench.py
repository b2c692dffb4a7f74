"""`make bench` reaches into the package, so a little of it runs here. Its figures are not judged."""

import json

from benchmarks.bench import answers, gpu, plan, tables


def test_the_benchmark_runs_and_fills_its_tables(ranks):
    results = {section: {} for section in plan.SECTIONS}
    results["tiny"]["0"] = ranks(2, answers.on_tiny_model, 0, ["token_mismatch", "everything_grows"])[0]
    results["gpu"]["fsdp2"] = ranks(1, gpu.on_one_device, "fsdp2", 1)[0]
    text = tables.render(json.loads(json.dumps(results)))
    assert "| One large weight | 1 pass, no sweep | passes: 1, sweeps: 0" in text
    assert "| One token | passes: 1," in text and "WRONG" not in text
