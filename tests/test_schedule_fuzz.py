"""Random sequences of steps: each one is refused, or keeps the result.

HYBRID_FUZZ_CASES sets the number of cases, and HYBRID_FUZZ_SEED draws different ones.
"""

import math
import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from hybrid.analysis.places import band, locate, loops_on, node_paths, statement_paths
from hybrid.analysis.ranges import Ranges
from hybrid.errors import ScheduleError
from hybrid.frontends.script.source import source_from_text
from hybrid.frontends.script.translate import translate
from hybrid.frontends.signature import Size, TensorArgument
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.interpreter import interpret
from hybrid.ir.nodes import LoopKind
from hybrid.ir.printer import show
from hybrid.ir.traversal import accesses, allocated, find, loops_in, substitute, touched, transform, variables
from hybrid.ir.verifier import verify
from hybrid.passes.pipeline import AFTER_SCHEDULING, BEFORE_SCHEDULING, run_passes
from hybrid.runtime import compiler
from hybrid.runtime.executable import Executable
from hybrid.schedule import rewrites
from hybrid.schedule.rewrites.regrouping import leaves
from hybrid.schedule.schedule import Schedule
from tests.kernel_generator import kernels

CASES = int(os.environ.get("HYBRID_FUZZ_CASES", "120"))
SEED = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
MOST_WORK = 3000

HEAD = """def fuzzed(a, b, p, z):
    n, m = a.shape
    c = output_tensor((n, m), a.dtype)
    d = output_tensor((n,), a.dtype)
    t = allocate((m,), a.dtype)
"""
TAIL = "    return c, d\n"
# Bodies for a loop over i and j. Many are one change away from having no dependence.
INNER = (
    "c[i, j] = a[i, j] + b[j, i]",
    "c[i, j] += a[i, j] * z[()]",
    "c[i, j] = c[i - 1, j] + a[i, j]",
    "c[i, j] = c[i, j - 1] + 1",
    "if i > 0 and j < m - 1: c[i, j] = c[i - 1, j + 1] + a[i, j]",
    "if j + 1 < m: a[i, j] = a[i, j + 1]",
    "if j > 0: c[i, j] = a[i, j - 1] + a[i, j]",
    "a[i, j] = b[j, i]",
    "c[i, j] = b[j, i + 1] if i + 1 < n else 0",
    "if j + 1 < m: d[i] += b[j + 1, i]",
    "d[i] += a[i, j] * b[j, 0]",
    "d[i] = max(d[i], a[i, j])",
    "d[i] += d[0] % 3",
    "d[(i + j) % n] += a[i, j]",
    "d[p[i]] += a[i, j]",
    "d[p[i]] = a[i, j]",
    "t[j] += a[i, j]",
    "t[j] = a[i, j] - 1",
    "c[i, j] += t[j] % 5",
    "c[i, j] = t[m - 1 - j]",
    "z[()] += a[i, j]",
    "if i == 1 and j == 1: z[()] = a[i, j]",
    "if i == 0 and j == 1: s = a[i, j]",
    "s += a[i, j]",
    "u = a[i, j] * 3 - b[j, i]; c[i, j] = u * u",
    "u = a[i, j] * 3 - t[j]; d[i] += u; c[i, j] -= u",
    "u = a[i, j] * 3 - t[j]; t[j] = u; c[i, j] = u",
    "s = b[j, i] * 2",
    "c[i, j] = s",
    "if a[i, j] > s: s = a[i, j]",
    "if a[i, j] >= s: s = a[i, j]; w = j",
    "if b[j, i] < s: w = j; s = b[j, i]",
    "if a[i, j] > 2: break",
    "if a[i, j] > 1: continue",
    "for k in range(n): d[k] += a[i, j] * b[j, k]",
    "for k in range(3): c[i, j] += a[min(i + k, n - 1), j]",
    "c[i, j] = a[i, max(j - 1, 0)] + a[i, (j + 1) % m] + (j < m)",
    "while c[i, j] < a[i, j]: c[i, j] += 2",
    "for k in range(j): c[i, j] += a[i, k]",
    "u = b[j, 0]\n            for k in range(n): u += b[j, k]\n            c[i, j] += u",
    "t[j] = t[j] * a[i, 0] + a[i, j]",
)
OUTER = ("s = a[i, 0]", "s = a[i, 0] * 0", "d[i] = s + w", "d[i] = a[i, 0]", "d[i] += t[0]", "c[i, 0] = z[()]")
ROWS = ("n", "n", "n", "1, n", "n - 3", "2")
COLUMNS = (*["m"] * 6, "1, m", "m - 4", "2", "min(i, m)", "i, m", "min(p[i], m)", "max(p[i], 0), m")


