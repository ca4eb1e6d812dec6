"""A program in block form becomes kernels, and the host's part: what to allocate, and when to launch each.

Assumes that unrolled and jammed loops have been written out.
"""

import ast
from dataclasses import replace
from itertools import groupby

from hybrid.analysis.places import Place
from hybrid.analysis.ranges import Ranges
from hybrid.codegen import syntax
from hybrid.codegen.cuda import abi
from hybrid.codegen.cuda.assumptions import Assumptions
from hybrid.codegen.cuda.barriers import Sync, synchronised, waits
from hybrid.codegen.cuda.expressions import Expressions
from hybrid.codegen.cuda.pipelines import with_waits
from hybrid.codegen.cuda.spmd import distribute, thread_loops
from hybrid.codegen.cuda.statements import write_block
from hybrid.codegen.cuda.storage import Layout, Storage, elements, lay_out, total_bytes
from hybrid.codegen.cuda.vectors import with_wide_accesses
from hybrid.codegen.forms import Band
from hybrid.codegen.function import Writer, short_name
from hybrid.errors import CompileError, Span
from hybrid.ir import build, linear, rebuilding, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64, INT64
from hybrid.ir.generations import H100, Capability, Generation, generation_of
from hybrid.ir.nodes import LoopKind
from hybrid.ir.rebuilding import Names, transform
from hybrid.ir.traversal import may_fault, touched, variables, written
from hybrid.transforms.passes.simplify import simplify, simplify_expr

_WORD = 8

_Parameters = dict[str, ir.Buffer | ir.Expr]  # by their names in the source


def generate(program: ir.Program, general: bool = False, capability: Capability = H100) -> abi.Module:
    """The general variant suits any addresses and sizes. The other is faster, and says which it suits."""
    for call in traversal.find(program.body, ir.Call):
        problem = f"the kernel calls the Python function `{call.function}`, which a GPU cannot do"
        raise CompileError(problem, call.span, "Run this kernel on the CPU.")
    return _Generator(program, general, generation_of(capability)).module()


def _is_for_host(stmt: ir.Stmt) -> bool:
    if touched(traversal.operands(stmt)) or traversal.jumps((stmt,)):
        return False
    if isinstance(stmt, ir.For) and traversal.jumps(stmt.body) and stmt.kind is not LoopKind.BLOCK:
        return False
    launches = any(loop.kind is LoopKind.BLOCK for loop in traversal.loops_in((stmt,)))
    return isinstance(stmt, ir.Assert) or (isinstance(stmt, ir.For | ir.If) and launches)


