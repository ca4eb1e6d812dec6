"""Gives a nest tensors that are made ahead of it: tables, stored operands and transposed copies.

A table holds what the nest would compute again and again. A stored operand leaves a plain contraction. A transposed
copy lets the vector axis run along rows that it would otherwise cross.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations, product

from hybrid.analysis.contractions import costly_parts, free_loops, has_contraction, is_contraction
from hybrid.analysis.lockstep import varying_in
from hybrid.analysis.places import Path, access_paths, band, loops_on, node_paths, statement_paths
from hybrid.ir import linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.operators import COSTLY, OPERATORS
from hybrid.ir.traversal import (
    Access,
    accesses,
    allocated,
    find,
    loops_in,
    operands,
    touched,
    variables,
    vars_of,
    written,
)
from hybrid.planning.costs import CpuCosts
from hybrid.planning.schedule import Schedule, give_up, has_loops, is_scheduled, outermost_loops
from hybrid.transforms.rewrites import Pack, Shift, Stage, Substitute
from hybrid.transforms.rewrites.staging import work_for

_LEAST_REUSE = 4
_MOST_SCALARS = 8  # that are written out for one value, which may double its size each time
_MOST_BYTES = 2**24
_OPERAND_REUSE = 16  # of each operand
_LEAST_VISITS = 8  # to each element, that pay for copying it


def tabulate(schedule: Schedule, costs: CpuCosts) -> None:
    """A costly value that outer loops would compute again and again, such as a position's sine, is kept in a table."""
    seen: set[str] = set()  # the nest that fills a table may gain by another
    while nest := next((loop for loop in outermost_loops(schedule.program.body) if loop.name not in seen), None):
        seen.add(nest.name)
        if not is_scheduled(nest) and len(loops_in((nest,))) > 1 and costly_parts(nest) and not has_contraction(nest):
            with schedule.attempt():
                for scalar in _scalars_in_the_way(costs, nest):
                    schedule.apply(Substitute(nest.name, scalar.name))
                while step := next(_packs(costs, schedule.loop(nest.name)), None):
                    schedule.apply(step)


def precompute_sums(schedule: Schedule, costs: CpuCosts) -> None:
    """A sum that outer loops would repeat, such as a vector's length in a table of cosines, is kept in a table."""
    tried: set[ir.Buffer] = set()
    while steps := next(filter(None, _sums_to_move(schedule, costs, tried)), None):
        if any(map(schedule.tries, steps)):
            tried.clear()  # a sum that was made from this one may now be free to go


def _sums_to_move(schedule: Schedule, costs: CpuCosts, tried: set[ir.Buffer]) -> Iterator[list[Pack]]:
    """For each sum, and each scalar that is made from one, the loops that it could go ahead of, outermost first."""
    tables = {step.buffer for step in schedule.steps if isinstance(step, Pack)}
    for stmt, path in statement_paths(schedule.program.body):
        if not isinstance(stmt, ir.Allocate) or stmt.buffer.shape or stmt.buffer in tried:
            continue
        tried.add(scalar := stmt.buffer)
        loops = loops_on(path)
        is_free = loops and not any(loop.fixed for loop in loops)
        work = work_for(scalar, loops[-1].body) if is_free and (tables or loops_in(loops[-1].body)) else ()
        used, steps = variables(work), []
        is_sum = loops_in(work) or any(buffer.name in tables for buffer in touched(work))
        for at, root in enumerate(loops) if is_sum else ():
            axes = [loop for loop in loops[at:] if loop.var in used]
            elements = costs.trips(*axes)
            fits = elements * scalar.dtype.size <= costs.target.l3_bytes
            if fits and costs.trips(*loops[at:]) >= _LEAST_REUSE * elements:
                table = schedule.fresh(f"{scalar.name}_table")
                steps.append(Pack(root.name, scalar.name, tuple(axis.name for axis in axes), table))
        yield steps


