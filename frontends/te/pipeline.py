"""A whole schedule as one statement, before any of its steps: each stage has a nest, and fills its whole tensor."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce

from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.frontends.te.computes import Loops, compute_nest, intrinsic_nest, with_ranges_outside
from hybrid.frontends.te.intrinsic import TensorComputeOp
from hybrid.frontends.te.schedule import Schedule
from hybrid.frontends.te.stage import Stage, extents_of, from_roots
from hybrid.frontends.te.tensor import ComputeOp, ExternOp, HybridOp, PlaceholderOp, ScanOp, Tensor, axes_over
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, ProducerLoad
from hybrid.frontends.tir.expr import IntImm, IterVar, PrimExpr, Var, const, is_true, logical_or
from hybrid.frontends.tir.intrinsics import checked
from hybrid.frontends.tir.node import Node, Stmt
from hybrid.frontends.tir.simplify import simplify
from hybrid.frontends.tir.stmt import Allocate, For, ForKind, MatchBuffer, stmt_seq

Binds = Mapping[Tensor, Buffer]
_Output = tuple[Stage, int]

_MOST_THREADS = 1024  # in a block


class Pipeline:
    def __init__(
        self, schedule: Schedule, args: Sequence[object], binds: Binds, strict: bool, rewritten: Collection[Stage]
    ) -> None:
        """In the stages that will be `rewritten`, an intrinsic's declaration stands in for its code."""
        self._schedule, self.rewritten = schedule, rewritten
        given = {self._key(arg) if isinstance(arg, Tensor) else arg for arg in args if isinstance(arg, Tensor | Buffer)}
        # A temporary's layout is ours to choose.
        self._binds = {self._key(each): to for each, to in binds.items() if {self._key(each), to} & given}
        self.strict = strict or any(isinstance(stage.op, HybridOp) and stage.op.strict for stage in schedule.stages)
        self.loops: dict[Stage, Loops] = {}
        self.elements: dict[Stage, Stage] = {}  # each stage that runs once for each step of a scan, with that scan
        self.outputs: list[Buffer] = []  # the arguments that are computed whole
        self._buffers: dict[_Output | Tensor, Buffer] = {}
        self._steps: dict[Buffer, Var] = {}  # for each scan's output, the row that is being computed
        self.params = [self._parameter(arg) for arg in args]
        self._arguments = {param for param in self.params if isinstance(param, Buffer)}
        for stage in reversed(schedule.stages):
            if isinstance(stage.op, ScanOp):
                self._enter_scan(stage, stage.op)
        self.body = self._block(None)

    def is_argument(self, stage: Stage) -> bool:
        return any(buffer in self._arguments for buffer in self.outputs_of(stage))

    def _parameter(self, arg: object) -> Buffer | Var:
        if isinstance(arg, Tensor):
            return self._buffer(arg)
        if isinstance(arg, Buffer | Var):
            return arg
        remedy = "List tensors, buffers and variables."
        raise CompileError(f"a {type(arg).__name__} cannot be an argument", user_span(), remedy)

    def _key(self, tensor: Tensor) -> _Output | Tensor:
        stage = self._schedule.stage_map.get(tensor.op)
        return tensor if stage is None else (stage, tensor.value_index)

    def _buffer(self, tensor: Tensor) -> Buffer:
        key = self._key(tensor)
        if key not in self._buffers:
            scope = "" if isinstance(key, Tensor) else key[0].scope
            own = Buffer(tensor.shape, tensor.dtype, tensor.name, scope=scope, span=tensor.op.span)
            bound = self._binds.get(key, own)
            if bound.dtype != own.dtype or len(bound.shape) != len(own.shape):
                problem = f"`{own.name}` is {own.dtype} {own.shape!r}, but is bound to {bound.dtype} {bound.shape!r}"
                raise ShapeError(problem, bound.span, "Declare the buffer with the tensor's shape and dtype.")
            self._buffers[key] = bound
        return self._buffers[key]

    def outputs_of(self, stage: Stage) -> list[Buffer]:
        return [self._buffer(tensor) for tensor in stage.op.outputs]

    def _enter_scan(self, scan: Stage, op: ScanOp) -> None:
        """Finds the stages that depend on the state, and lets the state stand for the scan's result."""
        schedule, step = self._schedule, Var(op.scan_axis.var.name, op.scan_axis.dtype)
        self.loops[scan] = Loops(Var(f"{op.name}.nest"), {op.scan_axis: step})
        for state, result in zip(op.state_placeholder, self.outputs_of(scan), strict=True):
            if self._key(state) in self._buffers:
                problem = f"the state `{state.name}` is also an argument, or the state of another scan"
                raise CompileError(problem, op.span, "Give each scan its own state, and pass only its result.")
            self._buffers[self._key(state)], self._steps[result] = result, step
        reached = {schedule.stage_map[state.op] for state in op.state_placeholder if state.op in schedule.stage_map}
        for stage in functor.post_order([schedule[tensor] for tensor in op.update], schedule.producers):
            if not reached.isdisjoint(schedule.producers(stage)):
                reached.add(stage)
                self.elements[stage] = scan
        for stage in schedule.stages:
            inputs = [schedule[first] for first in op.init] if stage is scan else schedule.producers(stage)
            inside = stage in reached or self.elements.get(stage) is scan
            if (not inside and not reached.isdisjoint(inputs)) or (stage in self.elements and self.is_argument(stage)):
                problem = f"`{stage.op.name}` needs the state of `{op.name}` outside the scan's updates"
                raise CompileError(problem, stage.op.span, "Read the scan's result instead.")

    def _block(self, scan: Stage | None, last: Sequence[Stmt] = ()) -> Stmt:
        """The stages outside any scan, or those of one step of a scan."""
        nests, temporaries = [], []
        for stage in self._schedule.stages:
            if self.elements.get(stage) is not scan:
                continue
            if isinstance(stage.op, PlaceholderOp):
                self._require_given(stage)
                continue
            wanted = wanted_elements(self._schedule, stage)
            is_opaque = isinstance(stage.op, TensorComputeOp) and stage not in self.rewritten
            is_whole = is_true(wanted) and not is_opaque
            for tensor, buffer in zip(stage.op.outputs, self.outputs_of(stage), strict=True):
                if buffer not in self._arguments:
                    temporaries.append((buffer, not is_whole))
                elif is_whole and self._holds_only(buffer, tensor):
                    self.outputs.append(buffer)
            nests.append(self._nest(stage, wanted))
        body = functor.rewrite(stmt_seq(*nests, *last), self._load)
        for buffer, zeroed in reversed(temporaries):
            body = Allocate.of(buffer, body, zeroed)
        return stmt_seq(body)

    def _holds_only(self, buffer: Buffer, tensor: Tensor) -> bool:
        """A buffer from `binds` may be larger than the tensor, or hold another tensor too."""
        return functor.structural_equal(buffer.shape, tensor.shape) and [*self._binds.values()].count(buffer) < 2

    def _require_given(self, stage: Stage) -> None:
        (buffer,) = self.outputs_of(stage)
        if buffer not in self._arguments and buffer not in self._steps:
            problem = f"the placeholder `{stage.op.name}` is needed, but is not among the arguments"
            raise CompileError(problem, stage.op.span, "Add it to the list of arguments.")

    def _load(self, node: Node) -> Node | None:
        if not isinstance(node, ProducerLoad):
            return None
        buffer, indices = self._buffer(node.producer), list(node.indices)
        if isinstance(node.producer.op, PlaceholderOp) and buffer in self._steps:
            message = f"row {{0}} of `{node.producer.name}` is read while row {{1}} is being computed"
            check = checked(indices[0], (0, self._steps[buffer]), IndexError, message, "Read only earlier rows.")
            indices[0] = check.replace(span=node.span)
        return BufferLoad(buffer, indices, node.span)

    def _nest(self, stage: Stage, wanted: PrimExpr) -> Stmt:
        op, outputs = stage.op, self.outputs_of(stage)
        loops = self.loops.setdefault(stage, Loops(Var(f"{op.name}.nest")))
        if isinstance(op, ComputeOp):
            is_tensorized = any(attrs.tensor_intrin for attrs in stage.iter_var_attrs.values())
            nest = compute_nest(op, outputs, loops, wanted, self.strict, in_place=is_tensorized)
            reduces = [leaf.iter_type == IterVar.CommReduce for leaf in stage.leaf_iter_vars]
            return nest if reduces == sorted(reduces) else with_ranges_outside(nest, op, loops)
        if isinstance(op, TensorComputeOp):
            sources = [*map(self._buffer, op.inputs), *outputs]
            return intrinsic_nest(op, sources, loops, declared=stage in self.rewritten)
        if isinstance(op, ScanOp):
            return loops.around(self._scan(stage, op, outputs, loops), op.span)
        assert isinstance(op, ExternOp), op
        if isinstance(op, HybridOp):
            loops.axes = {axis: axis.var for axis in op.axis}
        sources = [*map(self._buffer, op.inputs), *outputs]
        body = op.code
        for own, source in zip([*op.input_placeholders, *op.output_placeholders], sources, strict=True):
            if own is not source:
                body = MatchBuffer(own, source, [0] * len(source.shape), body, op.span)
        return loops.around(stmt_seq(*(_fill(buffer, buffer.shape, None) for buffer in outputs), body), op.span)

    def _scan(self, stage: Stage, op: ScanOp, outputs: list[Buffer], loops: Loops) -> Stmt:
        step, dom = loops.axes[op.scan_axis], op.scan_axis.dom
        firsts = [_fill(result, first.shape, first) for result, first in zip(outputs, op.init, strict=True)]
        rows = [_fill(result, result.shape[1:], row, step) for result, row in zip(outputs, op.update, strict=True)]
        return stmt_seq(*firsts, For(step, dom.min, dom.extent, ForKind.SERIAL, self._block(stage, rows), span=op.span))


