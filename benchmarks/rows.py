"""A row of the benchmark: a kernel, its inputs at two sizes, its reference, and its peers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.libraries import jnp, ml_dtypes, to_numpy, to_torch, torch

Array = Any  # of NumPy, torch or JAX
Function = Callable[..., Any]
BACKWARD = "+backward"
OURS = "hybrid"
COPY = "copy"  # on a GPU, the peer of a row that is bound by memory: a copy that moves as many bytes
# Each peer's column, and the field of a row that holds its formulations.
PEERS = {
    "numpy": "numpy",
    "torch": "torch",
    "torch.compile": "compiled",
    "jax.jit": "jax",
    "numba": "numba",
    "halide": "halide",
}


@dataclass(frozen=True)
class Indices:
    """An int32 vector of `count` values below `bound`."""

    count: int
    bound: int

    def __call__(self, rng: Generator) -> np.ndarray:
        return rng.integers(0, self.bound, self.count, dtype="int32")


@dataclass(frozen=True)
class Loops:
    """A formulation for numba: plain loops, with what its users add, which is `fastmath` and `prange`."""

    parallel: str | None = None  # the variables of the loops that get `prange`; by default the outermost loops do
    function: Function | None = None  # by default the row's kernel
    zeros: bool = True  # or its tensors are spared the fill, since it assigns every element
    single: bool = False  # whether its float literals are float32: numba would widen whatever they touch


@dataclass(frozen=True)
class InPart:
    """A formulation for torch.compile, which gets only the last argument: unrolled, the loop would take minutes."""

    function: Function
    step: Function


class _BlankFloats(Generator):
    """Its floats are zeros, in pages that nothing has touched. Its integers are real, since they may decide shapes."""

    def standard_normal(self, size: Any, dtype: str = "float64") -> np.ndarray:
        return np.zeros(size, dtype)

    random = standard_normal


@dataclass(frozen=True)
class Row:
    kernel: Function | str
    # For each argument: the shape of a normal sample, a function of a generator, or a number. Or what `make` takes.
    shapes: Sequence[Any]
    small: Sequence[Any]  # the same, for checking against plain Python
    _: KW_ONLY
    gpu: Sequence[Any] | None = None  # and the same again, at a size that fills an H100
    make: Callable[..., list[Any]] | None = None
    dtype: str = "float32"  # of the results, and of the normal samples
    # It takes NumPy's arrays, with floats in float64. By default it is the first formulation, of NumPy's or torch's.
    reference: Function | None = None
    tolerance: float = 1e-4  # of the largest magnitude

    # The ways to write it in each library. Each gives finished arrays; all are timed, and the fastest counts.
    numpy: Sequence[Function] = ()
    torch: Sequence[Function] = ()
    compiled: Sequence[Function | InPart] | None = None  # by default, torch's
    jax: Sequence[Function] = ()
    numba: Sequence[Loops] = ()
    halide: Sequence[tuple[str, str]] = ()  # a pipeline and an autoscheduler
    routes: Sequence[str] = ("kernel",)  # by which hybrid is given the kernel: see adapters.py
    around: Callable[[Function], Function] = lambda operator: operator  # what a model does around `to_torch`'s

    wanted: tuple[int, ...] = ()  # the positions of the arguments that have gradients
    output: Callable[..., tuple[int, ...]] = lambda first, *others: first.shape  # and so the cotangent's shape
    backward: bool = False  # it takes a cotangent last, and gives the gradients after the result
    in_place: bool = False
    is_memory_bound: bool = False  # so that COPY is a peer
    is_view: bool = False  # its result need not be contiguous
    repeats: int = 1  # calls between readings of the clock

    target: float | None = None  # the least ratio to the best peer that is promised
    baseline: str | None = None  # another row of the table, with which ours is also compared
    operations: Callable[..., int] | None = None  # of the number of elements in the result, and the inputs
    bytes_read: Callable[..., int] = lambda *inputs: sum(np.asarray(x).nbytes for x in inputs)
    batched: tuple[int, ...] = (0,)  # the arguments that share a first axis which may be of any length

    @property
    def columns(self) -> dict[str, tuple[str, Sequence[Any]]]:
        """For each column that has this row, its adapter's name and its formulations."""
        given = {peer: getattr(self, field) for peer, field in PEERS.items()}
        peers = {peer: (peer, self.torch if each is None else each) for peer, each in given.items()}
        ours = {f"{OURS} {route}" if self.routes[1:] else OURS: (route, [self.kernel]) for route in self.routes}
        return {column: each for column, each in (peers | ours).items() if each[1]}

    def against(self, *peers: str, **changes: Any) -> "Row":
        """A variant that has only these peers."""
        kept = {field: self.columns[peer][1] if peer in peers else () for peer, field in PEERS.items()}
        return replace(self, **kept | {"reference": self.reference or self.numpy[0]} | changes)

    def on_gpu(self) -> "Row":
        return replace(self, shapes=self.gpu)

    def inputs(self, small: bool = False) -> list[Any]:
        return self._drawn(np.random.default_rng(0), self.small if small else self.shapes)

    def layouts(self) -> list[Any]:
        """Inputs to plan and compile for. Their floats mean nothing, and so are quick to make."""
        with np.errstate(all="ignore"):
            return self._drawn(_BlankFloats(np.random.PCG64(0)), self.shapes)

    def _drawn(self, rng: Generator, sizes: Sequence[Any]) -> list[Any]:
        dtype = ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype
        drawn_as = "float64" if self.dtype == "float64" else "float32"

        def made(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return rng.standard_normal(argument, drawn_as).astype(dtype, copy=False)
            return argument(rng) if callable(argument) else argument

        inputs = self.make(rng, *sizes) if self.make else list(map(made, sizes))
        return [*inputs, made(tuple(self.output(*inputs)))] if self.backward else inputs

    def expected(self, inputs: Sequence[Any]) -> Any:
        wide = widened(inputs)
        if self.reference or self.numpy:
            return (self.reference or self.numpy[0])(*wide)
        return in_torch(self.torch[0], self.wanted if self.backward else (), *wide)

    def deviation(self, result: Any, expected: Any) -> float:
        """As a share of what is allowed; infinite for NaN or a wrong shape. Each array is held to its own scale."""
        if isinstance(expected, tuple):
            is_whole = isinstance(result, tuple) and len(result) == len(expected)
            return max(map(self.deviation, result, expected)) if is_whole else math.inf
        if result.shape != expected.shape:
            return math.inf
        if not _is_float(result):
            return 0.0 if np.array_equal(result, expected) else math.inf
        share = float(np.abs(result - expected).max() / (self.tolerance * np.abs(expected).max()))
        return math.inf if math.isnan(share) else share

    def error(self, result: Any, inputs: Sequence[Any]) -> float:
        """The deviation from the reference."""
        return self.deviation(result, self.expected(inputs))

    def defect(self, result: Any, expected: Any) -> str:
        """What is wrong with a result; empty if nothing is."""
        for part in result if isinstance(result, tuple) else [result]:
            if part.dtype.name != self.dtype:
                return f"dtype {part.dtype}, expected {self.dtype}"
            if not (part.flags.c_contiguous or self.is_view):
                return "not contiguous"
        deviation = self.deviation(result, expected)
        return f"off by {deviation:.3g} times the tolerance" if deviation > 1 else ""


def _is_float(x: Any) -> bool:
    return isinstance(x, np.ndarray) and ("float" in x.dtype.name or x.dtype.kind == "c")


def widened(inputs: Sequence[Any]) -> list[Any]:
    return [x.astype("complex128" if x.dtype.kind == "c" else "float64") if _is_float(x) else x for x in inputs]


def torch_passes(function: Function, wanted: Sequence[int], *arguments: Any) -> tuple[Array, ...]:
    """The result, and the gradients of the wanted arguments for the cotangent that comes last."""
    *inputs, cotangent = arguments
    leaves = [inputs[at].requires_grad_() for at in wanted]
    out = function(*inputs)
    return out, *(each.contiguous() for each in torch.autograd.grad(out, leaves, cotangent))


def in_torch(function: Function, wanted: Sequence[int], *inputs: Any, device: str = "cpu") -> Any:
    """A function of torch's on NumPy's arrays, with its backward pass if any gradients are wanted."""
    passes = partial(torch_passes, function, wanted) if wanted else function
    return to_numpy(passes(*(to_torch(x, device) for x in inputs)))


def everywhere(formula: Function, **better: Any) -> dict[str, Any]:
    """The reference and the peers of a formula that takes an array namespace first, but for those that are better."""
    reference, in_tensors = partial(formula, np), lambda *inputs: formula(torch, *inputs).contiguous()
    peers = {"numpy": [lambda *inputs: np.ascontiguousarray(reference(*inputs))], "torch": [in_tensors]}
    return {"reference": reference, **peers, "jax": [partial(formula, jnp)], **better}


def with_backward(rows: Mapping[str, Row]) -> dict[str, Row]:
    """The rows, and then both passes of those that have gradients."""
    both = {name + BACKWARD: replace(row, backward=True, baseline=name) for name, row in rows.items() if row.wanted}
    return {**rows, **both}


def with_halide(rows: Mapping[str, Row]) -> dict[str, Row]:
    """Each with the pipeline of its name, under each of Halide's autoschedulers for CPUs."""
    autoschedulers = ("Adams2019", "Mullapudi2016", "Li2018")
    return {name: replace(row, halide=[(name, each) for each in autoschedulers]) for name, row in rows.items()}


def normal(rng: Generator, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def uniform(*shape: int, low: float = 0, high: float = 1) -> Callable[[Generator], np.ndarray]:
    return lambda rng: low + (high - low) * rng.random(shape, "float32")


def whole(dtype: str, low: int, high: int, *shape: int) -> Callable[[Generator], np.ndarray]:
    return lambda rng: rng.integers(low, high, shape).astype(dtype)