def own_kernel(number):
    """Like `kernels`, but dense in neighbouring loops and in dependences that only just allow or forbid a step."""
    draw, generator = random.Random(number), np.random.default_rng(number)
    lines, rows, columns = ["s = z[()]", "w = -1"], draw.choice(ROWS), draw.choice(COLUMNS)
    for _ in range(draw.randint(1, 2)):
        lines.append(f"for i in range({rows}):")
        for _ in range(draw.randint(1, 2)):
            lines += [f"    {line}" for line in draw.sample(OUTER, draw.choice([0, 0, 1]))]
            lines.append(f"    for j in range({columns}):")
            lines += [f"        {line}" for line in draw.sample(INNER, draw.choice([1, 1, 2, 3]))]
        lines += [f"    {line}" for line in draw.sample(OUTER, draw.choice([0, 0, 1]))]
    lines.append("d[0] += s + w + t[0]")
    n, m = draw.choice([2, 3, 4, 6, 9]), draw.choice([2, 4, 5, 8, 11])
    a, b, z = (np.array(generator.integers(-4, 5, shape), np.int32) for shape in [(n, m), (m, n), ()])
    return HEAD + "".join(f"    {line}\n" for line in lines) + TAIL, [a, b, generator.integers(-1, n, n, np.int32), z]


def prepared(source, arrays, strict, symbolic):
    """The canonical program, and the values of its sizes. Extents that are equal share a size."""
    extents = sorted({extent for array in arrays for extent in array.shape if symbolic and extent >= 2})
    sizes = {extent: Size(number, extent) for number, extent in enumerate(extents)}
    text = source_from_text(source)
    arguments = {
        parameter.arg: TensorArgument(position, DType.of(array.dtype), tuple(sizes.get(n, n) for n in array.shape))
        for position, (parameter, array) in enumerate(zip(text.tree.args.args, arrays, strict=True))
    }
    return run_passes(translate(text, arguments, strict).program, BEFORE_SCHEDULING)


def by_interpreter(program, inputs):
    return interpret(program, inputs, {size.name: value for size, value in program.sizes})


def by_compiler(program, inputs):
    executable = Executable(compiler.build_scheduled(program, (), program))
    extents = executable.extents([value for _, value in program.sizes])
    outputs = executable.new_outputs(extents)
    for output in outputs:
        output[...] = np.array(77).astype(output.dtype)
    executable.run(inputs + outputs, (), extents)
    return outputs


def outcome(run, program, arrays):
    """The outputs and inputs, or None after a fault. Where several iterations would fault, any may be first."""
    inputs = [array.copy() for array in arrays]
    try:
        results = run(program, inputs) + inputs
    except (IndexError, ZeroDivisionError, AssertionError, ValueError) as error:
        if 'File "' not in str(error):
            raise
        return None
    return [array.astype(np.float64) if DType.of(array.dtype).is_float else array for array in results]


def with_threads_backwards(program):
    """A race seldom shows on real threads at these sizes, but a parallel loop must also give its answer in reverse."""

    def reverse(node):
        if not (isinstance(node, ir.For) and node.kind is LoopKind.PARALLEL):
            return node
        mirrored = linear.sub(linear.add(node.start, node.stop, -1), node.var)
        return replace(node, body=substitute(node.body, {node.var: mirrored}))

    return replace(program, body=transform(program.body, reverse))


