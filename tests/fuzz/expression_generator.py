"""The parts that random kernels are made of: sizes, tensors, scopes and expressions."""

import contextlib
import math
import random
from dataclasses import dataclass, field

import numpy as np

from hybrid.ir.dtypes import DType, promote

SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 7, 7, 8, 8, 9, 9, 12, 15, 16, 17, 19, 31, 32, 33, 37, 65, 70)
MOST_ITERATIONS = 1500
SMALL, TERM, SUM = 16, 256, 2**21  # bounds on a stored value, a term of a sum, and a sum: float32 holds them exactly

_PALETTES = {
    "integers": ["int32", "int32", "int64", "int64", "int8", "uint8", "int16", "uint16", "uint32"],
    "whole": ["float32"] * 5 + ["float64", "float64", "int32", "int64", "int16"],
    "strict": ["float32"] * 5 + ["float64", "float64", "float16", "bfloat16", "int32", "int64", "uint8"],
}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[str, ...]  # expressions of the sizes
    bound: int = SMALL
    points_into: str = ""  # the size that its values index, if they do


@dataclass(frozen=True)
class Case:
    source: str
    strict: bool
    seed: int
    inputs: tuple[Tensor, ...]
    sizes: dict[str, int]

    def arrays(self, sizes=None):
        sizes, generator = sizes or self.sizes, np.random.default_rng(self.seed)
        return [self._array(tensor, sizes, generator) for tensor in self.inputs]

    def _array(self, tensor, sizes, generator):
        shape, dtype = [eval(extent, dict(sizes)) for extent in tensor.shape], DType(tensor.dtype)
        if tensor.points_into:
            reach = sizes[tensor.points_into] + (generator.random() < 0.05)
            values = generator.integers(generator.choice([0, -reach]), max(reach, 1), shape)
        elif self.strict and dtype.is_float:
            values = generator.normal(0, 3, shape)
            if generator.random() < 0.25:
                special = generator.choice([np.nan, np.inf, -np.inf, 0.0], shape)
                values = np.where(generator.random(shape) < 0.1, special, values)
        else:
            values = generator.integers(0 if tensor.dtype.startswith("u") else -4, 5, shape)
        return np.array(values).astype(dtype.numpy)


@dataclass(frozen=True)
class Value:
    text: str
    dtype: str | None  # None for a weak integer
    bound: int


@dataclass(frozen=True)
class Counter:
    name: str
    size: str  # the counter is in range(size)


@dataclass
class Scope:
    counters: list[Counter] = field(default_factory=list)
    variables: list[Tensor] = field(default_factory=list)  # scalars and scratch tensors
    iterations: int = 1
    depth: int = 0


def common_dtype(*values):
    strong = [DType(value.dtype) for value in values if value.dtype]
    return promote(strong[0], strong[-1]).value if strong else None


def is_float(dtype):
    return "float" in (dtype or "")


def subscripted(tensor, indices):
    if not tensor.shape:
        return tensor.name if tensor.name.startswith("t") else f"{tensor.name}[()]"
    return f"{tensor.name}[{', '.join(indices)}]"


