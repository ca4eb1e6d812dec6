"""Cuts the chains of sums that are kept in tensors, such as column sums, scatters and a GPU block's register tile.

Where every iteration adds to the same elements, it adds to a part, which joins the total now and then. On the CPU,
and within one thread of a GPU, each element gets a second one for the compensation of Kahan's summation. An atomic
addition cannot be compensated, so a float32 tensor that many lanes, blocks or launches add to gets a float64 twin.
"""

import math
from dataclasses import replace
from functools import partial

from hybrid.analysis.places import Place, loops_on, map_nested, nested, statement_paths
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64, DType
from hybrid.ir.nodes import LoopKind, in_register
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.rebuilding import Names, clone, map_accesses, map_blocks, redirect
from hybrid.ir.traversal import accesses, allocated, jumps, loops_in, may_fault, touched, variables, written
from hybrid.transforms.passes.summation import chains
from hybrid.transforms.passes.summation.chains import Loop, Sum

_IN_A_THREAD = 64  # elements
_FAR = 2**19  # elements, from which a scatter's compensations are out of a core's own caches
_FILL_BYTES = 64
_AT_ONCE = 16  # terms, that tensor cores add
_THREADS = 256


def restart_staged_sums(program: ir.Program) -> ir.Program:
    """`s = y[i]`, a loop that adds to `s`, and `y[i] = s` become `s = 0`, the loop, and `y[i] += s`.

    Otherwise the chain would run on unseen through the loops around them, such as one over blocks of terms.
    """

    def visit(block: ir.Block) -> ir.Block:
        result = [map_blocks(stmt, visit) for stmt in block]
        own = [stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)] if loops_in(block) else []
        for scalar in (buffer for buffer in own if buffer.dtype.is_float and not buffer.shape):
            users = [at for at, stmt in enumerate(result) if scalar in touched(stmt)]
            if len(users) > 2 and (element := _staged_element(scalar, result[users[0] : users[-1] + 1])):
                add = ir.Update(element.buffer, element.indices, ir.Load(scalar), "add", span=element.span)
                result[users[0]], result[users[-1]] = chains.cleared(ir.Load(scalar)), add
        return tuple(result)

    return program if program.strict else replace(program, body=visit(program.body))


def _staged_element(scalar: ir.Buffer, stretch: list[ir.Stmt]) -> ir.Load | None:
    match stretch:
        case ir.Store(copy, _, ir.Load(buffer, indices) as element), *between, ir.Store() as last if copy == scalar:
            is_sum = all(isinstance(use, ir.Update) and use.op == "add" for use in accesses(between, scalar))
            is_kept = not touched(element) & written(between) and not may_fault(element) and bool(indices)
            if is_sum and is_kept and last == ir.Store(buffer, indices, ir.Load(scalar)) and loops_in(between):
                return element
    return None


def compensate_sums(program: ir.Program) -> ir.Program:
    """Assumes that jammed loops have been written out."""
    names, is_for_gpu = Names(program), _has_gpu_loops(program.body)

    def visit(block: ir.Block, place: Place, done: frozenset[ir.Buffer] = frozenset()) -> ir.Block:
        return tuple(new for stmt in block for new in statement(stmt, place, done))

    def statement(stmt: ir.Stmt, place: Place, done: frozenset[ir.Buffer]) -> ir.Block:
        """Outermost first, so that what one run of an inner loop loses is kept for the next."""
        sums = [Sum(stmt, place, buffer) for buffer in chains.sums_of(stmt)] if isinstance(stmt, Loop) else []
        for total in (each for each in sums if each.buffer not in done and not in_register(program, each.buffer)):
            if _has_room(total, is_for_gpu) and (new := total.cut_by(_cut, names)):
                return visit(new, place, done | {total.buffer})
        return (map_nested(stmt, place, partial(visit, done=done)),)

    return program if program.strict else replace(program, body=visit(program.body, Place(program)))


def _has_gpu_loops(block: ir.Block) -> bool:
    return any(loop.kind in ir.GPU_KINDS for loop in loops_in(block))


