"""Generators of random numbers. A call draws one key from each, and its program works out every number from that."""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from hybrid.errors import ShapeError, user_span
from hybrid.frontends.signature import PythonRandomKey, RandomKey
from hybrid.runtime import generators
from hybrid.runtime.buffers import Array
from hybrid.runtime.foreign import Library, library_of

KEY_SHAPE, KEY_DTYPE = (2,), np.dtype(np.uint32)


def is_generator(leaf: Any) -> bool:
    if library := library_of(leaf):
        return library.is_key(leaf)
    return bool(home_of(leaf))


def is_global(generator: Any) -> bool:
    """A module stands for the generator behind its functions."""
    return type(generator) is ModuleType and generator.__name__ in ("numpy.random", "random")


def home_of(generator: Any) -> str:
    return generator.__name__ if is_global(generator) else generators.home_of(generator)


def meant(generator: Any, library: Library | None) -> Any:
    """With another library's arrays, the global generator is that library's, if it has one."""
    return (library and is_global(generator) and library.global_generator) or generator


def drawn(generator: Any) -> Array:
    """It advances the generator."""
    home = home_of(generator)
    if home == "random":
        return np.array([generator.getrandbits(32), generator.getrandbits(32)], KEY_DTYPE)
    if home == "torch":
        torch = sys.modules["torch"]
        words = torch.randint(1 << 32, KEY_SHAPE, generator=generator, device=generator.device)
        return np.array(words.tolist(), KEY_DTYPE)
    if not home:
        return np.array(words_of(generator))
    return (generator.random(KEY_SHAPE) * 2.0**32).astype(KEY_DTYPE)  # type: ignore[no-any-return]


def words_of(key: Any) -> Any:
    """Of one of JAX's keys, which never advances."""
    if key.shape:
        problem = f"a kernel is given an array of keys, of shape {key.shape}"
        raise ShapeError(problem, user_span(), "Pass one key, or map the call over them with `jax.vmap`.")
    words = (random := sys.modules["jax"].random).key_data(key)
    return words if words.shape == KEY_SHAPE else random.bits(key, KEY_SHAPE, KEY_DTYPE)


def key_for(generator: Any, words: Any) -> RandomKey:
    return (PythonRandomKey if home_of(generator) == "random" else RandomKey)(words)


def blank(_: Any = None) -> Array:
    """A key for a call that will not be made."""
    return np.zeros(KEY_SHAPE, KEY_DTYPE)
