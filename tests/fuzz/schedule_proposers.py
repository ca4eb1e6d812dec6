"""For each rewrite, a way to propose it at a loop. A new one needs a row in `PROPOSERS`, here or in a module beside.

A rewrite with several forms has a further row for each, under a name.

A proposal is well formed more often than not. A proposer never asks whether it is legal: that is the step's own job,
and the thing under test.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from hybrid.analysis.places import band, leaves, loops_on, node_paths
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT32
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated, find, loops_in, statements, touched, variables, written
from hybrid.planning.gpu.nests import swept_axes
from hybrid.planning.schedule import Schedule
from hybrid.transforms import rewrites as r
from hybrid.transforms.rewrites.staging import work_for
from tests.support import schedule_programs as programs
from tests.support.scheduling import prepared

NO_BUFFER = ir.Buffer("", INT32)
CPU_KINDS = (LoopKind.PARALLEL, LoopKind.VECTOR, LoopKind.VECTOR, LoopKind.JAM, LoopKind.UNROLL)
# Each has the same meaning as its code, which works in another order. So it goes wrong if the boxes overlap.
INTRINSICS = (
    ("for e in range(len(o)): o[e] = u[e] + v[e]", "o[:] = v\n for e in reversed(range(len(o))): o[e] += u[e]"),
    ("for e in range(len(u)): o[0] += u[e] * v[e]", "for e in reversed(range(len(u))): o[0] += v[e] * u[e]"),
)


@dataclass(frozen=True)
class Site:
    """A loop to propose a step for, and random choices among what is in and around it."""

    schedule: Schedule
    loop: ir.For
    draw: random.Random
    on_gpu: bool = False
    faults: bool = False  # whether the program does, on the inputs that it is tested with

    @property
    def name(self):
        return self.loop.name

    def pick(self, items, default=""):
        return self.draw.choice(items) if items else default

    def chance(self, probability=0.5):
        return self.draw.random() < probability

    def shuffled(self, items):
        return tuple(self.draw.sample(items, len(items)))

    def fresh(self, wanted):
        """Now and then a name that is taken."""
        return self.name if self.chance(0.01) else self.schedule.fresh(wanted)

    def factor(self):
        return self.pick([1, 2, 2, 2, 3, 3, 4, 4, 8, 0])

    def around(self):
        return loops_on(self.schedule.find(self.name)[1].path)

    def inside(self):
        return [inner.name for inner in loops_in(self.loop.body)]

    def index(self):
        """A small number, perhaps added to a size or a counter. The loop's own counter is never allowed."""
        terms = [loop.var for loop in self.around()] + [size for size, _ in self.schedule.program.sizes]
        term = self.loop.var if self.chance(0.05) else self.pick([0, 0, *terms])
        return linear.add(term, self.draw.randint(-1, 4))

    def neighbour(self, earlier=False):
        """Usually a loop at the same depth."""
        loops, depth = loops_in(self.schedule.program.body), len(self.around())
        others = loops[: loops.index(self.loop)] if earlier else [loop for loop in loops if loop is not self.loop]
        level = [loop for loop in others if len(loops_on(self.schedule.find(loop.name)[1].path)) == depth]
        near = level[-3:] if earlier else level
        return self.pick([loop.name for loop in (near if self.chance(0.9) else others)])

    def buffer(self, among, ranks=range(9)):
        """Usually one of these, and otherwise any that the loop touches."""
        among = among if self.chance(0.9) else touched(self.loop)
        return self.pick(sorted((each for each in among if len(each.shape) in ranks), key=repr), NO_BUFFER)

    def private(self, ranks=range(9)):
        return self.buffer(allocated(self.loop.body), ranks)

    def tensor(self):
        return self.buffer(touched(self.loop), range(1, 9))

    def target(self, kind):
        """The name of a buffer that a statement of this kind writes."""
        return self.buffer({stmt.buffer for stmt in find(self.loop, kind)}).name

    def keys(self):
        """Each statement's counter at one depth, or the nearest to that."""
        depth = self.draw.randint(1, 2)
        return tuple(loops_on(path)[:depth][-1].var for _, path in leaves((self.loop,)))

    def lazy(self):
        """A lazy step is allowed to lose a fault."""
        return not self.faults and self.chance()


