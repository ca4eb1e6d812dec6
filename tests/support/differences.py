"""Checks backward programs against float64 differences, with the IR interpreter on both sides."""

import numpy as np

from hybrid.dispatch.kernel import bind
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.interpreter import interpret
from hybrid.ir.printer import show
from hybrid.ir.traversal import written
from hybrid.transforms.autodiff.backward import backward
from hybrid.transforms.passes.barriers.split import split_at_barriers

STEPS = (1e-6, 1e-5, 1e-7, 1e-4)


class NotSmoothError(AssertionError):
    """The slopes on the two sides of the point differ, however short the step."""


class Call:
    """A program with its arguments."""

    def __init__(self, program, arrays, values=None):
        self.program, self.arrays, self.values = program, list(arrays), dict(values or {})
        self._runnable = split_at_barriers(program)
        changed = [buffer for buffer in program.inputs if buffer in written(program.body)]
        self.sources = [source for source in (*program.inputs, *program.scalars) if source.dtype.is_float]
        self.results = [buffer for buffer in (*program.outputs, *changed) if buffer.dtype.is_float]

    @classmethod
    def of(cls, kernel, *args):
        leaves = (call := bind(kernel, args)).leaves
        translation = call.operation.translate(leaves)
        program = translation.program
        values = {var.name: leaves[at] for var, at in zip(program.scalars, translation.scalar_positions, strict=True)}
        return cls(program, [leaves[at] for at in translation.input_positions], values)

    def run(self, source=None, change=0):
        """The final contents of each argument, with one source changed beforehand."""
        program = self.program
        pairs = zip(program.inputs, self.arrays, strict=True)
        inputs = [np.array(array + change if buffer == source else array) for buffer, array in pairs]
        values = self.values | ({source.name: self.values[source.name] + change} if source in program.scalars else {})
        outputs = interpret(self._runnable, inputs, values)
        return dict(zip((*program.inputs, *program.outputs), (*inputs, *outputs), strict=True))

    def backward(self, seeds, wanted=None, reuse=True):
        """The call of the backward program, for a mapping from results to their cotangents."""
        found, final = backward(self.program, wanted or self.sources, list(seeds), reuse), self.run()
        assert not written(found.program.body) & set(found.program.inputs)
        return Call(
            found.program, [*self.arrays, *(final[each] for each in found.reused), *seeds.values()], self.values
        )

    def outputs(self):
        return interpret(self._runnable, [array.copy() for array in self.arrays], self.values)

    def gradients(self, *cotangents):
        """Of all the sources, for a cotangent of each result."""
        pairs = zip(self.results, cotangents, strict=True)
        return self.backward({result: np.asarray(seed, result.dtype.numpy) for result, seed in pairs}).outputs()


def applied(name, *arrays, dtype="float64"):
    """A program that applies one row of the table, which the language may have no spelling for."""
    shape, i = (ir.Const(len(arrays[0])),), ir.Var("i")
    *inputs, y = (ir.Buffer(name, DType(dtype), shape) for name in [*"ab"[: len(arrays)], "y"])
    store = ir.Store(y, (i,), ir.Op(name, tuple(ir.Load(buffer, (i,)) for buffer in inputs), DType(dtype)))
    program = ir.Program(name, tuple(inputs), (y,), (ir.For(i, ir.Const(0), *shape, (store,)),))
    return Call(program, [np.array(array, dtype) for array in arrays])


def check_gradients(call, wanted=None, seeded=None, reuse=True, seed=0):
    """Compares each gradient with a central difference in a random direction. Gives the backward call."""
    generator, final = np.random.default_rng(seed), call.run()
    seeds = {result: generator.normal(size=final[result].shape) for result in seeded or call.results}
    reverse = call.backward(seeds, wanted, reuse)

    def terms(results):
        return np.concatenate([[0], *((results[result] * seeds[result]).ravel() for result in seeds)])

    middle = terms(final)
    for source, gradient in zip(wanted or call.sources, reverse.outputs(), strict=True):
        assert gradient.shape == (final[source].shape if isinstance(source, ir.Buffer) else ())
        direction = generator.normal(size=gradient.shape)
        claimed, gaps = (gradient * direction).sum(), []
        for step in STEPS:
            ahead, behind = (terms(call.run(source, side * step * direction)) for side in (1, -1))
            right, left = (ahead - middle) / step, (middle - behind) / step
            moved = (ahead != middle) | (behind != middle)
            allowed = 1e-6 * np.abs(right + left).sum() + 1e-14 * (1 + np.abs(middle[moved]).sum()) / step
            if (error := abs(claimed - (right + left).sum() / 2)) <= allowed:
                break
            gaps.append(np.abs(right - left).sum() / error)
        else:
            problem = f"the gradient of {source.name} gives {claimed}, not {left.sum()} to {right.sum()}"
            raise (NotSmoothError if min(gaps) > 0.5 else AssertionError)(f"{problem}:\n{show(reverse.program)}")
    return reverse
