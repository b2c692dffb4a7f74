"""TRL's default importance weights on long responses, which a sampler with top-p really draws."""

import json

import pytest
import torch
from support.hosts.scene import Scene

LENGTH = 500


def conclusion_with(top_p, folder):
    from support.hosts import on_trl

    from gradloc.hosts.trl import attach

    def sample(prompts, trainer):
        ids = torch.tensor([[10 + int(prompt)] * 4 for prompt in prompts])
        sizes = {"min_new_tokens": LENGTH, "max_new_tokens": LENGTH, "eos_token_id": [], "use_cache": True}
        options = {"do_sample": True, "top_p": top_p, "top_k": 0, "output_scores": True}
        output = trainer.model.generate(ids, return_dict_in_generate=True, **sizes, **options)
        drawn = output.sequences[:, ids.shape[1] :]
        log_probs = torch.stack(output.scores, 1).log_softmax(-1).gather(-1, drawn[..., None])[..., 0]
        end = (
            trainer.processing_class.eos_token_id
        )  # the last token stands for the end, so no response counts as cut off
        drawn[:, -1] = end
        return {"prompt_ids": ids.tolist(), "completion_ids": drawn.tolist(), "logprobs": log_probs.tolist()}

    weights = {"vllm_importance_sampling_mode": "sequence_mask", "vllm_importance_sampling_clip_max": 3.0}
    sizes = {"max_steps": 4, "max_completion_length": LENGTH + 1, "gradient_accumulation_steps": 2}
    trainer = on_trl.build(Scene(), folder, learning_rate=1e-5, top_p=top_p, **weights, **sizes)
    trainer.rollout_func = sample
    attach(trainer)
    trainer.train()
    last = json.loads((folder / "bisect_dump" / "health.jsonl").read_text().splitlines()[-1])
    return last["conclusion"]


@pytest.mark.slow
def test_top_p_takes_the_weights_and_the_gradient_away(ranks, tmp_path):
    (cut,), (whole,) = (ranks(1, conclusion_with, top_p, tmp_path / str(top_p)) for top_p in (0.95, 1.0))
    assert (cut["state"], whole["cause"]) == ("at_risk", None)
    assert "importance weights" in cut["explanation"] and "gradient" in cut["explanation"], cut
    assert cut["advice"]["overrides"] == ["top_p=1.0"], cut
