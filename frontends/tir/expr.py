"""TVM's expressions, and their arithmetic. Operators make nodes that have operators, so the two share a module.

A constructor makes the node that it names. The functions fold constants, so that shapes and ranges stay plain. Both
bring operands to one dtype by TVM's rules: a literal is int32 or float32, whatever it meets.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from hybrid.errors import CompileError, Span, user_span
from hybrid.frontends.tir.datatypes import HANDLE, common_element, element_of, lanes_of, spelled, with_lanes
from hybrid.frontends.tir.node import Array, Node, PointerType, PrimType
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, Number
from hybrid.ir.operators import OPERATORS

__all__ = ["EQ", "GE", "GT", "LE", "LT", "NE", "And", "Not", "Or"]
__all__ += ["Add", "Div", "FloorDiv", "FloorMod", "Max", "Min", "Mod", "Mul", "Sub"]
__all__ += ["FloatImm", "IntImm", "IterVar", "PrimExpr", "Range", "SizeVar", "StringImm", "Var"]
__all__ += ["Broadcast", "Call", "Cast", "Let", "Op", "Ramp", "Select", "Shuffle", "cast", "const", "convert"]
__all__ += ["add", "ceildiv", "floordiv", "floormod", "multiply", "power", "subtract", "truncdiv", "truncmod"]
__all__ += ["bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "shift_left", "shift_right"]

_Binary = Callable[..., "PrimExpr"]


class DoesNotFit(CompileError, OverflowError):
    """A number is outside the range of the integer dtype that it is given."""


def _binary(function: _Binary, reflected: bool = False) -> Callable[[Any, Any], PrimExpr]:
    def method(self: ExprOp, other: object) -> Any:
        # A whole tensor has operators of its own.
        shape = getattr(other, "shape", ())
        if shape or not isinstance(other, ExprOp | int | float | np.number | np.bool_):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _both(function: _Binary) -> tuple[Callable[[Any, Any], PrimExpr], Callable[[Any, Any], PrimExpr]]:
    return _binary(function), _binary(function, reflected=True)


class ExprOp:
    __array_ufunc__ = None  # so that NumPy's scalars leave `scalar * expression` to us

    def asobject(self) -> PrimExpr:
        """The expression that this stands for."""
        raise NotImplementedError

    # The functions are defined after the nodes that they make.
    __add__, __radd__ = _both(lambda a, b: add(a, b))
    __sub__, __rsub__ = _both(lambda a, b: subtract(a, b))
    __mul__, __rmul__ = _both(lambda a, b: multiply(a, b))
    __truediv__, __rtruediv__ = _both(lambda a, b: _folded(Div, "div", *as_floats(a, b)))
    __floordiv__, __rfloordiv__ = _both(lambda a, b: floordiv(a, b))
    __mod__, __rmod__ = _both(lambda a, b: floormod(a, b))
    __pow__, __rpow__ = _both(lambda a, b: power(a, b))
    __lshift__, __rlshift__ = _both(lambda a, b: shift_left(a, b))
    __rshift__, __rrshift__ = _both(lambda a, b: shift_right(a, b))
    __and__, __rand__ = _both(lambda a, b: bitwise_and(a, b))
    __or__, __ror__ = _both(lambda a, b: bitwise_or(a, b))
    __xor__, __rxor__ = _both(lambda a, b: bitwise_xor(a, b))
    __lt__, __gt__ = _binary(lambda a, b: less(a, b)), _binary(lambda a, b: greater(a, b))
    __le__, __ge__ = _binary(lambda a, b: less_equal(a, b)), _binary(lambda a, b: greater_equal(a, b))

    def __eq__(self, other: object) -> Any:
        return _binary(equal)(self, other)

    def __ne__(self, other: object) -> Any:
        return _binary(not_equal)(self, other)

    def __hash__(self) -> int:
        return object.__hash__(self)

    def __neg__(self) -> PrimExpr:
        if isinstance(a := self.asobject(), FloatImm):
            return FloatImm(a.dtype, -a.value)
        return multiply(a, cast(const(-1), "int32" if a.dtype == "bool" else a.dtype))

    def __pos__(self) -> PrimExpr:
        return self.asobject()

    def __abs__(self) -> PrimExpr:
        return absolute(self)

    def __invert__(self) -> PrimExpr:
        return bitwise_not(self)

    def __bool__(self) -> bool:
        raise CompileError(
            f"`{self!r}` has no value until the program runs, so Python's `if`, `and`, `or` and `not` cannot test it",
            user_span(),
            "Use `if_then_else`, `all` and `any`, or a builder's `if_scope`.",
        )

    def equal(self, other: object, span: object = None) -> PrimExpr:
        return equal(self, other)

    def astype(self, dtype: object, span: object = None) -> PrimExpr:
        return cast(self, dtype)


class PrimExpr(ExprOp, Node):
    dtype: str

    def asobject(self) -> PrimExpr:
        return self


class Var(PrimExpr):
    def __init__(self, name: str, dtype: object = "int32", span: Span | None = None) -> None:
        self.name, self.span = str(name), span
        self.type_annotation = dtype if isinstance(dtype, PointerType) else None
        self.dtype = HANDLE if self.type_annotation else dtype.dtype if isinstance(dtype, PrimType) else spelled(dtype)


class SizeVar(Var):
    """A variable that is never negative."""


class IntImm(PrimExpr):
    """An integer or a bool. It can be used wherever Python wants an int."""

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

    def __init__(self, dtype: object, value: Any, span: Span | None = None) -> None:
        self.dtype, self.value, self.span = spelled(dtype), float(value), span

    def __float__(self) -> float:
        return self.value

    def __int__(self) -> int:
        return int(self.value)

    def __bool__(self) -> bool:
        return self.value != 0


Constant = IntImm | FloatImm


class StringImm(PrimExpr):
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
    def __init__(self, dtype: object, value: object, span: Span | None = None) -> None:
        self.dtype, self.value, self.span = spelled(dtype), as_expr(value), span


class ImplicitCast(Cast):
    """A conversion to a 16-bit float that the user did not write. It does not round: the arithmetic is in float32."""


class BinaryOpExpr(PrimExpr):
    """Its operands are promoted to one dtype."""

    def __init__(self, a: object, b: object, span: Span | None = None) -> None:
        self.a, self.b = promoted(a, b)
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
    def __init__(self, a: object, span: Span | None = None) -> None:
        self.a, self.span = as_expr(a), span
        self.dtype = with_lanes(BOOL, lanes_of(self.a.dtype))


class Select(PrimExpr):
    """Evaluates only the chosen value. TVM wants two of one dtype, so a literal takes the other's if it fits."""

    def __init__(self, condition: object, true_value: object, false_value: object, span: Span | None = None) -> None:
        self.condition, self.span = as_expr(condition), span
        values = beside(true_value, false_value), beside(false_value, true_value)
        self.true_value, self.false_value = promoted(*values, lanes=lanes_of(self.condition.dtype))
        self.dtype = self.true_value.dtype


