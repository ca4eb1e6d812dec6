"""What a Python expression can stand for while a function is translated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice
from operator import is_

from hybrid.errors import Span
from hybrid.frontends.element_types import ComplexType, ElementType, complex_of
from hybrid.frontends.limits import LONGEST_TUPLE
from hybrid.frontends.script.promotion import Scalar
from hybrid.ir import build, linear
from hybrid.ir.dtypes import FLOAT64
from hybrid.ir.nodes import Buffer, Const, Expr

Indices = tuple[Expr, ...]


class Refusal(Exception):
    """A CompileError without its span: the translator adds the place that it was working on."""

    def __init__(self, problem: str, remedy: str) -> None:
        self.problem, self.remedy = problem, remedy


@dataclass(frozen=True)
class Complex:
    """A complex number. The parts of Python's are weak."""

    real: Scalar
    imag: Scalar
    constant = None

    @property
    def parts(self) -> tuple[Scalar, Scalar]:
        return self.real, self.imag

    @property
    def weak(self) -> bool:
        return self.real.weak

    @property
    def dtype(self) -> ComplexType:
        return complex_of(FLOAT64 if self.weak else self.real.dtype)

    def map(self, change: Callable[[Scalar], Scalar]) -> Complex:
        return Complex(change(self.real), change(self.imag))


Numeric = Scalar | Complex
PAIR = (Const(2),)  # the last axis of a complex tensor's buffer


def places(indices: Indices, is_complex: bool) -> list[Indices]:
    """Where a buffer holds each part of an element."""
    return [(*indices, Const(part)) for part in (0, 1)] if is_complex else [indices]


def parts_of(number: Numeric) -> tuple[Scalar, ...]:
    return number.parts if isinstance(number, Complex) else (number,)


def real_part(number: Numeric) -> Scalar:
    return parts_of(number)[0]


def as_element(number: Numeric) -> Numeric:
    """As an array would hold it: of one dtype, and not weak."""
    return number.map(lambda part: Scalar(part.expr)) if isinstance(number, Complex) else Scalar(number.expr)


@dataclass(frozen=True)
class Stretch:
    """`extent` positions along an axis, `step` apart."""

    start: Expr
    step: int
    extent: Expr

    def at(self, position: Expr) -> Expr:
        is_whole = self.start == build.ZERO and self.step == 1
        return position if is_whole else linear.add(self.start, linear.mul(position, self.step))


@dataclass(frozen=True, eq=False)
class Remap:
    """The axes of a reshaped or broadcast tensor, which stand between its views and its buffer."""

    room: Indices  # bounds on their extents
    locate: Callable[[Indices], Indices]  # gives the buffer's indices
    read_only: Refusal | None  # why it cannot be written
    reshapes: tuple[View, Indices] | None = None  # the view whose elements it has in order, and its own shape