class Proposer:
    """Steps that are well formed more often than not. Whether they are legal is for them to find out."""

    STRUCTURE = ("split", "reorder", "fuse", "fission", "merge", "expand", "privatise", "pack", "hold", "factor")
    STRUCTURE += ("move_axis", "cut", "stream", "group", "separate", "mirror", "rectify", "tighten", "postpone")
    CHOOSY = ("substitute", "locate", "settle", "precompute", "unfold")  # few loops suit them, so they are tried more
    KINDS = ("parallel", "vector", "jam", "anticipate")

    def __init__(self, schedule, draw):
        self.schedule, self.draw = schedule, draw

    def steps(self, name):
        loops = loops_in(self.schedule.program.body)
        return [getattr(self, name)(loop) for loop in self.draw.sample(loops, min(len(loops), 8))]

    def pick(self, items, default=""):
        return self.draw.choice(items) if items else default

    def split(self, loop):
        fresh = self.schedule.fresh
        return rewrites.Split(loop.name, self.pick([1, 2, 2, 3, 4, 8]), fresh("outer"), fresh("inner"))

    def cut(self, loop):
        outer = [each.var for each in loops_on(self.schedule.find(loop.name)[1].path)]
        at = linear.add(self.pick([0, *outer]), self.draw.randint(-1, 3))
        return rewrites.Cut(loop.name, at, self.schedule.fresh("rest"))

    def anticipate(self, loop):
        names = sorted(buffer.name for buffer in touched(loop) if buffer.shape)
        return rewrites.Anticipate(loop.name, self.pick(names), self.pick([-9, 1, 2**40]))

    def settle(self, loop):
        return rewrites.Settle(loop.name)

    def stream(self, loop):
        return rewrites.Stream(loop.name, self.pick([store.buffer.name for store in find(loop, ir.Store)]))

    def rectify(self, loop):
        return rewrites.Rectify(loop.name)

    def tighten(self, loop):
        return rewrites.Tighten(loop.name, self.pick([False, True]))

    def keys(self, loop):
        """Each statement's counter at one depth, or the nearest to that."""
        depth = self.draw.randint(1, 2)
        return [loops_on(path)[:depth][-1].var for _, path in leaves((loop,))]

    def group(self, loop):
        keys, stop = tuple(self.keys(loop)), self.pick([loop.stop, ir.Const(12)])
        return rewrites.Group(loop.name, keys, ir.Const(0), stop, self.pick([2, 3]), self.schedule.fresh("blocks"))

    def separate(self, loop):
        name, at = self.pick(["lt", "ge"]), ir.Const(self.draw.randint(1, 3))
        tests = tuple(build.op(name, key, at) for key in self.keys(loop))
        return rewrites.Separate(loop.name, tests, self.schedule.fresh("later"))

    def mirror(self, loop):
        buffer = self.pick([access.buffer for access in accesses(loop)], ir.Buffer("", DType("int32")))
        order = self.draw.sample(range(len(buffer.shape)), len(buffer.shape))
        return rewrites.Mirror(loop.name, buffer.name, tuple(order), self.schedule.fresh("copy"))

    def precompute(self, loop):
        scalars = sorted(buffer.name for buffer in allocated(loop.body) if not buffer.shape)
        return rewrites.Precompute(loop.name, self.pick(scalars), self.schedule.fresh("table"))

    def postpone(self, loop):
        return rewrites.Postpone(loop.name)

    def unfold(self, loop):
        return rewrites.Unfold(loop.name)

    def reorder(self, loop):
        names = [inner.name for inner in band(loop)[: self.draw.randint(2, 4)]]
        order = self.draw.sample(names, len(names))
        return rewrites.Reorder(loop.name, tuple(order[::-1] if order == names else order) if len(names) > 1 else ())

    def fuse(self, loop):
        return rewrites.Fuse(loop.name, self.schedule.fresh("fused"))

    def fission(self, loop):
        return rewrites.Fission(loop.name, self.pick(range(1, len(loop.body)), 0), self.schedule.fresh("second"))

    def merge(self, loop):
        loops = loops_in(self.schedule.program.body)
        alike = [other.name for other in loops[: loops.index(loop)] if other.stop == loop.stop]
        return rewrites.Merge(loop.name, self.pick(alike[-3:]))

    def expand(self, loop):
        buffers = sorted(allocated(loop.body), key=lambda buffer: buffer.name)
        buffer = self.pick(buffers, ir.Buffer("", DType("int32")))
        return rewrites.Expand(loop.name, buffer.name, self.draw.randint(0, len(buffer.shape)))

    def substitute(self, loop):
        return rewrites.Substitute(loop.name, self.pick(sorted(b.name for b in allocated(loop.body) if not b.shape)))

    def move_axis(self, loop):
        buffer = self.pick(sorted(each.name for each in touched(loop) if len(each.shape) > 1))
        return rewrites.MoveAxis(loop.name, buffer, self.pick([0, 0, 1]), self.schedule.fresh("turned"))

    def privatise(self, loop):
        return rewrites.Privatise(loop.name)

    def pack(self, loop):
        nodes = list(enumerate(node_paths((loop,))))
        wanted = self.pick([ir.Load, ir.Load, ir.Load, ir.Op | ir.Select, ir.Expr])
        number, (node, path) = self.pick([each for each in nodes if isinstance(each[1][0], wanted)] or nodes)
        axes = [inner.name for inner in loops_on(path) if (inner.var in variables(node)) != (self.draw.random() < 0.1)]
        layout, tested = tuple(self.draw.sample(axes, len(axes))), self.draw.random() < 0.3
        return rewrites.Pack(loop.name, number, layout, self.schedule.fresh("packed"), tested)

    def updated(self, loop):
        return self.pick([update.buffer.name for update in find(loop, ir.Update)])

    def hold(self, loop):
        return rewrites.Hold(loop.name, self.updated(loop), self.schedule.fresh("held"))

    def factor(self, loop):
        return rewrites.Factor(loop.name, self.updated(loop), self.schedule.fresh("parts"))

    def locate(self, loop):
        return rewrites.Locate(loop.name, self.schedule.fresh("scoring"), self.schedule.fresh("finding"))

    def parallel(self, loop):
        return rewrites.SetKind(loop.name, LoopKind.PARALLEL, self.pick([1, 2]))

    def vector(self, loop):
        return rewrites.SetKind(loop.name, LoopKind.VECTOR, self.pick([2, 4, 4, 8, 16]))

    def jam(self, loop):
        return rewrites.SetKind(loop.name, LoopKind.JAM, self.pick([2, 2, 3]))


