"""The schedule steps that add a tensor: each writes one operation as two that give the same values."""

from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.frontends.te.computes import substituted, widened
from hybrid.frontends.te.intrinsic import TensorComputeOp
from hybrid.frontends.te.relations import extents_of, from_leaves, from_roots, products, sources
from hybrid.frontends.te.stage import Stage
from hybrid.frontends.te.tensor import ComputeOp, Operation, Tensor, outermost_reductions
from hybrid.frontends.tir import functor, intrinsics
from hybrid.frontends.tir.buffer import ProducerLoad
from hybrid.frontends.tir.expr import IterVar, PrimExpr, Select, cast, const
from hybrid.frontends.tir.node import Array, Node, Stmt
from hybrid.frontends.tir.reducers import Reduce
from hybrid.frontends.tir.stmt import SeqStmt


def _axes(shape: Sequence[PrimExpr]) -> list[IterVar]:
    return [IterVar((0, extent), f"ax{number}", IterVar.DataPar) for number, extent in enumerate(shape)]


def copy_of(tensor: Tensor, scope: str) -> Tensor:
    axes = _axes(tensor.shape)
    return ComputeOp(f"{tensor.name}.{scope}", "", None, axes, [tensor(*axes)]).outputs[0]


def reading(op: Operation, copies: Mapping[Tensor, Tensor]) -> Operation:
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

    names = [name for name in ("body", "code", "inputs", "init", "update") if name in op.FIELDS]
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


def cached(stage: Stage, scope: str) -> tuple[Operation, ComputeOp]:
    """The computation, with an axis for each of the stage's ordinary loops, and the copy from it."""
    if isinstance(stage.op, TensorComputeOp) and not stage.relations:
        twin = _with_own_outputs(stage.op.replace(name=f"{stage.op.name}.{scope}"))
        element = _axes(twin.outputs[0].shape)
        return twin, ComputeOp(
            stage.op.name, stage.op.tag, None, element, [tensor(*element) for tensor in twin.outputs]
        )
    op = _computation(stage, "cache the writes of")
    leaves = [leaf for leaf in stage.leaf_iter_vars if leaf.iter_type != IterVar.CommReduce]
    extents = extents_of(op.root_axes, stage.relations)
    axes = {leaf: IterVar((0, extents[leaf]), f"{leaf.var.name}.c", IterVar.DataPar) for leaf in leaves}
    values, tests = from_leaves(op.root_axes, stage.relations, {leaf: axis.var for leaf, axis in axes.items()})
    body = substituted(op.body, {root.var: value for root, value in values.items()})
    if tests:  # the layout has elements that the tensor lacks
        body = [Select(intrinsics.all(*tests), value, const(0, value.dtype)) for value in body]
    cache = ComputeOp(f"{op.name}.{scope}", op.tag, op.attrs, axes.values(), body)
    places = from_roots(op.root_axes, stage.relations, {root: root.var for root in op.axis})
    copies = [tensor(*(places[leaf] for leaf in leaves)) for tensor in cache.outputs]
    return cache, ComputeOp(op.name, op.tag, op.attrs, op.axis, copies)


def factored(stage: Stage, axis: IterVar, position: int) -> tuple[ComputeOp, ComputeOp]:
    """The partial results, which are float32 where the whole is narrower, and their combination."""
    op = _computation(stage, "factor", axis)
    stage.position(axis, "factor")
    if axis.iter_type != IterVar.CommReduce:
        raise stage.refusal("factor", axis, "it is not a reduction axis")
    if not -len(op.axis) - 1 <= position <= len(op.axis):
        raise stage.refusal("factor", axis, f"the partial results have no axis {position}")
    position %= len(op.axis) + 1
    (group,) = outermost_reductions(op.body)
    whole, extents = widened(group[0]), extents_of(op.root_axes, stage.relations)
    if any(each.var in functor.find(extents[axis], type(each.var)) for each in op.root_axes):
        raise stage.refusal("factor", axis, "its length depends on another axis")

    family = _relatives(stage, axis)
    leaves = [leaf for leaf in stage.leaf_iter_vars if leaf in family]
    values, tests = from_leaves(op.root_axes, stage.relations, {leaf: leaf.var for leaf in leaves})
    others = [root for root in op.reduce_axis if root not in family]
    others += [IterVar((0, extents[leaf]), leaf.var, IterVar.CommReduce) for leaf in leaves if leaf is not axis]
    axes = [*op.axis[:position], IterVar((0, extents[axis]), axis.var, IterVar.DataPar), *op.axis[position:]]
    inner = whole.replace(axis=Array(others), init=Array())
    (part,) = substituted([inner], {root.var: value for root, value in values.items()})
    assert isinstance(part, Reduce)
    part = part.replace(condition=intrinsics.all(*tests, part.condition))
    parts = ComputeOp(f"{op.name}.rf", "", None, axes, _each_value(part))

    new_axes, remaining = _axes(op.outputs[0].shape), IterVar((0, extents[axis]), f"{axis.var.name}.v", axis.iter_type)
    element = [*new_axes[:position], remaining, *new_axes[position:]]
    source = Array(tensor(*element) for tensor in parts.outputs)
    totals = _each_value(whole.replace(source=source, axis=Array([remaining]), condition=const(True)))
    replacements = {id(member): totals[member.value_index] for member in group}
    body = [cast(functor.replaced(old, replacements), old.dtype) for old in op.body]
    body = substituted(body, {old.var: new.var for old, new in zip(op.axis, new_axes, strict=True)})
    return parts, ComputeOp(op.name, op.tag, op.attrs, new_axes, body)


def _relatives(stage: Stage, axis: IterVar) -> set[IterVar]:
    """The axes that splits and fusions connect with this one."""
    family, size = {axis}, 0
    while size < len(family):
        size = len(family)
        for relation in stage.relations:
            if not family.isdisjoint(members := sources(relation) + products(relation)):
                family.update(members)
    return family


def _each_value(reduction: Reduce) -> list[Reduce]:
    return [reduction.replace(value_index=index, dtype=term.dtype) for index, term in enumerate(reduction.source)]
