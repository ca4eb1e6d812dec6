"""Gives each product and each overlapping scatter in a backward pass a nest of its own.

One forward loop sends gradients to several tensors, each of which wants another loop order. What a nest needs from
the loops that it leaves is handed over in a tensor, and what its innermost loop computed is computed again.

The tests for NaN stay out of these products, which they would slow several times over.
Behind a branch, a zero cotangent must give zero even where the other factor is infinite or NaN. A sum without those
tests is either the same or NaN. So it runs first, and only the elements that come out as NaN are summed again:

    for i, k, j:  da[i, k] += dc[i, j] * b[k, j]
    for i, k:
        if isnan(da[i, k]):
            da[i, k] = 0
            for j:  da[i, k] += dc[i, j] * (0 if dc[i, j] == 0 and not isfinite(b[k, j]) else b[k, j])
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.contractions import reread_each_other
from hybrid.analysis.dependence import sole_reducer
from hybrid.analysis.places import Guard, Path, Place, band, loops_on, nested
from hybrid.analysis.regions import stretch_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.rebuilding import Names, clone, redirect, transform
from hybrid.ir.traversal import accesses, allocated, bounds_of, find, loops_in, operands, touched, variables
from hybrid.transforms.autodiff.chain_rule import is_element, unguarded
from hybrid.transforms.autodiff.gathers import as_gather, in_phases, overlapping_axes
from hybrid.transforms.autodiff.layout import Layout, Point, Site, with_zero_fills, zeroed
from hybrid.transforms.autodiff.pruning import prune, pruned, writing_only
from hybrid.transforms.autodiff.tapes import Recorder, typical_elements

_MOST_BYTES = 2**26  # to hand over, unless the program's arguments are larger still
FEWEST_TERMS = 2**16  # in a sum, that pay for compiling its repair
_REUSE = 8  # terms for each element, that pay for summing them in a tensor of their own


@dataclass(frozen=True)
class _Sum:
    """What one innermost loop adds to one tensor."""

    target: ir.Buffer
    loop: Point
    updates: list[Site]
    body: ir.Block  # of the loop, with nothing else left in it


def distribute(program: ir.Program, adjoint_loops: Collection[str]) -> ir.Program:
    while True:
        layout = Layout(program)
        sums = _sums(layout, adjoint_loops)
        wishes = ((each, root) for each in sums for root in _roots(layout, each))
        for _, root in sorted(wishes, key=lambda wish: wish[1].number):
            if result := _taken_out(layout, root, [each for each in sums if _can_leave(layout, each, root)]):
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
        each = _Sum(target, loop, updates, pruned(writing_only(work, {target, *allocated(work)}), {target}))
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
    path = each.updates[0].path

    def loop_vars(access: ir.Load | ir.Store | ir.Update) -> set[ir.Var]:
        return variables(access.indices) | {loop.var for loop in loops_on(path[: layout.depth(access.buffer)])}

    free = loop_vars(each.updates[0].access)
    uses = [loop_vars(load) for load in find(each.body, ir.Load) if load.buffer not in allocated(each.body)]
    is_summed = any(loop.var not in free for loop in loops_on(path))
    return is_summed and reread_each_other(uses, free)


def _roots(layout: Layout, each: _Sum) -> list[Point]:
    """The loops that it would gain by leaving."""
    element, overlapping = _elements(each)[0], overlapping_axes(_elements(each), _loops(layout, each))
    shifted, is_product = variables([element[axis] for axis in overlapping]), _is_product(layout, each)
    roots = []
    for point in each.loop.chain:
        loop_var = point.stmt.var if isinstance(point.stmt, ir.For) else None
        if loop_var and (loop_var in shifted or (is_product and loop_var not in variables(element))):
            # It costs nothing to leave the whole of a perfect nest.
            perfect = (o for o in point.outer if isinstance(o.stmt, ir.For) and band(o.stmt)[-1] is each.loop.stmt)
            roots += [root for root in (*perfect, point) if _can_leave(layout, each, root)]
    return roots


def _can_leave(layout: Layout, each: _Sum, root: Point) -> bool:
    if root not in each.loop.chain or layout.depth(each.target) > len(root.path):
        return False
    control = [operand for point in each.loop.chain[len(root.path) :] for operand in operands(point.stmt)]
    return sole_reducer(accesses(root.stmt, each.target)) == "add" and not touched(control) & root.written


def _taken_out(layout: Layout, root: Point, sums: list[_Sum]) -> ir.Program | None:
    """The program with these sums after the loop instead of in it, unless too much would have to be handed over."""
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
    arguments = layout.program.inputs + layout.program.outputs
    handed = allocated(recorder.before[root])
    needed, given = (sum(typical_elements(place, b.shape) * b.dtype.size for b in some) for some in (handed, arguments))
    if recorder.endless or needed > max(_MOST_BYTES, given):
        return None
    removed: dict[Point, ir.Stmt | None] = {update.point: None for each in sums for update in each.updates}
    return with_zero_fills(layout.edited(removed, recorder.before, {root: nests}), sources, names)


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
    """Where it pays, a sum whose terms are tested for NaN runs without the tests, and is repaired afterwards."""
    plain, terms = without_tests(body), _trips(place, path)
    is_long = _trips(Place(place.program), place.path + path) >= FEWEST_TERMS
    if plain != body and is_long and (is_first or terms >= _REUSE * typical_elements(place, target.shape)):
        total = target if is_first else build.twin(target, "_part", names)
        quick, careful = (redirect(each, target, total) for each in (plain, body))
        nests = _nest(place, rectangular(place, path), total, careful, names)
        repairs = [repair for nest in nests if (repair := only_where_nan(place, nest, total))]
        if len(repairs) == len(nests):
            work = (*_nest(place, path, total, quick, names), *clone(sum(repairs, ()), names))
            if is_first:
                return work
            adding = build.for_each(total, names, lambda at: ir.Update(target, at, ir.Load(total, at), "add"))
            return ir.Allocate(total), *zeroed(total, names), *work, *adding
    return _nest(place, path, target, body, names)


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
    gathers = in_phases(place, loops, target, body, names) or as_gather(place, loops, target, body, names)
    return gathers or nested(loops, body)


def without_tests(block: ir.Block) -> ir.Block:
    """Of the factors that are elements of tensors."""
    return transform(block, lambda node: factor if (factor := unguarded(node)) and is_element(factor) else node)


def rectangular(place: Place, path: Path) -> Path:
    """A triangle's loops cover the rectangle around it, under guards, so that they can be put in any order."""
    loops, frames = loops_on(path), list[ir.For | Guard]()
    for frame in path:
        if isinstance(frame, ir.For) and variables(operands(frame)) & {loop.var for loop in loops}:
            first, last = (stretch_of(place, bound, loops) for bound in operands(frame))
            if first and last and not touched(operands(frame)):
                within = build.all_of([build.op("le", frame.start, frame.var), build.op("lt", frame.var, frame.stop)])
                frames += replace(frame, start=first.low, stop=last.high), Guard(within)
                continue
        frames.append(frame)
    return tuple(frames)


def only_where_nan(place: Place, nest: ir.Stmt, target: ir.Buffer) -> ir.Block | None:
    """The nest only adds to the target. It needs outer loops that come to each of its elements once."""
    element, *others = {access.indices for access in accesses(nest, target)}
    moving = variables(element) & {loop.var for loop in loops_in((nest,))}
    free = band(nest)[: len(moving)] if isinstance(nest, ir.For) else []
    is_injective = all(any(Linear.of(index).terms.keys() == {loop_var} for index in element) for loop_var in moving)
    if others or touched(element) or not moving or moving != {loop.var for loop in free} or not is_injective:
        return None
    reset = ir.Store(target, element, build.const(0, target.dtype))
    again = ir.If(build.op("isnan", ir.Load(target, element)), (reset, *free[-1].body))
    return nested(free, [again]) if stays_in_range(place.within(*free), [reset]) else None
