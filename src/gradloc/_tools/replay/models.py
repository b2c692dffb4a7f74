"""Load a model in each precision, and with each attention kernel."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import is_flash_attn_2_available

from gradloc._backends.layers import layer_of
from gradloc._record import Record


def precisions(trained_in: str) -> list[str]:
    """The reference comes first. Float16 needs a loss scale, so it is tried only where training had one to give."""
    return ["float32", "bfloat16", *(["float16"] if trained_in == "float16" else [])]


def kernels(precision: str, device: torch.device) -> Iterator[str]:
    """From the plainest to the one that training most likely used."""
    yield from ("eager", "sdpa")
    if device.type == "cuda" and precision != "float32" and is_flash_attn_2_available():
        yield "flash_attention_2"


def load_model(folder: Path, precision: str, attention: str, device: torch.device) -> tuple[Any, list[str]]:
    """The model, and the weights that the folder lacks.

    Casting a model that is loaded would round its rotary frequencies too, which training keeps in float32.
    """
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        str(folder),
        dtype=getattr(torch, precision),
        attn_implementation=attention,
        trust_remote_code=False,
        output_loading_info=True,
    )
    model, found = loaded
    if (folder / "lora_adapter").is_dir():  # where verl's merger puts it
        model.load_adapter(str(folder / "lora_adapter"))
    return model.to(device).eval(), sorted(found["missing_keys"])


def train_as_recorded(model: Any, record: Record) -> None:
    """Leave gradients on for what training updated: an adapter, or the layers that the record names.

    The names tell only if they are this model's. Megatron has others.
    """
    parameters = dict(model.named_parameters())
    adapted = any("lora_" in name for name in parameters)
    trained = set(record.layers.names if record.layers else ())
    named = bool(trained) and trained <= {layer_of(name) for name in parameters}
    for name, parameter in parameters.items():
        wanted = "lora_" in name or "modules_to_save" in name if adapted else not named or layer_of(name) in trained
        parameter.requires_grad_(wanted and parameter.is_floating_point())
