"""The random kernels of `kernel_generator`, made small, in float64, and with functions that gradients flow through."""

import numpy as np

from tests.fuzz import kernel_generator
from tests.fuzz.expression_generator import SMALL, SUM, Value


def draw(writer):
    """Source text and arguments."""
    case, generator = writer.case(), np.random.default_rng(writer.seed)

    def array(tensor):
        shape = [eval(extent, dict(case.sizes)) for extent in tensor.shape]
        if tensor.points_into:
            reach = case.sizes[tensor.points_into]
            return generator.integers(generator.choice([0, -reach]), max(reach, 1), shape).astype(tensor.dtype)
        return np.array(generator.normal(0, 1.5, shape)).astype(tensor.dtype)

    return case.source, [array(tensor) for tensor in case.inputs]


class Writer(kernel_generator.Writer):
    def __init__(self, seed):
        super().__init__(seed, strict=True)
        self.dtypes = ["float64"] * 7 + [self.pick("float64", "float64", "int32")]
        self.sizes = {name: self.pick(1, 2, 2, 3, 3, 3, 4, 4, 5) for name in "nmp"}

    def unary(self, value):
        forms = ["abs({})", "(-{})", "max({}, 0)", "floor({})", "({} * 0.1)", "({} ** 2)", "sqrt(abs({}) + 1)"]
        forms += ["tanh({})", "sin({})", "sigmoid({})", "exp(-abs({}))", "log(2 + cos({}))"] * 2
        return Value(self.pick(*forms).format(self.cast(value, "float64").text), "float64", SUM)

    def binary(self, first, second):
        forms = ["({} + {})", "({} - {})", "({} * {})", "({} * {})", "min({}, {})", "max({}, {})"]
        forms += ["({} / (1 + abs({})))", "({} * tanh({}))"]
        return Value(self.pick(*forms).format(self.cast(first, "float64").text, second.text), "float64", SUM)

    def store(self):
        """Half of them rework what is there, which is what makes a recurrence."""
        if self.chance(0.5):
            return super().store()
        tensor = self.target(SMALL)
        value = self.binary(Value(self.cell(tensor), tensor.dtype, SUM), self.value(1))
        self.line(f"{self.cell(tensor)} = {self.fitted(self.unary(value) if self.chance(0.5) else value, tensor).text}")

    def row_reduction(self):
        """Or else a time loop around other nests, which then meet what they left the time before."""
        if self.scope.depth or self.chance(0.5):
            return super().row_reduction()
        for _ in range(self.pick(1, 2)):
            self.new_scratch(tuple(self.some("nmp", self.pick(1, 1, 2))), SUM)
        with self.block(f"for {self.name('r')} in range({self.pick(2, 3)})", trips=3):
            for _ in range(2):
                self.nest()

    def search(self):
        """Or else a fold, over two loops, of a value that the inner one carries along."""
        if self.chance(0.6):
            return super().search()
        result = self.new_scalar(self.literal(), SUM)
        with self.loop(self.pick(*self.sizes)):
            running = self.new_scalar(self.value(0), SUM)
            with self.loop(self.pick(*self.sizes)):
                self.fold(running.name, running, self.value(0))
                self.fold(result.name, result, Value(running.name, running.dtype, SUM))
        self.publish(result)

    def contraction(self):
        """Or else a convolution or a stencil."""
        if self.chance(0.5):
            return super().contraction()
        x, w = self.new_input(("p", "2 * n + m + 2")), self.new_input(("p", "m"))
        y = self.new_output(("p", "n"), SUM)
        with self.loop("p") as f, self.loop("n") as i, self.loop("p") as c, self.loop("m") as r:
            forms = ["{i} + {r}", "{i} + {r}", "2 * {i} + {r}", "{i} - {r} + m", "n - {i} + {r}", "{i} + 1", "{i}"]
            taps = [f"{x.name}[{c.name}, {form.format(i=i.name, r=r.name)}]" for form in self.some(forms, 2)]
            term = self.pick("{} * {w}", "{} * {w}", "({} - {}) * {w}", "sin({} * {w}) * {}")
            guard = f"if {self.condition()}: " if self.chance(0.3) else ""
            self.line(f"{guard}{y.name}[{f.name}, {i.name}] += {term.format(*taps, w=f'{w.name}[{c.name}, {r.name}]')}")
