"""A costly value that outer loops would compute again and again, such as a position's sine, is kept in a table."""

from collections import Counter
from collections.abc import Iterator

from hybrid.analysis.contractions import costly_parts, has_contraction
from hybrid.analysis.places import loops_on, node_paths, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.operators import COSTLY, OPERATORS
from hybrid.ir.traversal import allocated, loops_in, may_fault, operands, statements, touched, variables, written
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.fusion.nests import is_scheduled
from hybrid.planning.schedule import Schedule, outermost_loops
from hybrid.transforms.rewrites import Pack, Substitute
from hybrid.transforms.rewrites.staging import work_for

_LEAST_REUSE = 4
_MOST_SCALARS = 8  # that are written out for one value, which may double its size each time


def tabulate(schedule: Schedule, costs: CpuCosts) -> None:
    seen: set[str] = set()  # the nest that fills a table may gain by another
    while nest := next((loop for loop in outermost_loops(schedule.program.body) if loop.name not in seen), None):
        seen.add(nest.name)
        if not is_scheduled(nest) and len(loops_in((nest,))) > 1 and costly_parts(nest) and not has_contraction(nest):
            _Tables(schedule, costs, nest.name).make()


def precompute_sums(schedule: Schedule, costs: CpuCosts) -> None:
    """So is a sum, such as the length of each vector in a table of cosines."""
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
        work = work_for(scalar, loops[-1].body) if loops and not any(loop.fixed for loop in loops) else ()
        used, steps = variables(work), []
        is_sum = loops_in(work) or any(buffer.name in tables for buffer in touched(work))
        for at, root in enumerate(loops) if is_sum else ():
            axes = [loop for loop in loops[at:] if loop.var in used]
            cells = costs.trips(*axes)
            if costs.trips(*loops[at:]) >= _LEAST_REUSE * cells and cells * scalar.dtype.size <= costs.machine.l3_bytes:
                table = schedule.fresh(f"{scalar.name}_table")
                steps.append(Pack(root.name, scalar.name, tuple(axis.name for axis in axes), table))
        yield steps


class _Tables:
    def __init__(self, schedule: Schedule, costs: CpuCosts, nest: str) -> None:
        self._schedule, self._costs, self._nest = schedule, costs, nest

    def make(self) -> None:
        schedule = self._schedule
        with schedule.attempt():
            for scalar in self._scalars_in_the_way():
                schedule.apply(Substitute(self._nest, scalar.name))
            while step := next(self._packs(), None):
                schedule.apply(step)

    def _scalars_in_the_way(self) -> list[ir.Buffer]:
        """Those that hold a value for a table, or a part of one."""
        nest = self._schedule.loop(self._nest)
        stores = [stmt for stmt in statements(nest.body) if isinstance(stmt, ir.Store | ir.Update)]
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
                if len(scalars) <= _MOST_SCALARS and self._shape(whole, loops_on(path), set(scalars)):
                    wanted |= scalars.keys() | {scalar for scalar in parts if parts[scalar][scalar] is node}
        return [scalar for scalar in parts if scalar in wanted]

    def _packs(self) -> Iterator[Pack]:
        """The largest expressions first."""
        nest = self._schedule.loop(self._nest)
        for node, path in reversed(list(node_paths((nest,)))):
            if (
                isinstance(node, ir.Expr)
                and costly_parts(node)
                and (shape := self._shape([node], loops_on(path), set()))
            ):
                root, axes = shape
                number = next(at for at, (each, _) in enumerate(node_paths((root,))) if each is node)
                yield Pack(root.name, number, tuple(axis.name for axis in axes), self._schedule.fresh("table"))

    def _shape(
        self, values: list[ir.Expr], loops: list[ir.For], ignored: set[ir.Buffer]
    ) -> tuple[ir.For, list[ir.For]] | None:
        """The loop to make a table ahead of, and its axes. LLVM itself moves a value out of the loops inside those."""
        costs, needed, axes = self._costs, variables(values), list[ir.For]()
        for loop in reversed(loops):
            if loop.var in needed:
                needed |= variables(operands(loop))
                axes.insert(0, loop)
        around = loops[: loops.index(axes[-1])] if axes and not may_fault(values) else []
        for at, root in enumerate(around):
            own = [axis for axis in axes if axis in loops[at:]]
            reuse = costs.trips(*(loop for loop in around[at:] if loop not in axes))
            is_steady = not (touched(values) - ignored) & (written((root,)) | allocated((root,)))
            fits = costs.trips(*own) * values[0].dtype.size <= costs.machine.l2_bytes // 4
            if root not in axes and is_steady and fits and reuse >= _LEAST_REUSE:
                return root, own
        return None
