"""What a frontend is told about a call's arguments, what it gives back, and the values of its symbolic sizes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MethodType
from typing import Any, Literal, NamedTuple

import numpy as np

from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType, Number
from hybrid.ir.nodes import Program
from hybrid.ir.rebuilding import substitute, transform
from hybrid.ir.traversal import Access, variables, written
from hybrid.transforms.passes.simplify import simplify, simplify_expr


@dataclass(frozen=True)
class Size:
    """An extent that is only known at run time. It is `offset` more than the size that has its number."""

    number: int
    typical: int  # without the offset
    offset: int = 0
    negated: bool = False  # for a stride that runs backwards


@dataclass(frozen=True)
class TensorArgument:
    position: int  # among the call's arguments, flattened
    dtype: DType
    shape: tuple[int | Size, ...]
    strides: tuple[int | Size, ...] | None = None


@dataclass(frozen=True)
class ScalarArgument:
    """A number whose value is only known at run time."""

    position: int
    dtype: DType
    weak: bool


@dataclass(frozen=True)
class ConstantArgument:
    """Two are equal only if no kernel could tell them apart. An object's own `==` does not promise that."""

    value: object = field(compare=False)
    identity: object = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "identity", identity_of(self.value))


def identity_of(value: object) -> object:
    """Equal only for values that no kernel could tell apart."""
    if isinstance(value, np.number):
        return type(value), value.tobytes()  # NumPy's print options can shorten its `repr`
    if isinstance(value, Number | complex | str | np.generic | np.dtype):
        return type(value), repr(value)  # tells 0.0 from -0.0
    if isinstance(value, MethodType):
        return id(value.__func__), id(value.__self__)
    return id(value)


Leaf = TensorArgument | ScalarArgument | ConstantArgument


class ComplexArray(NamedTuple):
    """A program sees a complex array as a real one, whose last axis has each element's two parts."""

    pairs: Any


class ComplexNumber(NamedTuple):
    real: Any
    imag: Any


class RandomKey(NamedTuple):
    """What a call has drawn from a generator: two uint32, from which all of its random numbers follow."""

    words: Any


class PythonRandomKey(RandomKey):
    """One from a `random.Random`, whose methods are not NumPy's."""


Argument = Leaf | Size | tuple[Any, ...] | list[Any] | dict[Any, Any]  # the containers hold more of them


class NeedsValue(Exception):
    """These scalar arguments decide a shape or the structure of the program. Ask again with them as constants."""

    def __init__(self, positions: set[int]) -> None:
        self.positions = positions


class NeedsImplicit(Exception):
    """The function reads an array or a generator that it is not given. Ask again with it as an implicit argument."""

    def __init__(self, key: Hashable, value: object) -> None:
        self.key, self.value = key, value


@dataclass(frozen=True)
class Result:
    """One returned value: an argument by its position, or an output by its number, perhaps unwrapped to a scalar."""

    kind: Literal["argument", "output", "scalar", "list"]
    index: int
    is_complex: bool = False  # its last axis has the two parts
    extents: tuple[int | None, ...] = ()  # for an axis of which only the start is in use, the output that says how much
    is_column: bool = False  # a tuple of such lists stands for one list of tuples
    if_empty: str = ""  # for an array that was made of a list: with no rows, it is a vector of this dtype

    @property
    def is_trimmed(self) -> bool:
        return any(extent is not None for extent in self.extents)


Returns = Result | tuple["Returns", ...] | None


PADDED_FORM = (
    "Use the padded form: allocate the most that can be needed, as in `y = np.zeros(len(x))`, "
    "and `return y, count`. Take `y[:count]` afterwards."
)


def results_in(returns: Returns) -> Iterator[Result]:
    for each in returns if isinstance(returns, tuple) else (returns,):
        yield from results_in(each) if isinstance(each, tuple) else () if each is None else (each,)


@dataclass(frozen=True)
class Translation:
    program: Program
    input_positions: tuple[int, ...]  # of the arguments behind `program.inputs`
    scalar_positions: tuple[int, ...]  # and behind `program.scalars`
    returns: Returns
    is_current: Callable[[], bool]  # whether everything that the function captured still has the value it had
    constants: tuple[Number, ...] = ()  # the values of the rest of `program.scalars`
    capacities: int = 0  # the last of `program.sizes`, which a caller may choose. One that is too small is `OutOfRoom`

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The positions of the arguments that the program changes."""
        changed = written(self.program.body)
        return tuple(
            at for at, buffer in zip(self.input_positions, self.program.inputs, strict=True) if buffer in changed
        )

    @cached_property
    def results(self) -> tuple[Result, ...]:
        return tuple(results_in(self.returns))

    @property
    def function_results(self) -> tuple[Result, ...]:
        """What the user's function returns. A program that is derived from its own returns every output instead."""
        return self.results

    @property
    def capacity_vars(self) -> list[ir.Var]:
        return [var for var, _ in self.program.sizes[len(self.program.sizes) - self.capacities :]]

    def with_typical_capacities(self, sizes: Sequence[int] = ()) -> tuple[int, ...]:
        """A value for each of the program's sizes, given those of the ones that are no capacities."""
        return (*sizes, *(typical for _, typical in self.program.sizes[len(self.program.sizes) - self.capacities :]))


class SizeSource(NamedTuple):
    """An axis of a buffer whose extent is `slope * size + rest`, where those two are known by then."""

    size: ir.Var
    buffer: ir.Buffer
    axis: int
    slope: ir.Expr
    rest: ir.Expr


def size_sources(buffers: Sequence[ir.Buffer], known: set[ir.Var]) -> list[SizeSource]:
    """For the sizes that follow from the shapes, in an order in which they can be worked out."""
    options = []
    for buffer in buffers:
        for axis, extent in enumerate(buffer.shape):
            match list(variables(extent) - known):
                case [size] if (slope := linear.slope(extent, size)) and slope != build.ZERO:
                    options.append(SizeSource(size, buffer, axis, slope, substitute(extent, {size: build.ZERO})))
    best = min(options, key=lambda option: not isinstance(option.slope, ir.Const), default=None)
    return [best, *size_sources(buffers, known | {best.size})] if best else []


def agrees(general: Translation, sizes: Sequence[int], exact: Translation) -> bool:
    """Whether the general program, given these sizes, is the exact one. Python can branch on a size."""
    same_call = (general.input_positions, general.returns) == (exact.input_positions, exact.returns)
    return same_call and specialised(general.program, sizes) == specialised(exact.program, ())


def specialised(program: ir.Program, sizes: Sequence[int]) -> ir.Program:
    """Simplified, with these values for its sizes."""
    values: dict[ir.Var, ir.Expr] = {var: ir.Const(n) for (var, _), n in zip(program.sizes, sizes, strict=True)}

    def extents(items: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(simplify_expr(substitute(item, values), Ranges({}, {})) for item in items)

    def resized(buffer: ir.Buffer) -> ir.Buffer:
        return replace(buffer, shape=extents(buffer.shape), strides=buffer.strides and extents(buffer.strides))

    return simplify(map_buffers(replace(program, body=substitute(program.body, values), sizes=()), resized))


def map_buffers(program: ir.Program, change: Callable[[ir.Buffer], ir.Buffer]) -> ir.Program:
    def repointed(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        return replace(node, buffer=change(node.buffer)) if isinstance(node, Access | ir.Allocate) else node

    inputs, outputs = (tuple(map(change, buffers)) for buffers in (program.inputs, program.outputs))
    return replace(program, inputs=inputs, outputs=outputs, body=transform(program.body, repointed))
