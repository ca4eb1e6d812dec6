"""Random whole kernels, whose results can be compared exactly.

A kernel that is not strict either has only integers, or keeps its floats to small whole numbers, so no reordering can
change a result. A strict one has any floats. Each comes from one seed: `draw(seed)` gives it again.
"""

import contextlib
import math
import random
from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

from hybrid.ir.dtypes import DType, promote

SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 7, 7, 8, 8, 9, 9, 12, 15, 16, 17, 19, 31, 32, 33, 37, 65, 70)
MOST_ITERATIONS = 1500
SMALL, TERM, SUM = 16, 256, 2**21  # bounds on a stored value, a term of a sum, and a sum: float32 holds them exactly

_PALETTES = {
    "integers": ["int32", "int32", "int64", "int64", "int8", "uint8", "int16", "uint16", "uint32"],
    "whole": ["float32"] * 5 + ["float64", "float64", "int32", "int64", "int16"],
    "strict": ["float32"] * 5 + ["float64", "float64", "float16", "bfloat16", "int32", "int64", "uint8"],
}


def kernels(strict=False):
    """A strategy for (source text, input arrays). Those drawn with `strict` must be compiled with it."""
    cases = st.integers(0, 2**32).map(lambda seed: draw(seed, strict))
    return cases.map(lambda case: (case.source, case.arrays()))


def draw(seed, strict=False):
    return _Writer(seed, strict).case()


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
class _Value:
    text: str
    dtype: str | None  # None for a weak integer
    bound: int


@dataclass(frozen=True)
class _Counter:
    name: str
    size: str  # the counter is in range(size)


@dataclass
class _Scope:
    counters: list[_Counter] = field(default_factory=list)
    variables: list[Tensor] = field(default_factory=list)  # scalars and scratch tensors
    iterations: int = 1
    depth: int = 0


def _common(*values):
    strong = [DType(value.dtype) for value in values if value.dtype]
    return promote(strong[0], strong[-1]).value if strong else None


def _is_float(dtype):
    return "float" in (dtype or "")


def _cell(tensor, indices):
    if not tensor.shape:
        return tensor.name if tensor.name.startswith("t") else f"{tensor.name}[()]"
    return f"{tensor.name}[{', '.join(indices)}]"


