"""Where GradLoc's settings go in verl's config.

Hydra accepts any key that is given with a `+`, and nothing reads one that is in the wrong place. So a setting is
either moved to its place or refused.
"""

import difflib
import re
from collections.abc import Iterable
from dataclasses import fields

from gradloc._settings import Settings
from gradloc.hosts._verl_settings import KEYS

_ACTOR = "actor_rollout_ref.actor"
_SECTION = f"{_ACTOR}.gradloc"
PLACES = {field.name: f"{_ACTOR if field.name in KEYS else _SECTION}.{field.name}" for field in fields(Settings)}
_ALIKE = 0.85  # No key of verl 0.7.0 is this like a setting, by difflib's ratio. One slip of the keyboard is.


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def placed(override: str) -> str:
    """The override with its full key, if it gives a setting under any part of the settings' path, or under none."""
    *parents, name = key_of(override).split(".")
    place = _SECTION if name == "gradloc" else PLACES.get(name)
    if place is None or not set(parents) <= set(_SECTION.split(".")):
        return override
    # With ++ it does not matter whether the patched YAML lists the key: that of an earlier release may not.
    return ("~" if override.startswith("~") else "++") + place + "".join(override.partition("=")[1:])


def refusal(key: str) -> str | None:
    """Why this key would have no effect, if it is meant for GradLoc and is not in its place."""
    *parents, name = parts = key.lower().split(".")
    if key in (_SECTION, *PLACES.values()):
        return None
    if any(parent.endswith("kwargs") or parent == "override_config" for parent in parents):
        return None  # verl hands these sections to other code, whose keys may have any name.
    meant = _nearest(re.sub(r"^gradloc[_-]", "", name), PLACES, _ALIKE)
    names_gradloc = any(part.startswith("gradloc") or _nearest(part, ["gradloc"], _ALIKE) for part in parts)
    # One plain word, such as `search`, may be a key of the user's own data set class or tool.
    maybe_theirs = parents and parents[0] not in _SECTION.split(".")
    if not names_gradloc and (meant is None or (maybe_theirs and "_" not in meant)):
        return None
    if meant := meant or _nearest(name, PLACES, 0.6):
        return f"nothing reads {key}. GradLoc's key is {PLACES[meant]}"
    return f"nothing reads {key}. GradLoc's keys are {', '.join(PLACES)}: give one as gradloc.NAME=VALUE"


def _nearest(word: str, names: Iterable[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(names), n=1, cutoff=cutoff)), None)
