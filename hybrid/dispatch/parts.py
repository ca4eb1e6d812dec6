"""What whoever runs or records a call does about the parts that it writes, so that `k(x[i])` can change `x`.

A part is a Tensor that `ops.views` has read from others, its sources. It has memory of its own, so it is brought up to
date before the call, and all its cells are passed on to the sources afterwards.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hybrid.array.tensor import Tensor
from hybrid.errors import CompileError


def sources_of(leaf: Any) -> list[Tensor]:
    """Those that are alive. Only a part has any."""
    return leaf._origin.living() if isinstance(leaf, Tensor) and leaf._origin else []


def prepare_writes(name: str, given: Sequence[Any], written: Sequence[Any], outs: Sequence[Any] = ()) -> None:
    """`written` are those of `given` that change in place. As with arrays, `outs` may overlap what is only read."""
    for targets, others in ((written, [*given, *outs]), (outs, [*written, *outs])):
        for part in filter(sources_of, targets):
            if any(other is not part and _may_overlap(part, other) for other in others):
                from hybrid.errors import user_span

                problem = f"{name} writes a part of a tensor, which may overlap another tensor that it uses"
                raise CompileError(problem, user_span(), "Pass a copy of one of them, or only the whole tensor.")
    for part in filter(sources_of, [*written, *outs]):
        if any(leaf is part for leaf in given):  # otherwise none of its cells is read or left as it was
            part._origin.refresh(part)


def pass_on_writes(targets: Sequence[Any]) -> None:
    for part in filter(sources_of, targets):
        part._origin.assign(..., part)


@contextmanager
def detached(leaf: Any) -> Iterator[None]:
    """Meanwhile, a write to a part stays there."""
    origin = leaf._origin if isinstance(leaf, Tensor) else None
    if origin:
        leaf._origin = None
    try:
        yield
    finally:
        if origin:
            leaf._origin = origin


def _may_overlap(part: Tensor, other: Any) -> bool:
    family = {id(each) for each in (part, *sources_of(part))}
    is_related = any(id(each) in family for each in (other, *sources_of(other)))
    return is_related and part._origin.may_overlap(other._origin)
