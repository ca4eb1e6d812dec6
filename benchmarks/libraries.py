"""The peers' libraries, each imported at its first use, so that a process loads only the one that it times."""

from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np


class _Deferred(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, value := getattr(import_module(self.__name__), name))
        return value


torch, functional = map(_Deferred, ["torch", "torch.nn.functional"])
jax, jnp, lax = map(_Deferred, ["jax", "jax.numpy", "jax.lax"])
scipy, numba, ml_dtypes = map(_Deferred, ["scipy", "numba", "ml_dtypes"])


def to_torch(x: Any, device: str = "cpu") -> Any:
    """A copy, in torch's own aligned memory."""
    if not isinstance(x, np.ndarray):
        return x
    if x.dtype.name == "bfloat16":
        return to_torch(x.view("int16"), device).view(torch.bfloat16)
    return torch.tensor(x, device=device)


def to_numpy(x: Any) -> Any:
    """An array of any library, or a tuple of them."""
    if isinstance(x, tuple):
        return tuple(map(to_numpy, x))
    if str(x.dtype) == "torch.bfloat16":
        return x.detach().cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.detach().cpu().numpy() if str(x.dtype).startswith("torch.") else np.asarray(x)