def reorder(site):
    names = tuple(inner.name for inner in band(site.loop)[: site.draw.randint(2, 4)])
    order = site.shuffled(names)
    return r.Reorder(site.name, order[::-1] if order == names else order)


def split(site, factor=None, **form):
    factor = site.factor() if factor is None else factor
    return r.Split(site.name, factor, site.fresh("outer"), site.fresh("inner"), **form)


def any_split(site):
    factor = site.index() if site.chance() else site.factor()
    return split(site, factor, by=site.pick(list(r.By)), tail=site.pick(list(r.Tail)), granule=site.pick([1, 1, 2, 0]))


def move(site):
    before, after = map(len, site.schedule.neighbours(site.name))
    order = list(range(before + 1 + after + site.chance(0.05)))
    for _ in range(site.draw.randint(1, 2)):
        order.insert(site.draw.randrange(len(order)), order.pop(site.pick([before, site.draw.randrange(len(order))])))
    return r.Move(site.name, tuple(order))


def group(site):
    stop = site.pick([site.loop.stop, ir.Const(12)])
    return r.Group(site.name, site.keys(), ir.Const(site.pick([0, 0, 1])), stop, site.factor(), site.fresh("blocks"))


def separate(site):
    name, at = site.pick(["lt", "ge"]), ir.Const(site.draw.randint(1, 3))
    return r.Separate(site.name, tuple(build.op(name, key, at) for key in site.keys()), site.fresh("later"))


def enclose(site):
    numbers = [number for number, stmt in enumerate(statements(site.schedule.program.body)) if stmt is site.loop]
    return r.Enclose(site.fresh("once"), numbers[0] + site.draw.randint(-2, 2), site.draw.randint(1, 4))


def specialise(site):
    inner = site.shuffled(site.inside())
    return r.Specialise(site.name, inner[: site.pick([1, 1, 2])])


def speculate(site):
    return r.Speculate(site.name, tuple(loop.name for loop in site.around()[-site.draw.randint(1, 3) :]))


def expand(site):
    buffer = site.private()
    return r.Expand(site.name, buffer.name, site.draw.randint(0, len(buffer.shape)), aligned=site.chance(0.3))


def pack(site):
    nodes = list(enumerate(node_paths((site.loop,))))
    wanted = site.pick([ir.Load, ir.Load, ir.Load, ir.Op | ir.Select, ir.Expr])
    number, (node, path) = site.pick([each for each in nodes if isinstance(each[1][0], wanted)] or nodes)
    axes = [inner.name for inner in loops_on(path) if (inner.var in variables(node)) != site.chance(0.1)]
    return r.Pack(site.name, number, site.shuffled(axes), site.fresh("packed"), tested=site.chance(0.3))


def pack_scalar(site):
    scalar = site.private([0])
    paths = [path for node, path in node_paths((site.loop,)) if node == ir.Allocate(scalar)]
    used = variables(work_for(scalar, site.loop.body))
    axes = [inner.name for path in paths for inner in loops_on(path) if (inner.var in used) != site.chance(0.1)]
    return r.Pack(site.name, scalar.name, site.shuffled(axes), site.fresh("table"), tested=site.chance(0.1))


def transposed(site, tight):
    buffer = site.tensor()
    return r.Stage(site.name, buffer.name, site.fresh("copy"), site.shuffled(range(len(buffer.shape))), tight)


def partial_result(site):
    buffer = site.buffer({update.buffer for update in find(site.loop, ir.Update)})
    axes = tuple(range(len(buffer.shape) * site.chance()))
    return r.Stage(site.name, buffer.name, site.fresh("part"), axes, each_iteration=site.chance(), partial=True)


