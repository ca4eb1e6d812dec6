"""Gives each product and each overlapping scatter in a backward pass a nest of its own.

One forward loop sends gradients to several tensors, each of which wants another loop order. What a nest needs from
the loops that it leaves is handed over in a tensor, and what its innermost loop computed is computed again.

A sum leaves a loop only if that saves memory traffic. Where much would be handed over, as by the rows of attention,
the loop is strip-mined, and the products follow each strip.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import takewhile

from hybrid.analysis.contractions import reread_each_other
from hybrid.analysis.dependence import sole_reducer
from hybrid.analysis.places import Guard, Path, Place, band, loops_on, nested
from hybrid.analysis.scatters import overlapping_axes
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.powers_of_two import power_of_two_above
from hybrid.ir.rebuilding import Names, clone, redirect, substitute, transform, without_buffers
from hybrid.ir.traversal import (
    accesses,
    allocated,
    bounds_of,
    find,
    loops_in,
    operands,
    results_of,
    touched,
    variables,
    vars_of,
)
from hybrid.transforms.autodiff.layout import Layout, Point, Site, with_zero_fills, zeroed
from hybrid.transforms.autodiff.nan_versioning import only_where_nan, rectangular, scan_of_factors, without_tests
from hybrid.transforms.autodiff.pruning import prune, pruned
from hybrid.transforms.autodiff.tapes import Recorder, typical_elements
from hybrid.transforms.passes.scalars import inline_definitions, is_stable, without_unread
from hybrid.transforms.rewrites.reindexing import as_gather

_MOST_BYTES = 2**26  # to hand over, unless the program's arguments are larger still
STRIP_BYTES = 2**19  # that a strip hands over, where the threads have loops further out to share
_OUTERMOST_STRIP = 8  # times as many, where they have not
SHORTEST_STRIP = 64  # iterations
_FEW_RESULTS, _MANY_TERMS = 16, 2**16
_FEWEST_TASKS = 4
_LONG_SUM = 32  # terms for each element, that pay for loading and storing it
FEWEST_TERMS = 2**16  # in a sum, that pay for compiling its repair
_LEAST_SCALE = 2**-12  # that may move to the other factor, with little risk that this underflows
_REUSE = 8  # terms for each element, that pay for summing them in a tensor of their own


@dataclass(frozen=True)
class _Sum:
    """What one innermost loop adds to one tensor."""

    target: ir.Buffer
    loop: Point
    updates: list[Site]
    body: ir.Block  # of the loop, with nothing else left in it


def distribute(program: ir.Program, adjoint_loops: Collection[str]) -> ir.Program:
    strips: set[ir.Var] = set()  # the loops over them
    while True:
        layout = Layout(program)
        sums = _sums(layout, adjoint_loops)
        roots = {root for each in sums for root in _roots(layout, each)}
        for root in sorted(roots, key=lambda root: root.number):
            if strips & vars_of(loops_in((root.stmt,))):
                continue
            leaving = [each for each in sums if _can_leave(layout, each, root)]
            result, handed = _taken_out(layout, root, leaving)
            is_strip = bool(strips & vars_of(loops_on(root.path)))
            if not is_strip and (outer := _in_strips(layout, root, leaving, handed)):
                strips.add(outer.var)
                program = layout.edited({root: None}, {root: [outer]})
                break
            if handed <= max(_MOST_BYTES, _given(program)):
                program = prune(result)
                break
        else:
            return program


def _sums(layout: Layout, adjoint_loops: Collection[str]) -> list[_Sum]:
    groups: dict[tuple[ir.Buffer, Point], list[Site]] = {}
    for target, writes in layout.writes.items():
        for write in writes:
            loops = [outer for outer in write.point.outer[layout.depth(target) :] if isinstance(outer.stmt, ir.For)]
            if loops and target.shape and loops_on(write.path)[-1].name in adjoint_loops:
                groups.setdefault((target, loops[-1]), []).append(write)
    sums = []
    for (target, loop), updates in groups.items():
        work = tuple(point.stmt for point in loop.blocks[0])
        each = _Sum(target, loop, updates, pruned(without_buffers(work, {*results_of(work)} - {target}), {target}))
        is_plain = not loops_in(each.body) and not touched(each.body) & loop.written - {target, *allocated(work)}
        if is_plain and (_is_product(layout, each) or overlapping_axes(_elements(each), _loops(layout, each))):
            sums.append(each)
    return sums


def _elements(each: _Sum) -> list[tuple[ir.Expr, ...]]:
    return [update.access.indices for update in each.updates]


def _loops(layout: Layout, each: _Sum) -> list[ir.For]:
    return loops_on(each.updates[0].path[layout.depth(each.target) :])


def _is_product(layout: Layout, each: _Sum) -> bool:
    """Whether it is a sum, for which there are two loops that each reread what the other steps through."""
    free, private = _loop_vars(layout, each, each.updates[0].access), allocated(each.body)
    uses = [_loop_vars(layout, each, load) for load in find(each.body, ir.Load) if load.buffer not in private]
    is_summed = any(loop.var not in free for loop in loops_on(each.updates[0].path))
    return is_summed and reread_each_other(uses, free) and not _is_thin(layout, each)


def _is_thin(layout: Layout, each: _Sum) -> bool:
    """Whether it has too few results to pay for handing over its many terms, as a filter's 4x4 matrix has."""
    place = Place(layout.program)
    results, terms = typical_elements(place, each.target.shape), _trips(place, each.updates[0].path)
    return results <= _FEW_RESULTS and terms >= _MANY_TERMS


