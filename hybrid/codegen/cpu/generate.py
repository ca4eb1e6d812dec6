"""A scheduled program becomes a main function, and one task function for each parallel loop.

Assumes that jammed loops have been written out.
"""

import ast
from dataclasses import replace
from itertools import accumulate

from hybrid.analysis.ranges import Ranges
from hybrid.codegen import syntax
from hybrid.codegen.cpu import abi, polls
from hybrid.codegen.cpu.abi import Header
from hybrid.codegen.cpu.expressions import Expressions
from hybrid.codegen.cpu.function import FunctionBuilder
from hybrid.codegen.cpu.statements import Statements
from hybrid.codegen.forms import Band, outermost_loops
from hybrid.codegen.function import Function
from hybrid.errors import Span
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64, INT64
from hybrid.ir.nodes import LoopKind, in_register
from hybrid.ir.traversal import allocated, blocks, find, loops_in, statements, touched, variables, written

# On the stack, LLVM knows that an array aliases nothing, and keeps it in registers if it fits.
_LARGEST_ON_STACK = 8 * 1024  # bytes
_STACK_ALLOWANCE = 128 * 1024


def generate(program: ir.Program) -> abi.Module:
    return _Generator(polls.with_polls(program)).module()


def _bytes(buffer: ir.Buffer) -> ir.Expr:
    return linear.product([buffer.dtype.size, *buffer.shape])


def _on_stack(tensors: set[ir.Buffer]) -> set[ir.Buffer]:
    sizes = {buffer: int(size.value) for buffer in tensors if isinstance(size := _bytes(buffer), ir.Const)}
    small = sorted((b for b in sizes if sizes[b] <= _LARGEST_ON_STACK), key=lambda b: (sizes[b], b.name))
    totals = accumulate(sizes[buffer] for buffer in small)
    return {buffer for buffer, total in zip(small, totals, strict=True) if total <= _STACK_ALLOWANCE}


def _publish(code: FunctionBuilder, body: ir.Block) -> None:
    """Lets other threads see what the body has written past the caches."""
    if any(isinstance(stmt, ir.Store) and stmt.streaming for stmt in statements(body)):
        code.add(code.call("fence", ()))


class _Arena:
    """Offsets for temporaries. Those of blocks that do not overlap in time share their space."""

    def __init__(self) -> None:
        self.offsets: dict[ir.Buffer, ir.Expr] = {}
        self.size: ir.Expr = build.ZERO

    def place(self, block: ir.Block, wanted: set[ir.Buffer], top: ir.Expr = build.ZERO) -> None:
        for stmt in block:
            if isinstance(stmt, ir.Allocate) and stmt.buffer in wanted:
                self.offsets[stmt.buffer] = top
                top = linear.add(top, linear.mul(linear.ceil_div(_bytes(stmt.buffer), abi.ALIGNMENT), abi.ALIGNMENT))
                self.size = build.op("max", self.size, top)
            for inner in blocks(stmt):
                self.place(inner, wanted, top)


