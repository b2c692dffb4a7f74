"""Tiny mixtures of experts, and a scene on one."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.experts import score, with_other_routers
from support.hosts.scene import Scene

SIZES = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
MODELS = {
    "qwen3_moe": {"num_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    # Its first layer is dense, and its router picks groups of experts first.
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
}


def mixture(name="qwen3_moe"):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **SIZES, **MODELS[name], initializer_range=0.2, use_cache=False)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


class Mixture(Scene):
    """The rollout's routes come from a copy with other routers. One planted expert has a far larger gradient."""

    def model(self):
        model = mixture()
        for name, weight in model.named_parameters():
            if name.endswith("1.mlp.experts.gate_up_proj"):
                weight.data[2, 16:] *= 3000
            if name.endswith("1.mlp.experts.down_proj"):
                weight.data[2] /= 3000
        return model

    def routes(self, model, row):
        return score(model.eval(), torch.cat([self.prompts[row], self.responses[row]])).routes

    def padded(self, rows):
        batch, engine = super().padded(rows), with_other_routers(self.model(), 0.05)
        batch["routed_experts"] = torch.zeros(*batch["input_ids"].shape, 2, 2, dtype=torch.int16)
        batch["routed_experts"][batch["input_ids"] > 0] = torch.cat([self.routes(engine, row) for row in rows]).short()
        return batch
