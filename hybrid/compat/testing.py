"""`tvm.testing`. Its decorators import pytest when they have something to mark."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any

import numpy as np

from hybrid.compat.ndarray import Device, device
from hybrid.compat.passes import Analyzer
from hybrid.compat.runtime import enabled as device_enabled

_NEEDS = "cuda cudagraph llvm metal micro nvptx opencl rocm rpc tensorcore vulkan"
_TARGETS = {f"requires_{name}": name for name in _NEEDS.split()} | {"requires_gpu": "cuda"}
_TARGETS |= {"uses_gpu": "llvm", "slow": "llvm"}  # these two never skip

__all__ = ["assert_allclose", "assert_prim_expr_equal", "device_enabled", "enabled_targets"]
__all__ += ["fixture", "main", "parameter", "parametrize_targets"]
__all__ += _TARGETS

_Test = Callable[..., Any]


def _pytest() -> Any:
    return import_module("pytest")


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    """NumPy's, with an absolute tolerance too, and without broadcasting."""
    actual, desired = np.asarray(actual), np.asarray(desired)
    np.testing.assert_equal(actual.shape, desired.shape, "the shapes differ")
    np.testing.assert_allclose(actual, desired, rtol=rtol, atol=atol)


def assert_prim_expr_equal(lhs: object, rhs: object) -> None:
    if not Analyzer().can_prove_equal(lhs, rhs):
        raise ValueError(f"{lhs} and {rhs} are not proved equal")


def enabled_targets() -> list[tuple[str, Device]]:
    return [(name, device(name)) for name in ("llvm", "cuda") if device_enabled(name)]


def _requires(target: object, test: _Test | None = None) -> Any:
    """The test, or without one its marks. A test that pytest skips is also skipped where a script calls it."""
    if device_enabled(target):
        return test or []
    mark = _pytest().mark.skip(reason=f"it requires {target}")
    if test is None or isinstance(test, type):
        return mark(test) if test else [mark]

    @wraps(test)
    def report(*_: object, **__: object) -> None:
        print(f"{test.__name__} is skipped: it requires {target}")

    return mark(report)


globals().update({name: partial(_requires, target) for name, target in _TARGETS.items()})


def parametrize_targets(*targets: Any) -> Any:
    """Gives a test its `target` and `dev` arguments, for each of the targets, or for each that is enabled."""
    if len(targets) == 1 and callable(targets[0]):
        return parametrize_targets()(targets[0])

    def decorate(test: _Test) -> Any:
        names = [name for name in ("target", "dev", "ctx") if name in inspect.signature(test).parameters]
        cases = [_case(target, names) for target in targets or [name for name, _ in enabled_targets()]]
        return _pytest().mark.parametrize(names, cases)(test)

    return decorate


def _case(target: object, names: list[str]) -> Any:
    values = [device(target) if name != "target" and device_enabled(target) else target for name in names]
    return _pytest().param(*values, id=str(target), marks=_requires(target))


def parameter(*values: object, ids: Any = None) -> Any:
    """Assigned to a name in a test module, it gives each value to the tests that have an argument of that name."""
    return _pytest().fixture(params=values, ids=ids)(lambda request: request.param)


def fixture(func: _Test | None = None, *, cache_return_value: bool = False) -> Any:
    return _pytest().fixture(func)


def main() -> None:
    """Runs the tests of the file that calls it."""
    sys.exit(_pytest().main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))