class _Generator:
    def __init__(self, program: ir.Program) -> None:
        self._program, self._tasks = program, list(outermost_loops(program.body, LoopKind.PARALLEL))
        self._written = written(program.body)
        self._faults: list[tuple[ir.Fault, Span | None]] = []
        self._calls: list[ir.Call] = []
        self._task_functions: dict[str, Function] = {}
        self._parameters = (*program.scalars, *(size for size, _ in program.sizes))
        arguments = (*program.inputs, *program.outputs, *self._parameters)
        self._slots = {item: len(Header) + len(self._tasks) + number for number, item in enumerate(arguments)}
        self._first_capture, self._capture_words = len(Header) + len(self._tasks) + len(arguments), 0

        private = allocated(self._tasks)
        tensors = {buffer for buffer in allocated(program.body) if buffer.shape}
        small = _on_stack(tensors)
        shared_with_tasks = touched(self._tasks) - private
        # A Python function may keep its view, which must not point into the stack.
        viewed = {window.buffer for window in find(program.body, ir.Window)}
        in_memory = (tensors - small) | (tensors & (shared_with_tasks | viewed))
        self._shared, self._scratch = _Arena(), _Arena()
        self._shared.place(program.body, in_memory - private)
        self._scratch.place(program.body, in_memory & private)

    def module(self) -> abi.Module:
        here = self._begin(self._program.name, self._program.body, Ranges.of(self._program))
        Statements(self._allocate, self._launch, self._calls).block(self._program.body, here)
        _publish(here.code, self._program.body)
        functions = (here.code.finish(), *(self._task_functions[task.name] for task in self._tasks))
        sizes = self._shared.size, self._scratch.size, self._capture_words
        return abi.Module(functions, tuple(self._faults), *sizes, tuple(self._calls))

    def _begin(self, name: str, body: ir.Block, ranges: Ranges) -> Expressions:
        """Starts a function, with names for the arguments and shared temporaries that its body uses."""
        code = FunctionBuilder(name, self._faults)
        here = Expressions(code, self._program, ranges)
        polls.start_budget(body, code)
        for var in self._parameters:
            word = code.read(self._slots[var], FLOAT64 if var.dtype.is_float else INT64)
            value = word if var.dtype in (INT64, FLOAT64) else code.convert(word, var.dtype)
            code.assign(code.identifier(var.name), value)
        for buffer in sorted(touched(body) - allocated(body), key=lambda buffer: buffer.name):
            if buffer in self._slots:
                family = "pointer" if buffer in self._written else "input"
                pointer = code.call(family, (buffer.dtype,), code.read(self._slots[buffer]))
                code.assign(code.identifier(buffer.name), pointer)
            elif buffer.shape:
                self._allocate(buffer, here)
        return here

    def _allocate(self, buffer: ir.Buffer, here: Expressions) -> None:
        code = here.code
        code.private |= {buffer} - self._shared.offsets.keys()
        if buffer in self._shared.offsets:
            address = syntax.plus(code.read(Header.SHARED), here.value(self._shared.offsets[buffer]))
        elif buffer in self._scratch.offsets:
            address = syntax.plus("scratch", here.value(self._scratch.offsets[buffer]))
        else:
            count = linear.product(buffer.shape)
            assert isinstance(count, ir.Const)
            code.assign(code.identifier(buffer.name), code.call("local", (buffer.dtype, int(count.value))))
            return
        code.assign(code.identifier(buffer.name), code.call("pointer", (buffer.dtype,), address))

    def _launch(self, loop: ir.For, here: Expressions) -> None:
        code = here.code
        shared = Band.at(loop)
        scalars = {buffer for buffer in touched(loop) - allocated(loop.body) if in_register(self._program, buffer)}
        outer = variables(loop) - {*self._parameters, *(inner.var for inner in loops_in((loop,)))}
        captures = sorted(outer | scalars, key=lambda item: item.name)
        self._capture_words = max(self._capture_words, len(captures))
        for slot, item in enumerate(captures, self._first_capture):
            code.write(code.word("frame", slot, item.dtype), code.identifier(item.name))
        self._task_functions[loop.name] = self._task(shared.loops, captures, here.ranges)

        _publish(code, self._program.body)
        task = code.read(len(Header) + self._tasks.index(loop))
        launch = code.read(Header.LAUNCH), "frame", task, here.value(shared.trips), loop.width, code.read(Header.POOL)
        fault = code.named(code.call("call", (), *launch), "fault")
        with code.when(syntax.compare(fault, ast.NotEq(), 0)):
            code.add(ast.Return(fault))

    def _task(self, loops: tuple[ir.For, ...], captures: list[ir.Var | ir.Buffer], ranges: Ranges) -> Function:
        here = self._begin(f"{self._program.name}_{loops[0].name}", (loops[0],), ranges)
        code = here.code
        for slot, item in enumerate(captures, self._first_capture):
            code.assign(code.identifier(item.name), code.read(slot, item.dtype))
        number = code.fresh("iteration")
        with code.loop(number, syntax.call("range", "begin", "end")):
            rest = syntax.node(number)
            for loop in reversed(loops):
                trips = here.value(linear.extent(loop))
                position = rest if loop is loops[0] else code.op("mod", rest, trips)
                if loop.start != build.ZERO:
                    position = syntax.plus(position, here.value(loop.start))
                code.assign(code.identifier(loop.name), position)
                rest = code.op("floordiv", rest, trips)
            inside = replace(here, ranges=ranges.within(*loops))
            Statements(self._allocate, None, self._calls).block(loops[-1].body, inside)
        _publish(code, loops[-1].body)
        return code.finish()
