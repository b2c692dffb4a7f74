"""Importing this gives the process a simulated accelerator, `sim`, whose tensors keep real values on the CPU.

Like CUDA, it refuses an operation on tensors of two devices. It counts the calls that would make the host wait for a
GPU, and keeps the books of a pinned allocator. It has no kernels, streams or autocast of its own. torch then takes it
for the process's accelerator, so only ranks that are kept for it may import this.
"""

import contextlib
import sys
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._mode_utils import no_dispatch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_TORCH = str(Path(torch.__file__).parent)
# The host needs a value from these, or the size of their result.
_WAITING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount}
_WAITING |= {aten.unique_dim, aten.unique_consecutive, aten.repeat_interleave, aten.is_nonzero}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Books:
    """What has happened on the device."""

    def __init__(self, free_bytes=80 << 30):
        self.free_bytes = free_bytes
        self.waits = Counter()  # by the file and function that caused them
        self.mixed = []  # operations that were refused, which their caller may have survived
        self.pinned = []  # weak references to the blocks that the pinned allocator holds, in use or idle
        self.most_pinned = 0

    def wait(self):
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith((__file__, _TORCH)) or frame.f_code.co_name == "__torch_function__":
            frame = frame.f_back
        self.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"] += 1


_books = Books()


@contextlib.contextmanager
def fresh_books(**options):
    """For one run on the device. It fails if that run has mixed devices, even where the error was caught."""
    global _books
    _books = Books(**options)
    all_reduce = dist.all_reduce

    def as_under_nccl(tensor, *args, **options):
        if sys._getframe(1).f_globals["__name__"].startswith("gradloc.") and tensor.device != DEVICE:
            _books.mixed.append("all_reduce of a tensor on the CPU")
        return all_reduce(tensor, *args, **options)

    with mock.patch.object(dist, "all_reduce", as_under_nccl):
        yield _books
    books, _books = _books, Books()
    assert not books.mixed, books.mixed


@contextlib.contextmanager
def restoring_precision():
    """Afterwards, products of float32 matrices are exact again, by torch's older flags and by its newer ones."""
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for flags in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            flags.fp32_precision = "none"


class _Module:
    """`torch.sim`: the part of `torch.cuda` that GradLoc and the hosts use."""

    def __getattr__(self, name):
        if name in ("empty_cache", "set_device", "reset_peak_memory_stats"):
            return lambda *_: None
        if name.endswith(("memory_allocated", "memory_reserved")) or name == "current_device":
            return lambda *_: 0
        if name in ("Stream", "Event", "stream", "current_stream"):
            return getattr(torch.cpu, name)
        raise AttributeError(name)

    def is_available(self):
        return True

    is_initialized = is_available

    def device_count(self):
        return 1

    def _is_in_bad_fork(self):
        return False

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return _random.get_state()

    def set_rng_state(self, state, device=None):
        _random.set_state(state)

    def manual_seed_all(self, seed):
        _random.manual_seed(seed)

    def mem_get_info(self, device=None):
        return _books.free_bytes, 80 << 30

    def memory_stats_as_nested_dict(self, device=None):
        return {"allocated_bytes": {"all": {"current": 0}}}

    def synchronize(self, device=None):
        _books.wait()


_random = torch.Generator()  # the device's own, so that restoring the CPU's does not restore it
_setup_privateuseone_for_python_backend("sim", _Module())
DEVICE = torch.device("sim", 0)
torch.backends.sim = torch.backends.cuda  # the flags for TensorFloat-32 are CUDA's real ones
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # `Module.to` has to change the parameters' class


class _Storage(torch.UntypedStorage):
    device = DEVICE


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        self.held = held
        return self

    def __repr__(self):
        return f"SimTensor({self.held})"

    def __reduce_ex__(self, protocol):
        raise TypeError("a tensor on the device was pickled, and another rank would put it on this rank's device")

    def __deepcopy__(self, _):
        return self.detach().clone().requires_grad_(self.requires_grad)

    @property
    def data(self):
        return SimTensor(self.held.detach())

    @data.setter
    def data(self, other):
        with no_dispatch():
            torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def tolist(self):
        _books.wait()
        return self.held.tolist()

    def record_stream(self, stream):
        pass

    def untyped_storage(self):
        storage = self.held.untyped_storage()
        storage.__class__ = _Storage
        return storage

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), options=None):
        options, kind = options or {}, operation.overloadpacket
        if any(each is not cls for each in types):  # such as a DTensor or a nested one, which unwraps itself first
            return NotImplemented
        if kind is aten.copy_:
            return _copy(args[1], args[0], *args[2:])
        tensors = []
        args_held, options_held = _held(args, tensors), {name: _held(each, tensors) for name, each in options.items()}
        if not all(isinstance(each, SimTensor) for each in tensors) or kind in _INDEXING:
            _check(operation, args, options)
        leaves = options.get("device") is not None and torch.device(options["device"]).type == "cpu"
        if kind in _WAITING or (leaves and kind is aten._to_copy):
            _books.wait()  # also for a copy that does not block: its result may not be read before one
        if "device" in options:
            options_held["device"] = "cpu"
        with _own_generator() if torch.Tag.nondeterministic_seeded in operation.tags else contextlib.nullcontext():
            result = operation(*args_held, **options_held)
        if leaves:
            return result
        changed = [each for each in tensors if isinstance(each, SimTensor)] if operation._schema.is_mutable else ()
        return _wrapped(result, {id(each.held): each for each in changed})


