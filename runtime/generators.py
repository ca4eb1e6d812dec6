"""The generators of random numbers that a kernel can take. No module is imported: `numpy.random` is slow to load."""

import sys
from functools import cache
from typing import Any

_CLASSES = {"numpy.random": ("Generator", "RandomState"), "random": ("Random",), "torch": ("Generator",)}


def home_of(generator: Any) -> str:
    """The module that has its class, or "" if it is no generator."""
    return _home_of_class(type(generator))  # type: ignore[arg-type]


@cache
def _home_of_class(kind: type) -> str:
    """A subclass may get its numbers anywhere, as `random.SystemRandom` does, but its methods are the same."""
    for home, names in _CLASSES.items():
        if home in sys.modules and issubclass(kind, tuple(getattr(sys.modules[home], name) for name in names)):
            return home
    return ""


def is_plain(generator: Any) -> bool:
    """Whether it is a generator whose state says all that it will give."""
    home = home_of(generator)
    return bool(home) and any(type(generator) is getattr(sys.modules[home], name) for name in _CLASSES[home])


def state_of(generator: Any) -> object:
    """Of a plain one, or of the module `numpy.random` or `random`. Equal states have equal pickles."""
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if home_of(generator) == "torch":
        return generator.get_state().numpy()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


def restore(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(sys.modules["torch"].tensor(state) if home_of(generator) == "torch" else state)
    else:
        generator.bit_generator.state = state