@dataclass(frozen=True)
class View:
    """Elements of a tensor. Each of the buffer's axes is either fixed at an index or free along a stretch."""

    buffer: Buffer
    axes: tuple[Expr | Stretch, ...]
    order: tuple[int | None, ...]  # for each axis of the view, a free one of the buffer; None for one that `None` added
    remap: Remap | None = None  # if there is one, `axes` are its axes
    is_complex: bool = False  # the buffer has one more axis than `axes`, for the two parts

    @staticmethod
    def whole(buffer: Buffer, is_complex: bool = False) -> View:
        return View.corner(buffer, buffer.shape[: len(buffer.shape) - is_complex], is_complex)

    @staticmethod
    def corner(buffer: Buffer, shape: tuple[Expr, ...], is_complex: bool = False) -> View:
        axes = tuple(Stretch(build.ZERO, 1, extent) for extent in shape)
        return View(buffer, axes, tuple(range(len(shape))), is_complex=is_complex)

    @staticmethod
    def packed(buffer: Buffer, shape: Indices, room: Indices, is_complex: bool) -> View:
        """The start of a vector, in rows with no gaps between them."""

        def locate(at: Indices) -> Indices:
            return (linear.add(*(linear.mul(p, linear.product(shape[axis + 1 :])) for axis, p in enumerate(at))),)

        vector = View.corner(buffer, (linear.product(shape),), is_complex)
        return replace(View.corner(buffer, shape, is_complex), remap=Remap(room, locate, None, (vector, shape)))

    @property
    def dtype(self) -> ElementType:
        return complex_of(self.buffer.dtype) if self.is_complex else self.buffer.dtype

    @property
    def is_corner(self) -> bool:
        is_inside = len(self.shape) + self.is_complex == len(self.buffer.shape)
        return is_inside and self == View.corner(self.buffer, self.shape, self.is_complex)

    @property
    def is_whole(self) -> bool:
        return self == View.whole(self.buffer, self.is_complex)

    def element(self, positions: Indices) -> View:
        return View(self.buffer, self.indices(positions), (), is_complex=self.is_complex)

    def part(self, number: int) -> View:
        """Of a complex one: the real parts for 0, and the imaginary for 1."""
        if (remap := self.remap) is None:
            return replace(self, axes=(*self.axes, Const(int(number))), is_complex=False)
        locate = remap.locate
        remap = replace(remap, locate=lambda at: (*locate(at), Const(int(number))), reshapes=None)
        return replace(self, remap=remap, is_complex=False)

    @property
    def stretches(self) -> list[Stretch]:
        axes = (None if number is None else self.axes[number] for number in self.order)
        return [axis if isinstance(axis, Stretch) else Stretch(build.ZERO, 1, build.ONE) for axis in axes]

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(stretch.extent for stretch in self.stretches)

    def indices(self, positions: Indices) -> Indices:
        """Where the buffer holds an element."""
        along = dict(zip(self.order, positions, strict=True))
        own = tuple(axis.at(along[at]) if isinstance(axis, Stretch) else axis for at, axis in enumerate(self.axes))
        return self.remap.locate(own) if self.remap else own


@dataclass(frozen=True)
class Elementwise:
    """Arithmetic on views, which is not evaluated until something asks for each element."""

    shape: tuple[Expr, ...]
    at: Callable[[tuple[Expr, ...]], Numeric]
    room: tuple[Expr, ...]  # a shape that is at least as large, and can be allocated
    reads: frozenset[Buffer]
    span: Span | None
    layout: tuple[int, ...] = ()  # its axes from the outermost in NumPy's memory, unless they are in order


@dataclass(frozen=True)
class Counted:
    """Something to loop over: an induction variable's bounds, and the item for each of its values."""

    start: Expr
    stop: Expr
    item: Callable[[Expr], Value]
    hint: str = ""
    once: bool = False  # whether one loop uses it up
    lengths: frozenset[Buffer] = frozenset()  # of the lists that it goes through, which the loop may not change


@dataclass(frozen=True, eq=False)
class Growing:
    """A list that changes as the kernel runs: see `lists`."""

    number: int  # of the place that makes it
    columns: tuple[View, ...]
    length: Buffer
    room: Expr
    depth: int  # of the loops around that place
    dtype: ElementType | None  # that its items are cast to


@dataclass(frozen=True)
class Grid:
    shape: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Static:
    """A Python object that exists only while compiling: a string, dtype, module, function or None."""

    value: object

    # Not the object's own equality, by which the dtype float64 equals None.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static):
            return False
        return self.value is other.value or (type(self.value) is type(other.value) is str and self.value == other.value)


class Unknown(Enum):
    """What can be said of a variable whose value is not known while compiling."""

    STORED = auto()
    PERHAPS_STORED = auto()
    AMBIGUOUS = auto()  # it is not a scalar, and depends on the path taken