class _Generator:
    def __init__(self, program: ir.Program, general: bool, generation: Generation) -> None:
        self._generation = generation
        self._program, self._names, self._assumptions = program, Names(program), Assumptions(program, general)
        self._faults: list[tuple[ir.Fault, Span | None]] = []
        self._kernels: list[abi.Kernel] = []
        self._temporaries: list[ir.Buffer] = []

    def module(self) -> abi.Module:
        host = self._steps(self._program.body, ())
        assumptions, kernels = self._assumptions, tuple(self._kernels)
        used = tuple(buffer for buffer in self._temporaries if any(buffer in kernel.parameters for kernel in kernels))
        return abi.Module(
            kernels, host, used, tuple(self._faults), frozenset(assumptions.aligned), assumptions.condition()
        )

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
        return rebuilding.map_blocks(
            stmt, lambda inner: self._steps(inner, (*outer, stmt) if isinstance(stmt, ir.For) else outer)
        )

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
        """A band of BLOCK loops becomes a kernel. `outer` are the host's loops around it."""
        number, after_fault = len(self._kernels), bool(self._faults) or may_fault(outer[:1])
        name = f"{self._program.name}_{number + 1}" if number else self._program.name
        grid = self._launchable(grid, outer)
        loops = (*outer, *grid.loops)
        ranges = self._assumptions.ranges.within(*loops)
        thread, layout = self._thread_program(grid.body, loops, ranges)
        thread, from_host = _with_doubles_from_host(thread, self._program, self._names)

        code, storage = Writer(name, self._faults), Storage.of(thread.body, layout)
        meetings = (None,) if may_fault(thread) and Sync(None) in traversal.statements(thread.body) else ()
        lane, strict = build.op("mod", thread.var, ir.Const(abi.WARP)), self._program.strict
        here = Expressions(
            code, ranges.within(thread), self._assumptions, strict, storage, self._generation, lane, meetings
        )
        buffers = sorted(storage.memory - layout.keys(), key=lambda buffer: buffer.name)
        buffers += [abi.STATUS] if after_fault or may_fault(thread) else []
        numbers = {var: from_host.get(var, var) for var in _numbers_used(grid, thread, buffers)}
        parameters = _take(buffers, numbers, thread, here)
        if after_fault:
            _leave_after_fault(thread, here)
        _name_indices(grid, thread, here)
        _name_shared_buffers(layout, here)
        write_block(thread.body, here)

        launch = simplify_expr(grid.trips, ranges), thread.width, total_bytes(layout)
        kernel = abi.Kernel(code.function(parameters), tuple(parameters.values()), *launch)
        _check_limits(kernel, thread, self._generation, grid.loops[0].span)
        self._kernels.append(kernel)
        return ir.Call(name, (ir.Const(number),))

    def _thread_program(self, body: ir.Block, loops: tuple[ir.For, ...], ranges: Ranges) -> tuple[ir.For, Layout]:
        thread, shared = distribute(body, ranges, self._names, self._program.strict)
        thread = self._simplified(_with_multiples_divided(thread, ranges), loops)
        layout = lay_out(thread.body, shared)
        thread = transform(thread, lambda node: () if isinstance(node, ir.Allocate) and node.buffer in shared else node)
        memory = touched(thread) - traversal.allocated(thread.body)
        thread = replace(thread, body=with_waits(thread.body, shared, self._generation.async_copies))
        body = synchronised(thread, Place(self._program, loops), memory, layout)
        body = with_wide_accesses(body, memory, self._is_aligned, self._names)
        return self._simplified(replace(thread, body=body), loops), layout

    def _launchable(self, grid: Band, outer: tuple[ir.For, ...]) -> Band:
        """With no more blocks than CUDA allows, and with a loop of the block's own for each `continue` to leave."""
        ranges = self._assumptions.ranges.within(*outer)
        turn = ir.Var(self._names.fresh("turn"))
        most = ranges.ceiling(simplify_expr(grid.trips, ranges))
        fits = ranges.interval(grid.trips)[1] <= abi.MOST_BLOCKS
        if fits or (most and self._assumptions.at_most(most, abi.MOST_BLOCKS)):
            once = (ir.For(turn, build.ZERO, build.ONE, grid.body),) if traversal.jumps(grid.body) else grid.body
            return Band((*grid.loops[:-1], replace(grid.loops[-1], body=once)))
        block = ir.Var(self._names.fresh("block"))
        body = grid.body
        for induction_var, position in grid.positions(linear.add(block, linear.mul(turn, abi.MOST_BLOCKS))).items():
            body = (ir.For(induction_var, position, linear.add(position, 1), body),)  # so that it divides once
        turns = ir.For(turn, build.ZERO, linear.ceil_div(linear.sub(grid.trips, block), abi.MOST_BLOCKS), body)
        blocks = build.op("min", grid.trips, ir.Const(abi.MOST_BLOCKS))
        return Band((ir.For(block, build.ZERO, blocks, (turns,), LoopKind.BLOCK, span=grid.loops[0].span),))

    def _simplified(self, thread: ir.For, loops: tuple[ir.For, ...]) -> ir.For:
        nest = thread
        for loop in reversed(loops):
            nest = replace(loop, body=(nest,), kind=LoopKind.BLOCK)  # of this kind, a loop with one iteration stays
        simplified = traversal.loops_in(simplify(replace(self._program, body=(nest,))).body)
        return next((loop for loop in simplified if loop.var == thread.var), replace(thread, body=()))

    def _is_aligned(self, buffer: ir.Buffer, offset: ir.Expr, count: int) -> bool:
        is_argument = buffer in self._program.inputs or buffer in self._program.outputs
        return self._assumptions.is_aligned(buffer if is_argument else None, offset, count)


def _check_limits(kernel: abi.Kernel, thread: ir.For, generation: Generation, span: Span | None) -> None:
    local_bytes = sum(elements(buffer) * buffer.dtype.size for buffer in traversal.allocated(thread.body))
    for amount, limit, what, remedy in (
        (kernel.threads, abi.MOST_THREADS, "threads in a block", "Bind fewer iterations to threadIdx."),
        (kernel.shared_bytes, generation.block_shared_bytes, "bytes of shared memory", "Use smaller tiles."),
        (local_bytes, abi.MOST_LOCAL_BYTES, "bytes for each thread", "Allocate the large tensors outside the loops."),
        (_WORD * len(kernel.parameters), abi.MOST_PARAMETER_BYTES, "bytes of arguments", "Split it in two."),
    ):
        if amount > limit:
            raise CompileError(
                f"{kernel.function.name} needs {amount} {what}, and this GPU allows {limit}", span, remedy
            )


