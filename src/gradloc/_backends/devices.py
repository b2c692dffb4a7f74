"""All that depends on the kind of a device. Other code asks here, and compares no device's name."""

import torch
from torch import Tensor

_has_pinned = False


def is_accelerator(device: torch.device) -> bool:
    """Whether it has memory and a random generator of its own, and runs behind the host."""
    return device.type != "cpu"


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without making the host wait for an accelerator."""
    return tensor.detach().to(device, non_blocking=is_accelerator(device))


def uses_tensor_float(device: torch.device) -> bool:
    """Whether products of float32 matrices are rounded to TensorFloat-32, which has the precision of float16.

    Every way of turning that on shows in this flag. torch's older getters raise once a newer setter has been used.
    """
    products = getattr(getattr(torch.backends, device.type, None), "matmul", None)
    return getattr(products, "fp32_precision", None) == "tf32"


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room on the host for data from `device`. For an accelerator it is pinned, which makes the copies faster."""
    global _has_pinned
    _has_pinned |= is_accelerator(device)
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=is_accelerator(device))


def host_copy(tensor: Tensor) -> Tensor:
    return host_buffer(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def release_host_buffers() -> None:
    """Give the memory of buffers that are no longer in use back to the system. torch would keep it pinned for good."""
    global _has_pinned
    if _has_pinned:  # the host's own idle buffers go too, so not without need
        _has_pinned = False
        # Older versions of torch have only the private name.
        (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()
