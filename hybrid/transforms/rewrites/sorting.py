"""The rewrite that sorts iterations by an index that they look up: an inspector, and then an executor."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import is_always_reached, stays_in_range
from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Guard, Place, access_paths, band, nested
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.rebuilding import Names, clone, replace_expr, substitute, transform, without_checks
from hybrid.ir.traversal import Access, bounds_of, is_arithmetic, loops_in, touched, unstable, variables, vars_of
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Sort(Step):
    """The iterations of `depth` perfectly nested loops run in groups, by their index along one axis of a tensor.

        for n in range(count):              (a counting sort fills `order`)
            y[n] = f(x[n], w[e[n]])         for g in range(len(w)):
                                                for b in the blocks of g:
                                                    for r in range(up to size):
                                                        y[order[b, r]] = f(x[order[b, r]], w[g])

    The sort also leaves out the iterations that a test around the body would skip, and makes the other lookups that
    each iteration is sure to make, with their checks. `rows` names the new innermost loop.
    """

    depth: int
    buffer: str
    axis: int
    size: int
    rows: str
    summary = "sort {loop} by its index of {buffer}, and run {rows} over up to {size} that share one"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names, loops = self.require_new(program, self.rows), band(loop)[: self.depth]
        if not 0 < self.depth == len(loops) or not 0 < self.size <= LARGEST_SIZE:
            raise self.refusal("it heads no perfect nest of that depth, or the size is not positive", loop)
        self.editable(program, loops[-1].name)
        if not is_arithmetic(bounds_of(loops)) or variables(bounds_of(loops)) & vars_of(loops):
            raise self.refusal("its loops are no rectangle", loop)
        for at, each in enumerate(loops):
            self.require_free(carried(place.within(*loops[:at]), each), each)
        total = linear.product(self.most_trips(each, place) for each in loops)
        if place.ranges.overflows(total):
            raise self.refusal("the number of iterations may not fit in 64 bits", loop)

        frames, body = _with_test(loops)
        named, body = without_named_indices(loop, body)
        inside = place.within(*frames)
        sure = {
            (use.buffer, axis): index
            for use, path in reversed(access_paths(body))
            for axis, index in enumerate(use.indices)
            if is_lookup(index, loop, body) and is_always_reached(inside, path)
        }
        key, extent = next(((at, b.shape[a]) for (b, a), at in sure.items() if (b.name, a) == self._axis), (None, None))
        if key is None or extent is None:
            raise self.refusal("that is no index that every iteration looks up", loop)
        values = [*dict.fromkeys([*(each.var for each in loops), *named, *sure.values()])]
        if not stays_in_range(inside, [ir.If(value, ()) for value in values]):
            raise self.refusal("its lookups are only safe where they stand", loop)

        most_blocks = linear.add(build.op("floordiv", total, ir.Const(self.size)), extent)
        shape = (most_blocks, ir.Const(self.size))
        tables = {value: ir.Buffer(names.fresh(f"{self.rows}_table"), INT64, shape) for value in values}
        first, last = (ir.Buffer(names.fresh(f"{self.rows}_{end}"), INT64, (extent,)) for end in ("first", "last"))
        inspector = _counting_sort(frames, key, tables, first, last, self.size, names)

        group, block, count = (ir.Var(names.fresh(f"{self.rows}_{each}")) for each in ("group", "block", "count"))
        row, lookups = ir.Var(self.rows), set(values[self.depth :])

        def looked_up(value: ir.Expr, start: ir.Expr, length: ir.Expr) -> ir.Expr:
            """The remainder changes nothing, and shows analysis that the value is in its range."""
            return linear.add(start, build.op("mod", linear.sub(ir.Load(tables[value], (block, row)), start), length))

        def index_for(at: ir.Expr, length: ir.Expr) -> ir.Expr:
            """An index keeps any check that the sort has not made."""
            if at in (key, without_checks(key)) or (at in lookups and without_checks(at) == without_checks(key)):
                return group
            return looked_up(at, build.ZERO, length) if at in lookups else at

        def from_tables(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            if not isinstance(node, Access) or isinstance(node, ir.Window):
                return node
            return replace(node, indices=tuple(map(index_for, node.indices, node.buffer.shape)))

        counters = {each.var: looked_up(each.var, each.start, linear.extent(each)) for each in loops}
        body = substitute(transform(body, from_tables), counters)
        end, left = ir.Load(last, (group,)), ir.Buffer(names.fresh(f"{self.rows}_left"), INT64)
        length = build.op("min", build.op("and", ir.Load(left), ir.Const(2**62 - 1)), ir.Const(self.size))
        # A loop of one iteration names the block's length, since isl can reason about its variable.
        rows = ir.For(count, length, linear.add(length, 1), (ir.For(row, build.ZERO, count, body, span=loop.span),))
        body = ir.Allocate(left), ir.Store(left, (), linear.sub(end, linear.mul(block, self.size))), rows
        start = build.op("max", ir.Load(first, (group,)), build.ZERO)
        blocks = ir.For(block, start, build.op("min", linear.ceil_div(end, self.size), most_blocks), body)
        executor = ir.For(group, build.ZERO, extent, (blocks,), span=loop.span)
        allocations = [self.allocation(buffer, place) for buffer in (*tables.values(), first, last)]
        return replace_loop(program, self.loop, *allocations, *inspector, executor)

    @property
    def _axis(self) -> tuple[str, int]:
        return self.buffer, self.axis


def is_lookup(index: ir.Expr, nest: ir.For, body: ir.Block) -> bool:
    """Whether it reads data that the nest does not change, and is the same throughout a body in that nest."""
    read = touched(index)
    return bool(read) and not read & unstable((nest,)) and not variables(index) & vars_of(loops_in(body))


def without_named_indices(nest: ir.For, body: ir.Block) -> tuple[list[ir.Expr], ir.Block]:
    """The lookups that the body's own scalars only name, and the body with those written out."""
    named = []
    for scalar in (stmt.buffer for stmt in body if isinstance(stmt, ir.Allocate) and stmt.buffer.dtype is INT64):
        match [stmt for stmt in body if scalar in unstable((stmt,))]:
            case [ir.Allocate() as allocation, ir.Store(_, (), value) as store] if is_lookup(value, nest, body):
                rest = tuple(stmt for stmt in body if stmt is not allocation and stmt is not store)
                named.append(value)
                body = replace_expr(rest, ir.Load(scalar), value)
    return named, body