class Let(PrimExpr):
    def __init__(self, var: Var, value: object, body: object, span: Span | None = None) -> None:
        self.var, self.value, self.body, self.span = var, as_expr(value), as_expr(body), span
        self.dtype = self.body.dtype


class Op(Node):
    """What a Call calls, such as "tir.exp"."""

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

    def __init__(self, dtype: object, op: Op | str, args: Iterable[object], span: Span | None = None) -> None:
        self.dtype = HANDLE if dtype is None else spelled(dtype)
        self.op, self.span = op if isinstance(op, Op) else Op(op), span or user_span()
        self.args: Array[Any] = Array(as_expr(arg) if isinstance(arg, ExprOp) else convert(arg) for arg in args)

    @property
    def name(self) -> str:
        return self.op.name.partition(".")[2]


class Ramp(PrimExpr):
    def __init__(self, base: object, stride: object, lanes: int, span: Span | None = None) -> None:
        self.base, self.stride = promoted(base, stride)
        self.lanes, self.span = int(lanes), span
        self.dtype = with_lanes(element_of(self.base.dtype), self.lanes)


class Broadcast(PrimExpr):
    def __init__(self, value: object, lanes: int, span: Span | None = None) -> None:
        self.value, self.lanes, self.span = as_expr(value), int(lanes), span
        self.dtype = with_lanes(element_of(self.value.dtype), self.lanes)


class Shuffle(PrimExpr):
    """Picks lanes from its vectors, laid end to end."""

    def __init__(self, vectors: Iterable[object], indices: Iterable[object], span: Span | None = None) -> None:
        self.vectors, self.indices, self.span = as_exprs(vectors), as_exprs(indices), span
        self.dtype = with_lanes(element_of(self.vectors[0].dtype), len(self.indices))


class Range(Node):
    def __init__(self, begin: object, end: object = None, span: Span | None = None) -> None:
        self.min = as_expr(0 if end is None else begin)
        self.extent, self.span = as_expr(begin) if end is None else as_expr(end) - self.min, span

    @staticmethod
    def from_min_extent(min_value: object, extent: object, span: Span | None = None) -> Range:
        return Range(extent, span=span).replace(min=as_expr(min_value))

    make_by_min_extent = from_min_extent