def work(program):
    """Roughly how many statements run."""

    def trips(place, loop):
        most = Ranges.typical(program).within(*loops_on(place.path)).interval(linear.extent(loop))[1]
        return max(most, 0) if most < 2**20 else 8  # the data decides

    most = {loop.name: trips(locate(program, loop.name)[1], loop) for loop in loops_in(program.body)}
    return sum(math.prod(most[loop.name] for loop in loops_on(path)) for _, path in statement_paths(program.body))


def check(source, arrays, strict, symbolic, number):
    """Applies random steps, and gives the names of those that were accepted."""
    schedule, draw = Schedule(prepared(source, arrays, strict, symbolic)), random.Random(number)
    expected, proposer, accepted = outcome(by_interpreter, schedule.program, arrays), Proposer(schedule, draw), []

    def compare(run, program):
        np.testing.assert_equal(outcome(run, program, arrays), expected)

    def tries(step):
        with schedule.attempt():
            schedule.apply(step)
            if isinstance(step, rewrites.Factor) and work(schedule.program) > MOST_WORK:
                raise ScheduleError("copying whole tensors would take the interpreter too long")
            return True
        return False

    try:
        for name in draw.sample(Proposer.STRUCTURE * 2 + Proposer.CHOOSY * 8, draw.randint(3, 20)):
            if any(map(tries, proposer.steps(name))):
                accepted.append(name)
                verify(schedule.program)
                compare(by_interpreter, schedule.program)
        kinds = draw.choices(Proposer.KINDS, k=draw.choice([0, 0, 2, 3, 5]))
        if marked := [name for name in kinds if any(map(tries, proposer.steps(name)))]:
            compare(by_interpreter, run_passes(with_threads_backwards(schedule.program), AFTER_SCHEDULING))
            compare(by_compiler, schedule.program)
    except Exception as error:
        error.add_note("\n".join([source, *map(repr, schedule.steps), show(schedule.program)]))
        raise
    return accepted + marked


NUMBERS = st.integers(0, 2**32)
KERNELS = st.one_of(
    st.tuples(NUMBERS.map(own_kernel), st.just(False)),
    st.booleans().flatmap(lambda strict: st.tuples(kernels(strict), st.just(strict))),
)


def test_every_step_is_refused_or_keeps_the_result():
    accepted, cases = Counter(), []

    @seed(SEED)
    @settings(
        max_examples=CASES, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    @given(KERNELS, st.sampled_from([False, False, True]), NUMBERS)
    def run(kernel, symbolic, number):
        (source, arrays), strict = kernel
        cases.append(source)
        accepted.update(set(check(source, arrays, strict, symbolic, number)))

    run()
    print(f"{len(cases)} cases, {len(set(cases))} kernels; cases that accepted each step: {dict(accepted)}")
    rare = [name for name in Proposer.STRUCTURE + Proposer.CHOOSY + Proposer.KINDS if accepted[name] < CASES // 60]
    assert not rare, "these steps are hardly tested"
