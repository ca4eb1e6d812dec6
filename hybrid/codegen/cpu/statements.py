"""Statements, for one iteration or for a vector of them. Branches that differ between lanes become masks."""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from hybrid.analysis.lockstep import varying_in
from hybrid.analysis.places import access_paths, loops_on
from hybrid.analysis.ranges import Ranges
from hybrid.analysis.scans import scans_of
from hybrid.codegen import syntax
from hybrid.codegen.cpu.abi import CALL_FAILED, Header
from hybrid.codegen.cpu.expressions import Address, Expressions, Lanes, with_transposed_loads
from hybrid.codegen.cpu.idioms import anticipated, fits_32_bits, interleaved_stores
from hybrid.codegen.cpu.polls import poll
from hybrid.codegen.cpu.scans import LaneScans
from hybrid.codegen.forms import trip_count
from hybrid.codegen.syntax import Operand
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64, INT32, INT64, DType
from hybrid.ir.nodes import LoopKind, in_register
from hybrid.ir.operators import OPERATORS
from hybrid.ir.traversal import allocated, conjuncts, find, jumps, loops_in, may_fault, statements
from hybrid.transforms.passes.simplify import simplify_expr

_WORTH_SKIPPING = 30  # instructions in a branch that no lane takes
_MASKED_STORE = 6  # instructions that take as long
_WIDE_TILE, _TALL_TILE = 32, 4  # lanes, and rows