def _scalars_in_the_way(costs: CpuCosts, nest: ir.For) -> list[ir.Buffer]:
    """Those that hold a value for a table, or a part of one."""
    stores = [stmt for stmt in traversal.statements(nest.body) if isinstance(stmt, ir.Store | ir.Update)]
    counts, own = Counter(store.buffer for store in stores), allocated(nest.body)
    parts: dict[ir.Buffer, dict[ir.Buffer, ir.Expr]] = {}  # each scalar's value, and those of the scalars in it

    def behind(value: ir.Expr) -> dict[ir.Buffer, ir.Expr]:
        return {scalar: part for each in touched(value) for scalar, part in parts.get(each, {}).items()}

    for store in stores:
        if isinstance(store, ir.Store) and not store.indices and store.buffer in own and counts[store.buffer] == 1:
            parts[store.buffer] = behind(store.value) | {store.buffer: store.value}
    wanted: set[ir.Buffer] = set()
    for node, path in node_paths((nest,)):
        if isinstance(node, ir.Op) and OPERATORS[node.name].cost >= COSTLY:
            scalars = behind(node)
            whole = [node, *scalars.values()]
            if len(scalars) <= _MOST_SCALARS and _shape(costs, whole, loops_on(path), set(scalars)):
                wanted |= scalars.keys() | {scalar for scalar in parts if parts[scalar][scalar] is node}
    return [scalar for scalar in parts if scalar in wanted]


def _packs(costs: CpuCosts, nest: ir.For) -> Iterator[Pack]:
    """The largest expressions first."""
    for node, path in reversed(list(node_paths((nest,)))):
        if isinstance(node, ir.Expr) and costly_parts(node) and (shape := _shape(costs, [node], loops_on(path), set())):
            root, axes = shape
            yield costs.schedule.pack(root.name, node, (axis.name for axis in axes), "table")


def _shape(
    costs: CpuCosts, values: list[ir.Expr], loops: list[ir.For], ignored: set[ir.Buffer]
) -> tuple[ir.For, list[ir.For]] | None:
    """The loop to make a table ahead of, and its axes. LLVM itself moves a value out of the loops inside those."""
    needed, axes = variables(values), list[ir.For]()
    for loop in reversed(loops):
        if loop.var in needed:
            needed |= variables(operands(loop))
            axes.insert(0, loop)
    around = loops[: loops.index(axes[-1])] if axes and not traversal.may_fault(values) else []
    for at, root in enumerate(around):
        own = [axis for axis in axes if axis in loops[at:]]
        reuse = costs.trips(*(loop for loop in around[at:] if loop not in axes))
        is_steady = not (touched(values) - ignored) & traversal.unstable((root,))
        fits = (
            costs.trips(*own) * values[0].dtype.size <= costs.target.l3_bytes // 4
        )  # a load is cheaper even from there
        if root not in axes and is_steady and fits and reuse >= _LEAST_REUSE:
            return root, own
    return None


def store_operands(schedule: Schedule, costs: CpuCosts) -> None:
    """An operand that is computed on the way, as in `v = f(i, k); for j: y[i, j] += v * w[k, j]`, is stored first.

    So is a product's result that is scattered on the way. What is left is a plain contraction.
    An operand that is too large to store is left to `in_row_blocks`, which stores it for a block of rows at a time.
    """
    for stmt, path in statement_paths(schedule.program.body):
        loops = loops_on(path)
        if not (isinstance(stmt, ir.Update) and len(path) == len(loops) > 2 and loops[-1].body == (stmt,)):
            continue
        if any(loop.fixed or touched(operands(loop)) for loop in loops):
            continue
        if names := _around_operand(costs, stmt, loops) or _around_result(costs, stmt, loops):
            with schedule.attempt():
                names = schedule.perfect(names)
                if len(schedule.band(names[0])) < len(names):
                    give_up("the product cannot be taken out")


def align_triangles(schedule: Schedule, costs: CpuCosts) -> None:
    """In `x[:, i] @ x[:, i:]` the slice counts from `i`. Counted from the matrix's edge, it is the same in each row."""
    for stmt, path in statement_paths(schedule.program.body):
        loops = loops_on(path)
        if not isinstance(stmt, ir.Update) or len(loops) < 3 or any(loop.fixed for loop in loops):
            continue
        for row, inner in combinations(loops, 2):
            offsets = (linear.sub(at, inner.var) for load in find(stmt.value, ir.Load) for at in load.indices)
            by = next((each for each in offsets if variables(each) & vars_of(loops) == {row.var}), None)
            if by and row.var in variables(inner.stop) and _ends_at_one_place(inner, row, by):
                with schedule.attempt():
                    schedule.apply(Shift(inner.name, by))
                    _take_out(schedule, costs, loops[loops.index(row) :], stmt)


