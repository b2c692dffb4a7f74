"""What the patch and the plugin both read from verl: GradLoc's settings, the step number, and a row's identity."""

from typing import Any

from gradloc._settings import Settings, settings_from

_TOP_LEVEL = ("grad_norm_threshold", "bisect_budget_steps", "bisect_dump_dir", "spike_detection")
KEYS = (*_TOP_LEVEL, "gradloc")
STEP_KEY, CONFIG_KEY = "gradloc_global_step", "gradloc_config"
MORE_KEY = "gradloc_more_updates"  # the global step goes on after this update
ROW_KEY = "gradloc_row"
STRATEGIES, STRATEGY_CHOICE = ("fsdp", "fsdp2", "megatron"), "fsdp, fsdp2 or megatron"


def read_settings(actor_config: Any) -> Settings:
    top = {name: value for name in _TOP_LEVEL if (value := actor_config.get(name)) is not None}
    try:
        return settings_from({**dict(actor_config.get("gradloc") or {}), **top})
    except ValueError as error:
        where = f"{', '.join(_TOP_LEVEL)} are under actor_rollout_ref.actor; the others under its key gradloc."
        raise ValueError(f"{error}\n{where}") from None


def misplaced_sections(config: Any) -> list[str]:
    """Hydra accepts any key that is given with a `+`, and nothing would read these."""
    places = {"": config, "actor_rollout_ref.": config.actor_rollout_ref}
    return [
        f"nothing reads {prefix}{key}: set actor_rollout_ref.actor.{key}"
        for prefix, section in places.items()
        for key in KEYS
        if key in section
    ]


def sample_in(columns: dict[str, Any], row: int) -> dict[str, Any]:
    sample: dict[str, Any] = {name: columns[name][row] for name in ("index", "uid", "data_source") if name in columns}
    extra = columns["extra_info"][row] if "extra_info" in columns else None
    if isinstance(extra, dict):
        # These take precedence. The rollout may have taken the `index` column away, and the `data_source` column
        # names the reward function, which several sources share.
        for name, key in (("index", "index"), ("id", "id"), ("data_source", "source")):
            if extra.get(key) is not None:
                sample[name] = extra[key]
    return sample
