"""How each library is given a row: the peers, and the routes into hybrid."""

import ast
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import hybrid
from benchmarks.libraries import jax, numba, to_torch, torch
from benchmarks.rows import Array, Function, InPart, Loops, Row, torch_passes


@dataclass(frozen=True)
class Adapter:
    package: str
    prepare: Callable[[Any, Row], Function]  # makes one of the row's formulations ready to call
    convert: Callable[[np.ndarray], Array] = np.asarray  # an input. This is not timed

    @property
    def installed(self) -> bool:
        return find_spec(self.package) is not None


def _in_torch(function: Function, row: Row) -> Function:
    return partial(torch_passes, function, row.wanted) if row.backward else function


def _torch_compile(formulation: Function | InPart, row: Row) -> Function:
    torch.compiler.reset()  # rows share code objects, and past a limit of recompilations torch runs them eagerly
    compiled = partial(torch.compile, dynamic=False, fullgraph=True)
    if isinstance(formulation, InPart):
        step = compiled(formulation.step)
        return _in_torch(lambda *inputs: formulation.function(*inputs, step), row)
    return _in_torch(compiled(formulation), row)


def _by_vjp(vjp: Function, function: Function, row: Row) -> Function:
    """For rows whose wanted arguments come first."""
    count = len(row.wanted)

    def both_passes(*arguments: Any) -> tuple[Array, ...]:
        rest = arguments[count:-1]
        out, pullback = vjp((lambda *wanted: function(*wanted, *rest)) if rest else function, *arguments[:count])
        return out, *pullback(arguments[-1])

    return both_passes if row.backward else function


def _jax_jit(function: Function, row: Row) -> Function:
    compiled = jax.jit(_by_vjp(jax.vjp, function, row))

    def finished(*inputs: Array) -> Any:
        result = compiled(*inputs)
        return jax.block_until_ready(result) if isinstance(result, tuple) else result.block_until_ready()

    return finished


def _to_jax(x: np.ndarray) -> Array:
    return jax.device_put(x, jax.devices("cpu")[0]).block_until_ready()


def _rsqrt(x: float) -> float:
    return 1 / math.sqrt(x)


class _InFloat32(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return ast.parse(f"np.float32({node.value})", mode="eval").body if isinstance(node.value, float) else node


def _njit(loops: Loops, row: Row) -> Function:
    function = loops.function or row.kernel
    tree = ast.parse(inspect.getsource(function))
    if loops.single:
        _InFloat32().visit(tree)
    (definition,), parallel = tree.body, loops.parallel
    for node in definition.body if parallel is None else ast.walk(definition):
        if isinstance(node, ast.For) and (parallel is None or ast.unparse(node.target) in parallel.split()):
            node.iter.func.id = "prange"
    definition.name += f"_{parallel}_{loops.zeros}_{loops.single}".replace(
        " ", "_"
    )  # numba's cache knows a function by its name
    new = np.zeros if loops.zeros else np.empty
    names = function.__globals__ | vars(math) | {"__name__": function.__module__, "prange": numba.prange}
    names |= {"output_tensor": new, "allocate": new, "rsqrt": numba.njit(_rsqrt, fastmath=True)}
    exec(compile(tree, inspect.getfile(function), "exec"), names)
    return numba.njit(names[definition.name], fastmath=True, parallel=parallel != "", cache=True)


def _halide(formulation: tuple[str, str], row: Row) -> Function:
    return import_module("benchmarks.halide_peer").Pipeline(*formulation, row)


def _unfused(function: Function, row: Row) -> Function:
    return import_module("hybrid.tracing.jit.jit").Jit(function, lambda: False)


def _ours(function: Function, row: Row) -> Function:
    return _by_vjp(hybrid.vjp, function, row) if row.backward else function


# One kernel serves all the rows that have it, as it would in a program.
_kernel = cache(lambda function: hybrid.kernel(function))
_operator = cache(lambda function: hybrid.to_torch(function))

ADAPTERS = {
    "numpy": Adapter("numpy", lambda function, row: function),
    "torch": Adapter("torch", _in_torch, to_torch),
    "torch.compile": Adapter("torch", _torch_compile, to_torch),
    "jax.jit": Adapter("jax", _jax_jit, _to_jax),
    "numba": Adapter("numba", _njit),
    "halide": Adapter("halide", _halide),
    # These make a kernel of the row's function,
    "kernel": Adapter("hybrid", lambda function, row: _ours(_kernel(function), row)),
    "to_torch": Adapter("torch", lambda function, row: _in_torch(row.around(_operator(function)), row), to_torch),
    "to_jax": Adapter("jax", lambda function, row: _jax_jit(hybrid.to_jax(function), row), _to_jax),
    # and these call it as it is.
    "call": Adapter("hybrid", _ours),
    "Tensor": Adapter("hybrid", _ours, lambda x: hybrid.Tensor(x)),
    "jit": Adapter("hybrid", lambda function, row: hybrid.jit(_ours(function, row))),
    "unfused": Adapter("hybrid", _unfused),
}
