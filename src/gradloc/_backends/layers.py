"""Names for a model's layers, free of the wrappers that training adds."""

import re

import torch
from torch import nn

_WRAPPERS = re.compile(
    r"(?<![^.])(?:_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|base_model\.model)(?:\.|$)|^module(?:\.|$)"
)
_BLOCK = re.compile(r"(?:.*?\.)??\d+(?=\.|$)")


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name).strip(".")


def layer_of(parameter_name: str) -> str:
    """A numbered block, such as `model.layers.3`, or else the module that owns the parameter."""
    name = plain_name(parameter_name)
    block = _BLOCK.match(name)
    return block.group() if block else name.rpartition(".")[0] or name


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """In the model's own order. Where a module is wrapped, the outermost wrapper stands for it."""
    modules: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        modules.setdefault(plain_name(name), module)
    return modules


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in modules_by_name(model).items() if _BLOCK.fullmatch(name)}


def input_embedding(model: nn.Module) -> nn.Module | None:
    """The token embedding: the largest embedding table."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return max(tables, key=lambda table: table.num_embeddings, default=None)


def is_compiled(model: nn.Module) -> bool:
    """Whether `torch.compile` has wrapped the model or a part of it."""
    return any("_orig_mod" in each._modules or each._compiled_call_impl is not None for each in model.modules())


def computing_type(model: nn.Module, device: torch.device) -> torch.dtype:
    """What can be told from outside a pass: autocast's type, or else the weights'."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