@dataclass(frozen=True)
class Statements:
    allocate: Callable[[ir.Buffer, Expressions], None]  # gives a tensor its memory
    launch: Callable[[ir.For, Expressions], None] | None  # without it, a parallel loop is a plain one
    calls: list[ir.Call]  # each that is generated is added

    def block(self, block: ir.Block, outer: Expressions) -> None:
        here = with_transposed_loads(outer, block)
        groups = interleaved_stores(block, here.lanes.varying) if here.lanes else []
        waiting: dict[int, str] = {at: here.code.fresh("field") for group in groups for at in group}
        for position, stmt in enumerate(block):
            if isinstance(stmt, ir.Store | ir.Update) and position in waiting:
                here.code.assign(waiting[position], _new_value(stmt, here.sharing_loads(stmt.value)))
            else:
                self._stmt(stmt, here)
            for group in groups:
                if position == max(group) and isinstance(first := block[group[0]], ir.Store | ir.Update):
                    here.store_interleaved(first, [syntax.node(waiting[at]) for at in group])
            if here.lanes and jumps((stmt,)):
                here = _still_running(here)

    def _stmt(self, stmt: ir.Stmt, here: Expressions) -> None:
        code = here.code
        match stmt:
            case ir.Allocate(buffer) if buffer.shape:
                self.allocate(buffer, here)
            case ir.Allocate(buffer):
                width = here.lanes.width if here.lanes and buffer in here.lanes.varying.scalars else 1
                code.assign(code.declare(buffer.name), code.constant(build.const(0, buffer.dtype), width))
            case ir.Store(buffer) | ir.Update(buffer):
                (_assign if in_register(here.program, buffer) else _store)(stmt, here.sharing_loads(stmt.value))
            case ir.For(kind=LoopKind.VECTOR):
                self._vector_loop(stmt, here)
            case ir.For(kind=LoopKind.PARALLEL) if self.launch:
                self.launch(stmt, here)
            case ir.For(var, start, stop, body):
                if not here.ranges.can_count(stmt):
                    stop = build.op("max", start, stop)  # numba's `range` subtracts its bounds, and lets that wrap
                counting = syntax.call("range", here.value(start), here.value(stop))
                with _lanes_leaving(body, here) as inside, code.loop(code.identifier(var.name), counting):
                    inside = replace(inside, ranges=here.ranges.within(stmt))
                    for element in anticipated(stmt, here.lanes.varying.var) if here.lanes else ():
                        inside.prefetch(element)
                    self.block(body, inside)
            case ir.While(condition, body):
                body = (ir.If(build.op("invert", condition), (ir.Break(),)), *body)
                with _lanes_leaving(body, here) as inside, code.repeating():
                    self.block(body, inside)
            case ir.If(condition) if here.varies(condition):
                self._varying_branch(stmt, here)
            case ir.If(condition, then, otherwise):
                test = here.value(condition)
                for arm in code.arms(code.call("likely", (), test) if stmt.is_likely else test, then, otherwise):
                    self.block(arm, here)
            case ir.Assert(condition):
                here.fail_where(code.op("invert", here.value(condition)), stmt)
            case ir.Break() if here.lanes and here.lanes.mask:
                running = here.lanes.running
                code.assign(running, code.op("and", running, code.op("invert", here.lanes.mask)))
            case ir.Break():
                code.add(ast.Break())
            case ir.Continue():
                code.add(ast.Continue())
            case ir.Call():
                _call_back(stmt, len(self.calls), here)
                self.calls.append(stmt)
            case ir.Poll(cost):
                poll(here.value(cost), code)
            case ir.Barrier():
                raise AssertionError("barriers are dealt with before any other pass")

    def _varying_branch(self, branch: ir.If, here: Expressions) -> None:
        """The tests that all lanes share make a plain branch, which skips the rest."""
        tests = conjuncts(branch.condition)
        shared = [test for test in tests if not here.varies(test)]
        if not shared or branch.otherwise or may_fault(tests):
            return self._masked_branch(branch, here)
        rest = replace(branch, condition=build.all_of(test for test in tests if test not in shared))
        return self._stmt(ir.If(build.all_of(shared), (rest,)), here)

    def _masked_branch(self, branch: ir.If, here: Expressions) -> None:
        code = here.code
        # A copy, because the first arm may assign the very scalar that is the condition.
        code.assign(taken := code.fresh("taken"), here.value(branch.condition))
        for block, test in ((branch.then, syntax.node(taken)), (branch.otherwise, code.op("invert", taken))):
            if not block:
                continue
            arm = here.where(test)
            stores = sum(bool(stmt.indices) for stmt in statements(block) if isinstance(stmt, ir.Store | ir.Update))
            cost = sum(OPERATORS[op.name].cost for op in find(block, ir.Op)) + _MASKED_STORE * stores
            if loops_in(block) or cost > _WORTH_SKIPPING:
                some, arm = arm.any_active()
                with code.when(some):
                    self.block(block, arm)
            else:
                self.block(block, arm)

    def _vector_loop(self, loop: ir.For, here: Expressions) -> None:
        code, width = here.code, loop.width
        if loops_in(loop.body):
            # A register tile needs every register. Constants hoisted from other nests would push part of it out.
            code.add(code.call("vacate_registers", ()))
        reducers = _reduced_scalars(here.program, loop)
        accumulators = {buffer: code.fresh(f"{buffer.name}_lanes") for buffer in reducers}
        narrowed = [buffer for buffer, op in reducers.items() if _is_short_search(loop, buffer, op, here.ranges)]
        starts = {each: build.identity(op, INT32 if each in narrowed else each.dtype) for each, op in reducers.items()}
        for buffer, start in starts.items():
            code.assign(accumulators[buffer], code.constant(start, width))
        first = ir.Var(f"{loop.name} first")  # the space keeps it apart from every name in the program
        induction_var = code.identifier(first.name)
        inside = replace(here, ranges=here.ranges.within(loop, replace(loop, var=first)))
        scans = scans_of(here.program, loop) or []
        varying, carries = varying_in(loop, (scan.store.buffer for scan in scans)), LaneScans(scans, width, here)
        lanes = Lanes(varying, width, first, accumulators=accumulators, narrowed=narrowed)

        def run_body(active: Lanes) -> None:
            in_lanes = replace(inside, lanes=active)
            for element in anticipated(loop, loop.var):
                in_lanes.prefetch(element)
            carries.block(loop.body, in_lanes, self.block)

        def value(expr: ir.Expr) -> ast.expr:
            return here.value(simplify_expr(expr, here.ranges))

        def run_tail(counts: set[int]) -> None:
            tail = replace(lanes, is_tail=True, filled=max(counts))
            if not accumulators:  # a short tail can use a narrower vector
                tail = replace(tail, width=max(2, 1 << (tail.filled - 1).bit_length()))
            if counts != {tail.width}:
                count = syntax.node(tail.filled) if len(counts) == 1 else value(left_over)
                mask = code.named(code.call("first", (tail.width,), count), "tail")
                tail = replace(tail, mask=mask, is_exact=len(counts) == 1)
            run_body(tail)

        trips = trip_count(loop)
        left_over = simplify_expr(build.op("mod", trips, ir.Const(width)), here.ranges)
        whole_end = linear.sub(linear.add(loop.start, trips), left_over)
        if linear.extent(loop) == ir.Const(width) and here.ranges.can_count(loop):
            code.assign(induction_var, value(loop.start))
            run_body(lanes)
        elif here.ranges.interval(trips)[1] >= width:
            with code.loop(induction_var, syntax.call("range", value(loop.start), value(whole_end), width)):
                run_body(lanes)

        if scans and here.ranges.tails(loop, width) != set():
            self.block((replace(loop, start=simplify_expr(whole_end, here.ranges), kind=LoopKind.SERIAL),), here)
        elif (tails := here.ranges.tails(loop, width)) is None and not accumulators and _is_wide_tile(loop):
            # Half a tile runs as well as a whole one, so a tail of unknown length wastes less in halves.
            half, end = width // 2, code.named(value(linear.add(loop.start, trips)), "end")
            with code.loop(induction_var, syntax.call("range", value(whole_end), end, half)):
                mask = code.call("first", (half,), syntax.binary(end, ast.Sub(), syntax.node(induction_var)))
                run_body(replace(lanes, is_tail=True, width=half, mask=code.named(mask, "tail")))
        elif tails := set(range(1, width)) if tails is None else tails:
            with code.when(value(build.op("gt", left_over, build.ZERO))):
                code.assign(induction_var, value(whole_end))
                if len(tails) > 1 and (usual := _usual_tail(loop)) in tails:
                    is_usual = value(build.op("eq", left_over, ir.Const(usual)))
                    for counts in code.arms(is_usual, {usual}, tails - {usual}):
                        run_tail(counts)
                else:
                    run_tail(tails)
        for buffer, op in reducers.items():
            name, result = code.identifier(buffer.name), code.call("reduce", (op,), accumulators[buffer])
            if buffer in narrowed:
                result = code.named(result)
                had_no_term = code.op("eq", result, code.constant(starts[buffer]))
                result = code.op("select", had_no_term, name, code.convert(result, INT64))
            code.assign(name, code.op(op, name, result))


