"""Made-up records and health logs in the stored formats, for the report's tests and its benchmark."""

import json
import random
import re

WORDS = re.findall(
    r"\s?\S+|\n",
    "Each crate holds 12 apples , so 4 crates hold 4 x 12 = 48 apples .\n"
    "She sells a third of them , which leaves 48 - 16 = 32 .\n",
)
LAYERS = ["model.embed_tokens", *(f"model.layers.{index}" for index in range(30)), "model.norm"]
OVERRIDES = ["algorithm.rollout_correction.rollout_is=token", "algorithm.rollout_correction.rollout_is_threshold=5"]
ADVICE = {"text": "Cap the importance weights.", "overrides": OVERRIDES, "preset": "tis"}


def minimal(step=3, **changes):
    """Only the fields that every record has."""
    culprit = {"rank": 1, "row": 2, "position": 5, "token_id": 77, "token_text": " so"}
    culprit |= {"token_grad_norm": 9000.0, "share": 0.98, "cause": "token_mismatch"}
    return {
        "format_version": 1,
        "global_step": step,
        "epoch": 0,
        "mini_batch": 0,
        "grad_norm": 412.0,
        "norm_threshold": 8.0,
        "threshold": 640.0,
        "probes": 2,
        "verdict": "tokens",
        "complete": True,
        "remainder_norm": 1.9,
        "culprits": [culprit],
        "sequences": [],
        "inputs": [],
    } | changes


def response(length):
    return [WORDS[index % len(WORDS)] for index in range(length)]


def blamed_row(rank=1, row=2, **changes):
    return {
        "rank": rank,
        "row": row,
        "micro_batch": 1,
        "sample": {"index": 41, "uid": "0b7e", "data_source": "arithmetic"},
        "share": 0.98,
        "cause": "token_mismatch",
        "explanation": "The trainer finds this token 162,755 times as likely as the rollout did.",
        "factors": {
            "advantage": {"value": 1.2, "typical": 0.87, "ratio": 1.38},
            "policy_ratio": {"value": 1.0, "typical": 1.0, "ratio": 1.0},
            "importance_weight": {"value": 162755.0, "typical": 1.0, "ratio": 162755.0},
            "jacobian": {"value": 61.0, "typical": 17.0, "ratio": 3.59},
        },
        "evidence": {"probability": 0.031, "rollout_ratio": 162755.0, "row_rollout_ratio": 1.003},
        "advice": ADVICE,
        "layers": [70.0 / (1 + index / 9) for index in range(len(LAYERS))],
    } | changes


def blamed_token(tokens, position, /, **changes):
    context = {"before": "".join(tokens[:position][-8:]), "after": "".join(tokens[position + 1 : position + 9])}
    fields = {"position": position, "token_id": 77, "token_text": tokens[position], "context": context}
    return blamed_row() | fields | {"token_grad_norm": 9000.0, "padding": False} | changes


def full(step=3, tokens=None, positions=(5,), **changes):
    """A record with every field, and a culprit at each of `positions`."""
    tokens = response(60) if tokens is None else tokens
    shades = [1.0 if index in positions else index * 7919 % 1009 / 4001 for index in range(len(tokens))]
    text = {"rank": 1, "row": 2, "prompt": "system\nThink first.\nuser\nHow many apples are left?", "tokens": tokens}
    text |= {"token_ids": [1000 + len(token) for token in tokens], "shades": [round(shade, 4) for shade in shades]}
    healthy = [0.3 + index / 200 for index in range(len(LAYERS))]
    spike = [72.0 / (1 + index / 9) for index in range(len(LAYERS))]
    fields = {
        "time": "2026-01-02T03:04:05+00:00",
        "reason": None,
        "search": "guided",
        "seconds": 1.4,
        "remainder_method": "subtracted",
        "unexplained_share": 0.02,
        "cause": "token_mismatch",
        "explanation": blamed_row()["explanation"],
        "advice": ADVICE,
        "culprits": [blamed_token(tokens, position) for position in positions],
        "path": [
            {"level": "sequence", "label": "rank 1, row 2", "tokens": 60, "passes": 1, "norm": 411.0, "share": 0.99},
            {"level": "token", "label": "the likeliest token", "tokens": 1, "passes": 1, "norm": 409.0, "share": 0.98},
        ],
        "layers": {"names": LAYERS, "spike": spike, "healthy": healthy, "healthy_source": "history"},
        "texts": [text],
        "missing": [],
        "remedy": {"on_spike": "report", "action": "none", "passes": 0, "grad_norm": 412.0, "clipped_layers": []},
    }
    return minimal(step) | fields | changes


