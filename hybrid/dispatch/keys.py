"""Generators of random numbers. A call draws one key from each, and its program works out every number from that."""

import sys
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from hybrid.runtime.buffers import Array
from hybrid.runtime.foreign import library_of

KEY_SHAPE, KEY_DTYPE = (2,), np.dtype(np.uint32)
_GENERATORS = {"numpy.random": ("Generator", "RandomState"), "random": ("Random",), "torch": ("Generator",)}


def is_generator(leaf: Any) -> bool:
    if library := library_of(leaf):
        return library.is_key(leaf)
    return is_global(leaf) or bool(home_of(type(leaf)))


def is_global(generator: Any) -> bool:
    """A module stands for the generator behind its functions."""
    return type(generator) is ModuleType and generator.__name__ in ("numpy.random", "random")


@cache
def home_of(kind: type) -> str:
    """The module that a class of generators is from, or "". None is imported: `numpy.random` is slow to load."""
    for home, names in _GENERATORS.items():
        if home in sys.modules and issubclass(kind, tuple(getattr(sys.modules[home], name) for name in names)):
            return home
    return ""


def drawn(generator: Any) -> Array:
    """It advances the generator."""
    home = generator.__name__ if is_global(generator) else home_of(type(generator))
    if home == "random":
        return np.array([generator.getrandbits(32), generator.getrandbits(32)], KEY_DTYPE)
    if home == "torch":
        torch = sys.modules["torch"]
        words = torch.randint(1 << 32, KEY_SHAPE, generator=generator, device=generator.device)
        return np.array(words.tolist(), KEY_DTYPE)
    if not home:
        return np.array(sys.modules["jax"].random.bits(generator, KEY_SHAPE, KEY_DTYPE))
    draw = generator.integers if hasattr(generator, "integers") else generator.randint
    return np.array([draw(1 << 64, dtype=np.uint64)]).view(KEY_DTYPE)


def blank(_: Any = None) -> Array:
    """A key for a call that will not be made."""
    return np.zeros(KEY_SHAPE, KEY_DTYPE)
