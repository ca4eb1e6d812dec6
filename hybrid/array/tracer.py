"""What a function is given in place of its arrays while it is traced, and how its views and writes become pure calls.

A view stays a list of steps from its base until a kernel needs it, and is then read from the base's latest value.
A write to a view goes back through the same steps, and gives the base a new value. PyTorch calls this
functionalisation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybrid.array import views
from hybrid.array.tensor import Tensor, TensorType
from hybrid.dispatch.arguments import ARRAYS, ArrayType
from hybrid.dispatch.call import Call, Interceptor
from hybrid.dispatch.launcher import require_fit, require_out
from hybrid.dispatch.operation import Derived
from hybrid.dispatch.results import returned
from hybrid.errors import CompileError, user_span
from hybrid.frontends.signature import Returns
from hybrid.runtime.arrays import overlap
from hybrid.runtime.cuda.array import Storage
from hybrid.runtime.cuda.device import Device


class _TracerType(TensorType):
    __call__ = type.__call__  # many are made, and none is a conversion


class Tracer(Tensor, metaclass=_TracerType):
    """A Tensor with a layout but no memory. Its trace gives a meaning to its `value`, which a view does not have."""

    traced_by: Trace
    has_memory = False
    argument_id = 0  # of the array that it stands for, if that is an argument of a graph
    _latest: tuple[int, Any] = (-1, None)  # a view's values, and the count of its trace's writes when they were read

    def __init__(self, trace: Trace, value: Any, like: Any, is_scalar: bool = False) -> None:
        """It lies as `like` does, since that decides whether a `reshape` of it is a view."""
        self.traced_by, self.value, self.is_scalar = trace, value, is_scalar
        like = like._array if isinstance(like, Tensor) else like
        dtype = like.dtype if like.dtype.isnative else like.dtype.newbyteorder()
        self._array = views.ghost(dtype, like.shape, getattr(like, "strides", None))

    @property
    def device(self) -> str:
        return self.traced_by.device_of(self) if self.base is None else self.base.device

    def settle(self, device: Device | None) -> None:
        """It is wherever its trace runs."""

    def storage(self) -> Storage:
        if self.base is None or self.traced_by.hides_values:
            return self.traced_by.contents(self)
        return views.followed(self.base.storage(), self.steps())

    def set_data(self, data: Any) -> Tracer:
        """An argument may be a Parameter."""
        self[...] = data
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Tensor, (self.asnumpy().copy(),)

    def __repr__(self) -> str:
        return self.traced_by.show(self, "")

    def __format__(self, specification: str) -> str:
        return self.traced_by.show(self, specification)


class Trace(Interceptor):
    """An interceptor that gives out tracers. A subclass sees only pure calls of whole tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.writes = 0
        self.untouchable: dict[int, tuple[Any, str]] = {}  # by identity, with why a write to each cannot be followed

    def pure(self, call: Call, leaves: list[Any]) -> tuple[Derived, Callable[[], list[Tracer]]]:
        """The translation of the call's pure form on these leaves, which are no views, and what then runs it."""
        raise NotImplementedError

    def rebind(self, target: Any, new: Tracer) -> None:
        """Writes all of an array that is no view."""
        raise NotImplementedError

    def contents(self, tracer: Tracer) -> Storage:
        raise NotImplementedError

    def device_of(self, tracer: Tracer) -> str:
        raise NotImplementedError

    def show(self, tracer: Tracer, specification: str) -> str:
        if specification:
            return format(tracer.item(), specification)
        return f"Tensor(<traced>, shape={tracer.shape}, dtype={tracer.dtype})"

    def snapshot(self, tracer: Tracer) -> Tracer | None:
        """Another tracer that keeps its present values whatever is written, if that needs no copy."""
        return None

    def owns(self, leaf: Any) -> bool:
        return isinstance(leaf, Tracer) and leaf.traced_by is self

    def follows(self, leaf: Any) -> bool:
        """Whether it is a view that has to be read and written through its base."""
        return isinstance(leaf, Tracer) and leaf.traced_by is self and leaf.base is not None

    def call(self, call: Call) -> Any:
        translation, run = self.pure(call, list(map(self.read, call.leaves)))
        made = self._writing(call, translation, run) if translation.updated or call.out is not None else run()
        return self.result(call, translation.function_returns, made)

    def result(self, call: Call, returns: Returns, made: Sequence[Tracer]) -> Any:
        """What the kernel returns, given a tracer for each of its program's outputs."""
        return returned(returns, call.leaves, made, call.out, _marked, self.trimmed)

    def trimmed(self, whole: Tracer, lengths: Sequence[Tracer | None]) -> Tracer:
        """Its start, as a tensor of its own. A trace that hides values has refused the call before this."""
        key = tuple(slice(None if length is None else int(length)) for length in lengths)
        return views.Index(key).read(whole)  # type: ignore[no-any-return]

    def _writing(self, call: Call, translation: Derived, run: Callable[[], list[Tracer]]) -> list[Tracer]:
        written, out = [call.leaves[at] for at in translation.updated], call.out or ()
        _require_apart(call, translation, written)
        if call.out is not None:
            require_fit(translation.program, translation.function_returns, call.complex_out)
        results = run()
        made = results[: len(results) - len(written)]
        if call.out is not None:
            found = [ArrayType.of(each) if isinstance(each, ARRAYS) else each for each in out]
            require_out(translation.program, found, [*map(ArrayType.of, made)])
        for target, result in zip((*out, *written), results if out else results[len(made) :], strict=True):
            self.write(target, result)
        return made

    def note_passed_through(self, name: str, *tensors: Any) -> None:
        """A function with a `bprop` has returned its input. The two share memory eagerly, but not gradients."""
        problem = f"this writes a tensor that {name} returned unchanged, or its input, so its `bprop` would be wrong"
        self.untouchable |= {id(each.root): (each, problem) for each in tensors}

    def view(self, parent: Tensor, step: views.Step) -> Tensor:
        if step.is_dynamic:
            step = views.Index(tuple(each.copy() if isinstance(each, Tensor) else each for each in step[0]), True)
        view = Tracer(self, None, parent)
        view._array, view._parent, view._step = views.viewed(view._array, step), parent, step
        view.base = parent if parent.base is None else parent.base
        if step.is_dynamic:
            self.read(view)  # which checks the index
        return view

    def read(self, leaf: Any) -> Any:
        """A view's values as a tensor of their own. Anything else stands for itself."""
        if getattr(leaf, "base", None) is None:
            return leaf
        pending = []
        while self.follows(leaf):
            if isinstance(leaf, Tracer) and leaf._latest[0] == self.writes:
                leaf = leaf._latest[1]
                break
            pending.append(leaf)
            leaf = leaf._parent
        for view in reversed(pending):
            leaf = view._step.read(leaf)
            if self.owns(view.base):
                view._latest = self.writes, leaf
        return leaf

    def write(self, target: Any, new: Tracer) -> None:
        if untouchable := self.untouchable.get(id(getattr(target, "root", target))):
            raise CompileError(untouchable[1], user_span(), "Write to a `.copy()`, or write `y = y + 1` for `y += 1`.")
        wholes = []
        while self.follows(target):
            wholes.append((target._step, self.read(target := target._parent)))
        self.writes += 1
        if not wholes:
            self.rebind(target, new)
        for step, whole in wholes:
            step.write(whole, new)
            new = whole


