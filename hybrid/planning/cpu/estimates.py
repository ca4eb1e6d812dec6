"""Estimates the cycles of a nest that has been planned, so that two plans for it can be compared."""

import math

from hybrid.analysis.frequencies import Frequencies, known
from hybrid.analysis.lockstep import varying_in
from hybrid.analysis.places import is_seldom_taken, loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import find, loops_in, operands, variables
from hybrid.planning.costs import HORIZONTAL_SUM, UNKNOWN_TRIPS, CpuCosts, instructions
from hybrid.planning.cpu.scans import scanning_cycles

_SAMPLES = 128
_LOOP_ENTRY = 4  # cycles
_LATENCY, _THROUGH_MEMORY = 3, 6  # cycles that one instruction waits for another, and a load for a store
_TURNED = 2.5  # cycles for a vector that is read across jammed rows, and transposed in registers
_OVERLAPPED = 48  # cycles of one short chain that the processor runs beside the next


class Estimate:
    """For whatever comes to stand in the place of the named nest."""

    def __init__(self, costs: CpuCosts, name: str) -> None:
        self._costs, self._before, self._name = costs, costs.schedule.program, name
        self._around = loops_on(costs.schedule.find(name)[1].path)

    def cycles(self) -> float:
        costs, program = self._costs, self._costs.schedule.program
        own = {loop.name for loop in loops_in(self._around[-1].body if self._around else self._before.body)}
        nest = next(loop for loop in loops_in(self._before.body) if loop.name == self._name)
        others = own - {loop.name for loop in loops_in((nest,))}
        block = costs.schedule.loop(self._around[-1].name).body if self._around else program.body
        values = {size.name: value for size, value in program.sizes}
        values |= {scalar.name: UNKNOWN_TRIPS for scalar in program.scalars if scalar.dtype.is_integer}
        for loop in self._around:
            if (start := known(loop.start, values)) is not None and (stop := known(loop.stop, values)) is not None:
                values[loop.name] = (start + stop) // 2
        counts = Frequencies(block, values, _SAMPLES, UNKNOWN_TRIPS)
        total = 0.0
        for stmt, path in statement_paths(block):
            loops = [*loops_on(path), stmt] if isinstance(stmt, ir.For) else loops_on(path)
            if loops and loops[0].name not in others and not is_seldom_taken(path):
                total += counts.runs(stmt, path) * self._each_run(stmt, loops_on(path), counts)
        return total

    def _each_run(self, stmt: ir.Stmt, loops: list[ir.For], counts: Frequencies) -> float:
        costs, machine = self._costs, self._costs.target
        shared, jammed = ([loop for loop in loops if loop.kind is kind] for kind in (LoopKind.PARALLEL, LoopKind.JAM))
        axis = next((loop for loop in loops if loop.kind is LoopKind.VECTOR), None)
        varying = varying_in(axis) if axis else None
        lanes = costs.lanes(axis.body, varying) if axis else 1
        if isinstance(stmt, ir.For):
            cycles = self._entering(stmt, loops, counts, registers=max(1, axis.width // lanes) if axis else 1)
        else:
            cycles = costs.own(stmt, varying, lanes)
            for rows in jammed:
                loads = {load for load in find(operands(stmt), ir.Load) if rows.var not in variables(load)}
                cycles -= sum(costs.own(load, varying, lanes) for load in loads) * (1 - 1 / rows.width) / len(jammed)
                turned = (load for load in find(operands(stmt), ir.Load) if costs.stride(load, rows.var) == 1)
                cycles -= sum(max(0, costs.own(load, varying, lanes) - _TURNED) for load in turned if rows.width > 2)
        if axis and (trips := counts.trips(axis)):
            cycles *= math.ceil(trips / min(lanes, axis.width)) / trips
        tasks = max(1.0, math.prod(map(counts.trips, shared)))
        return cycles * math.ceil(tasks / machine.threads) / tasks

    def _entering(self, loop: ir.For, outer: list[ir.For], counts: Frequencies, registers: int) -> float:
        """What a loop costs beyond its statements: to start threads, to sum lanes, or to wait on its own results."""
        costs = self._costs
        if loop.kind is LoopKind.PARALLEL:
            return 0 if any(each.kind is loop.kind for each in outer) else costs.target.launch_cycles / 3
        if loop.kind is LoopKind.VECTOR:
            sums = {update.buffer for update in find(loop, ir.Update) if not update.indices}
            scanning = scanning_cycles(costs, loop, counts.trips(loop))
            return _LOOP_ENTRY + HORIZONTAL_SUM * len(sums) * (not loops_in(loop.body)) + scanning
        if loop.kind is not LoopKind.SERIAL or loops_in(loop.body):
            return _LOOP_ENTRY
        state = {dependence.buffer for dependence in costs.schedule.carried(loop)}
        chains = registers * math.prod(each.width for each in outer if each.kind is LoopKind.JAM)
        wait = _latency(loop.body, state) / chains - sum(map(costs.own, loop.body))
        return _LOOP_ENTRY + max(0.0, wait * counts.trips(loop) - _OVERLAPPED)


def _latency(body: ir.Block, state: set[ir.Buffer]) -> float:
    """Of the longest way from what one iteration is left to what it leaves for the next."""
    ready = dict.fromkeys(state, 0.0)

    def when(node: ir.Expr | ir.Stmt) -> float:
        own = ready.get(node.buffer, -math.inf) if isinstance(node, ir.Load | ir.Update) else -math.inf
        return max([own, *map(when, operands(node))]) + _LATENCY * min(instructions(node), 16)

    longest = 0.0
    for stmt, _ in statement_paths(body):
        if isinstance(stmt, ir.Store | ir.Update) and stmt.buffer in state:
            longest = max(longest, when(stmt) + _THROUGH_MEMORY * bool(stmt.indices))
        if isinstance(stmt, ir.Store | ir.Update) and not stmt.indices:
            ready[stmt.buffer] = when(stmt)
    return longest
