"""What each section runs. A job's result is kept in a file of its own."""

SEARCHES = ("bisect", "guided")
SEEDS = 20
KINDS = [
    *("token_mismatch", "ratio_explosion", "kl_term", "culprit_beside_certain_token"),
    *("several_culprits", "small_behind_large", "culprit_beside_cancelling_pair"),
    *("sequence_mismatch", "advantage_outlier", "short_response"),
    *("dead_embedding", "shallow_amplifier", "hidden_token"),
    *("nan_advantage", "nan_in_padding", "activation_overflow"),
    *("everything_grows", "everything_grows_alike", "glitch"),
    *("clipped_ratio", "cancelling_pair", "no_advantages"),
]
# One pass of the pretrained model takes seconds on a CPU, so `bisect` runs on only some of these.
_GUIDED = ("guided",)
_PRETRAINED = [
    {"token_mismatch": SEARCHES, "everything_grows": _GUIDED},
    {"token_mismatch": _GUIDED, "advantage_outlier": _GUIDED, "shallow_amplifier": _GUIDED},
    {"dead_embedding": _GUIDED},
]
SECTIONS = ("tiny", "pretrained", "quiet", "growth", "memory", "simulation")


def jobs(section, folder):
    """By name: a module, a function in it, and the arguments. All but the simulation run on two ranks."""
    return {
        "tiny": {f"{seed:02}": ("answers", "on_tiny_model", seed, KINDS) for seed in range(SEEDS)},
        "pretrained": {
            str(seed): ("answers", "on_pretrained_model", seed, kinds, folder) for seed, kinds in enumerate(_PRETRAINED)
        },
        "quiet": {strategy: ("costs", "quiet_steps", strategy, folder) for strategy in ("fsdp", "fsdp2")},
        "growth": {f"{times:02}": ("costs", "at_batch_size", times) for times in (1, 10)},
        "memory": {
            "pretrained": ("costs", "peak_of_pretrained_model", folder),
            "tiny": ("costs", "peak_of_tiny_model"),
        },
        "simulation": {str(power): ("simulation", "simulate", power) for power in range(3, 8)},
    }[section]