def any_stage(site):
    buffer = site.buffer(written(site.loop.body) if site.chance() else touched(site.loop))
    axes = site.shuffled([axis for axis in range(len(buffer.shape)) if site.chance(0.6)])
    return r.Stage(site.name, buffer.name, site.fresh("copy"), axes, site.chance(), site.chance(), site.chance(0.2))


def each_slice(site):
    buffer = site.buffer(written(site.loop.body) if site.chance() else touched(site.loop))
    any_axes = tuple(axis for axis in range(len(buffer.shape)) if site.chance())
    axes = swept_axes(site.loop.body, buffer) if site.chance(0.7) else any_axes
    return r.Stage(site.name, buffer.name, site.fresh("slice"), axes, each_iteration=True)


def relayout(site):
    buffer = site.private(range(1, 9))
    extents = [extent.value if isinstance(extent, ir.Const) else 9 for extent in buffer.shape]
    low = site.pick([2, 3, 4])
    high = -(-math.prod(extents[-1:]) // low) - site.chance(0.2)
    digits = site.pick([extents, [*extents[:-1], high, low], [math.prod(extents)], extents[::-1]])
    return r.Relayout(
        site.name, buffer.name, tuple(digits), site.shuffled(range(len(digits))), site.pick([0, 0, 1, -1])
    )


def prefetch(site):
    nests = [stmt.name for stmt in site.loop.body if isinstance(stmt, ir.For)]
    nests = nests[site.chance(0.1) :][: site.pick([1, 1, 2])]
    buffers = tuple(site.pick(["", site.fresh("next")]) for _ in nests)
    return r.Pipeline(site.name, tuple(nests), buffers, site.pick([2, 2, 3, 4, 1]))


def compute_at(site):
    loops = loops_in(site.schedule.program.body)
    later = loops[loops.index(site.loop) + 1 + len(site.inside()) :]
    readers = [loop.name for loop in later if touched(loop) & written(site.loop.body) or site.chance(0.1)]
    return r.ComputeAt(site.name, site.pick(["", *readers]), site.lazy())


def shrink(site):
    temporaries = touched(site.loop) & allocated(site.schedule.program.body)
    return r.Shrink(site.name, site.buffer(temporaries, range(1, 9)).name)


def group_terms(site):
    reduction = site.pick(site.inside(), site.name)
    along = site.pick([loop.name for loop in site.schedule.band(reduction)])
    return r.GroupTerms(site.name, reduction, along, site.pick([2, 2, 4, 4, 3]))


@cache
def intrinsic(number, length):
    arrays = [np.zeros(1 if number else length, "int32"), *np.zeros((2, length), "int32")]
    return [prepared(f"def f(o, u, v):\n {body}", arrays, False, symbolic=False) for body in INTRINSICS[number]]


def tensorize(site):
    trips = linear.extent(site.loop)
    length = trips.value if isinstance(trips, ir.Const) and 2 <= trips.value < 20 and site.chance(0.9) else 4
    return r.Tensorize(site.name, *intrinsic(site.draw.randrange(len(INTRINSICS)), length))


def set_kind(site):
    kinds = CPU_KINDS
    if site.on_gpu:
        in_launch = any(loop.kind is LoopKind.BLOCK for loop in site.around())
        usual = LoopKind.THREAD if in_launch else LoopKind.BLOCK
        kinds = (*[usual] * 6, *ir.GPU_KINDS, LoopKind.UNROLL)
    kind = site.pick(kinds)
    widths = {LoopKind.VECTOR: [2, 4, 4, 8, 16, 3], LoopKind.THREAD: [2, 4, 4, 3], LoopKind.BLOCK: [1]}
    return r.SetKind(site.name, kind, site.pick(widths.get(kind, [1, 2, 2, 3])))


def name_value(site):
    at = site.draw.randrange(len(site.loop.body))
    values = [node for node, _ in node_paths(site.loop.body[at : at + 1]) if isinstance(node, ir.Op | ir.Load)]
    return r.NameValue(site.name, at, site.pick(values, build.ZERO), site.fresh("named"))


@dataclass(frozen=True)
class Proposer:
    propose: Callable[[Site], r.Step]
    suits: tuple = ()  # the families of programs that it is tried on most, if not all alike
    after: tuple = ()  # the rewrites that make work for it


def plain(kind, *names):
    """For a step that has nothing to choose but its loop, and new names."""
    return lambda site: kind(site.name, *map(site.fresh, names))


ACCUMULATIONS = (programs.neighbours, programs.kernels, programs.partly_written)
PROPOSERS = {
    # How a loop counts
    r.Split: Proposer(split),
    "Split by a size": Proposer(lambda s: split(s, s.index())),
    "Split under a guard": Proposer(
        lambda s: split(s, s.index(), by=s.pick([r.By.LENGTH, r.By.PARTS]), tail=r.Tail.GUARD)
    ),
    "Split clamped": Proposer(
        lambda s: split(s, tail=r.Tail.CLAMP, granule=s.pick([1, 1, 2])), (programs.rows, programs.neighbours)
    ),
    "Split masked": Proposer(lambda s: split(s, tail=r.Tail.MASK), (programs.rows, programs.neighbours, programs.dots)),
    "Split cyclically": Proposer(lambda s: split(s, by=r.By.CYCLE, tail=s.pick([r.Tail.SHORTEN, r.Tail.GUARD]))),
    "Split in any way": Proposer(any_split),
    r.Collapse: Proposer(plain(r.Collapse, "collapsed")),
    "Collapse tiles": Proposer(plain(r.Collapse, "joined"), (programs.ragged, programs.neighbours), after=(r.Split,)),
    r.Reorder: Proposer(reorder, (programs.neighbours, programs.recurrences)),
    r.Cut: Proposer(lambda s: r.Cut(s.name, s.index(), s.fresh("rest"))),
    r.Partition: Proposer(lambda s: r.Partition(s.name, s.factor(), s.fresh("blocks")), ACCUMULATIONS),
    r.Shift: Proposer(lambda s: r.Shift(s.name, s.pick([-3, -1, 1, 2, 2**63 - 3]))),
    r.Widen: Proposer(lambda s: r.Widen(s.name, s.neighbour()), (programs.sequences, programs.stages)),
    r.Pad: Proposer(lambda s: r.Pad(s.name, s.chance()), (programs.ragged, programs.neighbours), after=(r.Split,)),
    r.Align: Proposer(lambda s: r.Align(s.name, s.chance()), (programs.neighbours, programs.ragged)),
    r.ZeroPad: Proposer(lambda s: r.ZeroPad(s.name, s.factor()), (programs.halves, programs.dots)),
    r.PlainSum: Proposer(lambda s: r.PlainSum(s.name, s.fresh("part"), s.chance()), (programs.dots,)),
    r.Limit: Proposer(plain(r.Limit, "length"), (programs.lengths, programs.contractions)),
    # Which statements share a loop, and their order
    r.Fission: Proposer(
        lambda s: r.Fission(s.name, s.pick(range(1, len(s.loop.body)), 0), s.fresh("second")), after=(r.Expand,)
    ),
    r.Fuse: Proposer(lambda s: r.Fuse(s.name, s.neighbour(earlier=True)), (programs.neighbours, programs.stages)),
    r.Group: Proposer(group, (programs.neighbours, programs.recurrences)),
    r.Separate: Proposer(separate, (programs.neighbours, programs.recurrences)),
    r.Narrow: Proposer(plain(r.Narrow), (programs.neighbours, programs.recurrences), after=(r.Cut, r.Rectify)),
    r.Move: Proposer(move, (programs.sequences, programs.neighbours)),
    r.Enclose: Proposer(enclose),
    r.Inline: Proposer(lambda s: r.Inline(s.name, s.lazy()), (programs.temporaries, programs.stages)),
    r.ComputeAt: Proposer(compute_at, (programs.temporaries, programs.stages), after=(r.Split,)),
    r.Pipeline: Proposer(prefetch, (programs.tiles,), after=(r.Pack,)),
    # Tests and edges
    r.Rectify: Proposer(plain(r.Rectify), (programs.contractions, programs.recurrences)),
    r.Tighten: Proposer(lambda s: r.Tighten(s.name, s.chance()), (programs.contractions,), after=(r.Rectify,)),
    r.Simplify: Proposer(plain(r.Simplify), after=("Split under a guard", r.Rectify)),
    r.Skip: Proposer(plain(r.Skip), (programs.contractions, programs.branches), after=(r.Rectify, r.Split)),
    r.Speculate: Proposer(speculate, (programs.contractions,), after=(r.Rectify,)),
    r.EliminateGuards: Proposer(plain(r.EliminateGuards), (programs.neighbours, programs.branches), after=(r.Cut,)),
    r.Specialise: Proposer(specialise, (programs.ragged, programs.neighbours), after=(r.Split,)),
    r.Sink: Proposer(plain(r.Sink), (programs.branches,)),
    r.PredicateLoads: Proposer(
        plain(r.PredicateLoads), (programs.branches, programs.contractions), after=("Split under a guard",)
    ),
    # Where values are kept
    r.Expand: Proposer(expand, (programs.tiles, programs.rows, programs.kernels)),
    r.StoreNarrow: Proposer(
        lambda s: r.StoreNarrow(s.name, s.pick(sorted(b.name for b in touched(s.loop)))), (programs.widened,)
    ),
    r.Shrink: Proposer(shrink, (programs.temporaries,), after=(r.Fuse,)),
    r.Relayout: Proposer(relayout, (programs.tiles,), after=(r.Pack,)),
    r.Pack: Proposer(pack),
    "Pack a scalar": Proposer(pack_scalar, (programs.sums,)),
    r.Stage: Proposer(any_stage),
    "Stage a box": Proposer(lambda s: transposed(s, tight=True)),
    "Stage transposed": Proposer(lambda s: transposed(s, tight=False)),
    "Stage a slice": Proposer(each_slice, (programs.rows, programs.branches, *ACCUMULATIONS)),
    "Stage an element": Proposer(lambda s: r.Stage(s.name, s.target(ir.Update), s.fresh("held")), ACCUMULATIONS),
    "Stage a partial result": Proposer(partial_result, ACCUMULATIONS),
    r.Substitute: Proposer(lambda s: r.Substitute(s.name, s.private([0]).name), (programs.sums, programs.neighbours)),
    r.Rename: Proposer(
        lambda s: r.Rename(s.name, s.private([0]).name, s.fresh("renewed")),
        (programs.overwrites,),
        after=("Stage a slice",),
    ),
    # What is computed
    r.NameValue: Proposer(name_value, (programs.neighbours,)),
    r.Unfold: Proposer(plain(r.Unfold), (programs.sums,)),
    r.Locate: Proposer(plain(r.Locate, "scoring", "finding"), (programs.searches, programs.kernels)),
    r.VersionOnNan: Proposer(plain(r.VersionOnNan, "careful"), (programs.contractions,)),
    r.GroupTerms: Proposer(group_terms, (programs.dot_products,)),
    r.Tensorize: Proposer(tensorize, (programs.vectors,), after=("Split under a guard",)),
    # How a loop runs
    r.SetKind: Proposer(set_kind),
    "Lanes that share elements": Proposer(
        lambda s: r.SetKind(s.name, LoopKind.VECTOR, s.pick([2, 4, 8]), atomic=True), (programs.neighbours,)
    ),
    "Lanes that load before they store": Proposer(
        lambda s: r.SetKind(s.name, LoopKind.VECTOR, s.pick([2, 4, 8])), (programs.in_place,), after=(r.NameValue,)
    ),
    r.Unschedule: Proposer(plain(r.Unschedule), (programs.neighbours,)),
    r.NonTemporal: Proposer(lambda s: r.NonTemporal(s.name, s.target(ir.Store))),
    r.Prefetch: Proposer(lambda s: r.Prefetch(s.name, s.tensor().name, s.pick([-9, 1, 2**40])), after=(r.SetKind,)),
}
