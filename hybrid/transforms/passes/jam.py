"""Writes out each unrolled or jammed loop: `width` copies of its body. Jammed copies share their inner loops."""

from dataclasses import replace
from itertools import chain

from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, clone, replace_each, substitute
from hybrid.ir.traversal import find, jumps, loops_in, touched


def unroll_and_jam(program: ir.Program) -> ir.Program:
    names, ranges = Names(program), Ranges.of(program).within(*loops_in(program.body))

    def change(loop: ir.For) -> ir.Block:
        is_written_out = loop.kind in (ir.LoopKind.JAM, ir.LoopKind.UNROLL)
        return _write_out(loop, ranges.tails(loop, loop.width), names) if is_written_out else (loop,)

    return replace(program, body=replace_each(program.body, ir.For, change))


def _write_out(loop: ir.For, tails: set[int] | None, names: Names) -> ir.Block:
    def copies(first: ir.Expr, count: int) -> ir.Block:
        bodies = [substitute(clone(loop.body, names), {loop.var: linear.add(first, row)}) for row in range(count)]
        return _interleave(bodies, names) if loop.kind is ir.LoopKind.JAM else tuple(chain.from_iterable(bodies))

    width = ir.Const(loop.width)
    trips = linear.sub(build.op("max", loop.start, loop.stop), loop.start)
    groups, group = build.op("floordiv", trips, width), ir.Var(names.fresh(loop.name))
    whole = copies(linear.add(loop.start, linear.mul(group, width)), loop.width)
    main = ir.For(group, build.ZERO, groups, whole, span=loop.span)
    rest = linear.add(loop.start, linear.mul(groups, width))
    if tails is None or len(tails) > 1:
        return main, replace(loop, start=rest, kind=ir.LoopKind.SERIAL, width=1)
    left = build.op("mod", trips, width)
    return main, *(ir.If(build.op("eq", left, ir.Const(n)), copies(rest, n), span=loop.span) for n in tails)


def _interleave(bodies: list[ir.Block], names: Names) -> ir.Block:
    result: list[ir.Stmt] = []
    for row in zip(*bodies, strict=True):
        first = row[0]
        loops = [stmt for stmt in row if isinstance(stmt, ir.For) and not jumps(stmt.body)]
        branches = [stmt for stmt in row if isinstance(stmt, ir.If)]
        if isinstance(first, ir.For) and len({(loop.start, loop.stop) for loop in loops}) == 1:
            shared = _interleave([substitute(loop.body, {loop.var: first.var}) for loop in loops], names)
            result.append(replace(first, body=shared))
        elif len(loops) == len(row) and all(map(_can_be_cut, loops)):
            result += _ragged(loops, names)
        elif isinstance(first, ir.If) and len({branch.condition for branch in branches}) == 1:
            then = _interleave([branch.then for branch in branches], names)
            otherwise = _interleave([branch.otherwise for branch in branches], names)
            result.append(replace(first, then=then, otherwise=otherwise))
        elif isinstance(first, ir.Store) and first.indices and _reads_neighbours(first.value):
            result += _loads_first([stmt for stmt in row if isinstance(stmt, ir.Store)], names)
        else:
            result += row
    return tuple(result)


def _reads_neighbours(value: ir.Expr) -> bool:
    elements = {load for load in find(value, ir.Load) if load.indices}
    return len(elements) > len({load.buffer for load in elements})


def _loads_first(stores: list[ir.Store], names: Names) -> ir.Block:
    """LLVM does not know that tensors are apart, and would load again after each store what the copies share."""
    values = [ir.Buffer(names.fresh(f"{store.buffer.name}_row"), store.buffer.dtype) for store in stores]
    pairs = list(zip(values, stores, strict=True))
    computed = [ir.Store(value, (), store.value, span=store.span) for value, store in pairs]
    return *map(ir.Allocate, values), *computed, *(replace(store, value=ir.Load(value)) for value, store in pairs)


def _can_be_cut(loop: ir.For) -> bool:
    return loop.kind is ir.LoopKind.SERIAL and not touched((loop.start, loop.stop))


def _ragged(loops: list[ir.For], names: Names) -> ir.Block:
    """The copies share the range that they have in common. Each runs alone before it and after it."""
    starts, stops = [loop.start for loop in loops], [loop.stop for loop in loops]
    start, stop = linear.extreme("max", starts), linear.extreme("min", stops)
    heads = [replace(loop, stop=build.op("min", loop.stop, start)) for loop in loops if loop.start != start]
    tails = [replace(loop, start=build.op("max", start, stop)) for loop in loops if loop.stop != stop]
    common = _interleave([(replace(loop, start=start, stop=stop),) for loop in loops], names)
    return *clone(heads, names), *common, *clone(tails, names)
