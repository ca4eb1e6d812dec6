"""A schedule: a stage for each operation that the outputs need, producers first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hybrid.errors import ScheduleError, user_span
from hybrid.frontends.te import dataflow
from hybrid.frontends.te.operations import ScanOp
from hybrid.frontends.te.stage import Stage
from hybrid.frontends.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, outermost_reductions
from hybrid.frontends.tir.expr import IterVar
from hybrid.frontends.tir.node import Array, Node


def _operations(given: Any) -> list[Operation]:
    items = given if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, Operation | Tensor):
            raise ScheduleError(
                f"a {type(item).__name__} has no stage", user_span(), "Give a `te` tensor or its `.op`."
            )
    return [item.op if isinstance(item, Tensor) else item for item in items]


def producers_first(ends: Iterable[Operation], inputs: Callable[[Operation], Iterable[Operation]]) -> list[Operation]:
    done: dict[Operation, None] = {}
    pending = [(op, False) for op in reversed(list(ends))]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            done[op] = None
        elif op not in done:
            pending += [(op, True), *((before, False) for before in reversed(list(inputs(op))))]
    return list(done)


class Schedule(Node):
    """`stage_map` finds a stage by any operation that it has had, so a tensor keeps its stage through every rewrite."""

    FIELDS = ("outputs", "stages", "groups", "stage_map")

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self.outputs, self.span = Array(dict.fromkeys(outputs)), user_span()
        needed = producers_first(self.outputs, lambda op: (tensor.op for tensor in op.input_tensors))
        self.stage_map = {op: Stage(op, op in self.outputs) for op in needed}
        self.stages = Array(self.stage_map.values())
        self.groups: Array[Stage] = Array()

    def __repr__(self) -> str:
        return f"schedule({', '.join(stage.op.name for stage in self.stages)})"

    __str__ = __repr__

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
        scans = (stage.op for stage in self.stages if isinstance(stage.op, ScanOp))
        states = (state.op for scan in scans for state in scan.state_placeholder)
        return {self.stage_map[op] for op in states if op in self.stage_map}

    def inputs(self) -> list[Tensor]:
        """The placeholders that a caller has to supply."""
        states = self._states()
        return [
            stage.op.outputs[0] for stage in self.stages if isinstance(stage.op, PlaceholderOp) and stage not in states
        ]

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
        source, copy = self[tensor], dataflow.copy_of(tensor, scope)
        stages = list(dict.fromkeys(self[op] for op in _operations(readers)))
        # A reader may know the tensor as the output of an earlier operation of the same stage.
        names = {op.outputs[tensor.value_index] for op, stage in self.stage_map.items() if stage is source}
        for stage in stages:
            if names.isdisjoint(stage.op.input_tensors):
                raise stage.refusal(f"cache `{tensor.name}` for", None, "it does not read that tensor")
        for stage in stages:
            stage.op = dataflow.reading(stage.op, dict.fromkeys(names, copy))
            self.stage_map[stage.op] = stage
        self._add(copy.op, source, after=True).scope = scope
        return copy

    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str) -> Any:
        """A new stage that does the computing, laid out as the tensor's loops are. The old stage copies from it."""
        stages = {self[op] for op in _operations(tensor)}
        if len(stages) != 1:
            raise ScheduleError("`cache_write` takes the outputs of one operation", user_span(), "Cache each in turn.")
        stage = stages.pop()
        if stage.relations and stage in self.after(self._states(), stops_at=ScanOp):
            reason = "it is part of a scan's step, which has only one row at a time to lay out"
            raise stage.refusal("cache the writes of", None, reason, "Call `cache_write` before any split or fusion.")
        return self._split_off(stage, *dataflow.cached(stage, scope), scope)

    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0) -> Any:
        """A new stage with a partial result for each value of a reduction axis. The old stage combines them."""
        stage = self[tensor]
        return self._split_off(stage, *dataflow.factored(stage, axis, int(factor_axis)))

    def create_group(self, outputs: Any, inputs: Any, include_inputs: bool = False) -> Stage:
        """A stage that stands for those from `inputs` to `outputs`, so that they can be attached together."""
        group = Stage(Operation("group", "", None, ()))
        edge = {self[op] for op in _operations(inputs)}
        reached = self.after(edge)
        ends = [self[op].op for op in _operations(outputs)]
        needed = producers_first(ends, lambda op: () if self[op] in edge else (p.op for p in self.producers(self[op])))
        members = [self[op] for op in needed if self[op] in reached and (include_inputs or self[op] not in edge)]
        for member in members:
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