def _with_multiples_divided(thread: ir.For, ranges: Ranges) -> ir.For:
    """`(thread + 128) // 8` becomes `thread // 8 + 16`, so that a thread's addresses differ by constants."""
    ranges = ranges.within(*traversal.loops_in((thread,)))

    def divided(op: ir.Op) -> ir.Expr:
        match op:
            case ir.Op("floordiv" | "mod", (value, ir.Const(int(n)) as by)) if op.dtype is INT64 and n > 0:
                whole = linear.Linear.of(value).constant // n
                rest = linear.sub(value, whole * n)
                if whole > 0 and ranges.interval(rest)[0] >= 0 and not ranges.may_wrap(value):
                    return linear.add(replace(op, args=(rest, by)), whole * (op.name == "floordiv"))
        return op

    return rebuilding.replace_each(thread, ir.Op, divided)


def _with_doubles_from_host(thread: ir.For, program: ir.Program, names: Names) -> tuple[ir.For, dict[ir.Var, ir.Expr]]:
    """Leaves float64 arithmetic on scalars and sizes to the host, so that a float32 kernel has none.

    Also gives the new parameters, with their values.
    """
    parameters = {*program.scalars, *(size for size, _ in program.sizes)}
    hoisted: dict[ir.Expr, ir.Var] = {}

    def uses_doubles(expr: ir.Expr) -> bool:
        return any(isinstance(node, ir.Expr) and node.dtype is FLOAT64 for node in traversal.walk(expr))

    def outermost(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Var | ir.Const) or not uses_doubles(expr):
            return expr
        if touched(expr) or may_fault(expr) or not variables(expr) <= parameters:
            return rebuilding.map_operands(expr, outermost)
        if expr not in hoisted:
            hoisted[expr] = ir.Var(names.fresh("from_host"), expr.dtype)
        return hoisted[expr]

    if parameters:
        thread = transform(
            thread, lambda node: rebuilding.map_operands(node, outermost) if isinstance(node, ir.Stmt) else node
        )
    return thread, {var: expr for expr, var in hoisted.items()}


def _take(buffers: list[ir.Buffer], numbers: dict[ir.Var, ir.Expr], thread: ir.For, here: Expressions) -> _Parameters:
    """Makes a parameter for each, and gives what is passed in it the program's own name and type."""
    code, changed = here.code, written(thread.body) | {abi.STATUS}
    parameters: _Parameters = {}
    for buffer in buffers:
        parameters[address := code.fresh(f"{buffer.name}_address")] = buffer
        family = "pointer" if buffer in changed else "input"
        code.assign(code.identifier(buffer.name), code.call(family, (buffer.dtype,), address))
    for var, value in numbers.items():
        passed = var.dtype if var.dtype is FLOAT64 else FLOAT32 if var.dtype.is_float else INT64
        parameters[given := code.fresh(f"{var.name}_given")] = build.cast(value, passed)
        number = here.converted(syntax.node(given), passed, var.dtype)
        is_narrow = var.dtype is INT64 and here.fits(var)
        code.assign(code.identifier(var.name), code.call("narrow", (), number) if is_narrow else number)
    return parameters


def _numbers_used(grid: Band, thread: ir.For, buffers: list[ir.Buffer]) -> list[ir.Var]:
    """Every size that decides a buffer's extent is among them, so a launch says all that it may touch."""
    extents = [extent for buffer in buffers for extent in (*buffer.shape, *(buffer.strides or ()))]
    used = variables([thread, *extents, *(bound for loop in grid.loops for bound in (loop.start, loop.stop))])
    return sorted(
        used - {*grid.induction_vars, *(loop.var for loop in traversal.loops_in((thread,)))}, key=lambda var: var.name
    )


def _leave_after_fault(thread: ir.For, here: Expressions) -> None:
    """What an earlier launch left half done is not safe to go on with."""
    code = here.code
    failed = code.call("has_fault", (), code.identifier(abi.STATUS.name))
    with code.when(here.vote(None, failed) if waits(thread.body) else failed):
        code.add(ast.Return(None))


def _name_indices(grid: Band, thread: ir.For, here: Expressions) -> None:
    code, block = here.code, ir.Var("block number")  # the space keeps it apart from every name in the program
    code.assign(code.identifier(thread.name), code.call("thread_index", (thread.width,), name="thread_index"))
    code.assign(code.identifier(block.name), code.call("block_index", ()))
    inside = here.nested(ir.For(block, build.ZERO, ir.Const(abi.MOST_BLOCKS), ()))
    for induction_var, position in grid.positions(block).items():
        code.assign(code.identifier(induction_var.name), inside.value(simplify_expr(position, inside.ranges)))


def _name_shared_buffers(layout: Layout, here: Expressions) -> None:
    for buffer, place in layout.items():
        where = buffer.dtype, place.start, elements(buffer), total_bytes(layout)
        pointer = here.code.call("shared", where, name=f"shared_{short_name(buffer.dtype)}")
        here.code.assign(here.code.identifier(buffer.name), pointer)