@dataclass(frozen=True)
class Choice:
    """The option that the tag numbers: see `references`. An expression can give one only to an assignment."""

    tag: Buffer
    options: tuple[Value | Unknown, ...]


Value = Scalar | Complex | View | Elementwise | Counted | Grid | Growing | Choice | Static | tuple["Value", ...]


@dataclass(eq=False)
class Identity:
    """What the names of one list share. Once it has a name, it knows the assignment and the region that gave it one."""

    site: int | None = None
    region: object = None
    latest: Items | None = None  # its items, once it has been changed while compiling
    dtype: ElementType | None = None  # of the items of one of Numba's typed lists


class Items(tuple[Value, ...]):
    """A list, named tuple or iterator. Each is held as a tuple, but differs from one in a few uses."""

    kind: type
    identity: Identity | None  # None for one from outside the kernel
    sources: tuple[Items, ...] = ()  # the lists that an iterator goes through

    @staticmethod
    def of(kind: type, items: Iterable[Value], is_captured: bool = False) -> tuple[Value, ...]:
        if kind is tuple:
            return tuple(items)
        result = Items(items)
        result.kind, result.identity = kind, None if is_captured else Identity()
        return result


def kind_of(items: tuple[Value, ...]) -> type:
    return items.kind if isinstance(items, Items) else tuple


def like(original: tuple[Value, ...], items: Iterable[Value]) -> tuple[Value, ...]:
    return Items.of(kind_of(original), items)


def same(original: tuple[Value, ...], items: Iterable[Value]) -> tuple[Value, ...]:
    """`like`, for what Python takes to be the same object."""
    result = like(original, items)
    if isinstance(original, Items) and isinstance(result, Items):
        result.identity = original.identity
    return result


def current(value: Value) -> Value:
    """With each list in it as it is now."""
    if not isinstance(value, tuple):
        return value
    identity = value.identity if isinstance(value, Items) else None
    items = value if identity is None or identity.latest is None else identity.latest
    now = tuple(map(current, items))
    return items if all(map(is_, now, items)) else same(items, now)


def is_iterator(value: Value) -> bool:
    return kind_of(value) is Iterator if isinstance(value, tuple) else isinstance(value, Counted) and value.once


def nested(values: Iterable[object]) -> Iterator[object]:
    """The values, and the items of the tuples among them at any depth."""
    pending = [values]
    while pending:
        for value in pending.pop():
            yield value
            pending += [value] if isinstance(value, tuple) else []


def within_limit(items: tuple[Value, ...]) -> tuple[Value, ...]:
    for _ in islice(nested(items), LONGEST_TUPLE, None):
        raise Refusal(f"a tuple or list has over {LONGEST_TUPLE} items", "Pass the values as a tensor.")
    return items


def is_list(value: object) -> bool:
    return isinstance(value, Growing) or (isinstance(value, tuple) and kind_of(value) is list)


def buffers_read(values: Iterable[object]) -> frozenset[Buffer]:
    arrays = (value for value in values if isinstance(value, View | Elementwise))
    return frozenset().union(*(array.reads if isinstance(array, Elementwise) else {array.buffer} for array in arrays))


def describe(value: Value) -> str:
    match value:
        case Scalar() | Complex():
            return f"a scalar of type {value.dtype}"
        case View() | Elementwise():
            return f"a tensor of rank {len(value.shape)}"
        case Counted() | Grid():
            return "a range"
        case Choice(_, options):
            known = [each for each in options if not isinstance(each, Unknown)]
            kinds = (
                f"{describe(each)} and dtype {each.dtype}" if isinstance(each, View) else describe(each)
                for each in known
            )
            return " or ".join(dict.fromkeys(kinds))
        case Growing():
            return "a list"
        case Static(inner):
            return repr(inner) if inner is None or isinstance(inner, str) else f"a {type(inner).__name__}"
    return "a list" if kind_of(value) is list else "an iterator" if is_iterator(value) else "a tuple"