def _has_room(total: Sum, is_for_gpu: bool) -> bool:
    """Whether this loop is the place to keep the compensations."""
    loop, kinds = total.loop, [outer.kind for outer in loops_on(total.place.path)]
    # Lanes cannot allocate a tensor, so a vector loop does that for the loops inside it.
    if not (total.revisits or (isinstance(loop, ir.For) and loop.kind is LoopKind.VECTOR)):
        return False
    if not is_for_gpu:
        has_tasks = any(inner.kind is LoopKind.PARALLEL for inner in loops_in((loop,)))  # they would copy a scalar
        has_twin = total.buffer.dtype is FLOAT32 and bool(total.box or not has_tasks)
        return (has_twin or not total.is_atomic) and (LoopKind.VECTOR not in kinds or not total.box)
    if total.is_atomic or _has_gpu_loops((loop,)) or LoopKind.MATRIX in kinds:
        return False
    elements = linear.product(length for _, length in total.box.values())
    return isinstance(elements, ir.Const) and elements.value <= (_IN_A_THREAD if LoopKind.THREAD in kinds else 1)


def _cut(total: Sum, names: Names) -> ir.Block:
    if total.is_atomic:
        return _in_float64(total, names)
    return _in_parts(total, names) or _compensated(total, names)


def _in_float64(total: Sum, names: Names) -> ir.Block:
    """For lanes that share elements. Only those that got a term are sure to be in range, and to be this thread's."""
    (wide, new_wide), first = _zeroed_box(total, "wide", names, FLOAT64), total.terms[0].update
    is_in_lanes = any(outer.kind is LoopKind.VECTOR for outer in loops_on(total.place.path))

    def in_twin(update: ir.Update) -> ir.Update:
        indices, value = _in_box(total, update.indices), build.cast(update.value, FLOAT64)
        return replace(update, buffer=wide, indices=indices, value=value, atomic=update.atomic and bool(indices))

    def added(at: ir.Indices) -> ir.Stmt:
        offsets, term = dict(zip(total.box, at, strict=True)), ir.Load(wide, at)
        indices = (linear.add(total.box[a][0], offsets[a]) if a in offsets else i for a, i in enumerate(first.indices))
        add = replace(first, indices=tuple(indices), value=build.cast(term, FLOAT32), atomic=is_in_lanes)
        return ir.If(build.op("ne", term, build.const(0, FLOAT64)), (add,))

    return *new_wide, map_accesses(total.loop, total.buffer, in_twin), *build.for_each(wide, names, added)


def _in_parts(total: Sum, names: Names) -> ir.Block | None:
    """Where every iteration adds to the same elements, it adds to a part instead, and only that part is compensated."""
    loop, update, elements = total.loop, total.terms[0].update, total.element_loops()
    paths = [path for stmt, path in statement_paths(loop.body) if stmt is update]
    if not (isinstance(loop, ir.For) and total.revisits and elements and len(total.terms) == 1):
        return None
    # Only then are the elements sure to be this thread's.
    if len(paths[0]) != len(elements) or not all(isinstance(frame, ir.For) for frame in paths[0]):
        return None
    (part, new_part), (lost, new_lost) = (_zeroed_box(total, name, names) for name in ("part", "lost"))
    part_element, lost_element = (ir.Load(twin, _in_box(total, update.indices)) for twin in (part, lost))

    def add() -> ir.Block:
        steps = chains.compensated(ir.Load(total.buffer, update.indices), lost_element, part_element, names)
        return clone(nested(elements, (*steps, chains.cleared(part_element))), names)

    _, first = chains.periodically(loop, chains.LIMITS.usual.part, add(), names)
    body = redirect(loop.body, total.buffer, part, partial(_in_box, total))
    return *new_part, *new_lost, replace(loop, body=first + body), *add()