def _with_test(loops: list[ir.For]) -> tuple[list[ir.For | Guard], ir.Block]:
    match loops[-1].body:
        case (ir.If(test, then, ()),) if not touched(test) & unstable(loops[:1]):
            return [*loops, Guard(test)], then
    return [*loops], loops[-1].body


def _counting_sort(
    frames: list[ir.For | Guard],
    key: ir.Expr,
    tables: dict[ir.Expr, ir.Buffer],
    first: ir.Buffer,
    last: ir.Buffer,
    size: int,
    names: Names,
) -> ir.Block:
    """Leaves each group's values in the tables, in order, from the start of block `first` up to place `last`."""
    so_far, at = (ir.Buffer(names.fresh(name), INT64) for name in ("so_far", "place"))
    fills = [stmt for buffer in (*tables.values(), last) for stmt in build.fill(buffer, build.ZERO, names)]
    counting = clone(nested(frames, (ir.Update(last, (key,), build.ONE, "add"),)), names)
    (group,) = where = build.loop_vars_for(first, names)
    starting = (
        ir.Store(first, where, ir.Load(so_far)),
        ir.Store(so_far, (), linear.add(ir.Load(so_far), linear.ceil_div(ir.Load(last, where), size))),
        ir.Store(last, where, linear.mul(ir.Load(first, where), size)),
    )
    element = tuple(build.op(name, ir.Load(at), ir.Const(size)) for name in ("floordiv", "mod"))
    placing: ir.Block = (
        ir.Allocate(at),
        ir.Store(at, (), ir.Load(last, (key,))),
        ir.Store(last, (key,), linear.add(ir.Load(at), 1)),
        *(ir.Store(table, element, value) for value, table in tables.items()),
    )
    summing = ir.Allocate(so_far), ir.Store(so_far, (), build.ZERO), *build.nest([group], first.shape, starting)
    return *fills, *counting, *summing, *nested(frames, placing)