class IterVar(ExprOp, Node):
    """An axis: a variable with its range. In an expression it stands for the variable."""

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


def const(value: Any, dtype: object = None, span: Span | None = None) -> PrimExpr:
    """A constant. Left to itself, a Python number is int32 or float32 if it fits, and a NumPy one keeps its dtype."""
    if isinstance(value, Constant):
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


def literal(value: object) -> Number | None:
    """The value of a Python or NumPy number; None for anything else."""
    number = value.item() if isinstance(value, np.generic) else value
    return number if isinstance(number, int | float) else None


def cast(value: object, dtype: object, span: object = None) -> PrimExpr:
    name, number = spelled(dtype), literal(value)
    if number is not None:
        return const(number, name)
    expr = as_expr(value)
    if expr.dtype == name:
        return expr
    element, lanes = element_of(name), lanes_of(name)
    source, own_lanes = element_of(expr.dtype), lanes_of(expr.dtype)
    if isinstance(expr, Constant):
        return const(expr.value if element.is_float else element.convert(source.convert(expr.value)), name)
    if own_lanes == lanes:
        return Cast(name, expr)
    if own_lanes != 1:
        raise CompileError(f"{expr.dtype} and {name} differ in their lanes", user_span(), "Use vectors of one length.")
    return Broadcast(cast(expr, element), lanes)


def promoted(*operands: object, lanes: int = 1, modular: bool = False) -> list[PrimExpr]:
    """A literal that the common dtype cannot hold is refused, unless the operator is `modular`, as in `x & ~3`."""
    numbers = [number for number in map(literal, operands) if number is not None]
    exprs = [as_expr(operand) for operand in operands if literal(operand) is None]
    elements = [element_of(expr.dtype) for expr in exprs]
    met = reduce(common_element, elements) if elements else BOOL
    element = reduce(common_element, (_literal_dtype(number, met) for number in numbers), met)
    dtype = with_lanes(element, max([lanes, *(lanes_of(expr.dtype) for expr in exprs)]))
    if modular and element.is_integer:
        return [_adopted(each if literal(each) is None else wrapped(each, element), dtype) for each in operands]
    if met.is_signed and element is DType.UINT64:
        raise DoesNotFit(f"{max(numbers)} does not fit in {met}", user_span(), "Cast the other operand to uint64.")
    return [_adopted(operand, dtype) for operand in operands]


def wrapped(number: Any, dtype: DType) -> PrimExpr:
    return const(dtype.convert(number))


def _literal_dtype(number: Number, met: DType) -> DType:
    """TVM has no literal beyond int32, so such a one takes the dtype that it meets, if that holds it."""
    if isinstance(number, bool):
        return BOOL if met is BOOL else INT32
    is_large = isinstance(number, int) and not INT32.holds(number)
    return met if is_large and literal_fits(number, met) else element_of(const(number).dtype)


def literal_fits(number: Number, dtype: DType) -> bool:
    if isinstance(number, bool):
        return True
    return dtype is not BOOL and (dtype.is_float or isinstance(number, int)) and dtype.holds(number)


def beside(value: object, other: object) -> object:
    """A literal as a constant of the other operand's dtype, if it fits. Anything else is left as it is."""
    number = literal(value)
    if number is None or literal(other) is not None:
        return value
    element = element_of(as_expr(other).dtype)
    return _adopted(number, str(element)) if literal_fits(number, element) else value


def _adopted(operand: object, dtype: str) -> PrimExpr:
    number = operand.value if isinstance(operand, IntImm) else literal(operand)
    if number is not None and lanes_of(dtype) == 1 and element_of(dtype).is_float:
        return FloatImm(dtype, number)  # not rounded: 16-bit arithmetic is done in float32
    expr = cast(operand, dtype)
    is_new_half = isinstance(expr, Cast) and element_of(dtype).is_half
    return ImplicitCast(dtype, operand) if is_new_half and as_expr(operand).dtype != dtype else expr


def equals(expr: PrimExpr, value: int) -> bool:
    return isinstance(expr, IntImm) and expr.value == value


def is_true(condition: PrimExpr) -> bool:
    return isinstance(condition, IntImm) and condition.value != 0


def differ(a: PrimExpr, b: PrimExpr) -> bool:
    """Whether two extents are known not to be equal."""
    return isinstance(a, IntImm) and isinstance(b, IntImm) and a.value != b.value