def _loop_vars(layout: Layout, each: _Sum, access: ir.Load | ir.Store | ir.Update) -> set[ir.Var]:
    """Those on which it depends which element the access reaches."""
    return variables(access.indices) | vars_of(loops_on(each.updates[0].path[: layout.depth(access.buffer)]))


def _roots(layout: Layout, each: _Sum) -> list[Point]:
    """The loops that it would gain by leaving."""
    element, overlapping = _elements(each)[0], overlapping_axes(_elements(each), _loops(layout, each))
    shifted, is_product = variables([element[axis] for axis in overlapping]), _is_product(layout, each)
    roots = []
    for point in each.loop.chain[_depth_to_stay_at(layout, each) :]:
        loop_var = point.stmt.var if isinstance(point.stmt, ir.For) else None
        if loop_var and (loop_var in shifted or (is_product and loop_var not in variables(element))):
            # It costs nothing to leave the whole of a perfect nest.
            perfect = (o for o in point.outer if isinstance(o.stmt, ir.For) and band(o.stmt)[-1] is each.loop.stmt)
            roots += [root for root in (*perfect, point) if _can_leave(layout, each, root)]
    return roots


def _depth_to_stay_at(layout: Layout, each: _Sum) -> int:
    """That of its own nest, if it is a whole matrix product there, and no larger than what it would hand over."""
    chain, element = each.loop.chain, variables(_elements(each)[0])
    # The nest ends where a loop has other loops beside those that lead to the sum.
    own = [point for at, point in enumerate(chain) if len(loops_in((point.stmt,))) == len(chain) - at]
    if not own:
        return 0
    place = layout.place(own[0])
    loops = [point.stmt for point in chain[len(place.path) :] if isinstance(point.stmt, ir.For)]
    free, loads = [loop for loop in loops if loop.var in element], find(each.body, ir.Load)

    def count(some: Collection[ir.Var]) -> int:
        return _trips(place, tuple(loop for loop in loops if loop.var in some))

    if variables(bounds_of(loops)) & vars_of(loops) or not _has_tasks(place, element):
        return 0
    uses = {load: _loop_vars(layout, each, load) for load in loads if load.buffer not in allocated(each.body)}
    handed = sum(count(used) for load, used in uses.items() if load.buffer not in layout.program.inputs)
    is_whole = reread_each_other(list(uses.values()), vars_of(free)) and count(vars_of(loops) - element) >= _LONG_SUM
    return len(own[0].path) if is_whole and 2 * handed >= count(element) else 0


def _has_tasks(place: Place, apart: Collection[ir.Var]) -> bool:
    """Whether the outermost loops, for as long as they are among these, have iterations enough for threads."""
    outermost = tuple(takewhile(lambda loop: loop.var in apart, loops_on(place.path)))
    return _trips(Place(place.program), outermost) >= _FEWEST_TASKS


def _can_leave(layout: Layout, each: _Sum, root: Point) -> bool:
    if root not in each.loop.chain or layout.depth(each.target) > len(root.path):
        return False
    control = [operand for point in each.loop.chain[len(root.path) :] for operand in operands(point.stmt)]
    return sole_reducer(accesses(root.stmt, each.target)) == "add" and not touched(control) & root.written


