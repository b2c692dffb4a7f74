"""What a launch needs to know of a model, read without loading it. A model is a folder or a hub name."""

import functools
import json
import math
import os
from pathlib import Path
from typing import Any

# huggingface_hub raises OSError for what it cannot fetch, and ValueError for a name that cannot be a hub's.
_UNKNOWN = (ImportError, OSError, ValueError)


def architecture(model: str, *, download: bool) -> dict[str, Any]:
    """The fields of the language model's config. There are none if it cannot be read."""
    folder = _folder(model, download)
    try:
        config = json.loads((folder / "config.json").read_bytes()) if folder else {}
    except _UNKNOWN:
        return {}
    return dict(config.get("text_config") or config)


def context_length(model: str, *, download: bool) -> int | None:
    """The most tokens that the model takes, or None if that cannot be learnt."""
    config = architecture(model, download=download)
    return config.get("max_position_embeddings") or config.get("n_positions")


def parameter_count(model: str) -> int | None:
    """From the headers of the weights' files, here or on the hub. None if they cannot be read."""
    try:
        from huggingface_hub import errors, get_safetensors_metadata
        from safetensors import SafetensorError, safe_open
    except ImportError:
        return None
    folder = _folder(model, True)
    if folder is None:
        return None
    try:
        count = 0
        for path in folder.glob("model*.safetensors"):
            with safe_open(path, framework="numpy") as file:
                count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        if count or os.path.isdir(os.path.expanduser(model)):
            return count or None
        return sum(get_safetensors_metadata(model).parameter_count.values())
    except (*_UNKNOWN, SafetensorError, errors.NotASafetensorsRepoError, errors.SafetensorsParsingError):
        return None


@functools.cache
def _folder(model: str, download: bool) -> Path | None:
    """The folder that holds the model's config.json. Of a hub's model, only that file is fetched."""
    if os.path.isdir(os.path.expanduser(model)):
        return Path(model).expanduser()
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "config.json", local_files_only=not download)).parent
    except _UNKNOWN:
        return None
