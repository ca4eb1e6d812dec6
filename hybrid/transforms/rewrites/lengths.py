"""Gives a limit to a loop whose length is data, so that its indices can be proved to be in range."""

from contextlib import suppress
from dataclasses import dataclass, replace

from hybrid.analysis.bounds import is_always_reached, stays_in_range
from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Guard, Place, band, nested, node_paths
from hybrid.errors import ScheduleError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.rebuilding import Names, replace_each, substitute
from hybrid.ir.traversal import allocated, bounds_of, find, jumps, loops_in, touched, unstable, variables, vars_of
from hybrid.transforms.passes.checks import without_proved_checks
from hybrid.transforms.passes.scalars import inline_definitions, is_stable, without_unread
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Limit(Step):
    """The loop stops short of the first iteration that would run off the end of an axis, so its checks can go.

    Its length is read into the scalar `length`, outside the loops that do not change it. If it was longer than the
    limit, the checks that would have failed do so after those loops, unless a loop of the nest was empty. A loop whose
    indices count down from its length would fail at once, so its test comes first.
    """

    length: str
    summary = "check the length of {loop} once, and not each index"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names, loop = self.require_new(program, self.length), _with_bounds_inlined(loop)
        inner, counts_down = _rectangle(loop), False
        if not (ends := self._ends(loop, place, inner)) and touched(loop.stop):
            loop, counts_down = _from_its_end(loop), True
            ends = self._ends(loop, place, inner := _rectangle(loop))
        if not ends or not isinstance(loop.start, ir.Const):
            raise self.refusal("no iteration is sure to index an axis by its loop variable", loop)
        length, limit = ir.Buffer(self.length, INT64), linear.extreme("min", ends.values())
        stop = build.op("min", build.op("max", ir.Load(length), loop.start), limit)  # so that no count can overflow
        (limited,) = without_proved_checks((replace(loop, stop=stop),), place)
        assert isinstance(limited, ir.For)
        if len(find(limited, ir.Check)) >= len(find(loop, ir.Check)):
            raise self.refusal("its checks would stay", loop)
        if counts_down and not all(dependence.reducer for dependence in carried(place, limited)):
            limited = mirrored(place, limited)

        end, index = build.op("max", loop.start, limit), build.twin(length, "_index", names)
        first = linear.sub(ir.Load(length), 1) if counts_down else end
        failing = [ir.Store(index, (), substitute(check, {loop.var: first}), span=check.span) for check in ends]
        inner = [each for each in inner if not is_always_reached(place, (each,))]
        outer = self._outer(loop, place, inner)
        tests = [build.op("gt", ir.Load(length), end), *(build.op("lt", o.start, o.stop) for o in outer + inner)]
        test = nested([Guard(test) for test in tests if test != build.TRUE], (ir.Allocate(index), *failing))
        rewritten, outermost = replace_loop(program, self.loop, limited), outer[0].name if outer else loop.name
        nest, _ = self.find(rewritten, outermost)
        reading = ir.Allocate(length), ir.Store(length, (), loop.stop, span=loop.span)
        return replace_loop(rewritten, outermost, *reading, *((*test, nest) if counts_down else (nest, *test)))

    def _ends(self, loop: ir.For, place: Place, inner: list[ir.For]) -> dict[ir.Check, ir.Expr]:
        """The checks of its loop variable, each with the value from which every iteration would make it and fail."""
        ends = {}
        for node, path in node_paths(inner[-1].body if inner else loop.body):
            match node:
                case ir.Check(value, (low, high)) if value.dtype is INT64 and not touched(node) and node not in ends:
                    shift = linear.sub(value, loop.var)
                    is_fixed = place.ranges.ceiling(high) == high and place.ranges.ceiling(low) == low
                    is_small = isinstance(shift, ir.Const) and abs(shift.value) < 2**32
                    if is_fixed and is_small and place.ranges.interval(high)[1] < 2**62:
                        beyond = Guard(build.op("ge", loop.var, end := linear.sub(high, shift)))
                        if is_always_reached(place.within(loop, beyond, *inner), path):
                            ends[node] = end
        return ends

    def _outer(self, loop: ir.For, place: Place, inner: list[ir.For]) -> list[ir.For]:
        """The loops ahead of which the length can be read."""
        outer: list[ir.For] = []
        for depth in reversed(range(len(place.path))):
            frame, outside = place.path[depth], Place(place.program, place.path[:depth])
            if not isinstance(frame, ir.For) or jumps(frame.body):
                break
            bounds = bounds_of([frame, *outer, loop, *inner])
            changes = frame.var in variables(bounds) or touched(bounds) & unstable((frame,))
            if changes or not stays_in_range(outside, [replace(each, body=()) for each in (*outer, loop, *inner)]):
                break
            outer.insert(0, frame)
        return outer


def mirrored(place: Place, loop: ir.For) -> ir.For:
    """The loop from last to first. If its bounds are data, it is mirrored about its limit, so that no index is:

    for t in range(clip(n, 0, 200)):  x[t]      becomes      for t in range(200 - clip(n, 0, 200), 200):  x[199 - t]
    """
    if touched((loop.start, loop.stop)) and (end := place.ranges.ceiling(loop.stop)) is not None:
        start, stop = linear.sub(end, loop.stop), linear.sub(end, loop.start)
        if not any(map(place.ranges.may_wrap, (start, stop))):
            body = substitute(loop.body, {loop.var: linear.sub(linear.sub(end, 1), loop.var)})
            return replace(loop, start=start, stop=stop, body=body)
    return _from_its_end(loop)


def _from_its_end(loop: ir.For) -> ir.For:
    body = substitute(loop.body, {loop.var: linear.sub(linear.add(loop.start, loop.stop, -1), loop.var)})
    return replace(loop, body=replace_each(body, ir.Op, lambda op: linear.add(op) if op.dtype is INT64 else op))


def _with_bounds_inlined(loop: ir.For) -> ir.For:
    """A scalar that only names the length of an inner loop would keep the nest from being perfect."""
    named = {each for each in touched(bounds_of(loops_in(loop.body))) & allocated(loop.body) if not each.shape}
    body = inline_definitions(loop.body, lambda s, rest: s.value if s.buffer in named and is_stable(s, rest) else None)
    return replace(loop, body=without_unread(body, named))


def _rectangle(loop: ir.For) -> list[ir.For]:
    """The loops of its perfect nest whose bounds stay the same throughout. If one is empty, so is the nest."""
    inner: list[ir.For] = []
    for each in band(loop)[1:]:
        bounds = each.start, each.stop
        if jumps(each.body) or variables(bounds) & vars_of([loop, *inner]) or touched(bounds) & unstable((loop,)):
            break
        inner.append(each)
    return inner


def may_gain_by_limit(loop: ir.For) -> bool:
    return bool(touched(loop.stop) and isinstance(loop.start, ir.Const) and find(loop, ir.Check)) and not loop.fixed


def limit_lengths(program: ir.Program) -> ir.Program:
    """The step as a pass, for differentiation: a loop with a limit has tapes of known size, and can be mirrored."""
    for loop in filter(may_gain_by_limit, loops_in(program.body)):
        with suppress(ScheduleError):
            program = Limit(loop.name, Names(program).fresh(f"{loop.name}_length")).apply(program)
    return program
