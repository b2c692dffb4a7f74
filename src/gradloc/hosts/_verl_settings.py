"""GradLoc's settings in a verl actor's config."""

from typing import Any

from gradloc._settings import Settings, settings_from

_TOP_LEVEL = ("grad_norm_threshold", "bisect_budget_steps", "bisect_dump_dir", "spike_detection")


def read_settings(actor_config: Any) -> Settings:
    top = {name: value for name in _TOP_LEVEL if (value := actor_config.get(name)) is not None}
    try:
        return settings_from({**dict(actor_config.get("gradloc") or {}), **top})
    except ValueError as error:
        where = f"{', '.join(_TOP_LEVEL)} are under actor_rollout_ref.actor; the others under its key gradloc."
        raise ValueError(f"{error}\n{where}") from None
