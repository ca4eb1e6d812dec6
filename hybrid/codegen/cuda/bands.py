"""Reads the block form: which loops make a grid, and which make a phase that the threads of a block share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hybrid.analysis.places import band
from hybrid.codegen.cuda.abi import WARP
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_above
from hybrid.ir.traversal import blocks, loops_in, touched, variables


@dataclass(frozen=True)
class Band:
    """Directly nested loops that make a rectangle, so that one number can count through them all."""

    loops: tuple[ir.For, ...]

    @staticmethod
    def at(outermost: ir.For) -> Band:
        loops = [outermost]
        for loop in band(outermost)[1:]:
            bounds = loop.start, loop.stop
            if loop.kind is not outermost.kind or touched(bounds) or variables(bounds) & {o.var for o in loops}:
                break
            loops.append(loop)
        return Band(tuple(loops))

    @property
    def body(self) -> ir.Block:
        return self.loops[-1].body

    @property
    def induction_vars(self) -> tuple[ir.Var, ...]:
        return tuple(loop.var for loop in self.loops)

    @property
    def trips(self) -> ir.Expr:
        return linear.product(map(_trips, self.loops))

    def positions(self, number: ir.Expr) -> dict[ir.Var, ir.Expr]:
        """The induction variables in the iteration that has this number. The innermost is the fastest."""
        found = {}
        for loop in reversed(self.loops[1:]):
            trips = build.op("max", _trips(loop), build.ONE)
            found[loop.var] = linear.add(loop.start, build.op("mod", number, trips))
            number = build.op("floordiv", number, trips)
        return {self.loops[0].var: linear.add(self.loops[0].start, number)} | found


@dataclass(frozen=True)
class Phase:
    """A band of THREAD loops, which runs `slots` iterations at a time, each on a team of `lanes` threads."""

    band: Band
    slots: int
    lanes: int

    @staticmethod
    def at(outermost: ir.For, team: int | None) -> Phase:
        """Within a team of the given size, which is not divided again, or within the whole block."""
        shared = Band.at(outermost)
        if team:
            return Phase(shared, min(outermost.width, team), 1)
        widest = max((inner.width for inner in thread_loops(shared.body)), default=1)
        lanes = WARP if any(loop.kind is LoopKind.MATRIX for loop in loops_in(shared.body)) else min(WARP, widest)
        lanes = power_of_two_above(lanes)
        return Phase(shared, max(1, outermost.width // lanes), lanes)


def thread_loops(block: Sequence[ir.Stmt]) -> Iterator[ir.For]:
    """The outermost THREAD loops."""
    for stmt in block:
        if isinstance(stmt, ir.For) and stmt.kind is LoopKind.THREAD:
            yield stmt
        else:
            for inner in blocks(stmt):
                yield from thread_loops(inner)


def _trips(loop: ir.For) -> ir.Expr:
    return linear.sub(build.op("max", loop.start, loop.stop), loop.start)