def _marked(tracer: Tracer, is_scalar: bool = False) -> Tracer:
    if is_scalar:
        tracer.is_scalar = True
    return tracer


def _require_apart(call: Call, translation: Derived, written: Sequence[Any]) -> None:
    """What compiled code would refuse, if it were given the views themselves."""
    out, read = call.out or (), () if call.operation.settings.copies_overlaps else call.leaves
    pairs = [(call.leaves[at], other) for at in translation.updated for n, other in enumerate(read) if n != at]
    pairs += [(target, other) for n, target in enumerate(out) for other in (*written, *out[:n])]
    if any(may_overlap(*pair) for pair in pairs):
        problem = f"{translation.program.name} writes a tensor that shares memory with another that it is given"
        raise CompileError(problem, user_span(), "Pass a copy of one of them.")


def may_overlap(first: Any, second: Any) -> bool:
    if first is second or not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return first is second
    return first.root is second.root and overlap(_region(first), _region(second))


def _region(tensor: Tensor) -> Any:
    """A ghost of every element of its base that it may have."""
    base = tensor.root._array
    region: np.ndarray = views.ghost(base.dtype, base.shape, base.strides)
    for step in tensor.steps():
        if isinstance(step, views.Index) and step.is_dynamic:
            return region[tuple(slice(None) if isinstance(item, Tensor) else item for item in step.key)]
        region = step.of(region)
    return region