@contextmanager
def _lanes_leaving(body: ir.Block, here: Expressions) -> Iterator[Expressions]:
    """For a loop with this body. In a vector, a break only turns its lanes off, and the loop goes on for the rest."""
    if here.lanes is None or not jumps(body):
        yield here
        return
    code, running = here.code, here.code.fresh("running")
    code.assign(running, here.lanes.mask or code.constant(build.TRUE, here.lanes.width))
    lanes = replace(here.lanes, mask=syntax.node(running), running=running, is_exact=False, diverged=True)
    some, inside = replace(here, lanes=lanes).any_active()
    with code.when(some):
        yield inside


def _still_running(here: Expressions) -> Expressions:
    """After a statement at which lanes may have left the loop."""
    assert here.lanes
    code, running = here.code, here.lanes.running
    with code.when(code.op("invert", code.call("any", (), running))):
        code.add(ast.Break())
    is_top_level = isinstance(here.lanes.mask, ast.Name) and here.lanes.mask.id == running
    return here if is_top_level else here.where(syntax.node(running))


def _usual_tail(loop: ir.For) -> int:
    """What a whole tile leaves of a vector, if the loop is a copy, and so is quick to compile a second time."""
    length = linear.whole_length(loop)
    is_copy = len(loop.body) == 1 and isinstance(loop.body[0], ir.Store) and loop.start == build.ZERO
    return int(length.value) % loop.width if length and is_copy else 0


def _is_wide_tile(loop: ir.For) -> bool:
    sums = [update for inner in loops_in(loop.body) for update in inner.body if isinstance(update, ir.Update)]
    return loop.width >= _WIDE_TILE and len({update.buffer for update in sums if not update.indices}) >= _TALL_TILE


def _reduced_scalars(program: ir.Program, loop: ir.For) -> dict[ir.Buffer, str]:
    """The outer scalars that the loop updates, each with its operator."""
    private = allocated(loop.body)
    updates = [update for update in find(loop, ir.Update) if update.buffer not in private]
    return {update.buffer: update.op for update in updates if in_register(program, update.buffer)}


def _is_short_search(loop: ir.For, scalar: ir.Buffer, op: str, ranges: Ranges) -> bool:
    """Whether it is a min or a max of terms that fit in int32, as the positions in an argmax do."""
    terms = [(use.value, path) for use, path in access_paths((loop,), scalar) if isinstance(use, ir.Update)]
    return op in ("min", "max") and all(fits_32_bits(term, ranges.within(*loops_on(path))) for term, path in terms)


def _assign(stmt: ir.Store | ir.Update, here: Expressions) -> None:
    code, lanes = here.code, here.lanes
    shared = lanes.accumulators.get(stmt.buffer) if lanes else None
    name = shared or code.identifier(stmt.buffer.name)
    if isinstance(stmt, ir.Update) and lanes and stmt.buffer in lanes.narrowed:
        value = code.op(stmt.op, name, here.low_half(stmt.value))
    elif isinstance(stmt, ir.Update):
        value = here.accumulate(stmt.op, syntax.node(name), stmt.value)
    else:
        value = here.like(ir.Load(stmt.buffer), stmt.value)
    # A private scalar's lanes past the end of the loop are never looked at, but an accumulator's are.
    if lanes and lanes.mask and (shared or lanes.diverged):
        value = code.op("select", lanes.mask, value, name)
    code.assign(name, value)


