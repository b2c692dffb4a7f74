"""A file of wanted responses for a scene, and each sample's true effect on them, from a plain model."""

import json

import pytest
import torch

from gradloc._tools.demo.tiny_model import END, tiny_tokenizer
from support.hosts.scene import GROUP, ROWS

EXAMPLES = [("1 + 1?", "It is 2."), ("Hi", "Hello there"), ("A much longer question?", "No"), ("x", "yz"), ("é", "答")]


def settings_for(folder, name="wanted"):
    lines = (json.dumps({"prompt": [{"role": "user", "content": each}], "response": text}) for each, text in EXAMPLES)
    (folder / "examples.jsonl").write_text("\n".join(lines))
    return {"blame_every": 1, f"blame_{name}": str(folder / "examples.jsonl")}


def assert_true_effects(scene, folder, name="wanted", within=5e-3):
    model, tokenizer = scene.model().eval(), tiny_tokenizer()
    for question, text in EXAMPLES:
        prompt, response = tokenizer.encode(f"{question}\n"), [*tokenizer.encode(text), END]
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        (logits.log_softmax(-1)[range(len(response)), response].mean() / len(EXAMPLES)).backward()
    target = _gradient(model) * (1 if name == "wanted" else -1)
    exact = []
    for sample in range(ROWS // GROUP):
        model.zero_grad()
        for row in range(sample * GROUP, (sample + 1) * GROUP):
            factors = scene.advantages[row] * scene.importance_weights(row) * scene.weight(row)
            (scene._score(model, row) * factors).sum().backward()
        exact.append(float(_gradient(model) @ target))
    blame = json.loads(min(folder.glob("bisect_dump/blame_*.json")).read_text())
    found = {each["sample"]["index"]: each["effect"] for each in blame["effects"]["samples"]}
    assert blame["target"] == name
    assert found == pytest.approx(dict(enumerate(exact)), abs=within * max(map(abs, exact)))


def _gradient(model):
    return torch.cat([(each * 0 if each.grad is None else each.grad).detach().flatten() for each in model.parameters()])
