"""TVM's expressions. A constructor makes the node that it names; `arithmetic` folds constants."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from hybrid.errors import CompileError, Span, user_span
from hybrid.frontends.tir.datatypes import HANDLE, PointerType, PrimType, element_of, lanes_of, spelled, with_lanes
from hybrid.frontends.tir.node import Array, Node
from hybrid.frontends.tir.overloads import ExprOp as ExprOp
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, Number

if TYPE_CHECKING:
    from hybrid.frontends.tir.buffer import Buffer


class DoesNotFit(CompileError, OverflowError):
    """A number is outside the range of the integer dtype that it is given."""


class PrimExpr(ExprOp, Node):
    dtype: str

    def asobject(self) -> PrimExpr:
        return self


class Var(PrimExpr):
    FIELDS = ("name", "dtype", "type_annotation")

    def __init__(self, name: str, dtype: object = "int32", span: Span | None = None) -> None:
        self.name, self.span = str(name), span
        self.type_annotation = dtype if isinstance(dtype, PointerType) else None
        self.dtype = HANDLE if self.type_annotation else dtype.dtype if isinstance(dtype, PrimType) else spelled(dtype)


class SizeVar(Var):
    """A variable that is never negative."""


class IntImm(PrimExpr):
    """An integer or a bool. It can be used wherever Python wants an int."""

    FIELDS = ("dtype", "value")

    def __init__(self, dtype: object, value: Any, span: Span | None = None) -> None:
        self.dtype, self.value, self.span = spelled(dtype), int(value), span
        if not element_of(self.dtype).holds(self.value):
            remedy = f'Use a wider dtype. To wrap it round, write `const({self.value}).astype("{self.dtype}")`.'
            raise DoesNotFit(f"{self.value} does not fit in {self.dtype}", user_span(), remedy)

    def __index__(self) -> int:
        return self.value

    def __bool__(self) -> bool:
        return self.value != 0

    def __hash__(self) -> int:
        return hash(self.value)


class FloatImm(PrimExpr):
    """Its value is as it was written, and is rounded to the precision that it is used in."""

    FIELDS = ("dtype", "value")

    def __init__(self, dtype: object, value: Any, span: Span | None = None) -> None:
        self.dtype, self.value, self.span = spelled(dtype), float(value), span

    def __float__(self) -> float:
        return self.value

    def __int__(self) -> int:
        return int(self.value)

    def __bool__(self) -> bool:
        return self.value != 0


class StringImm(PrimExpr):
    FIELDS = ("value",)
    dtype = HANDLE

    def __init__(self, value: str, span: Span | None = None) -> None:
        self.value, self.span = value, span

    def __eq__(self, other: object) -> bool:
        return self.value == (other.value if isinstance(other, StringImm) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.value)


class Cast(PrimExpr):
    FIELDS = ("dtype", "value")

    def __init__(self, dtype: object, value: object, span: Span | None = None) -> None:
        self.dtype, self.value, self.span = spelled(dtype), as_expr(value), span


class ImplicitCast(Cast):
    """A conversion to a 16-bit float that the user did not write. It does not round: the arithmetic is in float32."""


class BinaryOpExpr(PrimExpr):
    """Its operands are promoted to one dtype."""

    FIELDS = ("dtype", "a", "b")

    def __init__(self, a: object, b: object, span: Span | None = None) -> None:
        self.a, self.b = matched(a, b)
        self.dtype, self.span = self.a.dtype, span


class Add(BinaryOpExpr): ...


class Sub(BinaryOpExpr): ...


class Mul(BinaryOpExpr): ...


class Min(BinaryOpExpr): ...


class Max(BinaryOpExpr): ...


class Division(BinaryOpExpr):
    def __init__(self, a: object, b: object, span: Span | None = None) -> None:
        super().__init__(a, b, span or user_span())


class Div(Division):
    """On integers, it rounds toward zero."""


class Mod(Division):
    """The remainder that has the sign of `a`."""


class FloorDiv(Division): ...


class FloorMod(Division): ...


class CmpExpr(BinaryOpExpr):
    def __init__(self, a: object, b: object, span: Span | None = None) -> None:
        super().__init__(a, b, span)
        self.dtype = with_lanes(BOOL, lanes_of(self.dtype))


class EQ(CmpExpr):
    def __bool__(self) -> bool:
        return self.a is self.b


class NE(CmpExpr):
    def __bool__(self) -> bool:
        return self.a is not self.b


class LT(CmpExpr): ...


class LE(CmpExpr): ...


class GT(CmpExpr): ...


class GE(CmpExpr): ...


class And(CmpExpr):
    """Evaluates `b` only if `a` holds."""


class Or(CmpExpr):
    """Evaluates `b` only if `a` does not hold."""


class Not(PrimExpr):
    FIELDS = ("dtype", "a")

    def __init__(self, a: object, span: Span | None = None) -> None:
        self.a, self.span = as_expr(a), span
        self.dtype = with_lanes(BOOL, lanes_of(self.a.dtype))


class Select(PrimExpr):
    """Evaluates only the chosen value. TVM wants two of one dtype, so a literal takes the other's if it fits."""

    FIELDS = ("dtype", "condition", "true_value", "false_value")

    def __init__(self, condition: object, true_value: object, false_value: object, span: Span | None = None) -> None:
        from hybrid.frontends.tir.promotion import beside  # it makes nodes

        self.condition, self.span = as_expr(condition), span
        values = beside(true_value, false_value), beside(false_value, true_value)
        self.true_value, self.false_value = matched(*values, lanes_of(self.condition.dtype))
        self.dtype = self.true_value.dtype