class ExpressionWriter:
    def __init__(self, seed, strict):
        self.random, self.seed = random.Random(seed), seed
        self.mode = "strict" if strict else self.pick("integers", "whole", "whole")
        self.dtypes = self.random.choices(_PALETTES[self.mode], k=self.pick(1, 1, 2, 3))
        self.sizes = {name: self.pick(*SIZES) for name in "nmp"}
        while math.prod(max(size, 1) for size in self.sizes.values()) > MOST_ITERATIONS:
            self.sizes[self.pick(*"nmp")] = self.pick(*SIZES[1:13])
        self.oddness = self.pick(0, 0.1, 0.1, 0.3)  # how often an index or a bound is not the plain one
        self.inputs, self.outputs, self.lines, self.names = [], [], [], 0
        self.scope = Scope()

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, items, count):
        return self.random.sample(list(items), min(count, len(items)))

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def line(self, text):
        self.lines.append("    " * self.scope.depth + text)

    @contextlib.contextmanager
    def block(self, header, counter=None, trips=1):
        self.line(f"{header}:")
        outer = self.scope
        counters = outer.counters + ([counter] if counter else [])
        self.scope = Scope(counters, list(outer.variables), outer.iterations * max(trips, 1), outer.depth + 1)
        yield counter
        self.scope = outer

    # Tensors

    def new_input(self, shape, dtype=None, points_into=""):
        self.inputs.append(Tensor(self.name("a"), dtype or self.pick(*self.dtypes), shape, SMALL, points_into))
        return self.inputs[-1]

    def new_output(self, shape, bound, dtype=None):
        self.outputs.append(Tensor(self.name("c"), dtype or self.pick(*self.dtypes), shape, bound))
        return self.outputs[-1]

    def new_scratch(self, shape, bound):
        tensor = Tensor(self.name("s"), self.pick(*self.dtypes), shape, bound)
        self.line(self.declaration(tensor, "allocate"))
        self.scope.variables.append(tensor)
        return tensor

    def new_scalar(self, value, bound, dtype=None):
        scalar = Tensor(self.name("t"), dtype or value.dtype or self.pick(*self.dtypes), (), bound)
        self.line(f"{scalar.name} = {self.cast(value, scalar.dtype).text}")
        self.scope.variables.append(scalar)
        return scalar

    def declaration(self, tensor, function):
        return f"{tensor.name} = {function}(({''.join(f'{size}, ' for size in tensor.shape)}), '{tensor.dtype}')"

    def shape(self):
        """One that the open loops can index."""
        return tuple(counter.size for counter in self.some(self.scope.counters, self.pick(1, 1, 2, 2, 3)))

    def reachable(self, tensors):
        sizes = {counter.size for counter in self.scope.counters}
        odd = self.chance(self.oddness)
        return [t for t in tensors if not t.points_into and set(t.shape) <= (set(self.sizes) if odd else sizes)]

    def publish(self, variable):
        """Makes a variable's value visible in the outputs."""
        with contextlib.ExitStack() as loops:
            outer = self.scope.counters[-2:]
            inner = [loops.enter_context(self.loop(size, plain=True)) for size in variable.shape]
            output = self.new_output(tuple(counter.size for counter in outer + inner), variable.bound, variable.dtype)
            value = subscripted(variable, [counter.name for counter in inner])
            self.line(f"{subscripted(output, [counter.name for counter in outer + inner])} = {value}")

    # Expressions

    def cell(self, tensor):
        unused = list(self.scope.counters)
        self.random.shuffle(unused)
        indices = []
        for size in tensor.shape:
            counter = next((each for each in unused if each.size == size), None)
            unused = [each for each in unused if each != counter]
            indices.append(self.index(size, counter))
        return subscripted(tensor, indices)

    def index(self, size, counter):
        if counter and not self.chance(self.oddness):
            return counter.name
        other = self.pick(*self.scope.counters) if self.scope.counters else None
        if other and self.chance(0.25):
            return self.pointer(size, other)
        if not counter:
            return self.pick("0", "-1", f"{size} // 2", f"{other.name} % {size}" if other else "0")
        i, j = counter.name, other.name
        if self.chance(0.06):
            return self.pick(f"{i} + 1", f"2 * {i}", f"{i} - 2", f"{i} + {j}", j)  # may be out of range
        return self.pick(
            *(f"{i} - 1", f"{i} - 1", f"{size} - 1 - {i}", f"-1 - {i}", f"{i} // 2", f"({i} + {j}) % {size}"),
            *(f"min({i} + 1, {size} - 1)", f"max({i} - 2, 0)", f"({i} + 1) % {size}", f"{i} - {i} % 2", "0"),
        )

    def pointer(self, size, counter):
        known = [t for t in self.inputs if (t.points_into, t.shape) == (size, (counter.size,))]
        table = known[0] if known else self.new_input((counter.size,), self.pick("int32", "int64"), size)
        return f"{table.name}[{counter.name}]"

    def load(self):
        pool = self.pick(self.inputs, self.inputs, self.inputs, self.outputs, *[self.scope.variables] * 2)
        known = self.reachable(pool)
        if known and (pool is not self.inputs or self.chance(0.7)):
            tensor = self.pick(*known)
        elif self.scope.counters and self.chance(0.2):
            return self.window()
        else:
            tensor = self.new_input(self.shape())
        return Value(self.cell(tensor), tensor.dtype, tensor.bound)

    def window(self):
        """A strided, shifted, sliding or flattened load."""
        first, second = self.pick(*self.scope.counters), self.pick(*self.scope.counters)
        (i, n), (j, m) = (first.name, first.size), (second.name, second.size)
        extent, index = self.pick(
            (f"2 * {n}", f"2 * {i} + 1"),
            (f"3 * {n}", f"3 * {i}"),
            (f"{n} + 2", f"{i} + {self.pick(0, 1, 2)}"),
            (f"{n} + {m}", f"{i} + {j}"),
            (f"{n} * {m}", f"{i} * {m} + {j}"),
        )
        tensor = self.new_input((extent,))
        return Value(f"{tensor.name}[{index}]", tensor.dtype, SMALL)

    def literal(self):
        number = self.pick(1, 2, 3, 5)
        return Value(str(number), None, number)

    def cast(self, value, dtype):
        return value if value.dtype == dtype else Value(f"{dtype}({value.text})", dtype, value.bound)

    def within(self, value, bound):
        if self.mode != "whole" or value.bound <= bound:
            return value
        return Value(self.pick("({} % 7)", "min(max({}, -7), 7)").format(value.text), value.dtype, 7)

    def value(self, depth=2, bound=SUM):
        return self.within(self.unbounded(depth), bound)

    def unbounded(self, depth):
        if depth == 0 or self.chance(0.2):
            if self.scope.counters and self.chance(0.1):
                return Value(self.pick(*self.scope.counters).name, None, 2 * max(SIZES))
            return self.load()
        first = self.value(depth - 1)
        if self.chance(0.15):
            return self.unary(first)
        second = self.literal() if self.chance(0.2) else self.value(depth - 1)
        if self.chance(0.12):
            dtype = common_dtype(first, second) or "int64"
            text = f"({self.cast(first, dtype).text} if {self.condition()} else {self.cast(second, dtype).text})"
            return Value(text, dtype, max(first.bound, second.bound))
        return self.binary(first, second)

    def unary(self, value):
        if self.chance(0.3):
            return self.cast(value, self.pick(*self.dtypes))
        forms = ["abs({})", "(-{})", "max({}, 0)"]
        if is_float(value.dtype):
            forms += ["floor({})", "sqrt(abs({}))", "({} * 0.1)"] if self.mode == "strict" else []
        else:
            forms += ["({} // 3)", "({} % 3)", "({} >> 1)", "({} & 5)"]
        return Value(self.pick(*forms).format(value.text), value.dtype, max(value.bound, 5))

    def binary(self, first, second):
        dtype = common_dtype(first, second)
        forms = ["({} + {})", "({} - {})", "({} * {})"] * 2 + ["min({}, {})", "max({}, {})"]
        if self.mode == "integers":
            forms += ["({} ^ {})", "({} | {})", "({} // ({} | 1))"] + ["({} % {})"] * self.chance(0.2)
        if self.mode == "strict" and is_float(dtype):
            forms += ["({} / {})"]
        form = self.pick(*forms)
        if "*" in form:
            first, second = self.within(first, TERM), self.within(second, TERM)
        bound = first.bound * second.bound if "*" in form else first.bound + second.bound
        return Value(form.format(first.text, second.text), dtype, bound)

    def condition(self):
        relation = self.pick("<", "<=", ">", ">=", "==", "!=")
        if self.chance(0.15):
            return f"({self.condition()} {self.pick('and', 'or', 'and not')} {self.condition()})"
        if self.scope.counters and self.chance(0.5):
            counter, other = self.pick(*self.scope.counters), self.pick(*self.scope.counters)
            left = self.pick("{}", "{}", "{} % 2", "{} + 1", "2 * {}").format(counter.name)
            return f"{left} {relation} {self.pick(other.name, '1', '3', f'{counter.size} - 2')}"
        return f"{self.value(0).text} {relation} {self.pick(self.literal, self.load)().text}"