def _taken_out(layout: Layout, root: Point, sums: list[_Sum]) -> tuple[ir.Program, float]:
    """The program with these sums after the loop instead of in it, and the bytes that are handed over."""
    names, depth, place = Names(layout.program), len(root.path), layout.place(root)
    recorder, sources = Recorder(layout, names), set()
    nests: list[ir.Stmt] = []
    for each in sums:

        def handed_over(node: ir.Expr | ir.Stmt, each: _Sum = each) -> ir.Expr | ir.Stmt:
            if not isinstance(node, ir.Load) or node.buffer not in root.written - allocated(each.body):
                return node
            sources.add(node.buffer)
            around = each.loop.chain[max(depth, layout.depth(node.buffer)) :]
            anchor = next(point for point in around if node.buffer not in point.written)
            slab = recorder.slab(Site(each.updates[0].point, node), anchor)
            return recorder.copy_slab(slab, anchor, depth, node.indices)

        body, path = transform(each.body, handed_over), each.updates[0].path[depth : len(each.loop.path) + 1]
        nests += clone(_quickest(place, path, each.target, body, _comes_first(layout, each, root), names), names)
    handed = math.inf if recorder.endless else _bytes(place, allocated(recorder.before[root]))
    removed: dict[Point, ir.Stmt | None] = {update.point: None for each in sums for update in each.updates}
    return with_zero_fills(layout.edited(removed, recorder.before, {root: nests}), sources, names), handed


def _bytes(place: Place, buffers: Collection[ir.Buffer]) -> int:
    return sum(typical_elements(place, buffer.shape) * buffer.dtype.size for buffer in buffers)


def _given(program: ir.Program) -> int:
    return _bytes(Place(program), program.inputs + program.outputs)


def _in_strips(layout: Layout, root: Point, sums: list[_Sum], handed: float) -> ir.For | None:
    """A loop over strips of the root, if the whole of it would hand over several times too much."""
    loop, place, program = root.stmt, layout.place(root), layout.program
    assert isinstance(loop, ir.For)
    if handed == math.inf or any(overlapping_axes(_elements(each), _loops(layout, each)) for each in sums):
        return None
    if touched(operands(loop)) or not place.ranges.can_count(loop):
        return None
    is_inner = all(_has_tasks(place, variables(_elements(each)[0])) for each in sums)
    most = STRIP_BYTES if is_inner else max(_OUTERMOST_STRIP * STRIP_BYTES, _given(program))
    trips = _trips(place, (loop,))
    length = max(SHORTEST_STRIP, power_of_two_above(math.ceil(trips * most / max(handed, 1))))
    if 2 * length > trips:
        return None
    strip = ir.Var(Names(program).fresh(f"{loop.name}_strip"))
    done, extent = linear.mul(strip, length), linear.extent(loop)
    is_even = isinstance(extent, ir.Const) and extent.value % length == 0
    stop = ir.Const(length) if is_even else build.op("min", ir.Const(length), linear.sub(extent, done))
    body = substitute(loop.body, {loop.var: linear.add(loop.start, done, loop.var)})
    inner = replace(loop, start=build.ZERO, stop=stop, body=body)
    return ir.For(strip, build.ZERO, linear.ceil_div(extent, length), (inner,), span=loop.span)


def _comes_first(layout: Layout, each: _Sum, root: Point) -> bool:
    """Whether the elements that the sum can reach, on its way through the root, hold only zeros without it."""
    depth, own = layout.depth(each.target), {update.point for update in each.updates}
    others = (write for write in layout.writes[each.target] if write.point not in own)
    earlier = (write.access for write in others if write.point.chain[depth].number <= root.chain[depth].number)
    picked = [set(indices) for indices in zip(*_elements(each), strict=True)]
    is_revisited = any({loop.var} not in picked for loop in loops_on(root.path[depth:]))
    zero = build.const(0, each.target.dtype)
    return not is_revisited and all(isinstance(write, ir.Store) and write.value == zero for write in earlier)