class Let(PrimExpr):
    FIELDS = ("dtype", "var", "value", "body")

    def __init__(self, var: Var, value: object, body: object, span: Span | None = None) -> None:
        self.var, self.value, self.body, self.span = var, as_expr(value), as_expr(body), span
        self.dtype = self.body.dtype


class Op(Node):
    """What a Call calls, such as "tir.exp"."""

    FIELDS = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name if "." in name else f"tir.{name}"

    @classmethod
    def get(cls, op_name: str) -> Op:
        return cls(op_name)

    def same_as(self, other: object) -> bool:
        return self == other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)


class Call(PrimExpr):
    """Its arguments are expressions, and for an external call also Buffers."""

    FIELDS = ("dtype", "op", "args")

    def __init__(self, dtype: object, op: Op | str, args: Iterable[object], span: Span | None = None) -> None:
        self.dtype = HANDLE if dtype is None else spelled(dtype)
        self.op, self.span = op if isinstance(op, Op) else Op(op), span or user_span()
        self.args: Array[Any] = Array(as_expr(arg) if isinstance(arg, ExprOp) else convert(arg) for arg in args)

    @property
    def name(self) -> str:
        return self.op.name.partition(".")[2]


class Ramp(PrimExpr):
    FIELDS = ("dtype", "base", "stride", "lanes")

    def __init__(self, base: object, stride: object, lanes: int, span: Span | None = None) -> None:
        self.base, self.stride = matched(base, stride)
        self.lanes, self.span = int(lanes), span
        self.dtype = with_lanes(element_of(self.base.dtype), self.lanes)


class Broadcast(PrimExpr):
    FIELDS = ("dtype", "value", "lanes")

    def __init__(self, value: object, lanes: int, span: Span | None = None) -> None:
        self.value, self.lanes, self.span = as_expr(value), int(lanes), span
        self.dtype = with_lanes(element_of(self.value.dtype), self.lanes)


class Shuffle(PrimExpr):
    """Picks lanes from its vectors, laid end to end."""

    FIELDS = ("dtype", "vectors", "indices")

    def __init__(self, vectors: Iterable[object], indices: Iterable[object], span: Span | None = None) -> None:
        self.vectors, self.indices, self.span = as_exprs(vectors), as_exprs(indices), span
        self.dtype = with_lanes(element_of(self.vectors[0].dtype), len(self.indices))


