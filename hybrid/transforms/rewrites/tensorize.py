"""The rewrite that replaces a nest by the user's own code for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations

from hybrid.analysis.places import Place, band
from hybrid.analysis.ranges import Ranges
from hybrid.errors import ScheduleError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import Names, clone, map_operands, substitute, transform
from hybrid.ir.traversal import Access, conjuncts, find, is_arithmetic, may_fault, operands, touched, variables, written
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Tensorize(Step):
    """The perfect nest at `loop` must be the body of `pattern`, on boxes of its buffers. `code` then runs in its place.

    The two programs have the same parameters, and the user vouches that they do the same. A box that is cut short by
    a guard or by a buffer's edge still runs the nest. So does one that is written and overlaps another, since the two
    programs need only agree on separate buffers.
    """

    pattern: ir.Program
    code: ir.Program
    summary = "tensorize {loop} with {code.name}"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        match = _Match(self, nest, place.ranges.within(*band(nest)))
        names = Names(program)
        for name in _parameter_names(self.code):
            names.fresh(name)
        code = match.instantiate(clone(self.code.body, names))
        fits = build.all_of(simplify_expr(test, place.ranges) for test in match.conditions)
        return replace_loop(program, self.loop, *(code if fits == build.TRUE else (ir.If(fits, code, (nest,)),)))


def _parameter_names(program: ir.Program) -> list[str]:
    scalars = [*program.scalars, *(size for size, _ in program.sizes)]
    return [buffer.name for buffer in program.inputs] + [var.name for var in scalars]


def _uncast(expr: ir.Expr) -> ir.Expr:
    """Without the conversions of an integer."""
    return _uncast(expr.value) if isinstance(expr, ir.Cast) and expr.value.dtype.is_integer else expr


class _Match:
    def __init__(self, step: Tensorize, nest: ir.For, ranges: Ranges) -> None:
        self._step, self._nest, self._ranges = step, nest, ranges
        self._parameters = set(_parameter_names(step.pattern))
        self._values: dict[str, ir.Expr] = {}
        self._loop_vars: dict[ir.Var, ir.Expr] = {}
        self._boxes: dict[str, ir.Load] = {}  # for each of the pattern's buffers, the element where it starts
        self.conditions: list[ir.Expr] = []
        ours, theirs = band(nest), band(step.pattern.body[0]) if isinstance(step.pattern.body[0], ir.For) else []
        self._inner = {loop.var for loop in ours}
        mine, wanted = self._pair_loops(ours, theirs)
        if len(mine) != len(wanted):
            raise self._mismatch(f"the nest has {len(mine)} statements, and the intrinsic {len(wanted)}")
        for a, b in zip(mine, wanted, strict=True):
            self._unify(self._unguarded(a, b, ours), b)
        self._place_boxes()
        self._keep_boxes_apart()

    def _mismatch(self, reason: str) -> ScheduleError:
        return self._step.refusal(reason, self._nest)

    def _pair_loops(self, ours: list[ir.For], theirs: list[ir.For]) -> tuple[ir.Block, ir.Block]:
        """Gives the two innermost bodies. Loops with one iteration need no partner."""
        mine, wanted = ours[-1].body, theirs[-1].body if theirs else self._step.pattern.body
        ours, theirs = list(ours), list(theirs)
        for loop in [loop for loop in theirs if linear.extent(loop) == build.ONE]:
            self._loop_vars[loop.var] = loop.start
            theirs.remove(loop)
        for loop in [loop for loop in ours if linear.extent(loop) == build.ONE]:
            if len(ours) > len(theirs):
                mine = substitute(mine, {loop.var: loop.start})
                ours.remove(loop)
        if len(ours) != len(theirs):
            raise self._mismatch(f"the nest has {len(ours)} loops, and the intrinsic {len(theirs)}")
        for a, b in zip(ours, theirs, strict=True):
            self._loop_vars[b.var] = linear.add(linear.sub(a.var, a.start), b.start)
            if not self._bind(linear.extent(b), linear.extent(a)):
                lengths = f"{show(linear.extent(a))} iterations, and the intrinsic's {show(linear.extent(b))}"
                raise self._mismatch(f"{a.name} has {lengths}")
        return mine, wanted

    def _unguarded(self, stmt: ir.Stmt, wanted: ir.Stmt, loops: list[ir.For]) -> ir.Stmt:
        """Without the tests of a tail. They become conditions on the box's last corner."""
        while isinstance(stmt, ir.If) and not stmt.otherwise and len(stmt.then) == 1 and not isinstance(wanted, ir.If):
            for test in conjuncts(stmt.condition):
                excess = linear.as_negative(test) if is_arithmetic(test) else None
                for loop in loops:
                    slope = excess and linear.slope(excess, loop.var)
                    if excess is None or not isinstance(slope, ir.Const):
                        raise self._mismatch(f"the intrinsic has no test `{show(test)}`")
                    excess = substitute(excess, {loop.var: linear.sub(loop.stop, 1) if slope.value > 0 else loop.start})
                assert excess
                self.conditions.append(build.op("lt", excess, build.ZERO))
            stmt = stmt.then[0]
        return stmt

    def _ours(self, expr: ir.Expr) -> ir.Expr:
        """One of the intrinsic's expressions, in the program's terms."""
        return simplify_expr(self._with_values(expr, self._loop_vars), self._ranges)

    def _with_values(self, expr: ir.Expr, loop_vars: Mapping[ir.Var, ir.Expr] | None = None) -> ir.Expr:
        """A parameter that is widened to be an index stands for its value at full width."""
        match expr:
            case ir.Var(name) | ir.Cast(ir.Var(name), DType.INT64) if name in self._values:
                return build.cast(self._values[name], expr.dtype)
            case ir.Var() if loop_vars and expr in loop_vars:
                return loop_vars[expr]
        return map_operands(expr, lambda operand: self._with_values(operand, loop_vars))

    def _bind(self, wanted: ir.Expr, value: ir.Expr) -> bool:
        """Whether the two are equal, once a parameter that has no value yet is given this one."""
        parameter = _uncast(wanted)
        if isinstance(parameter, ir.Var) and parameter.name in self._parameters - self._values.keys():
            if variables(value) & self._inner or not is_arithmetic(value):
                return False
            self._values[parameter.name] = _uncast(value) if parameter.dtype.is_integer else value
        return self._ours(wanted) == simplify_expr(value, self._ranges)

    def _unify(self, node: ir.Expr | ir.Stmt, wanted: ir.Expr | ir.Stmt) -> None:
        is_formula = isinstance(wanted, ir.Expr) and not touched(wanted)
        if isinstance(node, ir.Expr) and isinstance(wanted, ir.Expr) and is_formula and self._bind(wanted, node):
            return
        labels = [(type(n), *(getattr(n, key, None) for key in ("name", "op", "dtype"))) for n in (node, wanted)]
        if labels[0] != labels[1] or isinstance(node, ir.Const | ir.Var | ir.For | ir.While):
            raise self._mismatch(f"the nest has `{show(node)}` where the intrinsic has `{show(wanted)}`")
        pairs: list[tuple[ir.Expr | ir.Stmt, ir.Expr | ir.Stmt]] = []
        if isinstance(node, Access) and isinstance(wanted, Access):
            self._locate(node, wanted)
            if isinstance(node, ir.Store | ir.Update) and isinstance(wanted, ir.Store | ir.Update):
                pairs = [(node.value, wanted.value)]
        else:
            pairs = list(zip(operands(node), operands(wanted), strict=True))
        if isinstance(node, ir.If) and isinstance(wanted, ir.If):
            if (len(node.then), len(node.otherwise)) != (len(wanted.then), len(wanted.otherwise)):
                raise self._mismatch("their branches differ")
            pairs += zip(node.then + node.otherwise, wanted.then + wanted.otherwise, strict=True)
        for pair in pairs:
            self._unify(*pair)

    def _locate(self, access: Access, wanted: Access) -> None:
        name, extra = wanted.buffer.name, len(access.indices) - len(wanted.indices)
        within = [build.ZERO] * extra + [self._ours(index) for index in wanted.indices]
        if extra >= 0 and access.buffer.dtype is wanted.buffer.dtype:
            indices = (simplify_expr(index, self._ranges) for index in access.indices)
            corner = ir.Load(access.buffer, tuple(map(linear.sub, indices, within)))
            is_still = not (variables(corner) & self._inner or touched(corner.indices) or may_fault(corner))
            if is_still and self._boxes.setdefault(name, corner) == corner:
                return
        elements = [show(ir.Load(each.buffer, each.indices)) for each in (access, wanted)]
        raise self._mismatch(f"`{elements[0]}` does not step through a box as the intrinsic's `{elements[1]}` does")

    def _place_boxes(self) -> None:
        code = self._step.code
        by_address = {w.buffer.name for w in find(code.body, ir.Window) if w.passed_as == "address"}
        for buffer in code.inputs:
            if (corner := self._boxes.get(buffer.name)) is None:
                continue
            first = len(corner.indices) - len(buffer.shape)
            actual = zip(corner.indices[first:], corner.buffer.shape[first:], linear.strides(corner.buffer)[first:])  # noqa: B905
            for (start, room, stride), length, wanted in zip(actual, buffer.shape, linear.strides(buffer), strict=True):
                if not self._bind(wanted, stride) and buffer.name in by_address and length != build.ONE:
                    strides = f"{corner.buffer.name} has the stride {show(stride)}, and the intrinsic {show(wanted)}"
                    raise self._mismatch(f"{strides}; declare its buffer with strides")
                end = linear.add(start, self._ours(length))
                self.conditions += [build.op("le", build.ZERO, start), build.op("le", end, room)]

    def _keep_boxes_apart(self) -> None:
        pattern = self._step.pattern
        results = written(pattern.body)
        for pair in combinations([buffer for buffer in pattern.inputs if buffer.name in self._boxes], 2):
            if results & set(pair) and len({self._boxes[buffer.name].buffer for buffer in pair}) == 1:
                axes = zip(*map(self._spans, pair), strict=True)
                gaps = [linear.sub(b[0], a[1]) for both in axes for a, b in (both, both[::-1])]
                overlap = build.all_of(build.op("lt", gap, build.ZERO) for gap in gaps)
                self.conditions.append(build.op("invert", overlap))

    def _spans(self, buffer: ir.Buffer) -> list[tuple[ir.Expr, ir.Expr]]:
        """Where its box starts and stops on each axis."""
        starts = self._boxes[buffer.name].indices
        lengths = [build.ONE] * (len(starts) - len(buffer.shape)) + list(map(self._ours, buffer.shape))
        return [(start, linear.add(start, length)) for start, length in zip(starts, lengths, strict=True)]

    def instantiate(self, body: ir.Block) -> ir.Block:
        code = self._step.code
        used = {buffer.name for buffer in touched(body)} | {var.name for var in variables(body)}
        for name in _parameter_names(code):
            if name in used and name not in self._values.keys() | self._boxes.keys():
                raise self._mismatch(f"the intrinsic uses {name}, which stands for nothing in the nest")

        def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            if isinstance(node, Access) and node.buffer in code.inputs:
                corner = self._boxes[node.buffer.name]
                within = (build.ZERO,) * (len(corner.indices) - len(node.indices)) + node.indices
                return replace(node, buffer=corner.buffer, indices=tuple(map(linear.add, corner.indices, within)))
            if isinstance(node, Access | ir.Allocate):
                shape = tuple(map(self._with_values, node.buffer.shape))
                return replace(node, buffer=replace(node.buffer, shape=shape))
            return node

        bound = transform(body, lambda n: n if isinstance(n, ir.Expr) else map_operands(n, self._with_values))
        return transform(bound, change)
