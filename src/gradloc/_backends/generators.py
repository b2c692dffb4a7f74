"""Read and set the state of random generators: torch's, Python's and NumPy's."""

import random
import sys
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gradloc._backends.devices import is_accelerator


def generator_types() -> tuple[type, ...]:
    """NumPy's count only if the program has imported it."""
    numpy = sys.modules.get("numpy.random")
    of_numpy = () if numpy is None else (numpy.Generator, numpy.RandomState, numpy.BitGenerator)
    return (torch._C.Generator, random.Random, *of_numpy)


@dataclass(frozen=True)
class RandomState:
    """Some generators, and the state that they had at one moment."""

    generators: list[Any]
    setters: list[Callable[[], object]]

    def restore(self) -> None:
        for setter in self.setters:
            setter()


def random_state(device: torch.device, own: Iterable[Any] = ()) -> RandomState:
    """Of the global generators, and of any generators among `own`."""
    numpy, kinds = sys.modules.get("numpy.random"), generator_types()
    found = [torch.default_generator, random._inst, *([] if numpy is None else [numpy.mtrand._rand]), *own]
    generators = list({id(each): each for each in found if issubclass(type(each), kinds)}.values())
    setters = [setter_of(each) for each in generators]
    if is_accelerator(device):
        module = torch.get_device_module(device)
        setters.append(partial(module.set_rng_state, module.get_rng_state(device), device))
    return RandomState(generators, setters)


def setter_of(generator: Any) -> Callable[[], object]:
    """A function that puts the generator back into its present state."""
    if isinstance(generator, random.SystemRandom):  # it has no state
        return lambda: None
    if type(generator) is random.Random:
        version, words, gauss = generator.getstate()
        packed = array("I", words)  # a tenth of the memory, which counts since each micro-batch keeps one
        return lambda: generator.setstate((version, tuple(packed), gauss))
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, torch._C.Generator):
        return partial(generator.set_state, generator.get_state())
    if hasattr(generator, "get_state"):
        return partial(generator.set_state, generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    return partial(setattr, bits, "state", bits.state)