def _store(stmt: ir.Store | ir.Update, here: Expressions) -> None:
    if isinstance(stmt, ir.Store):
        value = _stored_value(stmt, here)
        return here.store(stmt, here.address(stmt), value)
    is_shared = stmt.atomic and here.lanes is not None
    if is_shared and not here.varies(stmt.indices):
        return _reduce_lanes_into(stmt, here)
    address = here.address(stmt)
    if is_shared and not (isinstance(address.step, ir.Const) and address.step.value):
        return _update_lane_by_lane(stmt, address, here)
    address = replace(address, offset=here.code.named(address.offset, "at"))
    return here.store(stmt, address, here.accumulate(stmt.op, here.load(stmt, address), stmt.value))


def _reduce_lanes_into(update: ir.Update, here: Expressions) -> None:
    """All lanes have the same element, which is only known to be in range if one of them is active."""
    code, lanes = here.code, here.lanes
    assert lanes
    some, here = here.any_active() if lanes.may_be_empty else (None, here)
    with code.when(some) if some else nullcontext():
        terms = _stored_value(update, here)
        if lanes.mask:
            terms = code.op("select", lanes.mask, terms, code.constant(build.identity(update.op, update.buffer.dtype)))
        offset = here.address(ir.Load(update.buffer, update.indices)).offset
        _update_element(update, offset, code.call("reduce", (update.op,), terms), here)


def _update_lane_by_lane(update: ir.Update, address: Address, here: Expressions) -> None:
    """A scatter would lose a term where two lanes have the same element."""
    code, lanes = here.code, here.lanes
    assert lanes
    offsets, terms = code.named(here.each_lane(address), "at"), code.named(_stored_value(update, here), "terms")
    lane = code.fresh("lane")
    if_active = code.when(code.call("lane", (), lanes.mask, lane)) if lanes.mask else nullcontext()
    with code.loop(lane, syntax.call("range", lanes.filled or lanes.width)), if_active:
        _update_element(update, code.call("lane", (), offsets, lane), code.call("lane", (), terms, lane), here)


def _update_element(update: ir.Update, offset: ast.expr, term: ast.expr, here: Expressions) -> None:
    code, address = here.code, Address(here.code.named(offset, "at"), None, scalar=True)
    here.store(update, address, code.op(update.op, here.load(update, address), term))


def _new_value(write: ir.Store | ir.Update, here: Expressions) -> ast.expr:
    if isinstance(write, ir.Store):
        return _stored_value(write, here)
    return here.accumulate(write.op, here.load(write, here.address(write)), write.value)


def _stored_value(store: ir.Store | ir.Update, here: Expressions) -> ast.expr:
    return here.like(here.lanes.varying.var, store.value) if here.lanes else here.value(store.value)


def _call_back(call: ir.Call, number: int, here: Expressions) -> None:
    """A call of a Python function: its arguments go into words on the stack, which the runtime's callback reads."""
    code = here.code
    words = [(INT64, 0), *(word for arg in call.args for word in _words(arg, here))]
    code.assign(start := code.fresh("words"), code.call("address_of", (), code.call("local", (INT64, len(words)))))
    for slot, (dtype, value) in enumerate(words):
        code.write(code.word(start, slot, dtype), value)
    code.add(code.call("call", (), code.read(Header.CALLBACK), "frame", number, start, 0, 0))
    returned = code.load(code.word(start, 0), 0)
    with code.when(syntax.compare(returned, ast.Eq(), 0)):
        code.add(ast.Return(syntax.node(CALL_FAILED)))


def _words(arg: ir.Expr, here: Expressions) -> list[tuple[DType, Operand]]:
    code = here.code
    if isinstance(arg, ir.Text):
        return []
    if not isinstance(arg, ir.Window):
        wide = FLOAT64 if arg.dtype.is_float else INT64
        return [(wide, code.named(here.value(build.cast(arg, wide))))]
    offset = here.value(linear.mul(linear.offset(arg.buffer, arg.indices), arg.dtype.size))
    address = code.op("add", code.call("address_of", (), code.identifier(arg.buffer.name)), offset)
    strides = linear.strides(arg.buffer)[len(arg.indices) - len(arg.shape) :]
    return [(INT64, code.named(value)) for value in (address, *map(here.value, (*arg.shape, *strides)))]
