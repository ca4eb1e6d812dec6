"""Random whole kernels, whose results can be compared exactly.

A kernel that is not strict either has only integers, or keeps its floats to small whole numbers, so no reordering can
change a result. A strict one has any floats. Each comes from one seed: `draw(seed)` gives it again.
"""

import contextlib
import math

from hypothesis import strategies as st

from tests.fuzz.expression_generator import (
    MOST_ITERATIONS,
    SMALL,
    SUM,
    TERM,
    Case,
    Counter,
    ExpressionWriter,
    Tensor,
    Value,
    common_dtype,
)


def kernels(strict=False):
    """A strategy for (source text, input arrays). Those drawn with `strict` must be compiled with it."""
    cases = st.integers(0, 2**32).map(lambda seed: draw(seed, strict))
    return cases.map(lambda case: (case.source, case.arrays()))


def draw(seed, strict=False):
    return Writer(seed, strict).case()


class Writer(ExpressionWriter):
    def case(self):
        for _ in range(self.pick(1, 1, 1, 2, 2, 3)):
            self.section()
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

    def section(self):
        self.pick(self.nest, self.nest, self.nest, self.contraction, self.row_reduction, self.search)()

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
        counter = Counter(self.name("i"), size)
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
                    value = self.binary(self.value(0), Value(total.name, total.dtype, SUM))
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
            self.publish(Tensor(self.new_scalar(Value(where, None, TERM), TERM, "int64").name, "int64", (), TERM))
            self.publish(best)

    def contraction(self):
        """A matrix product, with other operators, loop orders and layouts, and perhaps an epilogue."""
        kept, summed = self.some("nm", 2), "p"
        in_scalar = self.chance(0.35)
        result = self.new_scratch(tuple(kept), SUM) if self.chance(0.2) else self.new_output(tuple(kept), SUM)

        def term():
            factors = [self.new_input(tuple(self.some([size, summed], 2))) for size in kept]
            first, second = (Value(self.cell(factor), factor.dtype, SMALL) for factor in factors)
            if self.chance(0.5):
                return Value(f"({first.text} * {second.text})", common_dtype(first, second), TERM)
            value = self.binary(first, second)
            return self.within(self.unary(value) if self.chance(0.3) else value, TERM)

        def epilogue(cell, dtype):
            value = self.within(self.binary(Value(cell, dtype, SUM // 4), self.value(0, SMALL)), SUM // 2)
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
