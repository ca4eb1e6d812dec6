"""A program in block form becomes kernels, and the host's part: what to allocate, and when to launch each.

Assumes that unrolled and jammed loops have been written out.
"""

from itertools import groupby

from hybrid.codegen.cuda import abi
from hybrid.codegen.cuda.assumptions import Assumptions
from hybrid.codegen.cuda.kernel import KernelWriter
from hybrid.codegen.cuda.spmd import thread_loops
from hybrid.codegen.forms import Band
from hybrid.errors import CompileError
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import Names, find, jumps, loops_in, map_blocks, may_fault, operands, touched, transform


def generate(program: ir.Program, general: bool = False) -> abi.Module:
    """The general variant suits any addresses and sizes. The other is faster, and says which it suits."""
    for call in find(program.body, ir.Call):
        problem = f"the kernel calls the Python function `{call.function}`, which a GPU cannot do"
        raise CompileError(problem, call.span, "Run this kernel on the CPU.")
    return _Generator(program, general).module()


def _is_for_host(stmt: ir.Stmt) -> bool:
    if touched(operands(stmt)) or jumps((stmt,)):
        return False
    if isinstance(stmt, ir.For) and jumps(stmt.body) and stmt.kind is not LoopKind.BLOCK:
        return False
    launches = any(loop.kind is LoopKind.BLOCK for loop in loops_in((stmt,)))
    return isinstance(stmt, ir.Assert) or (isinstance(stmt, ir.For | ir.If) and launches)


class _Generator:
    def __init__(self, program: ir.Program, general: bool) -> None:
        self._program, self._names = program, Names(program)
        self._writer = KernelWriter(program, Assumptions(program, general), self._names, [])
        self._kernels: list[abi.Kernel] = []
        self._temporaries: list[ir.Buffer] = []

    def module(self) -> abi.Module:
        host = self._steps(self._program.body, ())
        assumptions, kernels = self._writer.assumptions, tuple(self._kernels)
        used = tuple(buffer for buffer in self._temporaries if any(buffer in kernel.parameters for kernel in kernels))
        faults = tuple(self._writer.faults)
        return abi.Module(kernels, host, used, faults, frozenset(assumptions.aligned), assumptions.condition())

    def _steps(self, block: ir.Block, outer: tuple[ir.For, ...]) -> ir.Block:
        self._temporaries += [stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)]
        steps: list[ir.Stmt] = []
        for for_host, group in groupby((stmt for stmt in block if not isinstance(stmt, ir.Allocate)), _is_for_host):
            run = tuple(group)
            steps += [self._step(stmt, outer) for stmt in run] if for_host else [self._in_one_block(run, outer)]
        return tuple(steps)

    def _step(self, stmt: ir.Stmt, outer: tuple[ir.For, ...]) -> ir.Stmt:
        if isinstance(stmt, ir.For) and stmt.kind is LoopKind.BLOCK:
            return self._launch(Band.at(stmt), outer)
        return map_blocks(stmt, lambda inner: self._steps(inner, (*outer, stmt) if isinstance(stmt, ir.For) else outer))

    def _in_one_block(self, body: ir.Block, outer: tuple[ir.For, ...]) -> ir.Call:
        """For statements that the host cannot run, and that no planner has put in a grid."""

        def in_device_memory(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
            if isinstance(node, ir.Allocate) and node.buffer.shape:
                self._temporaries.append(node.buffer)
                return ()
            return node

        if not any(thread_loops(body)):
            body = transform(body, in_device_memory)
        only = ir.For(ir.Var(self._names.fresh("only")), build.ZERO, build.ONE, body, LoopKind.BLOCK, span=body[0].span)
        return self._launch(Band((only,)), outer)

    def _launch(self, grid: Band, outer: tuple[ir.For, ...]) -> ir.Call:
        number, after_fault = len(self._kernels), bool(self._writer.faults) or may_fault(outer[:1])
        name = f"{self._program.name}_{number + 1}" if number else self._program.name
        self._kernels.append(self._writer.kernel(name, grid, outer, after_fault))
        return ir.Call(name, (ir.Const(number),))
