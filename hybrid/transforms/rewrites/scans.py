"""The rewrites that bring a loop to the form that `analysis.scans` recognises. They keep every bit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from hybrid.analysis.bounds import is_in_range, stays_in_range
from hybrid.analysis.dependence import disturbs
from hybrid.analysis.effects import Effects, is_known, parted
from hybrid.analysis.places import Place
from hybrid.analysis.scans import carried_scalars, previous_element
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, map_operands, renamed, replace_expr, substitute
from hybrid.ir.traversal import allocated, find, is_arithmetic, may_fault, results_of, touched, variables, written
from hybrid.transforms.passes.scalars import without_unread
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Carry(Step):
    """An element that one iteration leaves for the next is carried in a scalar.

    for i in range(1, n):               last = y[0]
        y[i] = y[i - 1] + x[i]          for i in range(1, n):
                                            y[i] = last + x[i]
                                            last = y[i]
    """

    buffer: str
    scalar: str
    summary = "carry the last element of {buffer} through {loop} in {scalar}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        self.require_new(program, self.scalar)
        old = previous_element(loop, self.buffer)
        if old is None:
            raise self.refusal("no iteration reads the element that the one before wrote", loop)
        new, inside = substitute(old, {loop.var: linear.add(loop.var, 1)}), place.within(loop)
        new = replace(new, indices=tuple(map(linear.add, new.indices)))
        reader = max(at for at, stmt in enumerate(loop.body) if old in find(stmt, ir.Load))
        earlier = loop.body[: reader + (not isinstance(loop.body[reader], ir.Store | ir.Update))]
        scalar = ir.Buffer(self.scalar, old.dtype)
        if disturbs(inside, earlier, [ir.Store(scalar, (), old)]) or not is_in_range(inside, new):
            raise self.refusal("the element may be out of range, or change before it is read", loop)
        first, tests = substitute(old, {loop.var: loop.start}), [build.op("lt", loop.start, loop.stop)]
        first = replace(first, indices=tuple(map(linear.add, first.indices)))
        for index, extent in zip(first.indices, old.buffer.shape, strict=True) if not is_in_range(inside, old) else ():
            tests += build.op("le", build.ZERO, index), build.op("lt", index, extent)
        start = ir.Store(scalar, (), build.select(build.all_of(tests), first, build.const(0, old.dtype)))
        end = ir.Store(scalar, (), new, span=loop.span)
        body = (*replace_expr(loop.body, old, ir.Load(scalar)), end)
        rewritten = replace_loop(program, self.loop, ir.Allocate(scalar), start, replace(loop, body=body))
        self.require_written(rewritten, (start, end), loop)
        return rewritten


@dataclass(frozen=True)
class Isolate(Step):
    """Each scalar that the loop carries is assigned once, from scalars. The statements that used it use a copy.

    for i:                  for i:
        y[i] = h                a, b, now = g[i], x[i], h
        h *= g[i]               h = h * a + b
        h += x[i]               y[i] = now
    """

    parted: bool = False  # what uses the new value has a copy of that too, so that the loop can be cut around each link
    summary = "give each scalar that {loop} carries one assignment"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        state, names = carried_scalars(program, loop), Names(program)
        ahead, rest = parted(loop.body, state)
        values = {each: _unchecked(Effects().after(rest).value(ir.Load(each)), state) for each in state}
        if not state or not is_known([*values.values()]) or touched([*values.values()]) & allocated(rest):
            raise self.refusal("it carries no scalar, or one whose next value is no expression", loop)
        needs = {each: [other for other in state if other != each and other in touched(values[each])] for each in state}
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError:
            raise self.refusal("the scalars that it carries depend on one another", loop) from None
        copies = {each: build.twin(each, "_now", names) for each in state}
        latest = {each: build.twin(each, "_next", names) if self.parted else each for each in state}
        links = _Links(place.within(loop), loop, names, lambda reason: self.refusal(reason, loop))
        for at, each in enumerate(order):
            value = renamed(values[each], {other: copies[other] for other in order[:at]})
            for other in order[:at]:
                if isinstance(after := renamed(values[other], copies), ir.Op):
                    value = replace_expr(value, after, ir.Load(latest[other]))
            value = links.of_scalars(value, each)
            links.block += ir.Allocate(copies[each]), ir.Store(copies[each], (), ir.Load(each))
            links.block.append(ir.Store(each, (), value, span=loop.span))
            links.block += (ir.Allocate(latest[each]), ir.Store(latest[each], (), ir.Load(each))) * self.parted
        if may_fault(rest) and not stays_in_range(place.within(loop), links.block):
            raise self.refusal("an operand may rely on a check that comes later", loop)
        rest = renamed(tuple(_on_copies(rest, copies, values)), latest)
        for copy in sorted(written(rest) & {*copies.values()}, key=lambda each: each.name) if self.parted else ():
            own = build.twin(copy, "_own", names)  # so that what passes between the parts is only read
            rest = ir.Allocate(own), ir.Store(own, (), ir.Load(copy)), *renamed(rest, {copy: own})
        body = (*ahead, *links.block, *rest)
        return replace_loop(program, self.loop, replace(loop, body=without_unread(body, allocated(body))))


def _on_copies(
    block: ir.Block, copies: dict[ir.Buffer, ir.Buffer], values: dict[ir.Buffer, ir.Expr]
) -> Iterator[ir.Stmt]:
    """Whatever gets a scalar's next value takes it from the scalar, so that the two agree however it is regrouped."""
    so_far = Effects()
    for stmt in block:
        so_far, own = so_far.after((stmt,)), renamed(stmt, copies)
        finals = {
            target: each for target in results_of((stmt,)) for each in values if so_far.holds(target, values[each])
        }
        if isinstance(own, ir.Store | ir.Update) and finals and not may_fault(own):
            yield ir.Store(own.buffer, own.indices, ir.Load(next(iter(finals.values()))), span=own.span)
        else:
            yield own
            yield from (
                ir.Store(copies[target], (), ir.Load(each)) for target, each in finals.items() if target in copies
            )


