"""The way from TVM's trees to the loop IR.

Operations on vector dtypes are written out lane by lane. The planner finds the SIMD in them again.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace

from hybrid.analysis.places import Guard, loops_on
from hybrid.errors import CompileError, user_span
from hybrid.frontends.checks import escaped
from hybrid.frontends.limits import check_nesting
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import stmt as st
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, Load, ProducerStore, Store
from hybrid.frontends.tir.context import Context, Lowered, bound
from hybrid.frontends.tir.datatypes import element_of, lanes_of
from hybrid.frontends.tir.functor import children, find, map_children, rewrite, walk
from hybrid.frontends.tir.memory import Indices, Layout
from hybrid.frontends.tir.node import Array, Node, Stmt
from hybrid.frontends.tir.operations import as_intrinsic, converted
from hybrid.frontends.tir.stmt import HINTS
from hybrid.frontends.tir.values import EFFECTS, Values
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT32, INT64, DType, promote
from hybrid.ir.traversal import loops_in, value_operands, variables
from hybrid.transforms.passes.simplify import simplify_expr

_Heading = st.Allocate | st.MatchBuffer | st.LetStmt | st.AssertStmt | st.AttrStmt
THREAD_KEYS = ("thread_extent", "virtual_thread")


def translate(
    name: str, params: Sequence[Buffer | tir.Var], body: Stmt, outputs: Collection[Buffer] = (), strict: bool = False
) -> Lowered:
    """Every index and integer divisor of the result is checked.

    The body must define all of each output. Other Buffers are inputs, which it may write. Variables in shapes become
    the program's sizes.
    """
    if repeated := [param for position, param in enumerate(params) if any(param is p for p in params[:position])]:
        raise CompileError(f"`{repeated[0].name}` is an argument twice", user_span(), "List each argument once.")
    body = scalarised(st.as_stmt(body))
    nodes, arguments = list(walk(body)), [param for param in params if isinstance(param, Buffer)]
    declared = _declared(nodes)
    extents = [extent for node in nodes if isinstance(node, st.Allocate) for extent in node.extents]
    sizes = _variables([extent for buffer in arguments for extent in buffer.shape])
    sizes += [var for var in _variables(extents) if var not in declared]
    context = Context(list(dict.fromkeys(sizes)), declared, strict)
    for param in params:
        if isinstance(param, tir.Var) and param not in context.sizes:
            context.add_scalar(param)

    values = Values(context)
    statements = Statements(context, values)
    buffers = {buffer: values.pointers.parameter(buffer) for buffer in arguments}
    try:
        statements.translate(body)
    except RecursionError:
        raise context.error("the program nests too deeply", "Compute it in smaller steps.") from None

    program = replace(
        context.place.program,
        name=name,
        inputs=tuple(made for buffer, made in buffers.items() if buffer not in outputs),
        outputs=tuple(made for buffer, made in buffers.items() if buffer in outputs),
        body=tuple(context.block),
        scalars=tuple(context.scalars.values()),
    )
    check_nesting(program.body, body.span)
    allocated = values.pointers.allocated
    used = [each for node in nodes for each in children(node, Buffer)]
    buffers |= {each: allocated[each.data] for each in used if each.data in allocated}
    return Lowered(program, tuple(params), buffers, context.sizes | context.scalars, statements.loops)


def _declared(nodes: list[Node]) -> set[tir.Var]:
    found = set()
    for node in nodes:
        match node:
            case st.For(loop_var=var) | st.LetStmt(var=var) | tir.Let(var=var):
                found.add(var)
            case st.AttrStmt(node=tir.IterVar(var=var)) if node.attr_key in THREAD_KEYS:
                found.add(var)
    return found


def _variables(extents: list[tir.PrimExpr]) -> list[tir.Var]:
    return [var for extent in extents for var in find(extent, tir.Var) if "int" in var.dtype]


def _may_not_fit(loop: st.For) -> bool:
    """Whether its bounds have a wider dtype than its induction variable."""
    induction_var = element_of(loop.loop_var.dtype)
    bounds = (element_of(bound.dtype) for bound in (loop.min, loop.extent))
    return induction_var.size < 8 and any(promote(bound, induction_var) is not induction_var for bound in bounds)


class Statements:
    def __init__(self, context: Context, values: Values) -> None:
        self._context, self._values = context, values
        self._scopes: dict[object, str] = {}
        self._depth = 0  # of loops
        self.loops: dict[tir.Var, str] = {}

    def translate(self, stmt: Stmt) -> None:
        # A heading covers all that follows it, so a long program is deep along its last statements.
        with ExitStack() as headings:
            while True:
                self._context.span = stmt.span or self._context.span
                self._values.forget()
                if isinstance(stmt, st.SeqStmt) and stmt.seq:
                    for part in stmt.seq[:-1]:
                        self.translate(part)
                    stmt = stmt.seq[-1]
                elif isinstance(stmt, _Heading) and getattr(stmt, "attr_key", "") not in THREAD_KEYS:
                    self._open(stmt, headings)
                    stmt = stmt.body
                else:
                    return self._statement(stmt)

    def _open(self, stmt: _Heading, headings: ExitStack) -> None:
        values = self._values
        match stmt:
            case st.Allocate(buffer_var=pointer):
                scope = self._scopes.get(pointer) or (pointer.type_annotation and pointer.type_annotation.storage_scope)
                headings.enter_context(values.pointers.allocate(stmt, scope or ""))
            case st.MatchBuffer():
                headings.enter_context(values.pointers.match(stmt))
            case st.LetStmt():
                headings.enter_context(values.let(stmt.var, stmt.value))
            case st.AssertStmt():
                text = stmt.message.value if isinstance(stmt.message, tir.StringImm) else repr(stmt.message)
                fault = values.fault(stmt.error, escaped(text), stmt.remedy)
                self._context.emit(ir.Assert(values.condition(stmt.condition), fault, span=stmt.span))
            case st.AttrStmt(attr_key="storage_scope", value=tir.StringImm(value=scope)):
                self._scopes[stmt.node] = scope

    def _statement(self, stmt: Stmt) -> None:
        context, values, span = self._context, self._values, self._context.span
        match stmt:
            case Store() if not tir.is_true(stmt.predicate):
                self._statement(st.IfThenElse(stmt.predicate, stmt.replace(predicate=tir.const(True)), span=span))
            case BufferStore() | Store():
                value, element = values.value(stmt.value), values.pointers.load(stmt)
                context.emit(ir.Store(element.buffer, element.indices, converted(value, element.dtype), span=span))
            case st.For():
                self._for(stmt)
            case st.AttrStmt(node=tir.IterVar() as axis):
                binding = axis if axis.thread_tag else axis.replace(thread_tag=axis.var.name)
                self._for(st.For(axis.var, 0, stmt.value, st.ForKind.THREAD_BINDING, stmt.body, binding, span=span))
            case st.AttrStmt():
                raise context.error(f'"{stmt.attr_key}" needs a thread axis', "Make one with `thread_axis`.")
            case st.While():
                self._while(stmt)
            case st.IfThenElse():
                condition = values.condition(stmt.condition)
                then = self._block(stmt.then_case, Guard(condition))
                otherwise = () if stmt.else_case is None else self._block(stmt.else_case, Guard(condition, holds=False))
                context.emit(ir.If(condition, then, otherwise, span=span))
            case st.Evaluate(value=tir.Call() as call) if call.name in EFFECTS and as_intrinsic(call) is None:
                values.perform(call)
            case st.Evaluate(value=tir.Call(name="prefetch")) | st.Prefetch():
                pass
            case st.Evaluate():
                context.keep(values.value(stmt.value))
            case st.Break() | st.Continue():
                if not self._depth:
                    raise context.error(f"`{stmt}` is not in a loop", "Guard the rest with an `if`.")
                context.emit(ir.Break(span=span) if isinstance(stmt, st.Break) else ir.Continue(span=span))
            case ProducerStore():
                raise context.error(f"the tensor `{stmt.producer.name}` cannot be written here", "Write its Buffer.")

    def _block(self, body: Stmt, *frames: ir.For | Guard, is_loop: bool = False) -> ir.Block:
        self._depth += is_loop
        with self._context.nested(*frames) as block:
            self.translate(body)
        self._depth -= is_loop
        return tuple(block)

    def _while(self, stmt: st.While) -> None:
        context, span = self._context, self._context.span
        with context.nested(Guard()) as first:
            condition = self._values.condition(stmt.condition)
        body = self._block(stmt.body, Guard(), is_loop=True)
        if first:
            condition, body = build.TRUE, (*first, ir.If(build.op("invert", condition), (ir.Break(),)), *body)
        context.emit(ir.While(condition, body, span=span))

    def _for(self, stmt: st.For) -> None:
        context, index, span = self._context, self._values.index, self._context.span
        start = context.keep(index(stmt.min), "start")
        if isinstance(stmt.extent, tir.Sub) and stmt.extent.b is stmt.min:
            stop = context.keep(index(stmt.extent.a), "stop")
        else:
            stop = linear.add(start, context.keep(index(stmt.extent), "extent"))
        thread = "" if stmt.thread_binding is None else stmt.thread_binding.thread_tag
        is_hardware = thread.startswith(("threadIdx", "blockIdx")) and "hint" not in stmt.annotations
        outer = next((loop for loop in loops_on(context.place.path) if is_hardware and loop.thread == thread), None)
        if outer is not None:
            self._rebind(stmt, outer, start, stop)
            return
        hint, fixed = stmt.annotations.get("hint", HINTS[stmt.kind]), bool(stmt.annotations.get("fixed"))
        induction_var = ir.Var(context.names.fresh(stmt.loop_var.name))
        self.loops.setdefault(stmt.loop_var, induction_var.name)
        loop = ir.For(induction_var, start, stop, (), hint=hint, thread=thread, fixed=fixed, span=span)
        is_free = start == build.ZERO and not (thread or stmt.annotations or _may_not_fit(stmt))
        axes = self._values.pointers.axes_counted(stmt, stop) if is_free else None
        if axes and not find(stmt.body, st.Break):
            self._nest(stmt, loop, axes)
            return
        with bound(context.values, stmt.loop_var, induction_var):
            loop = replace(loop, body=self._block(stmt.body, loop, is_loop=True))
        dtype = element_of(stmt.loop_var.dtype)
        if _may_not_fit(stmt) and induction_var in narrowed_variables(loop.body, dtype):
            context.emit(induction_var_fits(loop, dtype))
        context.emit(loop)

    def _nest(self, stmt: st.For, whole: ir.For, axes: Indices) -> None:
        """A loop for each axis in place of one through them all, so that flat indices need no division."""
        context, hinted = self._context, len(axes) - 1 if whole.hint == "vectorize" else 0
        induction_vars = (whole.var, *(ir.Var(context.names.fresh(whole.name)) for _ in axes[1:]))
        loops = [
            replace(whole, var=induction_var, stop=extent, hint=whole.hint if axis == hinted else "")
            for axis, (induction_var, extent) in enumerate(zip(induction_vars, axes, strict=True))
        ]
        with bound(context.values, stmt.loop_var, Layout(axes).flattened(induction_vars)):
            body = self._block(stmt.body, *loops, is_loop=True)
        for loop in reversed(loops):
            body = (replace(loop, body=body),)
        context.emit(*body)

    def _rebind(self, stmt: st.For, outer: ir.For, start: ir.Expr, stop: ir.Expr) -> None:
        """A thread axis that is bound again inside itself is the same variable."""
        context, span, extent = self._context, self._context.span, linear.sub(stop, start)
        fits = simplify_expr(build.op("le", extent, linear.extent(outer)), context.place.ranges)
        problem, remedy = f"{outer.thread} is bound again with a larger extent", "Bind the largest extent first."
        if fits == build.FALSE:
            raise context.error(problem, remedy)
        context.emit(ir.Assert(fits, ir.Fault(ValueError, problem, remedy), span=span))
        thread = linear.sub(outer.var, outer.start)
        takes_part = build.TRUE if extent == linear.extent(outer) else build.op("lt", thread, extent)
        with bound(context.values, stmt.loop_var, linear.add(start, thread)):
            body = self._block(stmt.body, Guard(takes_part))
        context.emit(*(body if takes_part == build.TRUE else [ir.If(takes_part, body, span=span)]))


def narrowed_variables(block: ir.Block, dtype: DType) -> set[ir.Var]:
    """Those of 64 bits that are converted to this dtype, alone or in a formula.

    An induction variable or a size is held in 64 bits, and narrows to its own dtype when it meets data.
    """
    found: set[ir.Var] = set()
    pending = [cast.value for cast in traversal.find(block, ir.Cast) if cast.dtype is dtype]
    while pending:
        if (expr := pending.pop()).dtype is INT64:
            found |= {expr} if isinstance(expr, ir.Var) else set()
            pending += value_operands(expr)
    return found


def narrowed_sizes(program: ir.Program) -> set[ir.Var]:
    """The sizes that are used as int32 values, or bound an induction variable that is."""
    found = narrowed_variables(program.body, INT32)
    for loop in reversed(loops_in(program.body)):
        if loop.var in found:
            found |= variables([loop.start, loop.stop])
    return found & {size for size, _ in program.sizes}


def induction_var_fits(loop: ir.For, dtype: DType) -> ir.Assert:
    lowest, highest = dtype.limits
    ends = build.op("ge", loop.start, build.const(lowest)), build.op("le", loop.stop, build.const(highest + 1))
    fits = build.op("or", build.op("ge", loop.start, loop.stop), build.all_of(ends))
    problem = f"a loop counts past the range of its {dtype} induction variable"
    return ir.Assert(fits, ir.Fault(OverflowError, problem, 'Give it dtype="int64".'), span=loop.span)


def scalarised(body: Stmt) -> Stmt:
    """An access to a Buffer of vectors gains a last index, for the lane."""
    if all(lanes_of(expr.dtype) == 1 for expr in find(body, tir.PrimExpr)):
        return body
    result: Stmt = rewrite(body, _Lanes().change)
    return result


class _Lanes:
    def __init__(self) -> None:
        self._variables: dict[tir.Var, list[tir.Var]] = {}

    def change(self, node: Node) -> Node | None:
        match node:
            case BufferStore():
                return self._store(node, [node.value.dtype, node.buffer.dtype, *(at.dtype for at in node.indices)])
            case Store():
                return self._store(node, [node.value.dtype, node.index.dtype])
            case st.LetStmt() | tir.Let() if lanes_of(node.var.dtype) > 1:
                body: Node = node.body
                for lane, var in reversed(list(enumerate(self._lanes_of(node.var)))):
                    body = node.replace(var=var, value=self._lane(node.value, lane), body=body)
                return body
            case tir.Shuffle() if lanes_of(node.dtype) == 1:
                return self._picked(node, 0)
        return None

    def _lanes_of(self, var: tir.Var) -> list[tir.Var]:
        lanes = [tir.Var(f"{var.name}_{lane}", element_of(var.dtype)) for lane in range(lanes_of(var.dtype))]
        return self._variables.setdefault(var, lanes)

    def _store(self, store: BufferStore | Store, dtypes: list[str]) -> Stmt | None:
        counts = set(map(lanes_of, dtypes)) - {1}
        if not counts:
            return None
        if len(counts) > 1:
            problem = f"a store mixes vectors of {' and '.join(map(str, sorted(counts)))} lanes"
            raise CompileError(problem, store.span, "Use vectors of one length.")
        # Every lane is read before any is written.
        name = tir.Var("lane", f"{element_of(store.value.dtype)}x{counts.pop()}")
        values = self._lanes_of(name)
        body = st.stmt_seq(*(self._access(store.replace(value=name), lane) for lane in range(len(values))))
        for lane, var in reversed(list(enumerate(values))):
            body = st.LetStmt(var, self._lane(store.value, lane), body, store.span)
        return body

    def _access(self, node: tir.PrimExpr | Stmt, lane: int) -> tir.PrimExpr | Stmt:
        scalar = map_children(node, lambda child: self._lane(child, lane))
        match node:
            case BufferLoad() | BufferStore() if lanes_of(node.buffer.dtype) > 1:
                return scalar.replace(indices=Array([*(self._lane(at, lane) for at in node.indices), tir.const(lane)]))
            case Load() | Store() if lanes_of(node.index.dtype) == 1:
                return scalar.replace(index=node.index + lane)
        return scalar

    def _picked(self, shuffle: tir.Shuffle, lane: int) -> tir.PrimExpr:
        lanes = [(vector, at) for vector in shuffle.vectors for at in range(lanes_of(vector.dtype))]
        index = shuffle.indices[lane]
        if not (isinstance(index, tir.IntImm) and 0 <= index.value < len(lanes)):
            problem = f"a shuffle of {len(lanes)} lanes cannot pick lane {index!r}"
            raise CompileError(problem, shuffle.span, "Use constants that are in range.")
        return self._lane(*lanes[index.value])

    def _lane(self, expr: tir.PrimExpr, lane: int) -> tir.PrimExpr:
        if lanes_of(expr.dtype) == 1:
            return expr
        match expr:
            case tir.Var():
                return self._lanes_of(expr)[lane]
            case tir.Broadcast():
                return expr.value
            case tir.Ramp():
                return expr.base + expr.stride * lane
            case tir.Shuffle():
                return self._picked(expr, lane)
        scalar = self._access(expr, lane).replace(dtype=str(element_of(expr.dtype)))
        assert isinstance(scalar, tir.PrimExpr)
        return scalar