def _fill(target: Buffer, shape: Sequence[PrimExpr], source: Tensor | None, *row: Var) -> Stmt:
    """Copies the source's elements, or one row of them, to the same elements of the target. No source means zeros."""
    axes = axes_over(shape, f"{target.name}_")
    element = [*row, *(axis.var for axis in axes)]
    value = 0 if source is None else ProducerLoad(source, element, target.span)
    return Loops(Var("fill")).over(axes, BufferStore(target, value, element, target.span), target.span)


def wanted_elements(schedule: Schedule, stage: Stage) -> PrimExpr:
    """The predicate, in terms of the element.

    The threads that share a reduction all end up with its result, so it is stored if any of them would store it.
    """
    predicate = stage.store_predicate
    if predicate is None:
        return const(True)
    roots = stage.op.root_axes
    values = from_roots(stage, {r: r.var for r in roots if r.iter_type != IterVar.CommReduce})
    known = {axis.var: value for axis, value in values.items() if not any(axis is root for root in roots)}
    for axis, attrs in stage.iter_var_attrs.items():
        if attrs.bind_thread is not None and axis in values:
            known[attrs.bind_thread.var] = values[axis]
    wanted: PrimExpr = functor.substitute(predicate, known)
    for induction_var, count in _shared_induction_vars(schedule).items():
        if any(node is induction_var for node in functor.walk(wanted)):
            wanted = _for_some(wanted, induction_var, count)
    return wanted


def _shared_induction_vars(schedule: Schedule) -> dict[Var, int]:
    """The induction variables of reductions and of threads, each with its number of values."""
    counts = {}
    for stage in schedule.stages:
        for axis, extent in extents_of(stage).items():
            count = extent.value if isinstance(extent, IntImm) else _MOST_THREADS
            if axis.iter_type == IterVar.CommReduce:
                counts[axis.var] = count
            if axis in stage.iter_var_attrs and (thread := stage.iter_var_attrs[axis].bind_thread) is not None:
                counts[thread.var] = count
    return counts


def _for_some(test: PrimExpr, induction_var: Var, count: int) -> PrimExpr:
    cases: dict[str, PrimExpr] = {}
    for value in range(count):
        case = simplify(functor.substitute(test, {induction_var: value}))
        cases[repr(case)] = case
        if is_true(case):
            return case
    return reduce(logical_or, cases.values(), const(False))