def _unchecked(value: ir.Expr, state: list[ir.Buffer]) -> ir.Expr:
    """The statements that it came from stay, and make these checks. So does an index keep its own."""
    if isinstance(value, ir.Load) or touched(value).isdisjoint(state):
        return value
    value = map_operands(value, lambda operand: _unchecked(operand, state))
    return value.value if isinstance(value, ir.Check) else value


class _Links:
    def __init__(self, place: Place, loop: ir.For, names: Names, refusal: Callable[[str], Exception]) -> None:
        self._place, self._loop, self._names, self._refusal = place, loop, names, refusal
        self._named: dict[ir.Expr, ir.Load] = {}
        self.block: list[ir.Stmt] = []

    def of_scalars(self, value: ir.Expr, state: ir.Buffer, tests: tuple[ir.Expr, ...] = ()) -> ir.Expr:
        """With a new scalar for each part that does not use the state. `tests` hold where it is evaluated."""
        if state not in touched(value):
            return self._operand(value, state, tests)
        match value:
            case ir.Load(indices=indices) if indices:
                raise self._refusal(f"{state.name} chooses an element")
            case ir.Select(test, then, otherwise):
                test = self.of_scalars(test, state, tests)
                then = self.of_scalars(then, state, (*tests, test))
                return ir.Select(test, then, self.of_scalars(otherwise, state, (*tests, build.op("invert", test))))
        return map_operands(value, lambda operand: self.of_scalars(operand, state, tests))

    def _operand(self, value: ir.Expr, state: ir.Buffer, tests: tuple[ir.Expr, ...]) -> ir.Expr:
        if is_arithmetic(value) and self._loop.var not in variables(value):
            return value
        if value in self._named:
            return self._named[value]
        scalar = ir.Buffer(self._names.fresh(f"{state.name}_operand"), value.dtype)
        if tests and not self._is_safe(ir.Store(scalar, (), value)):
            if state in touched(tests):
                raise self._refusal(f"{state.name} decides whether an operand can be read")
            value = ir.Select(build.all_of(tests), value, build.const(0, value.dtype))
        self.block += ir.Allocate(scalar), ir.Store(scalar, (), value, span=self._loop.span)
        return self._named.setdefault(value, ir.Load(scalar))

    def _is_safe(self, store: ir.Store) -> bool:
        program, unsure = self._place.program, touched(store.value) - {*self._place.program.inputs}
        is_set = all(ir.in_register(program, each) for each in unsure)
        return is_set and not may_fault(store) and stays_in_range(self._place, (store,))
