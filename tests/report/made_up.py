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


def ordinary(step, **changes):
    """The short record of a step that is barely over the limit."""
    short = {"verdict": "unattributed", "reason": "ordinary", "cause": "ordinary", "culprits": [], "grad_norm": 8.5}
    return minimal(step, **short, **changes)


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


def profile(step, rare=0.2):
    """A profile in which the rarest tokens hold the share `rare`."""
    noise = random.Random(step)

    def facet(labels, first):
        rest = [noise.random() for _ in labels[1:]]
        shares = [first, *((1 - first) * each / sum(rest) for each in rest)]
        parts = [0.02, *(0.98 / len(rest) for _ in rest)]
        return [{"label": a, "share": b, "token_share": c} for a, b, c in zip(labels, shares, parts, strict=True)]

    facets = {
        "rank": [{"label": "0", "share": 1.0, "token_share": 1.0}],
        "sample": facet([*map(str, noise.sample(range(9_000), 16)), "all others"], 0.1),
        "token": facet([*noise.sample(sorted(set(WORDS)), 16), "all others"], 0.1),
        "position": facet(["0", "1 to 3", "64 to 255", "4 to 15", "16 to 63"], 0.03),
        "probability": facet(["under 0.001", "0.1 to 0.5", "0.01 to 0.1", "0.9 or more"], rare),
        "advantage_sign": facet(["zero", "positive", "negative"], -0.05),
        "term": [{"label": name, "share": share, "token_share": 1.0} for name, share in (("policy", 0.9), ("kl", 0.1))],
    }
    tokens = [
        {"rank": 0, "row": row, "position": 3, "token_id": 7, "token_text": " a", "share": 0.05 / (1 + row)}
        for row in range(16)
    ]
    return {"total": 0.99, "tokens": tokens, "facets": facets}


def profile_file(step, rare=0.2):
    when = {"format_version": 1, "global_step": step, "epoch": 0, "mini_batch": 0}
    return when | {"grad_norm": 2.0, "profile": profile(step, rare)}


def dying_run(folder, steps=60):
    """Healthy up to step 29. Then rare tokens take over and all falls at once. From step 50 the norm is mostly zero."""
    health = []
    for step in range(1, steps + 1):
        line, noise, decline = health_line(step, [0] * (step in (12, 33, 36))), random.Random(step), max(step - 29, 0)
        for each in line["steps"] if step >= 50 else ():
            each["grad_norm"] = {55: 0.5, 58: "nan"}.get(step, 0.0)
        line["metrics"] |= {
            "gradloc/health/reward": 0.05 if decline else min(step, 15) / 20 + noise.gauss(0, 0.02),
            "gradloc/health/entropy": 0.01 if decline else noise.gauss(1.2, 0.01),
            "gradloc/health/response_length": noise.gauss(200, 5),
            "gradloc/grad_norm": line["steps"][0]["grad_norm"],
        }
        line["conclusion"] = {"state": "healthy", "explanation": "Training's own rules saw nothing."}
        if step in (32, 34, 38, 46):
            line["warnings"] = [{"rule": "engine_mismatch", "message": f"The gap has grown {step - 30} times."}]
        health.append(line)
    health[19]["steps"][1] |= {"cause": "ordinary", "grad_norm": 8.5}
    records = [full(step, profile=profile(step, 0.9)) for step in (12, 33, 36) if step <= steps]
    records.append(ordinary(20, mini_batch=1))
    profiles = [profile_file(step, 0.2 if step < 30 else 0.7) for step in range(5, min(steps, 49), 5)]
    write_run(folder / "bisect_dump", records, health, profiles)
    for step in range(8, steps, 8):
        (folder / f"global_step_{step}").mkdir()
    return folder


def write_run(folder, records=(), health=(), profiles=()):
    folder.mkdir(parents=True, exist_ok=True)
    for index, stored in enumerate(profiles):
        (folder / f"profile_{index}.json").write_text(json.dumps(stored, allow_nan=False))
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


def at(second, stored):
    return stored | {"time": f"2026-01-02T03:{second // 60:02}:{second % 60:02}+00:00"}


def rolled_back():
    """Steps 1 to 6, which spike at 2, 4, 5 and 6, and a death within step 7. Then steps 4 and 5 again; 4 spikes."""
    health = [at(10 * step + 5, health_line(step, [0] * (step in (2, 4, 5, 6)))) for step in range(1, 7)]
    health[5]["warnings"] = [{"rule": "step_size", "message": "Too far."}]
    health[5]["steps"][1]["grad_norm"] = "nan"
    health += [at(205, health_line(4, [0])), at(215, health_line(5))]
    return [*(at(10 * step, full(step)) for step in (2, 4, 5, 6, 7)), at(200, full(4, positions=[9]))], health


def shared_inputs(count, step=3):
    """One probe blamed the same input token in `count` rows, which together hold 82.5%."""
    inputs = [
        blamed_token(["How", " many", " apples"], 1, row=row, response_position=None, share=0.825, token_id=9)
        for row in range(count)
    ]
    return full(step, verdict="input", culprits=[], inputs=inputs)
