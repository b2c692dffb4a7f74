"""What each section runs. A job's result is kept in a file of its own."""

SEARCHES = ("bisect", "guided")
STRATEGIES = {"fsdp": "FSDP1", "fsdp2": "FSDP2"}
SEEDS = 4  # one for each sharding and precision
LARGE_WEIGHTS = ("token_mismatch", "ratio_explosion", "kl_term", "culprit_beside_certain_token")
KINDS = [
    *(*LARGE_WEIGHTS, "three_culprits", "several_culprits", "small_behind_large", "culprit_beside_cancelling_pair"),
    *("culprit_in_a_collapse", "sequence_mismatch", "advantage_outlier", "short_response"),
    *("dead_embedding", "shallow_amplifier", "hidden_token", "hidden_behind_large", "steep_tokens"),
    *("backward_only_tokens", "hidden_tokens_in_one_row", "backward_pass_grows"),
    *("nan_advantage", "nan_in_padding", "activation_overflow"),
    *("everything_grows", "everything_grows_alike", "glitch"),
    *("clipped_ratio", "cancelling_pair", "no_advantages"),
]
# One pass of the pretrained model takes seconds on a CPU, so it gets a few kinds, and no bisection.
_PRETRAINED = ("token_mismatch", "advantage_outlier", "everything_grows", "dead_embedding")
# The seed, the longest response, and the oracle. A backward pass for each token suits only a short batch.
_SWEEPS = [(0, 16, "backward"), (0, 144, "forward")]
# Rows of 32,768 positions, the rows of a micro-batch, and the part that is padding.
_LONG = [(32, 4, 0), (32, 4, 0.97), (32, 32, 0), (320, 4, 0), (320, 320, 0)]
SECTIONS = ("tiny", "pretrained", "accuracy", "quiet", "long", "growth", "memory", "gpu")


def jobs(section, folder):
    """By name: a module, a function in it, and the arguments."""
    return {
        "tiny": {f"{seed:02}": ("answers", "on_tiny_model", seed, KINDS) for seed in range(SEEDS)},
        "pretrained": {"0": ("answers", "on_pretrained_model", 0, _PRETRAINED, folder)},
        "accuracy": {
            f"{seed}-{width}": ("accuracy", "sweep_against_oracle", seed, width, oracle, list(STRATEGIES), folder)
            for seed, width, oracle in _SWEEPS
        },
        "quiet": {strategy: ("costs", "quiet_steps", strategy, folder) for strategy in STRATEGIES},
        "long": {"-".join(map(str, case)): ("long_rows", "side_by_side", *case) for case in _LONG},
        "growth": {f"{times:02}": ("costs", "at_batch_size", times) for times in (1, 10)},
        "memory": {
            "pretrained": ("costs", "peak_of_pretrained_model", folder),
            "tiny": ("costs", "peak_of_tiny_model"),
        },
        "gpu": {strategy: ("gpu", "on_one_device", strategy) for strategy in STRATEGIES},
    }[section]


def ranks(section):
    return 1 if section in ("gpu", "long") else 2
