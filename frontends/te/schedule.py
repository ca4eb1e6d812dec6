"""A schedule: a stage for each operation that the outputs need, producers first.

The steps that add a tensor are here too: each writes one operation as two that give the same values.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hybrid.errors import ScheduleError, user_span
from hybrid.frontends.te import tensor as te
from hybrid.frontends.te.computes import substituted, widened
from hybrid.frontends.te.intrinsic import TensorComputeOp
from hybrid.frontends.te.stage import Stage, extents_of, from_leaves, from_roots, products, sources
from hybrid.frontends.te.tensor import ComputeOp, Operation, Tensor, axes_over, outermost_reductions
from hybrid.frontends.tir import functor, intrinsics
from hybrid.frontends.tir.buffer import ProducerLoad
from hybrid.frontends.tir.expr import IterVar, Select, cast, const
from hybrid.frontends.tir.node import Array, Node, Stmt
from hybrid.frontends.tir.reducers import Reduce
from hybrid.frontends.tir.stmt import SeqStmt


def _operations(given: Any) -> list[Operation]:
    items = given if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, Operation | Tensor):
            remedy = "Give a `te` tensor or its `.op`."
            raise ScheduleError(f"a {type(item).__name__} has no stage", user_span(), remedy)
    return [item.op if isinstance(item, Tensor) else item for item in items]


class Schedule(Node):
    """`stage_map` finds a stage by any operation that it has had, so a tensor keeps its stage through every rewrite."""

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self.outputs, self.span = Array(dict.fromkeys(outputs)), user_span()
        needed = functor.post_order(self.outputs, lambda op: (tensor.op for tensor in op.input_tensors))
        self.stage_map = {op: Stage(op, op in self.outputs) for op in needed}
        self.stages = Array(self.stage_map.values())
        self.groups: Array[Stage] = Array()

    def __repr__(self) -> str:
        return f"schedule({', '.join(stage.op.name for stage in self.stages)})"

    def __getitem__(self, key: Tensor | Operation) -> Stage:
        op, *others = _operations(key)
        if others or op not in self.stage_map:
            remedy = "Give `create_schedule` an operation that needs it."
            raise ScheduleError(f"`{op.name}` is not part of this schedule", user_span(), remedy)
        return self.stage_map[op]

    def producers(self, stage: Stage) -> list[Stage]:
        return [self.stage_map[tensor.op] for tensor in stage.op.input_tensors]

    def after(self, sources: Iterable[Stage], stops_at: type[Operation] | None = None) -> set[Stage]:
        """The sources, and the stages that depend on them other than through an operation of the given class."""
        reached = set(sources)
        for stage in self.stages:
            if not (reached.isdisjoint(self.producers(stage)) or type(stage.op) is stops_at):
                reached.add(stage)
        return reached

    def _states(self) -> set[Stage]:
        scans = (stage.op for stage in self.stages if isinstance(stage.op, te.ScanOp))
        states = (state.op for scan in scans for state in scan.state_placeholder)
        return {self.stage_map[op] for op in states if op in self.stage_map}

    def inputs(self) -> list[Tensor]:
        """The placeholders that a caller has to supply."""
        states = self._states()
        supplied = (stage.op for stage in self.stages if stage not in states)
        return [op.outputs[0] for op in supplied if isinstance(op, te.PlaceholderOp)]

    def _add(self, op: Operation, beside: Stage, after: bool) -> Stage:
        stage, position = Stage(op), self.stages.index(beside) + after
        stage.group, self.stage_map[op] = beside.group, stage
        self.stages = Array([*self.stages[:position], stage, *self.stages[position:]])
        return stage

    def _split_off(self, stage: Stage, first: Operation, rest: ComputeOp, scope: str = "") -> Any:
        self._add(first, stage, after=False).scope = scope
        stage.restart(rest)
        self.stage_map[rest] = stage
        return first.outputs[0] if first.num_outputs == 1 else list(first.outputs)

    def cache_read(self, tensor: Tensor, scope: str, readers: Any) -> Tensor:
        """A new stage that copies the tensor. The readers read the copy."""
        if not isinstance(tensor, Tensor):
            raise ScheduleError(f"`cache_read` takes a tensor, not {tensor!r}", user_span(), "Give a `te` tensor.")
        source, axes = self[tensor], axes_over(tensor.shape)
        copy = ComputeOp(f"{tensor.name}.{scope}", "", None, axes, [tensor(*axes)]).outputs[0]
        stages = list(dict.fromkeys(self[op] for op in _operations(readers)))
        # A reader may know the tensor as the output of an earlier operation of the same stage.
        names = {op.outputs[tensor.value_index] for op, stage in self.stage_map.items() if stage is source}
        for stage in stages:
            if names.isdisjoint(stage.op.input_tensors):
                raise stage.refusal(f"cache `{tensor.name}` for", None, "it does not read that tensor")
        for stage in stages:
            stage.op = _reading(stage.op, dict.fromkeys(names, copy))
            self.stage_map[stage.op] = stage
        self._add(copy.op, source, after=True).scope = scope
        return copy

    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str) -> Any:
        """A new stage that does the computing, laid out as the tensor's loops are. The old stage copies from it."""
        stages = {self[op] for op in _operations(tensor)}
        if len(stages) != 1:
            raise ScheduleError("`cache_write` takes the outputs of one operation", user_span(), "Cache each in turn.")
        stage = stages.pop()
        if stage.relations and stage in self.after(self._states(), stops_at=te.ScanOp):
            reason = "it is part of a scan's step, which has only one row at a time to lay out"
            raise stage.refusal("cache the writes of", None, reason, "Call `cache_write` before any split or fusion.")
        return self._split_off(stage, *_cached(stage, scope), scope)

    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0) -> Any:
        """A new stage with a partial result for each value of a reduction axis. The old stage combines them."""
        stage = self[tensor]
        return self._split_off(stage, *_factored(stage, axis, int(factor_axis)))

    def create_group(self, outputs: Any, inputs: Any, include_inputs: bool = False) -> Stage:
        """A stage that stands for those from `inputs` to `outputs`, so that they can be attached together."""
        group = Stage(Operation("group", "", None, ()))
        edge = {self[op] for op in _operations(inputs)}
        reached = self.after(edge)
        ends = [self[op] for op in _operations(outputs)]
        needed = functor.post_order(ends, lambda stage: () if stage in edge else self.producers(stage))
        for member in (stage for stage in needed if stage in reached and (include_inputs or stage not in edge)):
            while member.group is not None and member.group is not group:
                member = member.group
            member.group = group
        self.groups = Array([*self.groups, group])
        return group

    def normalize(self) -> Schedule:
        """Lowering does all that this once prepared."""
        return self


