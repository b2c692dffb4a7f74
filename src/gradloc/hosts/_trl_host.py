"""TRL's words for GradLoc's advice: arguments of `GRPOConfig`."""

from typing import Any

from gradloc._diagnose.advice import Host


class TrlHost(Host):
    """A `GRPOTrainer`."""

    NUMBERS = {
        "learning_rate": "learning_rate",
        "epochs": "num_iterations",
        "entropy_coefficient": "entropy_coef",
        "kl_coefficient": "beta",
        "temperature": "temperature",
        "group_size": "num_generations",
    }
    SWITCHES = {
        # Without vLLM, TRL samples from the model that it trains, and keeps no log-probs of that.
        "rollout_log_probs": {"use_vllm": True},
        "truncate_token_weights": {
            "vllm_importance_sampling_correction": True,
            "vllm_importance_sampling_mode": "token_truncate",
            "vllm_importance_sampling_clip_max": 5.0,
        },
        "mask_drifting_rows": {
            "vllm_importance_sampling_correction": True,
            "vllm_importance_sampling_mode": "sequence_mask",
            "vllm_importance_sampling_clip_max": 3.0,
        },
        "close_clip": {"epsilon": 0.2, "epsilon_high": 0.28, "delta": 3.0},
        "normalize_advantages": {"scale_rewards": "group"},
        "no_entropy_bonus": {"entropy_coef": 0.0, "use_adaptive_entropy": False},
        "equal_token_weights": {"loss_type": "dr_grpo"},
        "sample_untruncated": {"top_p": 1.0, "top_k": 0, "min_p": None},
        "bfloat16": {"bf16": True, "fp16": False},
    }
    NEW_RATE_AFTER_RESUME = "also add use_configured_lr=True to the call to attach"

    def read(self, args: Any) -> None:
        """An argument that this version of TRL lacks counts as set, so that it is never proposed."""
        wanted = dict.fromkeys(self.NUMBERS.values())
        for switch in self.SWITCHES.values():
            wanted |= switch
        self.config = {key: getattr(args, key, value) for key, value in wanted.items()}

    def where_to_paste(self, *, own: bool) -> str:
        return f" Set this in {'the call to attach' if own else 'GRPOConfig'}."