def health_line(step, spikes=(), warning=None, mini_batches=2):
    """`spikes` holds the mini-batches that spiked."""
    noise = random.Random(step)
    steps = [
        {"epoch": 0, "mini_batch": index, "grad_norm": 412.0 if index in spikes else noise.uniform(1.5, 2.6)}
        | {"norm_threshold": 8.0, "spike": index in spikes, "action": "none"}
        for index in range(mini_batches)
    ]
    return {
        "format_version": 1,
        "global_step": step,
        "metrics": {"gradloc/discrepancy/std": 0.01 * step, "gradloc/entropy": noise.random(), "gradloc/absent": None},
        "warnings": [{"rule": "discrepancy", "message": warning}] if warning else [],
        "steps": steps,
    }


def write_run(folder, records=(), health=()):
    folder.mkdir(parents=True, exist_ok=True)
    for index, record in enumerate(records):
        (folder / f"spike_{index}.json").write_text(json.dumps(record, allow_nan=False))
    if health:
        (folder / "health.jsonl").write_text("".join(json.dumps(line) + "\n" for line in health))
    return folder


def every_kind():
    """A short run with each verdict, two spikes in step 12, and one in step 35 that has no record."""
    tokens = response(60)
    nobody = {"culprits": [], "texts": [], "remainder_norm": None, "remainder_method": None, "cause": "unknown"}
    nobody |= {"explanation": "Everything grew together.", "advice": {"text": "Look at the rewards.", "overrides": []}}
    padded = blamed_token(tokens, 59, position=90, padding=True, share=None, token_grad_norm="nan", cause="nonfinite")
    padded["factors"] = {"advantage": {"value": "nan", "typical": 0.87, "ratio": "nan"}}
    in_prompt = blamed_token(
        ["How", " many", " apples"], 1, response_position=None, token_id=9, cause="layer_explosion"
    )
    records = [
        full(7),
        full(12, response(900), (450, 30, 880)),
        full(12, mini_batch=1, verdict="sequence", culprits=[], sequences=[blamed_row(cause="advantage_outlier")]),
        full(18, verdict="input", culprits=[], inputs=[in_prompt], cause="layer_explosion"),
        full(22, grad_norm="nan", culprits=[padded], cause="nonfinite", unexplained_share=None),
        full(27, verdict="diffuse", **nobody),
        full(31, verdict="unattributed", reason="backed_off", complete=False, layers=None, path=[], **nobody),
    ]
    records[2]["cause"] = "advantage_outlier"
    records[4]["layers"]["spike"][:20] = ["nan"] * 20
    records[5]["missing"] = [{"evidence": "rollout log-probs", "setting": "rollout.calculate_log_probs=True"}]
    spiked = {7: [0], 12: [0, 1], 18: [0], 22: [0], 27: [0], 31: [0], 35: [1]}
    warnings = {5: "Trainer and rollout are drifting apart."}
    health = [health_line(step, spiked.get(step, ()), warnings.get(step)) for step in range(1, 41)]
    health[21]["steps"][0]["grad_norm"] = "nan"
    return records, health


MARKUP = '</script><b id="x">[bold]{{7*7}}</b><a href="#x">&amp;\x1b[2J\r\u202e\ud800'
MARKUP_AS_TEXT = r'</script><b id="x">[bold]{{7*7}}</b><a href="#x">&amp;\x1b[2J\r\u202e\ud800'


def with_markup(value, free_keys=False):
    """The same data, with markup and control characters after every string that is free text."""
    if isinstance(value, dict):
        return {
            key + MARKUP * free_keys: (
                item if key == "verdict" else with_markup(item, key in ("sample", "factors", "evidence", "metrics"))
            )
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [with_markup(item) for item in value]
    return value + MARKUP if isinstance(value, str) and value != "nan" else value