def create_schedule(ops: Any) -> Schedule:
    return Schedule(_operations(ops))


def auto_inline_injective(schedule: Schedule) -> None:
    """Inlines every `compute` that has no reduction, is no output, and has not been scheduled."""
    for stage in schedule.stages:
        is_map = isinstance(stage.op, ComputeOp) and not outermost_reductions(stage.op.body)
        is_untouched = not (stage.relations or stage.iter_var_attrs or stage.attach_stage or stage.is_output)
        readers = [other for other in schedule.stages if stage in schedule.producers(other)] if is_map else []
        if is_map and is_untouched and all(isinstance(other.op, ComputeOp) for other in readers):
            stage.compute_inline()


def _reading(op: Operation, copies: Mapping[Tensor, Tensor]) -> Operation:
    """The operation, with the same axes, reading other tensors."""

    def load(node: Node) -> Node | None:
        if isinstance(node, ProducerLoad) and node.producer in copies:
            return node.replace(producer=copies[node.producer])
        return None

    def changed(value: Any) -> Any:
        if isinstance(value, Stmt):
            return functor.rewrite(value, load)
        if any(isinstance(item, Tensor) for item in value):
            return Array(copies.get(tensor, tensor) for tensor in value)
        # As one tree, so that the values of one reduction stay together. Its axes stay the stage's own.
        return Array(stmt.value for stmt in functor.rewrite(SeqStmt(value), load))

    names = [name for name in ("body", "code", "inputs", "init", "update") if name in vars(op)]
    return _with_own_outputs(op.replace(**{name: changed(getattr(op, name)) for name in names}))


def _with_own_outputs(copy: Operation) -> Operation:
    copy.outputs = Array(tensor.replace(op=copy) for tensor in copy.outputs)
    return copy


def _computation(stage: Stage, action: str, axis: IterVar | None = None) -> ComputeOp:
    if not isinstance(stage.op, ComputeOp):
        raise stage.refusal(action, axis, "it is not a `compute`")
    if any(len({each.iter_type for each in sources(relation)}) > 1 for relation in stage.relations):
        raise stage.refusal(action, axis, "a reduction axis has been fused with an ordinary one", "Do this step first.")
    return stage.op