def _integer(value: int, dtype: str) -> PrimExpr:
    """Arithmetic on int32 constants is exact, as it is on sizes."""
    return wrapped(value, INT64 if dtype == "int32" and not DType.INT32.holds(value) else element_of(dtype))


def _folded(node: _Binary, name: str, a: PrimExpr, b: PrimExpr) -> PrimExpr:
    """The value of a row of the operator table if that is a constant, and otherwise the node."""
    element, row = element_of(a.dtype), OPERATORS[name]
    if not (isinstance(a, Constant) and isinstance(b, Constant)) or element.is_half or not row.takes(element):
        return node(a, b)
    working = FLOAT64 if element.is_float else INT64 if element is DType.INT32 else element  # as in TVM
    value = row.evaluate(working.convert(a.value), working.convert(b.value)).item()
    return const(value, element) if element.is_float or element is BOOL else _integer(value, a.dtype)


def add(a: object, b: object, span: object = None) -> PrimExpr:
    a, b = promoted(a, b, modular=True)
    return b if equals(a, 0) else a if equals(b, 0) else _folded(Add, "add", a, b)


def subtract(a: object, b: object, span: object = None) -> PrimExpr:
    a, b = promoted(a, b, modular=True)
    return a if equals(b, 0) else _folded(Sub, "sub", a, b)


def multiply(a: object, b: object, span: object = None) -> PrimExpr:
    a, b = promoted(a, b, modular=True)
    return b if equals(a, 1) or equals(b, 0) else a if equals(b, 1) or equals(a, 0) else _folded(Mul, "mul", a, b)


def as_float(value: object) -> PrimExpr:
    expr = as_expr(value)
    return expr if element_of(expr.dtype).is_float else cast(expr, with_lanes(FLOAT32, lanes_of(expr.dtype)))


def as_floats(a: object, b: object) -> list[PrimExpr]:
    """Two integers do not meet in an integer dtype first, where a negative one might wrap round."""
    has_float = any(
        isinstance(number, float) if (number := literal(each)) is not None else "float" in as_expr(each).dtype
        for each in (a, b)
    )
    return promoted(a, b) if has_float else promoted(as_float(a), as_float(b))


def _division(node: _Binary, name: str, truncates: bool = False) -> _Binary:
    def divide(a: object, b: object, span: object = None) -> PrimExpr:
        a, b = promoted(a, b)
        if equals(b, 0):
            raise CompileError("integer division or modulo by zero", user_span(), "Use another divisor.")
        if equals(b, 1):
            return a if name == "floordiv" else const(0, a.dtype)
        if not truncates:
            return _folded(node, name, a, b)
        if isinstance(a, IntImm) and isinstance(b, IntImm):
            quotient = abs(a.value) // abs(b.value) * (1 if (a.value < 0) == (b.value < 0) else -1)
            return _integer(quotient if name == "floordiv" else a.value - quotient * b.value, a.dtype)
        return _folded(node, "div", a, b) if node is Div and isinstance(a, FloatImm) else node(a, b)

    return divide


floordiv: _Binary = _division(FloorDiv, "floordiv")
floormod: _Binary = _division(FloorMod, "mod")
truncdiv: _Binary = _division(Div, "floordiv", truncates=True)
truncmod: _Binary = _division(Mod, "mod", truncates=True)


def ceildiv(a: object, b: object, span: object = None) -> PrimExpr:
    return floordiv(add(a, subtract(b, 1)), b)


def minimum(a: object, b: object, span: object = None) -> PrimExpr:
    return _folded(Min, "min", *promoted(a, b))


def maximum(a: object, b: object, span: object = None) -> PrimExpr:
    return _folded(Max, "max", *promoted(a, b))


def absolute(x: object, span: object = None) -> PrimExpr:
    x = as_expr(x)
    if isinstance(x, IntImm):
        return _integer(abs(x.value), x.dtype)
    return FloatImm(x.dtype, abs(x.value)) if isinstance(x, FloatImm) else Call(x.dtype, "tir.fabs", [x])


def power(x: object, y: object, span: object = None) -> PrimExpr:
    x, y = promoted(x, y)
    if isinstance(x, IntImm) and isinstance(y, IntImm) and y.value >= 0:
        return _integer(pow(x.value, y.value, 2**64) if y.value > 64 else x.value**y.value, x.dtype)
    return Call(x.dtype, "tir.pow", [x, y])


