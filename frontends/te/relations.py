"""How the axes that a schedule makes follow from the ones that it started with."""

from collections.abc import Mapping, Sequence

from hybrid.frontends.tir.expr import IntImm, IterVar, PrimExpr, as_expr, ceildiv
from hybrid.frontends.tir.node import Node


class Split(Node):
    """One of `factor` and `nparts` is None."""

    FIELDS = ("parent", "outer", "inner", "factor", "nparts")

    def __init__(
        self, parent: IterVar, outer: IterVar, inner: IterVar, factor: PrimExpr | None, nparts: PrimExpr | None
    ) -> None:
        self.parent, self.outer, self.inner, self.factor, self.nparts = parent, outer, inner, factor, nparts

    def __repr__(self) -> str:
        return f"split({self.parent.var.name}, {self.outer.var.name}, {self.inner.var.name})"

    __str__ = __repr__


class Fuse(Node):
    FIELDS = ("outer", "inner", "fused")

    def __init__(self, outer: IterVar, inner: IterVar, fused: IterVar) -> None:
        self.outer, self.inner, self.fused = outer, inner, fused

    def __repr__(self) -> str:
        return f"fuse({self.outer.var.name}, {self.inner.var.name}, {self.fused.var.name})"

    __str__ = __repr__


class Singleton(Node):
    """A new axis with one iteration, outside all the others."""

    FIELDS = ("iter",)

    def __init__(self, axis: IterVar) -> None:
        self.iter = axis

    def __repr__(self) -> str:
        return f"singleton({self.iter.var.name})"

    __str__ = __repr__


Relation = Split | Fuse | Singleton


def sources(relation: Relation) -> tuple[IterVar, ...]:
    if isinstance(relation, Split):
        return (relation.parent,)
    return (relation.outer, relation.inner) if isinstance(relation, Fuse) else ()


def products(relation: Relation) -> tuple[IterVar, ...]:
    if isinstance(relation, Split):
        return relation.outer, relation.inner
    return (relation.fused if isinstance(relation, Fuse) else relation.iter,)


def extents_of(roots: Sequence[IterVar], relations: Sequence[Relation]) -> dict[IterVar, PrimExpr]:
    """The length of every axis, when the whole tensor is computed."""
    extents = {root: root.dom.extent for root in roots}
    for relation in relations:
        match relation:
            case Split(parent=parent, outer=outer, inner=inner, factor=factor, nparts=nparts):
                extents[outer] = ceildiv(extents[parent], factor) if nparts is None else nparts
                extents[inner] = ceildiv(extents[parent], nparts) if factor is None else factor
            case Fuse(outer=outer, inner=inner, fused=fused):
                extents[fused] = extents[outer] * extents[inner]
            case Singleton():
                extents[relation.iter] = as_expr(1)
    return extents


def from_leaves(
    roots: Sequence[IterVar], relations: Sequence[Relation], leaves: Mapping[IterVar, PrimExpr]
) -> tuple[dict[IterVar, PrimExpr], list[PrimExpr]]:
    """The values of the roots that these leaves decide, and the tests that they are not past the end."""
    extents, values, tests = extents_of(roots, relations), dict(leaves), []
    for relation in reversed(relations):
        match relation:
            case Split(parent=parent, outer=outer, inner=inner) if outer in values:
                values[parent] = values[outer] * extents[inner] + values[inner]
                excess = extents[outer] * extents[inner] - extents[parent]
                if not (isinstance(excess, IntImm) and excess.value == 0):
                    tests.append(values[parent] < extents[parent])
            case Fuse(outer=outer, inner=inner, fused=fused) if fused in values:
                values[outer], values[inner] = values[fused] // extents[inner], values[fused] % extents[inner]
    return {root: root.dom.min + values[root] for root in roots if root in values}, tests


def from_roots(
    roots: Sequence[IterVar], relations: Sequence[Relation], given: Mapping[IterVar, PrimExpr]
) -> dict[IterVar, PrimExpr]:
    """The values of all the axes that these roots decide, each counted from its start."""
    extents, values = extents_of(roots, relations), {root: value - root.dom.min for root, value in given.items()}
    for relation in relations:
        match relation:
            case Split(parent=parent, outer=outer, inner=inner) if parent in values:
                values[outer], values[inner] = values[parent] // extents[inner], values[parent] % extents[inner]
            case Fuse(outer=outer, inner=inner, fused=fused) if outer in values and inner in values:
                values[fused] = values[outer] * extents[inner] + values[inner]
            case Singleton():
                values[relation.iter] = as_expr(0)
    return values