def _ends_at_one_place(inner: ir.For, row: ir.For, by: ir.Expr) -> bool:
    """Whether, once it is shifted, a slice ends in the same place for every row in which it is not empty."""
    return any(row.var not in variables(linear.add(stop, by)) for stop in linear.arguments("max", inner.stop))


def _take_out(schedule: Schedule, costs: CpuCosts, loops: list[ir.For], update: ir.Update) -> None:
    """Gives a product a perfect nest of its free loops, if its results take no more room than the nest's tensors.

    That also frees one that overwrites its operand, if no row reads what an earlier one stored.
    """
    nest = schedule.loop(loops[0].name)
    if not has_contraction(nest):
        give_up("it is no contraction")
    private = allocated(nest.body)
    room = max(_MOST_BYTES, sum(map(costs.bytes, touched(nest) - private)))
    if costs.trips(nest) * max(map(costs.bytes, private), default=0) <= room:
        last = free_loops(update, tuple(loops))[-1]
        nest = schedule.loop(schedule.perfect([loop.name for loop in loops[: loops.index(last) + 1]])[0])
        if not schedule.is_parallel(nest):
            nest = schedule.loop(schedule.distribute_nest([each.name for each in band(nest)], _after_a_loop)[0])
    if not (schedule.is_parallel(nest) and has_contraction(nest)):
        give_up("its rows wait for one another")


def _after_a_loop(before: ir.Stmt, _: ir.Stmt) -> bool:
    return has_loops(before)


def _around_operand(costs: CpuCosts, update: ir.Update, loops: list[ir.For]) -> list[str]:
    """The loops, from some depth inward, that should hold the update alone."""
    scalars = {ir.Allocate(buffer): buffer for buffer in touched(update.value) if not buffer.shape}
    homes = [(depth, scalars[stmt]) for depth, loop in enumerate(loops) for stmt in loop.body if stmt in scalars]
    if not homes or touched(update.indices):
        return []
    end, element = homes[-1][0] + 1, variables(update.indices)
    size = sum(buffer.dtype.size for _, buffer in homes)
    start = next(at for at in range(end + 1) if size * costs.trips(*loops[at:end]) <= _MOST_BYTES)
    rows, columns = ([loop for loop in part if loop.var in element] for part in (loops[start:end], loops[end:]))
    uses = [variables(load) for load in find(update.value, ir.Load)]
    shared = {r.name: r for r, c, used in product(rows, columns, uses) if c.var in used and r.var not in used}
    is_summed = any(loop.var not in element for loop in loops[start:end])
    pays = min(costs.trips(*shared.values()), costs.trips(*columns)) >= _OPERAND_REUSE
    return [loop.name for loop in loops[start:]] if is_summed and pays else []


def _around_result(costs: CpuCosts, update: ir.Update, loops: list[ir.For]) -> list[str]:
    """The same for a sum in a scalar, whose iterations only a scatter beside it ties together."""
    *free, summed = loops
    is_scattered = any(touched(other.indices) for other in find(free[-1], ir.Update))
    if not (is_scattered and ir.Allocate(update.buffer) in free[-1].body and costs.trips(summed) >= _OPERAND_REUSE):
        return []
    size = sum(map(costs.bytes, allocated(free[-1].body)))
    start = next((at for at in range(len(free)) if size * costs.trips(*free[at:]) <= _MOST_BYTES), len(free))
    long = [loop for loop in free[start:] if costs.trips(loop) >= _OPERAND_REUSE]
    return [loop.name for loop in loops[start:]] if is_contraction(update, long) else []


def turn_columns(schedule: Schedule, costs: CpuCosts) -> None:
    """A matrix that a nest takes one column after another, as in Gram-Schmidt, is transposed for the whole nest."""
    for nest in outermost_loops(schedule.program.body):
        visits: Counter[ir.Buffer] = Counter()
        for node, path in () if is_scheduled(nest) else access_paths((nest,)):
            if _goes_down_a_column(schedule, node, loops_on(path)):
                visits[node.buffer] += costs.trips(*loops_on(path)) * node.buffer.dtype.size
        for buffer, count in visits.items():
            if count >= _LEAST_VISITS * costs.bytes(buffer):
                with schedule.attempt():
                    _stage(schedule, nest.name, buffer, len(buffer.shape) - 2)