def _held(value, tensors):
    """The same arguments with real values. Every tensor among them is added to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.held if isinstance(value, SimTensor) else value
    return [_held(each, tensors) for each in value] if isinstance(value, list | tuple) else value


def _wrapped(value, changed):
    if isinstance(value, list | tuple):
        return type(value)(_wrapped(each, changed) for each in value)
    if not isinstance(value, torch.Tensor):
        return value
    if (tensor := changed.get(id(value))) is None:
        return SimTensor(value)
    if (tensor.shape, tensor.stride()) != (value.shape, value.stride()):
        tensor.data = SimTensor(value)
    return tensor


def _check(operation, args, options):
    """CUDA's rules: the CPU may give indices, at the price of a wait, and single numbers to read."""
    kind = operation.overloadpacket
    if kind in _INDEXING and isinstance(args[0], SimTensor):
        indices, args = [each for each in args[1] if each is not None], (args[0], *args[2:])
        if any(each.dtype == torch.bool or (each.dim() and not isinstance(each, SimTensor)) for each in indices):
            _books.wait()
    tensors = []
    _held([*args, *options.values()], tensors)
    strangers = [each for each in tensors if not isinstance(each, SimTensor)]
    written = options.get("out", args[0]) if operation._schema.is_mutable else None
    if any(each.dim() or each is written or kind in (aten.stack, aten.cat) for each in strangers):
        _books.mixed.append(str(operation))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and cpu in {operation}")


def _copy(source, target, non_blocking=False):
    uploads = isinstance(target, SimTensor)
    if isinstance(source, SimTensor) != uploads and not (uploads and non_blocking):
        _books.wait()
    _held(target, []).copy_(_held(source, []))
    return target


@contextlib.contextmanager
def _own_generator():
    of_cpu = torch.get_rng_state()
    torch.set_rng_state(_random.get_state())
    try:
        yield
    finally:
        _random.set_state(torch.get_rng_state())
        torch.set_rng_state(of_cpu)


def _factory(make):
    return lambda *args, dtype=None, **_: SimTensor(make(*args, dtype=dtype))


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy, "PrivateUse1")
_library.impl("empty.memory_format", _factory(torch.empty), "PrivateUse1")
_library.impl("empty_strided", _factory(torch.empty_strided), "PrivateUse1")
for _name in ("arange", "arange.start", "arange.start_step"):
    _library.impl(_name, _factory(torch.arange), "PrivateUse1")


# torch has no hooks by which Python could give a device its generators or allocators, so these are replaced.
_empty, _randint = torch.empty, torch.randint


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        self = super().__new__(cls, "cpu")
        self.kind = torch.device(device).type
        return self


def _random_integers(*args, generator=None, device=None, **options):
    if generator is None:
        return _randint(*args, device=device, **options)
    kind = torch.device(device or "cpu").type
    assert getattr(generator, "kind", "cpu") == kind, "the generator is another device's"
    values = _randint(*args, generator=generator, **options)
    return values if kind == "cpu" else SimTensor(values)


def _perhaps_pinned(*args, pin_memory=False, **options):
    tensor = _empty(*args, **options)
    if pin_memory:
        _books.pinned.append(weakref.ref(tensor.untyped_storage()))
        _books.most_pinned = max(_books.most_pinned, len(_books.pinned))
    return tensor


def _free_idle_blocks():
    _books.pinned = [block for block in _books.pinned if block() is not None]


torch.Generator, torch.randint, torch.empty = _Generator, _random_integers, _perhaps_pinned
torch.Tensor.pin_memory = lambda tensor: tensor
torch.accelerator.empty_host_cache, torch.accelerator.empty_cache = _free_idle_blocks, torch.sim.empty_cache
