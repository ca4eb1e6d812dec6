"""A stage: what the user has asked of one operation, and the axes which that makes. Lowering does the rewriting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from hybrid.errors import ScheduleError, user_span
from hybrid.frontends.te.intrinsic import TensorIntrin
from hybrid.frontends.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.expr import ExprOp, IntImm, IterVar, PrimExpr, StringImm, as_expr, ceildiv, equals, truth
from hybrid.frontends.tir.node import Array, Node, listed


class Relation(Node):
    """How axes that a schedule makes follow from those that it had."""

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({', '.join(axis.var.name for axis in sources(self) + products(self))})"


class Split(Relation):
    """One of `factor` and `nparts` is None."""

    def __init__(self, parent: IterVar, outer: IterVar, inner: IterVar, *amounts: PrimExpr | None) -> None:
        self.parent, self.outer, self.inner = parent, outer, inner
        self.factor, self.nparts = amounts


class Fuse(Relation):
    def __init__(self, outer: IterVar, inner: IterVar, fused: IterVar) -> None:
        self.outer, self.inner, self.fused = outer, inner, fused


class Singleton(Relation):
    """A new axis with one iteration, outside all the others."""

    def __init__(self, axis: IterVar) -> None:
        self.iter = axis


def sources(relation: Relation) -> tuple[IterVar, ...]:
    if isinstance(relation, Split):
        return (relation.parent,)
    return (relation.outer, relation.inner) if isinstance(relation, Fuse) else ()


def products(relation: Relation) -> tuple[IterVar, ...]:
    return tuple(functor.children(relation, IterVar)[len(sources(relation)) :])


def extents_of(stage: Stage) -> dict[IterVar, PrimExpr]:
    """The length of every axis, when the whole tensor is computed."""
    extents = {root: root.dom.extent for root in stage.op.root_axes}
    for relation in stage.relations:
        match relation:
            case Split(parent=parent, outer=outer, inner=inner, factor=factor, nparts=nparts):
                extents[outer] = ceildiv(extents[parent], factor) if nparts is None else nparts
                extents[inner] = ceildiv(extents[parent], nparts) if factor is None else factor
            case Fuse(outer=outer, inner=inner, fused=fused):
                extents[fused] = extents[outer] * extents[inner]
            case Singleton():
                extents[relation.iter] = as_expr(1)
    return extents


def from_leaves(stage: Stage, leaves: Mapping[IterVar, PrimExpr]) -> tuple[dict[IterVar, PrimExpr], list[PrimExpr]]:
    """The values of the roots that these leaves decide, and the tests that they are not past the end."""
    extents, values, tests = extents_of(stage), dict(leaves), []
    for relation in reversed(stage.relations):
        match relation:
            case Split(parent=parent, outer=outer, inner=inner) if outer in values:
                values[parent] = values[outer] * extents[inner] + values[inner]
                if not equals(extents[outer] * extents[inner] - extents[parent], 0):
                    tests.append(values[parent] < extents[parent])
            case Fuse(outer=outer, inner=inner, fused=fused) if fused in values:
                values[outer], values[inner] = values[fused] // extents[inner], values[fused] % extents[inner]
    return {root: root.dom.min + values[root] for root in stage.op.root_axes if root in values}, tests


def from_roots(stage: Stage, given: Mapping[IterVar, PrimExpr]) -> dict[IterVar, PrimExpr]:
    """The values of all the axes that these roots decide, each counted from its start."""
    extents, values = extents_of(stage), {root: value - root.dom.min for root, value in given.items()}
    for relation in stage.relations:
        match relation:
            case Split(parent=parent, outer=outer, inner=inner) if parent in values:
                values[outer], values[inner] = values[parent] // extents[inner], values[parent] % extents[inner]
            case Fuse(outer=outer, inner=inner, fused=fused) if outer in values and inner in values:
                values[fused] = values[outer] * extents[inner] + values[inner]
            case Singleton():
                values[relation.iter] = as_expr(0)
    return values


class AttachType(IntEnum):
    ROOT = 1
    INLINE = 2
    SCOPE = 4


class IterVarAttr(Node):
    def __init__(self) -> None:
        self.iter_type: int = IterVar.DataPar
        self.bind_thread: IterVar | None = None
        self.tensor_intrin: TensorIntrin | None = None
        self.pragma_keys: Array[StringImm] = Array()
        self.pragma_values: Array[PrimExpr] = Array()

    def __repr__(self) -> str:
        return f"IterVarAttr(iter_type={self.iter_type})"


class Stage(Node):
    """`op` is what is computed now: caching and `rfactor` replace it. A group's stage has no operation."""

    def __init__(self, op: Operation, is_output: bool = False) -> None:
        self.origin_op, self.is_output = op, is_output
        self.attach_type: int = AttachType.ROOT.value
        self.attach_stage: Stage | None = None
        self.attach_ivar: IterVar | None = None
        self.scope = ""
        self.store_predicate: PrimExpr | None = None
        self.group: Stage | None = None
        self.restart(op)

    def restart(self, op: Operation) -> None:
        """Takes another operation, with its axes as they are declared."""
        self.op = op
        self.all_iter_vars = self.leaf_iter_vars = op.root_axes
        self.relations: Array[Relation] = Array()
        self.iter_var_attrs: dict[IterVar, IterVarAttr] = {}

    def __repr__(self) -> str:
        return f"stage({self.op.name})"

    def refusal(self, action: str, axis: object, reason: str, remedy: str = "") -> ScheduleError:
        label = f"`{axis.var.name}` of " if isinstance(axis, IterVar) else "" if axis is None else f"{axis!r} of "
        return ScheduleError(f"cannot {action} {label}`{self.op.name}`: {reason}", user_span(), remedy)

    def position(self, axis: IterVar, action: str) -> int:
        """Where the axis stands among the loops."""
        for position, leaf in enumerate(self.leaf_iter_vars):
            if leaf is axis:
                return position
        is_old = any(each is axis for each in self.all_iter_vars)
        reason = "it has already been split or fused" if is_old else "it is not an axis of this stage"
        names = ", ".join(leaf.var.name for leaf in self.leaf_iter_vars) or "none"
        raise self.refusal(action, axis, reason, f"The stage's loops are now: {names}.")

    def _relate(self, relation: Relation, position: int) -> None:
        leaves, made = self.leaf_iter_vars, products(relation)
        self.leaf_iter_vars = Array([*leaves[:position], *made, *leaves[position + len(sources(relation)) :]])
        self.all_iter_vars, self.relations = Array([*self.all_iter_vars, *made]), Array([*self.relations, relation])

    def split(
        self, parent: IterVar, factor: Any = None, nparts: Any = None, disable_predication: bool = False
    ) -> tuple[IterVar, IterVar]:
        """Gives the outer and inner axes. The tail is always guarded, whatever `disable_predication` says."""
        position = self.position(parent, "split")
        given = factor if nparts is None else nparts
        if (factor is None) == (nparts is None):
            raise self.refusal("split", parent, "it needs exactly one of `factor` and `nparts`")
        amount = as_expr(int(given) if hasattr(given, "__index__") and not isinstance(given, ExprOp) else given)
        if "int" not in amount.dtype or (isinstance(amount, IntImm) and amount.value < 1):
            raise self.refusal("split", parent, f"{amount!r} is not a positive integer")
        outer, inner = (IterVar(None, f"{parent.var.name}.{part}", parent.iter_type) for part in ("outer", "inner"))
        by = (amount, None) if nparts is None else (None, amount)
        self._relate(Split(parent, outer, inner, *by), position)
        return outer, inner

    def tile(self, x_parent: IterVar, y_parent: IterVar, x_factor: Any, y_factor: Any) -> tuple[IterVar, ...]:
        before = dict(vars(self))
        try:
            (x_outer, x_inner), (y_outer, y_inner) = self.split(x_parent, x_factor), self.split(y_parent, y_factor)
            self.reorder(x_outer, y_outer, x_inner, y_inner)
        except ScheduleError:
            vars(self).update(before)
            raise
        return x_outer, y_outer, x_inner, y_inner

    def fuse(self, *args: IterVar) -> IterVar:
        """Joins adjacent axes. With none, it adds an axis of one iteration."""
        if not args:
            single = IterVar((0, 1), "singleton", IterVar.DataPar)
            self._relate(Singleton(single), 0)
            return single
        axes = sorted(args, key=lambda axis: self.position(axis, "fuse")) if len(args) == 2 else args
        first = self.position(axes[0], "fuse")
        for number, axis in enumerate(axes):
            if self.position(axis, "fuse") != first + number:
                reason = f"it does not come right after `{axes[number - 1].var.name}`"
                raise self.refusal("fuse", axis, reason, "Use `reorder` first.")
        outer = axes[0]
        for inner in axes[1:]:
            fused = IterVar(None, f"{outer.var.name}.{inner.var.name}.fused", max(outer.iter_type, inner.iter_type))
            self._relate(Fuse(outer, inner, fused), first)
            outer = fused
        return outer

    def reorder(self, *args: IterVar) -> None:
        """The axes take this order, in the places that they had between them."""
        positions = [self.position(axis, "reorder") for axis in args]
        for number, axis in enumerate(args):
            if positions[number] in positions[:number]:
                raise self.refusal("reorder", axis, "it is named twice")
        moved = dict(zip(sorted(positions), args, strict=True))
        self.leaf_iter_vars = Array(moved.get(position, leaf) for position, leaf in enumerate(self.leaf_iter_vars))

    def _attrs(self, axis: IterVar, action: str) -> IterVarAttr:
        self.position(axis, action)
        return self.iter_var_attrs.setdefault(axis, IterVarAttr())

    def _independent(self, axis: IterVar, action: str) -> IterVarAttr:
        """The marks of an axis whose iterations are to run at once."""
        self.position(axis, action)
        if axis.iter_type == IterVar.CommReduce:
            remedy = "Use `rfactor` to make an ordinary axis of it."
            raise self.refusal(action, axis, "its iterations accumulate into the same element", remedy)
        if axis.iter_type == IterVar.Ordered:
            raise self.refusal(action, axis, "each step of a scan reads the ones before it")
        return self._attrs(axis, action)

    def parallel(self, var: IterVar) -> None:
        self._independent(var, "parallelise").iter_type = IterVar.Parallelized

    def vectorize(self, var: IterVar) -> None:
        self._independent(var, "vectorise").iter_type = IterVar.Vectorized

    def unroll(self, var: IterVar) -> None:
        self._attrs(var, "unroll").iter_type = IterVar.Unrolled

    def bind(self, ivar: IterVar, thread_ivar: IterVar) -> None:
        if not isinstance(thread_ivar, IterVar) or thread_ivar.iter_type != IterVar.ThreadIndex:
            raise self.refusal("bind", ivar, f"{thread_ivar!r} is not a thread axis", "Make one with `thread_axis`.")
        attrs = (self._attrs if ivar.iter_type == IterVar.CommReduce else self._independent)(ivar, "bind")
        if attrs.bind_thread is not None and attrs.bind_thread is not thread_ivar:
            raise self.refusal("bind", ivar, f"it is already bound to {attrs.bind_thread.thread_tag}")
        attrs.bind_thread = thread_ivar

    def tensorize(self, var: IterVar, tensor_intrin: TensorIntrin) -> None:
        if not isinstance(tensor_intrin, TensorIntrin) or not isinstance(self.op, ComputeOp):
            raise self.refusal("tensorize", var, "that takes a `compute`, and an intrinsic from `decl_tensor_intrin`")
        attrs = self._attrs(var, "tensorize")
        attrs.iter_type, attrs.tensor_intrin = IterVar.Tensorized, tensor_intrin

    def pragma(self, var: IterVar, pragma_type: str, pragma_value: Any = None) -> None:
        if pragma_type in ("vectorize", "unroll"):
            getattr(self, pragma_type)(var)
            return
        attrs = self._attrs(var, "put a pragma on")
        attrs.pragma_keys = Array([*attrs.pragma_keys, StringImm(pragma_type)])
        attrs.pragma_values = Array([*attrs.pragma_values, as_expr(1 if pragma_value is None else pragma_value)])

    def _attach(self, how: AttachType, action: str, parent: Stage | None = None, axis: IterVar | None = None) -> None:
        if isinstance(self.op, PlaceholderOp) and how is not AttachType.ROOT:
            raise self.refusal(action, None, "it is a placeholder", "Use `cache_read` to make a stage that copies it.")
        self.attach_type, self.attach_stage, self.attach_ivar = how.value, parent, axis

    def compute_at(self, parent: Stage, scope: IterVar) -> None:
        """Computes, in each iteration of one of the parent's loops, what that iteration reads."""
        if not isinstance(parent, Stage):
            raise self.refusal("attach", None, f"{parent!r} is not a stage", "Give `s[tensor]`.")
        parent.position(scope, f"compute `{self.op.name}` at")
        self._attach(AttachType.SCOPE, "attach", parent, scope)

    def compute_inline(self) -> None:
        self._attach(AttachType.INLINE, "inline")

    def compute_root(self) -> None:
        self._attach(AttachType.ROOT, "detach")

    def set_scope(self, scope: str) -> None:
        self.scope = str(scope)

    def set_store_predicate(self, predicate: object) -> None:
        if not isinstance(self.op, ComputeOp):
            raise self.refusal("guard the stores of", None, "it is not a `compute`")
        self.store_predicate = truth(predicate)

    # The rest are hints about a device's memory. They are checked, and then ignored.

    def prefetch(self, tensor: Tensor, var: IterVar, offset: object) -> None:
        self.position(var, "prefetch along")

    def storage_align(self, axis: IterVar, factor: int, offset: int) -> None:
        if not any(each is axis for each in self.all_iter_vars):
            self.position(axis, "align")

    def double_buffer(self) -> None:
        if self.is_output:
            raise self.refusal("double-buffer", None, "it is an output")

    rolling_buffer = double_buffer

    def env_threads(self, threads: IterVar | Sequence[IterVar]) -> None:
        for thread in listed(threads):
            if not isinstance(thread, IterVar) or thread.iter_type != IterVar.ThreadIndex:
                raise self.refusal("launch", None, f"{thread!r} is not a thread axis", "Make one with `thread_axis`.")