def _quickest(place: Place, path: Path, target: ir.Buffer, body: ir.Block, is_first: bool, names: Names) -> ir.Block:
    """Where it pays, a sum whose terms are tested for NaN runs without the tests."""
    quick = None
    if without_tests(body) != body and _trips(Place(place.program), place.path + path) >= FEWEST_TERMS:
        quick = _repaired(place, path, target, body, names) if is_first else None
        quick = quick or _versioned(place, path, target, body, names)
        if not (quick or is_first) and _trips(place, path) >= _REUSE * typical_elements(place, target.shape):
            total = build.twin(target, "_part", names)
            if work := _repaired(place, path, total, redirect(body, target, total), names):
                adding = build.for_each(total, names, lambda at: ir.Update(target, at, ir.Load(total, at), "add"))
                quick = ir.Allocate(total), *zeroed(total, names), *work, *adding
    return quick or _nest(place, path, target, body, names)


def _repaired(place: Place, path: Path, target: ir.Buffer, body: ir.Block, names: Names) -> ir.Block | None:
    """For a target that holds only zeros."""
    nests = _nest(place, rectangular(place, path), target, body, names)
    repairs = [repair for nest in nests if (repair := only_where_nan(place, nest, target))]
    if len(repairs) < len(nests):
        return None
    return *_nest(place, path, target, _as_plain_product(place, path, body), names), *clone(sum(repairs, ()), names)


def _versioned(place: Place, path: Path, target: ir.Buffer, body: ir.Block, names: Names) -> ir.Block | None:
    """For a nest that is a whole product, and so has far more terms than factors."""
    suspect, element = ir.Buffer(names.fresh("suspect"), BOOL), variables(accesses(body, target)[0].indices)
    uses = [variables(load) for load in find(body, ir.Load)]
    scans = reread_each_other(uses, element & vars_of(loops_on(path))) and scan_of_factors(place, path, body, suspect)
    if not scans or any(_REUSE * _trips(place, tuple(loops_in((scan,)))) > _trips(place, path) for scan in scans):
        return None
    bodies = _as_plain_product(place, path, body), body
    quick, careful = (clone(_nest(place, path, target, each, names), names) for each in bodies)
    start = ir.Allocate(suspect), ir.Store(suspect, (), build.FALSE)
    choice = ir.If(build.op("invert", ir.Load(suspect)), quick, careful, is_likely=True)
    return *start, *(new for scan in scans for new in clone((scan,), names)), choice


def _as_plain_product(place: Place, path: Path, body: ir.Block) -> ir.Block:
    """Without the tests for NaN, and with a constant scale on the smaller factor, so that the larger needs no copy."""

    def size(load: ir.Load) -> int:
        loops = loops_on(rectangular(place, path))
        return typical_elements(place, [linear.extent(loop) for loop in loops if loop.var in variables(load)])

    def rescaled(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        match node:
            case ir.Op("mul", (ir.Op("mul", (ir.Load() as a, ir.Const() as scale)), ir.Load() as b)):
                if node.dtype.is_float and size(a) > size(b) and _LEAST_SCALE <= abs(scale.value) <= 1:
                    return build.op("mul", a, build.op("mul", b, scale))
        return node

    scalars = inline_definitions(body, lambda store, stretch: store.value if is_stable(store, stretch) else None)
    return transform(without_unread(without_tests(scalars), allocated(body)), rescaled)


def _trips(place: Place, path: Path) -> int:
    return typical_elements(place, [linear.extent(loop) for loop in loops_on(rectangular(place, path))])


def _nest(place: Place, path: Path, target: ir.Buffer, body: ir.Block, names: Names) -> ir.Block:
    """Where the bounds allow it, a perfect nest with the loops over the target's elements outermost."""
    loops, element = loops_on(path), accesses(body, target)[0].indices
    bounds = bounds_of(loops)
    if touched(bounds) or variables(bounds) & {loop.var for loop in loops}:
        return nested(path, body)
    axes = {loop_var: axis for axis, index in enumerate(element) for loop_var in variables(index)}
    loops.sort(key=lambda loop: axes.get(loop.var, len(element)))
    body = nested([frame for frame in path if isinstance(frame, Guard)], body)
    overlapping = overlapping_axes([update.indices for update in accesses(body, target)], loops)
    if not (gather := as_gather(place, loops, target, overlapping, body, names)):
        return nested(loops, body)
    total = ir.Buffer(names.fresh(f"{target.name}_sum"), target.dtype)
    start = ir.Allocate(total), ir.Store(total, (), build.const(0, total.dtype))
    result = ir.Update(target, gather.element, ir.Load(total), "add", span=accesses(body, target)[0].span)
    return nested(gather.free, (*start, *redirect(gather.terms, target, total, lambda _: ()), result))
