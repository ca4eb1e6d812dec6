"""Rewrites that change how a nest counts through its iterations: their order, their numbering and their range."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import proves_less
from hybrid.analysis.contractions import Term
from hybrid.analysis.dependence import reversed_by
from hybrid.analysis.places import Place, band
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import replace_each, replace_expr, substitute, transform
from hybrid.ir.traversal import Access, is_arithmetic, loops_in, touched, variables
from hybrid.transforms.passes.guards import guarded
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Reorder(Step):
    """The perfect nest that starts at `loop` takes the given order, outermost first."""

    order: tuple[str, ...]
    summary = "reorder the loops from {loop} as {order}"

    def rewrite(self, program: ir.Program, first: ir.For, place: Place) -> ir.Program:
        loops = band(first)[: len(self.order)]
        names = [loop.name for loop in loops]
        if not names or sorted(names) != sorted(self.order):
            raise self.refusal(f"the perfect nest there is {', '.join(loop.name for loop in band(first))}", first)
        self.editable(program, names[-1])
        positions = [names.index(name) for name in self.order]
        body: ir.Block = loops[-1].body
        inside: set[ir.Var] = set()
        for loop in (loops[position] for position in reversed(positions)):
            bounds = (loop.start, loop.stop)
            if variables(bounds) & inside:
                raise self.refusal(f"the bounds of {loop.name} depend on what would be inside it", loop)
            # A bound that loads an element was proved safe only where the loops around it are not empty.
            was_around = {outer.var for outer in loops[: names.index(loop.name)]}
            if inside & was_around and any(buffer.shape for buffer in touched(bounds)):
                raise self.refusal(f"the bounds of {loop.name} read a tensor", loop)
            inside.add(loop.var)
            body = (replace(loop, body=body),)
        self.require_free(reversed_by(place, loops, positions), first)
        reordered = replace_loop(program, self.loop, *body)
        self.require_written(reordered, loops_in(body)[: len(loops)], first)
        return reordered


@dataclass(frozen=True)
class Collapse(Step):
    """The opposite of a split: a loop and the one loop inside it become a single loop, in the same order.

        for i in range(n):            for f in range(n * 4):
            for j in range(4):            g(f // 4, f % 4)
                g(i, j)

    The inner loop has a fixed length, or is a tile that only the end cuts short.
    """

    collapsed: str
    summary = "collapse {loop} with the loop inside it, as {collapsed}"

    def rewrite(self, program: ir.Program, outer: ir.For, place: Place) -> ir.Program:
        self.require_new(program, self.collapsed)
        if len(band(outer)) < 2:
            raise self.refusal("its body is not a single loop", outer)
        inner, _ = self.editable(program, band(outer)[1].name)
        count, length = linear.extent(outer), linear.extent(inner)
        ends: list[ir.Expr] = []
        if tile := tile_length(outer, inner):
            length, ends = ir.Const(tile[0]), tile[1]
        elif outer.var in variables(length) or touched(length):
            raise self.refusal(f"{inner.name} does not have a fixed number of iterations", inner)
        ranges = place.ranges.within(outer)
        rows, columns = (ir.Op("sub", (each.stop, each.start), INT64) for each in (outer, inner))
        is_known = isinstance(count, ir.Const) and isinstance(length, ir.Const)
        is_too_many = is_known and not INT64.holds(ranges.interval(count)[1] * ranges.interval(length)[1])
        product = ir.Op("mul", (rows, length if tile else columns), INT64)
        if is_too_many or ranges.overflows(columns) or ranges.overflows(product):
            raise self.refusal("the number of iterations may not fit in 64 bits", outer)
        if not (ranges.is_natural(count) or ranges.is_natural(length)):
            count = build.op("max", count, build.ZERO)
        total = linear.mul(count, length)
        for end in ends:
            covers = count == simplify_expr(linear.ceil_div(end, length), place.ranges)
            total = simplify_expr(end if covers and len(ends) == 1 else build.op("min", total, end), place.ranges)
        loop_var = ir.Var(self.collapsed)
        row = {outer.var: linear.add(outer.start, build.op("floordiv", loop_var, length))}
        column = {inner.var: linear.add(inner.start, build.op("mod", loop_var, length))}
        body = substitute(substitute(inner.body, column), row)
        single = ir.For(loop_var, build.ZERO, total, body, fixed=outer.fixed, span=inner.span)
        return replace_loop(program, self.loop, single)


def tile_length(outer: ir.For, inner: ir.For) -> tuple[int, list[ir.Expr]] | None:
    """If `inner` is a tile and `outer` counts tiles: the length of a whole one, and where the tiles are cut short."""
    limits = linear.minimands(inner.stop)
    lengths = [int(limit.value) for limit in limits if isinstance(limit, ir.Const)]
    if len(lengths) != 1 or lengths[0] < 1 or not outer.start == inner.start == build.ZERO or touched(inner.stop):
        return None
    ends = [linear.add(limit, linear.mul(outer.var, lengths[0])) for limit in limits if not isinstance(limit, ir.Const)]
    return None if outer.var in variables(ends) else (lengths[0], ends)


@dataclass(frozen=True)
class Shift(Step):
    """The loop's variable runs `by` higher. That may depend on the loops around it, which skews the nest.

    for j in range(n - i):        for j in range(i, n):
        f(i + j)                      f(j)
    """

    by: int | ir.Expr

    def describe(self) -> str:
        if not isinstance(self.by, int):
            return f"count {self.loop} from {show(self.by)} higher"
        return f"count {self.loop} from {abs(self.by)} {'higher' if self.by > 0 else 'lower'}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        by = ir.Const(self.by) if isinstance(self.by, int) else self.by
        if by.dtype is not INT64 or not is_arithmetic(by) or not variables(by) <= place.ranges.intervals.keys():
            raise self.refusal("that is not an index made of sizes and outer loop variables", loop)
        moved = [ir.Op("add", (bound, by), bound.dtype) for bound in (loop.start, loop.stop)]
        self.require_countable(loop, place, *moved)
        start, stop = map(linear.add, moved)
        body = transform(substitute(loop.body, {loop.var: linear.sub(loop.var, self.by)}), _with_folded_indices)
        return replace_loop(program, self.loop, replace(loop, start=start, stop=stop, body=body))


def _with_folded_indices(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
    return replace(node, indices=tuple(map(linear.add, node.indices))) if isinstance(node, Access) else node


@dataclass(frozen=True)
class Widen(Step):
    """The loop takes the wider bounds of one beside it, and a test skips the iterations that it gains."""

    like: str
    summary = "give {loop} the bounds of {like}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        model, beside = self.find(program, self.like)
        if list(map(id, place.path)) != list(map(id, beside.path)):
            raise self.refusal("they are not in the same block", loop)
        pairs = ((model.start, loop.start), (loop.stop, model.stop))
        if touched([bound for pair in pairs for bound in pair]):
            raise self.refusal("their bounds depend on data", loop)
        if not all(proves_less(place, low, high, or_equal=True) for low, high in pairs):
            raise self.refusal("those are not wider", loop)
        inside = build.op("and", build.op("le", loop.start, loop.var), build.op("lt", loop.var, loop.stop))
        body = (ir.If(inside, loop.body),)
        return replace_loop(program, self.loop, replace(loop, start=model.start, stop=model.stop, body=body))


@dataclass(frozen=True)
class Pad(Step):
    """The loop always goes as far as it ever does, and a guard skips the iterations that it gains.

    With `inward`, the guard stands inside the loops of the body, so that a perfect nest stays so.
    """

    inward: bool = False
    summary = "give {loop} a constant length"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        self.require_countable(loop, place)
        trips = linear.extent(loop)
        most = place.ranges.ceiling(trips)
        if not isinstance(most, ir.Const) or touched((loop.start, loop.stop)):
            raise self.refusal("its length has no constant limit", loop)
        body = substitute(loop.body, {loop.var: linear.add(loop.start, loop.var)})
        real = build.op("lt", loop.var, trips)
        body = guarded(body, real) if self.inward else (ir.If(real, body),)
        return replace_loop(program, self.loop, replace(loop, start=build.ZERO, stop=most, body=body))


@dataclass(frozen=True)
class Align(Step):
    """A loop whose length is data goes as far as it ever does, under a guard. Lanes can then run it in step.

    With `at_end`, the iterations that it gains come first, which suits a loop that counts down:

        for j in range(min(n, end)):          for j in range(n):
            f(min(n, end) - 1 - j)                if n - 1 - j < min(n, end): f(n - 1 - j)
    """

    at_end: bool = False
    summary = "give {loop} the same length wherever it runs"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        most = self.most_trips(loop, place)
        first = linear.sub(loop.stop, most) if self.at_end else loop.start
        rank = linear.sub(linear.sub(most, 1), loop.var) if self.at_end else loop.var
        body = substitute(loop.body, {loop.var: linear.add(first, loop.var)})
        real = ir.If(build.op("lt", rank, linear.extent(loop)), body)
        return replace_loop(program, self.loop, replace(loop, start=build.ZERO, stop=most, body=(real,)))


@dataclass(frozen=True)
class ZeroPad(Step):
    """A sum of products gains terms that are zero times zero, until its length is a multiple."""

    multiple: int
    summary = "pad {loop} with zeros to a multiple of {multiple}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        term, trips = Term.of(loop.body), linear.extent(loop)
        if not term or loop.var in variables(term.update.indices) or self.multiple < 1:
            raise self.refusal("it is not a sum of products in one element", loop)
        if program.strict:
            raise self.refusal("strict=True keeps the sign of a zero", loop)
        self.require_countable(loop, place, ir.Op("add", (loop.stop, ir.Const(self.multiple)), INT64))
        if term.tests and term.update.indices:
            raise self.refusal("its element may be in range only for the terms that pass its tests", loop)
        real = build.op("lt", loop.var, loop.stop)
        pairs = zip(term.factors, term.product.args, strict=True)
        padded = tuple(
            build.cast(ir.Select(real, each, build.const(0, each.dtype)), wide.dtype) for each, wide in pairs
        )
        stop = linear.add(loop.start, linear.mul(linear.ceil_div(trips, self.multiple), self.multiple))
        body = replace_expr(loop.body, term.product, replace(term.product, args=padded))
        return replace_loop(program, self.loop, replace(loop, stop=stop, body=body))


@dataclass(frozen=True)
class Unschedule(Step):
    """The nest's loops are no longer fixed in the order that the user gave them."""

    summary = "set aside the schedule of {loop}"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        released = replace_each(nest, ir.For, lambda loop: replace(loop, fixed=False, hint=""))
        return replace_loop(program, self.loop, released)
