import math
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report.made_up import blamed_token, full, write_run

from gradloc._record import Advice, Culprit
from gradloc._runlog.metrics import METRICS
from gradloc._tools.report import curves, excerpt, glossary, patterns, words
from gradloc._tools.report.load import load


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, "–"),
        (math.nan, "NaN"),
        (-math.inf, "-inf"),
        (0.0, "0"),
        (1.0052, "1.01"),
        (999.7, "1,000"),
        (162754.8, "162,755"),
        (3.2e9, "3.2e9"),
        (5e-6, "5e-6"),
    ],
)
def test_numbers(value, expected):
    assert words.number(value) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" so", '" so"'),
        ("  ", '"␣␣"'),
        ("\n", '"\\n"'),
        ("答", '"答"'),
        ("", "<7: part of a character>"),
        ("\ufffd", "<7: part of a character>"),
        (None, "<7>"),
    ],
)
def test_a_token_is_never_blank(text, expected):
    assert words.safe(words.token(Culprit(rank=0, row=0, position=0, token_id=7, token_text=text))) == expected


def test_evidence_keeps_the_decimals_of_a_ratio_and_names_only_flags_that_are_set():
    evidence = {"row_ratio": 1.00523, "not_finite": ["advantages"], "on": True, "off": False, "absent": None, "zero": 0}
    item = Culprit(rank=0, row=0, position=0, token_id=7, evidence=evidence)
    assert words.evidence(item) == "row ratio: 1.0052 · not finite: advantages · on · zero: 0"


def test_a_shell_takes_pasted_overrides_word_for_word():
    overrides = ["a.b=0.5", "a.c=[1, 2]", "a.d=$(echo ran)", "a.e='x'; echo ran"]
    pasted = " ".join(words.paste(Advice(overrides=overrides)))
    printed = subprocess.run(["sh", "-c", f"printf '%s\\n' {pasted}"], capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines() == overrides


@given(st.data(), st.integers(1, 3000), st.integers(0, 500))
def test_windows_hold_every_centre_within_the_budget(data, length, budget):
    centres = data.draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=6))
    kept = [position for window in excerpt.windows(length, centres, budget) for position in window]
    assert kept == sorted(set(kept))
    assert set(centres) <= set(kept) <= set(range(length))
    assert min(length, 16) <= len(kept) <= max(budget, 16 * len(centres))


def test_recurrence_counts_spikes_and_knows_a_sample_under_a_new_uid(tmp_path):
    def spike(step, token_id, rank, index):
        sample = {"index": index, "uid": f"drawn-{step}"}
        culprits = [blamed_token([" crate"] * 3, p, token_id=token_id, rank=rank, sample=sample) for p in (1, 2)]
        return full(step, culprits=culprits)

    records = [spike(0, 5, 0, 40), spike(1, 6, 1, 40), spike(2, 5, 1, 41)]
    for record in records[1:]:
        record["layers"]["healthy"][4] = 1e-4
    found = patterns.recurring(load(write_run(tmp_path, records)).spikes)
    assert {title: [(entry.label, entry.spikes) for entry in entries] for title, entries in found.items()} == {
        "Tokens": [('" crate"', [0, 2])],
        "Samples": [("index 40", [0, 1])],
        "Layers": [("model.layers.3", [1, 2])],
        "Ranks": [("rank 1", [1, 2])],
        "Causes": [("token_mismatch", [0, 1, 2])],
    }


def test_every_metric_that_training_logs_has_a_plain_name_and_a_meaning(tmp_path):
    import torch

    from gradloc import MicroBatch, Settings, Watcher

    model, ids = torch.nn.Embedding(4, 1), torch.tensor([[1, 2, 3]])
    watcher = Watcher(model, Settings(grad_norm_threshold="auto", bisect_dump_dir=str(tmp_path), profile_every=1))
    batch = MicroBatch(input_ids=ids, weights=torch.ones(1, 2) / 2)
    watcher.record(lambda: -model(ids)[:, 1:, 0].square(), batch).mean().backward()
    watcher.finish_step(1)
    watcher.finish_batch()
    logged = load(tmp_path).health[0].metrics
    unknown = [name for name in logged if not (glossary.in_table(name) or glossary.metric(name)[1])]
    assert len(logged) > 50 and unknown == []
    assert all(name in METRICS or glossary.metric(name)[1] for names in curves.OF_CAUSE.values() for name in names)