def _zeroed_box(total: Sum, name: str, names: Names, dtype: DType | None = None) -> tuple[ir.Buffer, ir.Block]:
    """A buffer with an element for each that the sum reaches, and the statements that make it, all zero."""
    shape = tuple(length for _, length in total.box.values())
    twin = replace(build.twin(total.buffer, f"_{name}", names, shape), dtype=dtype or total.buffer.dtype)
    loop_vars = build.loop_vars_for(twin, names)
    fill: ir.Block = (chains.cleared(ir.Load(twin, loop_vars)),)
    if loop_vars and not any(outer.kind in ir.GPU_KINDS for outer in loops_on(total.place.path)):
        fill = (ir.For(loop_vars[-1], build.ZERO, shape[-1], fill, LoopKind.VECTOR, _FILL_BYTES // twin.dtype.size),)
        loop_vars, shape = loop_vars[:-1], shape[:-1]
    return twin, (ir.Allocate(twin), *build.nest(loop_vars, shape, fill))


def _in_box(total: Sum, element: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
    return tuple(linear.sub(element[axis], first) for axis, (first, _) in total.box.items())


def _compensated(total: Sum, names: Names) -> ir.Block:
    buffer, (lost, new_lost) = total.buffer, _zeroed_box(total, "lost", names)

    def element_of(stmt: ir.Stmt) -> tuple[ir.Expr, ...] | None:
        return stmt.indices if isinstance(stmt, ir.Update) and stmt.buffer == buffer else None

    def visit(block: ir.Block) -> ir.Block:
        result, parts = list[ir.Stmt](), dict[tuple[ir.Expr, ...], ir.Buffer]()
        for at, stmt in enumerate(block):
            if not isinstance(stmt, ir.Update) or (element := element_of(stmt)) is None:
                result.append(map_blocks(stmt, visit))
                continue
            if element not in parts:
                parts[element], setup = chains.zeroed("terms", buffer, names)
                result += setup
            result.append(replace(stmt, buffer=parts[element], indices=()))
            # The rows of a jammed loop add to one element, and share one compensated addition.
            later = next((n for n in range(at + 1, len(block)) if element_of(block[n]) == element), None)
            if later is None or touched(element) or jumps(block[at:later]):
                where, part = ir.Load(lost, _in_box(total, element)), ir.Load(parts.pop(element))
                steps = chains.compensated(ir.Load(buffer, element), where, part, names)
                result += _if_outgrown(ir.Load(buffer, element), part, steps) if is_far and touched(element) else steps
        return tuple(result)

    loops = loops_on(total.place.path) + loops_in((total.loop,))
    elements = math.prod(Ranges.typical(total.place.program).interval(n)[1] for n in lost.shape)
    is_far = elements >= _FAR and all(loop.kind is not LoopKind.VECTOR for loop in loops)
    return *new_lost, replace(total.loop, body=visit(total.loop.body))


def _if_outgrown(total: ir.Load, term: ir.Expr, compensated: ir.Block) -> ir.Block:
    """A term that is a fair share of its total loses no more than in a short chain, and is spared a cache miss."""
    share = build.op("mul", build.op("abs", term), build.const(chains.LIMITS.usual.part, term.dtype))
    plain = ir.Store(total.buffer, total.indices, build.op("add", total, term), span=term.span)
    return (ir.If(build.op("le", build.op("abs", total), share), (plain,), compensated, is_likely=True),)


def cut_shared_sums(program: ir.Program) -> ir.Program:
    """For the sums that a GPU's threads share. Assumes that unrolled loops have not been written out."""
    if program.strict or not _has_gpu_loops(program.body):
        return program
    return replace(program, body=_on_host(program.body, Place(program), Names(program), frozenset()))


def _on_host(block: ir.Block, place: Place, names: Names, done: frozenset[ir.Buffer]) -> ir.Block:
    def statement(stmt: ir.Stmt) -> ir.Block:
        if not _has_gpu_loops((stmt,)):
            return (stmt,)
        sums = [Sum(stmt, place, buffer) for buffer in chains.sums_of(stmt)] if isinstance(stmt, Loop) else []
        is_launch = isinstance(stmt, ir.For) and stmt.kind is LoopKind.BLOCK
        for total in (each for each in sums if each.buffer.dtype is FLOAT32 and each.buffer not in done):
            if (total.is_atomic or (total.revisits and not is_launch)) and (new := total.cut_by(_widened, names)):
                return _on_host(new, place, names, done | {total.buffer})
        if not is_launch:
            return (map_nested(stmt, place, partial(_on_host, names=names, done=done)),)
        # Each version is a launch of its own, so that the short one does not pay for the other's registers.
        tests = list[ir.Expr]()
        cut = map_nested(stmt, place, partial(_in_block, names=names, tests=tests))
        is_short = build.all_of(tests) if tests else build.FALSE
        return (cut if is_short == build.FALSE else ir.If(is_short, clone((stmt,), names), (cut,)),)

    return tuple(new for stmt in block for new in statement(stmt))


def _widened(total: Sum, names: Names) -> ir.Block:
    narrow = total.buffer
    wide = ir.Buffer(names.fresh(f"{narrow.name}_wide"), FLOAT64, narrow.shape)

    loop = map_accesses(total.loop, narrow, lambda u: replace(u, buffer=wide, value=build.cast(u.value, FLOAT64)))
    return ir.Allocate(wide), _copy(narrow, wide, names), loop, _copy(wide, narrow, names)


def _copy(source: ir.Buffer, target: ir.Buffer, names: Names) -> ir.For:
    block, thread = (ir.Var(names.fresh(f"{target.name}_{name}")) for name in ("block", "thread"))
    count, number = linear.product(source.shape), linear.add(linear.mul(block, _THREADS), thread)
    element: tuple[ir.Expr, ...] = ()
    rest = number
    for extent in (build.op("max", each, build.ONE) for each in reversed(source.shape)):
        element, rest = (build.op("mod", rest, extent), *element), build.op("floordiv", rest, extent)
    move = ir.Store(target, element, build.cast(ir.Load(source, element), target.dtype))
    body = (ir.If(build.op("lt", number, count), (move,)),)
    threads = ir.For(thread, build.ZERO, ir.Const(_THREADS), body, LoopKind.THREAD, _THREADS)
    return ir.For(block, build.ZERO, linear.ceil_div(count, _THREADS), (threads,), LoopKind.BLOCK)


def _in_block(block: ir.Block, place: Place, names: Names, tests: list[ir.Expr]) -> ir.Block:
    """Adds to `tests`, for each tile that it cuts, a condition on the sizes under which there was no need to."""
    own = allocated([outer for outer in loops_on(place.path) if outer.kind is LoopKind.BLOCK])

    def statement(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.For) and stmt.kind is LoopKind.THREAD:
            return (stmt,)
        before, after = list[ir.Stmt](), list[ir.Stmt]()
        for tile in chains.sums_of(stmt) if isinstance(stmt, ir.For) and stmt.kind is LoopKind.SERIAL else ():
            assert isinstance(stmt, ir.For)
            if tile.shape and tile in own and (cut := _tile_in_parts(stmt, Sum(stmt, place, tile), names, tests)):
                start, stmt, end = cut
                before += start
                after += end
        if before:
            return *before, stmt, *after
        return (map_nested(stmt, place, partial(_in_block, names=names, tests=tests)),)

    return tuple(new for stmt in block for new in statement(stmt))


def _tile_in_parts(
    loop: ir.For, total: Sum, names: Names, tests: list[ir.Expr]
) -> tuple[ir.Block, ir.For, ir.Block] | None:
    """What goes before the loop, the loop, and what goes after it. The same threads keep the same elements."""
    tile, limit, update = total.buffer, chains.LIMITS.gpu_tile, total.terms[0].update
    inner = total.terms[0].counted[1:]
    ranges = total.place.ranges.within(loop, *inner)
    each_trip = math.prod(chains.most_trips(o, ranges) for o in inner if o.var not in variables(update.indices))
    if any(each.kind is LoopKind.MATRIX for each in inner):
        each_trip = max(1, each_trip / _AT_ONCE)
    idle = _idle_iterations(loop, tile)
    if (
        each_trip * (chains.most_trips(loop, ranges) - idle) <= limit.longest
        or (elements := total.element_loops()) is None
    ):
        return None
    part = ir.Load(replace(tile, name=names.fresh(f"{tile.name}_part")), update.indices)
    add, clear = replace(update, value=part), chains.cleared(part)

    def for_each_element(*body: ir.Stmt) -> ir.Block:
        return clone(nested(elements, body), names)

    most = ranges.ceiling(linear.extent(loop))
    tests.append(build.op("le", most, ir.Const(int(limit.longest / each_trip) + idle)) if most else build.FALSE)
    period = power_of_two_below(limit.part / each_trip)
    _, first = chains.periodically(loop, period, for_each_element(add, clear), names)
    cut = replace(loop, body=first + redirect(loop.body, tile, part.buffer))
    return (ir.Allocate(part.buffer), *for_each_element(clear)), cut, for_each_element(add)


def _idle_iterations(loop: ir.For, tile: ir.Buffer) -> int:
    """Those that only fill a pipeline, and add nothing."""
    match [stmt for stmt in loop.body if tile in touched(stmt)]:
        case [ir.If(ir.Op("ge", (var, first)), _, ())] if var == loop.var:
            idle = linear.sub(first, loop.start)
            return max(0, int(idle.value)) if isinstance(idle, ir.Const) else 0
    return 0
