"""The rewrite that checks the two ends of a run of elements, where data says where the run is."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import is_in_range
from hybrid.analysis.places import Place, node_paths
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT32, INT64, DType
from hybrid.ir.linear import Linear
from hybrid.ir.rebuilding import Names, clone, map_operands, substitute, transform
from hybrid.ir.traversal import find, is_arithmetic, may_fault, touched, unstable, variables, written
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class VersionOnBounds(Step):
    """An index that takes even steps is in range throughout if it is at both ends. The loop has a copy for that case.

        for k in range(p[i], p[i + 1]):      if 0 <= p[i] and p[i + 1] <= len(v):
            s += v[wrap(check(k))]               for k in range(p[i], p[i + 1]): s += v[k]
                                             else: <the loop as it was>

    The copy reads the data in its indices from int32 scalars, so that it is plain that nothing overflows. Where the
    loop reads what it writes, they are also known not to be negative, which tells which way its dependences go.
    """

    fewest: int = 1  # iterations for which the copy is used
    summary = "check the indices of {loop} at its two ends"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names, held = Names(program), dict[ir.Expr, ir.Buffer]()
        is_in_place = any(buffer.shape for buffer in written(loop.body) & touched(find(loop.body, ir.Load)))

        def narrow(index: ir.Expr) -> ir.Expr:
            if loop.var in variables(index) or Linear.of(index).terms != {index: 1}:
                return map_operands(index, narrow)
            if is_arithmetic(index) and variables(index) <= place.ranges.intervals.keys():
                return index
            if index not in held:
                held[index] = ir.Buffer(names.fresh(f"{loop.name}_term"), INT32)
            value = build.cast(ir.Load(held[index]), INT64)
            return build.op("max", value, build.ZERO) if is_in_place else value

        checks = even_checks(loop, place)
        fast = replace(loop, start=narrow(loop.start), stop=narrow(loop.stop))
        indices, ranges = {check: narrow(_widened(check.value)) for check in checks}, place.ranges.within(fast)
        if not checks or any(map(ranges.may_wrap, (fast.start, fast.stop, *indices.values()))):
            raise self.refusal("it checks no index that takes even steps, or one of them may overflow", loop)
        tests = [build.op("eq", term, narrow(term)) for term in held]
        for check, index in indices.items():
            for end in (substitute(index, {loop.var: at}) for at in (fast.start, linear.sub(fast.stop, 1))):
                tests += build.op("le", build.ZERO, end), build.op("lt", end, check.bounds[1])
                tests += [build.op("lt", end, ir.Const(2**31))] if _widened(check.value) != check.value else []

        def unchecked(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            if isinstance(node, ir.Op) and node.name == "wrap" and node.args[0] in indices.values():
                return node.args[0]
            return indices.get(node, node) if isinstance(node, ir.Check) else node

        fits = ir.Buffer(names.fresh(f"{loop.name}_fits"), BOOL)  # it keeps the tests out of every question to isl
        values = {scalar: build.cast(term, INT32) for term, scalar in held.items()}
        is_long = build.op("ge", linear.extent(fast), ir.Const(self.fewest))
        values[fits] = build.select(is_long, build.all_of(dict.fromkeys(tests)), build.FALSE)
        ahead = [stmt for each, value in values.items() for stmt in (ir.Allocate(each), ir.Store(each, (), value))]
        fast = replace(fast, body=transform(loop.body, unchecked))
        versions = ir.If(ir.Load(fits), (fast,), clone((loop,), names), is_likely=True)
        return replace_loop(program, self.loop, ir.If(build.op("lt", loop.start, loop.stop), (*ahead, versions)))


def even_checks(loop: ir.For, place: Place) -> list[ir.Check]:
    """Those that each iteration makes, of an index that moves by a fixed step, and that could be made ahead."""
    changing = unstable((loop,))

    def is_even(check: ir.Check) -> bool:
        (low, high), parts = check.bounds, (check.value, *check.bounds)
        return (
            linear.slope(_widened(check.value), loop.var) not in (None, build.ZERO)
            and loop.var not in variables(check.bounds)
            and (place.ranges.interval(low)[1] <= 0 or low == linear.sub(0, high))
            and not (may_fault(parts) or touched(parts) & changing)
            and all(is_in_range(place, load) for load in find(parts, ir.Load))
        )

    checks = (node for node, path in node_paths(loop.body) if isinstance(node, ir.Check) and not path)
    return [check for check in checks if check.bounds and check.dtype is INT64 and is_even(check)]


def _widened(index: ir.Expr) -> ir.Expr:
    """In int64, where it was worked out in 32 bits. The two agree wherever this is from 0 up to 2**31."""

    def wide(part: ir.Expr) -> ir.Expr:
        match part:
            case ir.Op("add" | "sub" | "mul" | "neg" as name, args):
                return build.op(name, *map(wide, args))
            case ir.Cast(value) if value.dtype is INT64:
                return value
        return build.cast(part, INT64)

    return wide(index.value) if isinstance(index, ir.Cast) and index.value.dtype in (INT32, DType.UINT32) else index