def _goes_down_a_column(schedule: Schedule, access: Access, loops: list[ir.For]) -> bool:
    """Whether the innermost loop does, and the column is chosen by a loop that runs in order and never picks a row."""
    if len(access.indices) < 2 or len(loops) < 3 or loops[-1].var not in variables(access.indices[-2]):
        return False
    return any(
        loop.var in variables(access.indices[-1])
        and loop.var not in variables([use.indices[-2] for use in accesses(loop, access.buffer)])
        and schedule.is_ordered(schedule.loop(loop.name))
        for loop in loops[:-2]
    )


def crossed_tensors(nest: ir.For, loop_vars: set[ir.Var]) -> dict[ir.Buffer, int]:
    """Each with the axis that the loop variables run along."""
    lanes, private = loop_vars & {loop.var for loop in loops_in((nest,))}, allocated(nest.body)
    return {
        access.buffer: axis
        for access in accesses(nest)
        for axis, index in enumerate(access.indices[:-1])
        if variables(index) & lanes and not variables(access.indices[-1]) & lanes and access.buffer not in private
    }


def turn_crossed(schedule: Schedule, name: str, loop_vars: set[ir.Var], spared: Collection[ir.Buffer] = ()) -> None:
    for buffer, axis in crossed_tensors(schedule.loop(name), loop_vars).items():
        if buffer not in spared:
            with schedule.attempt():
                _stage(schedule, name, buffer, axis)


def stage_results(schedule: Schedule, name: str) -> None:
    """So that the nest no longer writes the tensors whose other elements are its operands."""
    nest = schedule.loop(name)
    operands = touched([update.value for update in find(nest, ir.Update)])
    for buffer in sorted(operands & written((nest,)) - allocated(nest.body), key=lambda buffer: buffer.name):
        with schedule.attempt():
            _stage(schedule, name, buffer)
            if buffer not in touched(schedule.loop(name)):
                give_up("its operands went to the copy too")


def _stage(schedule: Schedule, name: str, buffer: ir.Buffer, last_axis: int | None = None, tight: bool = True) -> None:
    order = sorted(range(len(buffer.shape)), key=lambda axis: axis == last_axis)
    schedule.apply(Stage(name, buffer.name, schedule.fresh(f"{buffer.name}_tile"), tuple(order), tight))


def put_channels_last(schedule: Schedule, costs: CpuCosts) -> None:
    """A tensor that is looked up many times over, at places that its channels share, gets its channels last.

    A vector of channels is then one load or store, where it would have been a gather or a scatter.
    """
    for nest in outermost_loops(schedule.program.body):
        uses: dict[ir.Buffer, list[tuple[Access, Path]]] = defaultdict(list)
        for node, path in () if is_scheduled(nest) else access_paths((nest,)):
            if len(node.indices) > 1 and touched(node.indices[-1]):
                uses[node.buffer].append((node, path))
        for buffer, sites in uses.items():
            visits = sum(costs.trips(*loops_on(path)) for _, path in sites) * buffer.dtype.size
            axes = set.intersection(*(_channel_axes(costs, access, path) for access, path in sites))
            if axes and buffer not in allocated(nest.body) and visits >= _LEAST_VISITS * costs.bytes(buffer):
                with schedule.attempt():
                    _stage(schedule, nest.name, buffer, max(axes), tight=False)


def _channel_axes(costs: CpuCosts, access: Access, path: Path) -> set[int]:
    """Those that a long loop steps along, while the other indices stay as they are."""
    return {
        axis
        for loop in loops_on(path)
        for axis, index in enumerate(access.indices[:-1])
        if linear.slope(index, loop.var) == ir.Const(1)
        and not touched(index)
        and costs.trips(loop) * access.buffer.dtype.size >= costs.target.vector_bytes
        and not varying_in(loop).affects(access.indices[:axis] + access.indices[axis + 1 :])
    }