class Producer(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> Sequence[PrimExpr]: ...
    @property
    def dtype(self) -> str: ...


class ProducerLoad(PrimExpr):
    FIELDS = ("dtype", "producer", "indices")

    def __init__(self, producer: Producer, indices: Iterable[object], span: Span | None = None) -> None:
        self.producer: Any = producer
        self.indices, self.span = as_indices(producer, indices), span or user_span()
        self.dtype = producer.dtype


class BufferLoad(PrimExpr):
    FIELDS = ("dtype", "buffer", "indices")

    def __init__(self, buffer: Buffer, indices: Iterable[object], span: Span | None = None) -> None:
        self.buffer, self.indices, self.span = buffer, as_indices(buffer, indices), span or user_span()
        lanes = max([lanes_of(buffer.dtype), *(lanes_of(index.dtype) for index in self.indices)])
        self.dtype = with_lanes(element_of(buffer.dtype), lanes)


class Load(PrimExpr):
    """Reads through a pointer. The index counts scalar elements."""

    FIELDS = ("dtype", "buffer_var", "index", "predicate")

    def __init__(
        self, dtype: object, buffer_var: Var, index: object, predicate: object = True, span: Span | None = None
    ) -> None:
        self.dtype, self.buffer_var, self.index = spelled(dtype), buffer_var, as_expr(index)
        self.predicate, self.span = as_expr(True if predicate is None else predicate), span or user_span()


class Range(Node):
    FIELDS = ("min", "extent")

    def __init__(self, begin: object, end: object = None, span: Span | None = None) -> None:
        self.min = as_expr(0 if end is None else begin)
        self.extent, self.span = as_expr(begin) if end is None else as_expr(end) - self.min, span

    @staticmethod
    def from_min_extent(min_value: object, extent: object, span: Span | None = None) -> Range:
        return Range(extent, span=span).replace(min=as_expr(min_value))

    make_by_min_extent = from_min_extent


class IterVar(ExprOp, Node):
    """An axis: a variable with its range. In an expression it stands for the variable."""

    FIELDS = ("dom", "var", "iter_type", "thread_tag")
    DataPar, ThreadIndex, CommReduce, Ordered, DimInfo, Unrolled, Vectorized, Parallelized, Tensorized = range(9)
    Opaque: ClassVar[int] = DimInfo

    def __init__(
        self, dom: Any, var: Var | str | None, iter_type: int, thread_tag: str = "", span: Span | None = None
    ) -> None:
        if isinstance(dom, list | tuple) and len(dom) == 2:
            dom = Range(*dom)
        if not (dom is None or isinstance(dom, Range)):
            raise CompileError(f"{dom!r} is not the range of an axis", user_span(), "Give it as `(begin, end)`.")
        self.dom: Any = dom  # a Range; None for a thread axis whose extent comes later
        is_wide = dom is not None and dom.extent.dtype == "int64"
        self.var = var if isinstance(var, Var) else Var(var or "iter", "int64" if is_wide else "int32")
        self.iter_type, self.thread_tag, self.span = iter_type, thread_tag, span

    @property
    def dtype(self) -> str:
        return self.var.dtype

    def asobject(self) -> PrimExpr:
        return self.var

    def __eq__(self, other: object) -> Any:
        # Two axes can share a variable, and are still two.
        is_twin = isinstance(other, IterVar) and other is not self and other.var is self.var
        return False if is_twin else super().__eq__(other)

    __hash__ = ExprOp.__hash__


class CommReducer(Node):
    FIELDS = ("lhs", "rhs", "result", "identity_element")

    def __init__(
        self,
        lhs: Iterable[Var],
        rhs: Iterable[Var],
        result: Iterable[object],
        identity_element: Iterable[object],
        span: Span | None = None,
    ) -> None:
        self.lhs, self.rhs, self.span = Array(lhs), Array(rhs), span
        self.result, self.identity_element = as_exprs(result), as_exprs(identity_element)


class Reduce(PrimExpr):
    """One of the values of a reduction. `init` is empty where it starts from the combiner's identity."""

    FIELDS = ("dtype", "combiner", "source", "axis", "condition", "value_index", "init")

    def __init__(
        self,
        combiner: CommReducer,
        source: Iterable[object],
        axis: Iterable[IterVar],
        condition: object,
        value_index: int,
        init: Iterable[object] | None = None,
        span: Span | None = None,
    ) -> None:
        self.combiner, self.source, self.axis = combiner, as_exprs(source), Array(axis)
        self.condition, self.init = as_expr(True if condition is None else condition), as_exprs(init or ())
        self.value_index, self.span = value_index, span or user_span()
        self.dtype = self.source[value_index].dtype


def const(value: Any, dtype: object = None, span: Span | None = None) -> PrimExpr:
    """A constant. Left to itself, a Python number is int32 or float32 if it fits, and a NumPy one keeps its dtype."""
    if isinstance(value, IntImm | FloatImm):
        value, dtype = value.value, dtype or value.dtype
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value, dtype = value.item(), dtype or value.dtype
    if not isinstance(value, int | float):
        raise CompileError(f"{value!r} is not a number", user_span(), "Convert an expression with `.astype(dtype)`.")
    name = spelled(dtype or _default_dtype(value))
    element, lanes = element_of(name), lanes_of(name)
    # An infinity stands for an integer dtype's extreme. IntImm refuses any other number that is out of range.
    if element.is_half or element is BOOL or (element.is_integer and not -math.inf < value < math.inf):
        value = element.convert(value).item()
    scalar = (FloatImm if element.is_float else IntImm)(str(element), value, span)
    return scalar if lanes == 1 else Broadcast(scalar, lanes)


def _default_dtype(value: Number) -> DType:
    if isinstance(value, bool):
        return BOOL
    for dtype in (FLOAT32, FLOAT64) if isinstance(value, float) else (DType.INT32, INT64, DType.UINT64):
        if dtype.holds(value):
            return dtype
    raise DoesNotFit(f"{value} does not fit in 64 bits", user_span(), "Write it as a float.")


def convert(value: Any, span: object = None) -> Any:
    """Numbers and strings become expressions, also inside sequences and dicts. Anything else is left as it is."""
    if isinstance(value, list | tuple | range):
        return Array(map(convert, value))
    if isinstance(value, Mapping):
        return {key: convert(item) for key, item in value.items()}
    if isinstance(value, ExprOp):
        # An axis or a tensor is worth having for itself.
        return value if isinstance(value, Node) else value.asobject()
    return as_expr(value) if isinstance(value, int | float | str | np.generic) else value


def as_expr(value: object) -> PrimExpr:
    if isinstance(value, ExprOp):
        return value.asobject()
    if isinstance(value, str):
        return StringImm(value)
    if isinstance(value, int | float | np.generic):
        return const(value)
    problem = f"a {type(value).__name__} is used where an expression is needed"
    raise CompileError(problem, user_span(), "Give a number, a variable, or an element of a tensor.")


def as_exprs(values: object) -> Array[PrimExpr]:
    """Several expressions, or one on its own. NumPy's integers count as Python's."""
    items: Any = values if isinstance(values, Iterable) and not isinstance(values, ExprOp | str) else (values,)
    return Array(as_expr(int(item) if isinstance(item, np.integer) else item) for item in items)


def as_indices(target: Producer, indices: object) -> Array[PrimExpr]:
    cell, rank = as_exprs(indices), len(target.shape)
    if len(cell) != rank:
        given = f"{len(cell)} {'index' if len(cell) == 1 else 'indices'}"
        problem = f"`{target.name}` has rank {rank}, but is given {given}"
        raise CompileError(problem, user_span(), "Use one index for each axis.")
    return cell


def matched(a: object, b: object, lanes: int = 1) -> tuple[PrimExpr, PrimExpr]:
    from hybrid.frontends.tir.promotion import promoted  # it makes nodes

    first, second = promoted(a, b, lanes=lanes)
    return first, second