def _comparison(node: _Binary, name: str) -> _Binary:
    def compare(a: object, b: object, span: object = None) -> PrimExpr:
        values = [each.value if isinstance(each, Constant) else literal(each) for each in (a, b)]
        if None not in values:
            return const(getattr(operator, name)(*values))
        if HANDLE in (as_expr(a).dtype, as_expr(b).dtype) and name in ("eq", "ne"):
            return const((a is b) == (name == "eq"))
        left, right = promoted(a, b, modular=True)
        element = element_of(left.dtype)
        if element is DType.INT32:  # small integers compare the same without being widened
            return node(beside(a, b), beside(b, a))
        signed = [each for each in (a, b) if _may_be_negative(each)]
        if element.is_float or element.is_signed or not signed:
            return node(left, right)
        # A negative operand must not wrap round to a large one.
        if element is not DType.UINT64:
            return node(*(cast(each, with_lanes(INT64, lanes_of(left.dtype))) for each in (a, b)))
        outcome = getattr(operator, name)(*((-1, 0) if signed[0] is a else (0, -1)))
        return Select(less(signed[0], 0), outcome, node(left, right))

    return compare


def _may_be_negative(operand: object) -> bool:
    number = operand.value if isinstance(operand, IntImm) else literal(operand)
    return element_of(as_expr(operand).dtype).is_signed if number is None else number < 0


equal: _Binary = _comparison(EQ, "eq")
not_equal: _Binary = _comparison(NE, "ne")
less: _Binary = _comparison(LT, "lt")
less_equal: _Binary = _comparison(LE, "le")
greater: _Binary = _comparison(GT, "gt")
greater_equal: _Binary = _comparison(GE, "ge")


def truth(value: object) -> PrimExpr:
    expr = as_expr(value)
    return expr if element_of(expr.dtype) is BOOL else not_equal(expr, 0)


def logical_and(a: object, b: object) -> PrimExpr:
    a, b = truth(a), truth(b)
    return b if equals(a, 1) or equals(b, 0) else a if equals(b, 1) or equals(a, 0) else And(a, b)


def logical_or(a: object, b: object) -> PrimExpr:
    a, b = truth(a), truth(b)
    return b if equals(a, 0) or equals(b, 1) else a if equals(b, 0) or equals(a, 1) else Or(a, b)


def logical_not(a: object) -> PrimExpr:
    a = truth(a)
    return const(not a.value) if isinstance(a, IntImm) else Not(a)


def require_bits(expr: PrimExpr, function: str) -> DType:
    element = element_of(expr.dtype)
    if element.is_float:
        raise CompileError(f"`{function}` needs integers, not {element}", user_span(), "Cast the operands first.")
    return element


def _bitwise(function: str, name: str) -> _Binary:
    def apply(a: object, b: object, span: object = None) -> PrimExpr:
        a, b = promoted(a, b, modular=name != "rshift")
        bits = 8 * require_bits(a, OPERATORS[name].symbol).size
        if name.endswith("shift") and isinstance(b, IntImm) and not 0 <= b.value < bits:
            problem = f"a shift of {a.dtype} by {b.value} bits"
            raise CompileError(problem, user_span(), f"Shift by 0 to {bits - 1}, or cast to a wider dtype first.")
        return cast(_folded(lambda *args: Call(args[0].dtype, function, args), name, a, b), a.dtype)

    return apply


shift_left: _Binary = _bitwise("tir.shift_left", "lshift")
shift_right: _Binary = _bitwise("tir.shift_right", "rshift")
bitwise_and: _Binary = _bitwise("tir.bitwise_and", "and")
bitwise_or: _Binary = _bitwise("tir.bitwise_or", "or")
bitwise_xor: _Binary = _bitwise("tir.bitwise_xor", "xor")


def bitwise_not(a: object, span: object = None) -> PrimExpr:
    a = as_expr(a)
    if require_bits(a, "~") is BOOL:
        return logical_not(a)
    return wrapped(~a.value, element_of(a.dtype)) if isinstance(a, IntImm) else Call(a.dtype, "tir.bitwise_not", [a])


# For each node: its row of the IR's operator table, where there is one, and the function that folds it.
BINARY: dict[type[BinaryOpExpr], tuple[str, _Binary]] = {
    Add: ("add", add),
    Sub: ("sub", subtract),
    Mul: ("mul", multiply),
    Min: ("min", minimum),
    Max: ("max", maximum),
    Div: ("truncdiv", truncdiv),
    Mod: ("truncmod", truncmod),
    FloorDiv: ("floordiv", floordiv),
    FloorMod: ("mod", floormod),
    EQ: ("eq", equal),
    NE: ("ne", not_equal),
    LT: ("lt", less),
    LE: ("le", less_equal),
    GT: ("gt", greater),
    GE: ("ge", greater_equal),
    And: ("and", logical_and),
    Or: ("or", logical_or),
}