class _Writer:
    def __init__(self, seed, strict):
        self.random, self.seed = random.Random(seed), seed
        self.mode = "strict" if strict else self.pick("integers", "whole", "whole")
        self.dtypes = self.random.choices(_PALETTES[self.mode], k=self.pick(1, 1, 2, 3))
        self.sizes = {name: self.pick(*SIZES) for name in "nmp"}
        while math.prod(max(size, 1) for size in self.sizes.values()) > MOST_ITERATIONS:
            self.sizes[self.pick(*"nmp")] = self.pick(*SIZES[1:13])
        self.oddness = self.pick(0, 0.1, 0.1, 0.3)  # how often an index or a bound is not the plain one
        self.inputs, self.outputs, self.lines, self.names = [], [], [], 0
        self.scope = _Scope()

    def case(self):
        for _ in range(self.pick(1, 1, 1, 2, 2, 3)):
            self.pick(self.nest, self.nest, self.nest, self.contraction, self.row_reduction, self.search)()
        for variable in self.scope.variables:
            self.publish(variable)
        for size in self.sizes:
            if not any(size in tensor.shape for tensor in self.inputs):
                self.new_input((size,))
        head = []
        for size in self.sizes:
            tensor = next(tensor for tensor in self.inputs if size in tensor.shape)
            head.append(f"{size} = {tensor.name}.shape[{tensor.shape.index(size)}]")
        head += [self.declaration(tensor, "output_tensor") for tensor in self.outputs]
        tail = [f"return {', '.join(tensor.name for tensor in self.outputs)}"] if self.outputs else []
        body = "".join(f"    {line}\n" for line in head + self.lines + tail)
        source = f"def fuzzed({', '.join(tensor.name for tensor in self.inputs)}):\n{body}"
        return Case(source, self.mode == "strict", self.seed, tuple(self.inputs), self.sizes)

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
        self.scope = _Scope(counters, list(outer.variables), outer.iterations * max(trips, 1), outer.depth + 1)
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
            value = _cell(variable, [counter.name for counter in inner])
            self.line(f"{_cell(output, [counter.name for counter in outer + inner])} = {value}")

    # Expressions

    def cell(self, tensor):
        unused = list(self.scope.counters)
        self.random.shuffle(unused)
        indices = []
        for size in tensor.shape:
            counter = next((each for each in unused if each.size == size), None)
            unused = [each for each in unused if each != counter]
            indices.append(self.index(size, counter))
        return _cell(tensor, indices)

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
        return _Value(self.cell(tensor), tensor.dtype, tensor.bound)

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
        return _Value(f"{tensor.name}[{index}]", tensor.dtype, SMALL)

    def literal(self):
        number = self.pick(1, 2, 3, 5)
        return _Value(str(number), None, number)

    def cast(self, value, dtype):
        return value if value.dtype == dtype else _Value(f"{dtype}({value.text})", dtype, value.bound)

    def within(self, value, bound):
        if self.mode != "whole" or value.bound <= bound:
            return value
        return _Value(self.pick("({} % 7)", "min(max({}, -7), 7)").format(value.text), value.dtype, 7)

    def value(self, depth=2, bound=SUM):
        return self.within(self.unbounded(depth), bound)

    def unbounded(self, depth):
        if depth == 0 or self.chance(0.2):
            if self.scope.counters and self.chance(0.1):
                return _Value(self.pick(*self.scope.counters).name, None, 2 * max(SIZES))
            return self.load()
        first = self.value(depth - 1)
        if self.chance(0.15):
            return self.unary(first)
        second = self.literal() if self.chance(0.2) else self.value(depth - 1)
        if self.chance(0.12):
            dtype = _common(first, second) or "int64"
            text = f"({self.cast(first, dtype).text} if {self.condition()} else {self.cast(second, dtype).text})"
            return _Value(text, dtype, max(first.bound, second.bound))
        return self.binary(first, second)

    def unary(self, value):
        if self.chance(0.3):
            return self.cast(value, self.pick(*self.dtypes))
        forms = ["abs({})", "(-{})", "max({}, 0)"]
        if _is_float(value.dtype):
            forms += ["floor({})", "sqrt(abs({}))", "({} * 0.1)"] if self.mode == "strict" else []
        else:
            forms += ["({} // 3)", "({} % 3)", "({} >> 1)", "({} & 5)"]
        return _Value(self.pick(*forms).format(value.text), value.dtype, max(value.bound, 5))

    def binary(self, first, second):
        dtype = _common(first, second)
        forms = ["({} + {})", "({} - {})", "({} * {})"] * 2 + ["min({}, {})", "max({}, {})"]
        if self.mode == "integers":
            forms += ["({} ^ {})", "({} | {})", "({} // ({} | 1))"] + ["({} % {})"] * self.chance(0.2)
        if self.mode == "strict" and _is_float(dtype):
            forms += ["({} / {})"]
        form = self.pick(*forms)
        if "*" in form:
            first, second = self.within(first, TERM), self.within(second, TERM)
        bound = first.bound * second.bound if "*" in form else first.bound + second.bound
        return _Value(form.format(first.text, second.text), dtype, bound)

    def condition(self):
        relation = self.pick("<", "<=", ">", ">=", "==", "!=")
        if self.chance(0.15):
            return f"({self.condition()} {self.pick('and', 'or', 'and not')} {self.condition()})"
        if self.scope.counters and self.chance(0.5):
            counter, other = self.pick(*self.scope.counters), self.pick(*self.scope.counters)
            left = self.pick("{}", "{}", "{} % 2", "{} + 1", "2 * {}").format(counter.name)
            return f"{left} {relation} {self.pick(other.name, '1', '3', f'{counter.size} - 2')}"
        return f"{self.value(0).text} {relation} {self.pick(self.literal, self.load)().text}"

    # Statements

    def affordable(self):
        return [name for name, size in self.sizes.items() if size * self.scope.iterations <= MOST_ITERATIONS]

    def loop(self, size, plain=False):
        bounds = size
        if not plain and self.chance(self.oddness + 0.05):
            choices = [f"1, {size}", f"{size} - 1", f"0, {size}, 2", f"{size} - 1, -1, -1", f"{size} - 1, 0, -3"]
            for outer in self.scope.counters:
                choices += [f"min({outer.name} + 1, {size})", f"{outer.name}, {size}"]
            bounds = self.pick(*choices)
            if self.scope.counters and self.chance(0.25):
                ends = [self.pointer(size, self.pick(*self.scope.counters)) for _ in range(2)]
                bounds = self.pick(ends[0], f"max({ends[0]}, 0), {size}", f"abs({ends[0]}) // 2, {ends[1]}")
        counter = _Counter(self.name("i"), size)
        return self.block(f"for {counter.name} in range({bounds})", counter, self.sizes[size])

    def nest(self):
        if not self.affordable():
            return self.store()
        unused = [size for size in self.affordable() if all(size != each.size for each in self.scope.counters)]
        if self.chance(0.25):
            self.define()
        with self.loop(self.pick(*unused * 3, *self.affordable())):
            if len(self.scope.counters) < 3 and self.chance(0.4):
                self.nest()
            else:
                self.statements(self.pick(1, 1, 2, 2, 3))

    def statements(self, count):
        inherited = len(self.scope.variables)
        for _ in range(count):
            simple = [self.store] * 4 + [self.reduce] * 4 + [self.define] * 2
            nested = [self.nest, self.nest, self.branch, self.branch, self.row_reduction]
            rare = [self.search, self.jump, self.jump, self.repeat, self.scatter, self.scatter, self.assertion]
            self.pick(*simple, *(nested + self.some(rare, 2) if self.scope.depth < 3 else []))()
        for variable in self.scope.variables[inherited:]:
            if math.prod(self.sizes[size] for size in variable.shape) * self.scope.iterations <= MOST_ITERATIONS:
                self.publish(variable)

    def define(self):
        if self.affordable() and self.chance(0.3):
            self.new_scratch((self.pick(*self.affordable()),), self.pick(SMALL, SUM))
        else:
            self.new_scalar(self.value(self.pick(0, 1, 2), SMALL), self.pick(SMALL, SUM))

    def target(self, bound):
        pool = self.pick(self.outputs, self.outputs, self.scope.variables, self.scope.variables, self.inputs)
        known = [tensor for tensor in self.reachable(pool) if tensor.bound >= bound]
        return self.pick(*known) if known else self.new_output(self.shape(), bound)

    def fitted(self, value, tensor):
        """A scalar keeps one dtype, since plain Python would let it change from one iteration to the next."""
        return self.cast(value, tensor.dtype) if tensor.name.startswith("t") else value

    def store(self):
        value = self.value(self.pick(1, 2, 2), SMALL)
        tensor = self.target(SMALL)
        self.line(f"{self.cell(tensor)} = {self.fitted(value, tensor).text}")

    def reduce(self):
        term = self.value(self.pick(0, 1, 1, 2), TERM)
        tensor = self.target(SUM)
        self.fold(self.cell(tensor), tensor, term)

    def scatter(self):
        size = self.pick(*self.sizes)
        tensor = self.new_output((size,), SUM)
        self.fold(f"{tensor.name}[{self.pointer(size, self.scope.counters[-1])}]", tensor, self.value(1, TERM))

    def fold(self, cell, tensor, term):
        forms = ["{c} += {v}"] * 6 + ["{c} -= {v}", "{c} = {c} + {v}", "{c} = {v} + {c}", "{c} = {c} + {v} - {w}"]
        forms += ["{c} = max({c}, {v})", "{c} = min({v}, {c})", "if {v} > {c}: {c} = {v}", "if {c} >= {v}: {c} = {v}"]
        forms += ["{c} = {v} if {v} < {c} else {c}", "{c} = {c} + {v} if {v} > 1 else {c}"]
        forms += ["{c} = {c} - {v} if {v} < 0 else {c} + {v}", "{c} = {c} if {v} == 1 else max({c}, {v})"]
        forms += ["{c} *= -1 if {v} > 1 else 1"] if not tensor.dtype.startswith("u") else []
        if self.mode != "whole":
            forms += ["{c} *= {v}", "{c} = {c} * {w} + {v}"]
        if self.mode == "integers":
            forms += ["{c} ^= {v}", "{c} |= {v}", "{c} &= {v}"]
        form = self.pick(*forms)
        term = self.cast(term, tensor.dtype) if "else" in form else self.fitted(term, tensor)
        other = self.fitted(self.value(0, SMALL), tensor) if "{w}" in form else term
        self.line(form.format(c=cell, v=term.text, w=other.text))

    def branch(self):
        with self.block(f"if {self.condition()}"):
            self.statements(self.pick(1, 1, 2))
        if self.chance(0.4):
            with self.block("else"):
                self.statements(1)

    def jump(self):
        with self.block(f"if {self.condition()}"):
            if self.chance(0.3):
                self.store()
            self.line(self.pick("break", "continue", "continue"))
        self.statements(1)

    def assertion(self):
        self.line(f"assert {self.value(0).text} != {self.pick(4, 7, 7, 7)}")

    def repeat(self):
        turns = self.name("w")
        self.line(f"{turns} = 0")
        with self.block(f"while {turns} < 3 and {self.condition()}", trips=3):
            self.line(f"{turns} += 1")
            self.statements(self.pick(1, 2))

    def row_reduction(self):
        """Reduces an axis into a scalar, and uses the result, as softmax and the norms do."""
        with contextlib.ExitStack() as loops:
            if not self.scope.counters and self.chance(0.7):
                loops.enter_context(self.loop(self.pick(*self.sizes)))
            total = self.new_scalar(self.literal(), SUM)
            if not self.affordable():
                return
            size = self.pick(*self.affordable())
            with self.loop(size):
                self.fold(total.name, total, self.value(1, TERM))
            if self.chance(0.5):
                with self.loop(size):
                    value = self.binary(self.value(0), _Value(total.name, total.dtype, SUM))
                    output = self.new_output(tuple(counter.size for counter in self.scope.counters[-2:]), SUM)
                    self.line(f"{self.cell(output)} = {self.within(value, SUM // 2).text}")
            elif self.scope.counters:
                self.publish(total)

    def search(self):
        """An argmax or one of its relatives."""
        with contextlib.ExitStack() as loops:
            if not self.scope.counters and self.chance(0.5):
                loops.enter_context(self.loop(self.pick(*self.sizes)))
            if not self.affordable():
                return self.store()
            best, where = self.new_scalar(self.literal(), TERM), self.name("w")
            self.line(f"{where} = -1")
            with self.loop(self.pick(*self.affordable())) as counter:
                value = self.cast(self.value(self.pick(0, 0, 1), TERM), best.dtype).text
                with self.block(f"if {value} {self.pick('>', '<', '>=', '<=')} {best.name}"):
                    for line in self.some([f"{best.name} = {value}", f"{where} = {counter.name}"], 2):
                        self.line(line)
            self.publish(Tensor(self.new_scalar(_Value(where, None, TERM), TERM, "int64").name, "int64", (), TERM))
            self.publish(best)

    def contraction(self):
        """A matrix product, with other operators, loop orders and layouts, and perhaps an epilogue."""
        kept, summed = self.some("nm", 2), "p"
        in_scalar = self.chance(0.35)
        result = self.new_scratch(tuple(kept), SUM) if self.chance(0.2) else self.new_output(tuple(kept), SUM)

        def term():
            factors = [self.new_input(tuple(self.some([size, summed], 2))) for size in kept]
            first, second = (_Value(self.cell(factor), factor.dtype, SMALL) for factor in factors)
            if self.chance(0.5):
                return _Value(f"({first.text} * {second.text})", _common(first, second), TERM)
            value = self.binary(first, second)
            return self.within(self.unary(value) if self.chance(0.3) else value, TERM)

        def epilogue(cell, dtype):
            value = self.within(self.binary(_Value(cell, dtype, SUM // 4), self.value(0, SMALL)), SUM // 2)
            self.line(f"{self.cell(result)} = {value.text}")

        with contextlib.ExitStack() as loops:
            for size in self.some(kept, 2) if in_scalar else self.some([*kept, summed], 3):
                loops.enter_context(self.loop(size))
            if in_scalar:
                total = self.new_scalar(self.pick(self.literal, lambda: self.value(0, SMALL))(), SUM)
                with self.loop(summed):
                    self.fold(total.name, total, term())
                return epilogue(total.name, total.dtype)
            self.fold(self.cell(result), result, term())
        if self.chance(0.4):
            with self.loop(kept[0]), self.loop(kept[1]):
                epilogue(self.cell(result), result.dtype)
