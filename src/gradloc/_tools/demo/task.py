"""The demo's arithmetic problems and models, for any host. Run as a module, it downloads the pretrained model."""

from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL_FILES = ["*.json", "*.txt", "model.safetensors"]
_SUMS = [(first, second) for first in range(1, 5) for second in range(2, 6)]


def problems() -> list[tuple[str, str]]:
    """Questions and answers that both models get right only some of the time, so that responses have advantages."""
    return [(f"What is {first} + {second}?", str(first + second)) for first, second in _SUMS]


def is_downloaded() -> bool:
    from huggingface_hub import try_to_load_from_cache

    needed = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    return all(isinstance(try_to_load_from_cache(MODEL, name), str) for name in needed)


def pretrained_model() -> Path:
    """The model's folder. Only the first call uses the network."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=_MODEL_FILES, local_files_only=is_downloaded()))


def tiny_model(folder: Path) -> Path:
    """Save a tiny model that has been taught a right and a wrong answer to every problem."""
    from gradloc._tools.demo import tiny_model as models

    return models.save_taught(models.tiny_model(), folder, _examples())


def tiny_mixture(folder: Path) -> Path:
    """The same for a mixture of experts."""
    from gradloc._tools.demo import tiny_model as models

    return models.save_taught(models.tiny_mixture(), folder, _examples())


def _examples() -> list[tuple[str, str]]:
    return [(question, f"It is {int(answer) - error}") for question, answer in problems() for error in (0, 1)]


if __name__ == "__main__":
    pretrained_model()