def _cached(stage: Stage, scope: str) -> tuple[Operation, ComputeOp]:
    """The computation, with an axis for each of the stage's ordinary loops, and the copy from it."""
    if isinstance(stage.op, TensorComputeOp) and not stage.relations:
        twin = _with_own_outputs(stage.op.replace(name=f"{stage.op.name}.{scope}"))
        element = axes_over(twin.outputs[0].shape)
        copies = [tensor(*element) for tensor in twin.outputs]
        return twin, ComputeOp(stage.op.name, stage.op.tag, None, element, copies)
    op = _computation(stage, "cache the writes of")
    leaves = [leaf for leaf in stage.leaf_iter_vars if leaf.iter_type != IterVar.CommReduce]
    extents = extents_of(stage)
    axes = {leaf: IterVar((0, extents[leaf]), f"{leaf.var.name}.c", IterVar.DataPar) for leaf in leaves}
    values, tests = from_leaves(stage, {leaf: axis.var for leaf, axis in axes.items()})
    body = substituted(op.body, {root.var: value for root, value in values.items()})
    if tests:  # the layout has elements that the tensor lacks
        body = [Select(intrinsics.all(*tests), value, const(0, value.dtype)) for value in body]
    cache = ComputeOp(f"{op.name}.{scope}", op.tag, op.attrs, axes.values(), body)
    places = from_roots(stage, {root: root.var for root in op.axis})
    copies = [tensor(*(places[leaf] for leaf in leaves)) for tensor in cache.outputs]
    return cache, ComputeOp(op.name, op.tag, op.attrs, op.axis, copies)


def _factored(stage: Stage, axis: IterVar, position: int) -> tuple[ComputeOp, ComputeOp]:
    """The partial results, which are float32 where the whole is narrower, and their combination."""
    op = _computation(stage, "factor", axis)
    stage.position(axis, "factor")
    if axis.iter_type != IterVar.CommReduce:
        raise stage.refusal("factor", axis, "it is not a reduction axis")
    if not -len(op.axis) - 1 <= position <= len(op.axis):
        raise stage.refusal("factor", axis, f"the partial results have no axis {position}")
    position %= len(op.axis) + 1
    (group,) = outermost_reductions(op.body)
    whole, extents = widened(group[0]), extents_of(stage)
    if any(each.var in functor.find(extents[axis], type(each.var)) for each in op.root_axes):
        raise stage.refusal("factor", axis, "its length depends on another axis")

    family = _relatives(stage, axis)
    leaves = [leaf for leaf in stage.leaf_iter_vars if leaf in family]
    values, tests = from_leaves(stage, {leaf: leaf.var for leaf in leaves})
    others = [root for root in op.reduce_axis if root not in family]
    others += [IterVar((0, extents[leaf]), leaf.var, IterVar.CommReduce) for leaf in leaves if leaf is not axis]
    axes = [*op.axis[:position], IterVar((0, extents[axis]), axis.var, IterVar.DataPar), *op.axis[position:]]
    inner = whole.replace(axis=Array(others), init=Array())
    (part,) = substituted([inner], {root.var: value for root, value in values.items()})
    assert isinstance(part, Reduce)
    part = part.replace(condition=intrinsics.all(*tests, part.condition))
    parts = ComputeOp(f"{op.name}.rf", "", None, axes, _each_value(part))

    new_axes = axes_over(op.outputs[0].shape)
    remaining = IterVar((0, extents[axis]), f"{axis.var.name}.v", axis.iter_type)
    element = [*new_axes[:position], remaining, *new_axes[position:]]
    source = Array(tensor(*element) for tensor in parts.outputs)
    totals = _each_value(whole.replace(source=source, axis=Array([remaining]), condition=const(True)))
    replacements = {id(member): totals[member.value_index] for member in group}
    body = [cast(functor.rewrite(old, done=replacements), old.dtype) for old in op.body]
    body = substituted(body, {old.var: new.var for old, new in zip(op.axis, new_axes, strict=True)})
    return parts, ComputeOp(op.name, op.tag, op.attrs, new_axes, body)


def _relatives(stage: Stage, axis: IterVar) -> set[IterVar]:
    """The axes that splits and fusions connect with this one."""
    groups = [{*sources(relation), *products(relation)} for relation in stage.relations]
    return set(functor.post_order([axis], lambda each: (other for group in groups if each in group for other in group)))


def _each_value(reduction: Reduce) -> list[Reduce]:
    return [reduction.replace(value_index=index, dtype=term.dtype) for index, term in enumerate(reduction.source)]
