"""The unit that models are built from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.call import INTERCEPTOR
from hybrid.dispatch.frameworks import handler_for
from hybrid.errors import user_span
from hybrid.model.parameter import Parameter
from hybrid.model.settings import GRAPH_MODE, get_context
from hybrid.runtime.cuda import device as devices
from hybrid.tracing.rules import GradientRule

if TYPE_CHECKING:
    from hybrid.explain.report import Report
    from hybrid.tracing.jit.jit import Jit


class Cell:
    """Subclass it and write `construct`. Calling the cell runs that: eagerly, or in graph mode as a compiled graph.

    Its cells and parameters are whichever of its attributes are one, or hold some in lists, tuples and dicts.
    A method `bprop(*inputs, out, dout)` gives the inputs' gradients in place of the automatic ones.
    """

    # The graphs live outside `__dict__`, so they are no part of a pickle, a copy, or what a trace depends on.
    __slots__ = ("__dict__", "__weakref__", "_graphs")
    _graphs: Jit

    training = False
    bprop: Any = None

    def __init__(self, auto_prefix: bool = True, flags: Any = None) -> None:
        """Takes MindSpore's arguments, and needs nothing from them. So a subclass works without calling it."""

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define construct()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if handler := handler_for(args, kwargs):
            return handler(self, args, kwargs)
        if kwargs or np.ndarray in map(type, args):
            args, kwargs = _as_tensors(args, kwargs)
        if INTERCEPTOR.get() is None:
            return (self._jit() if get_context("mode") == GRAPH_MODE else self.construct)(*args, **kwargs)
        if self.bprop is None:
            return self.construct(*args, **kwargs)
        return GradientRule(type(self).__name__, partial(self.construct, **kwargs), self.bprop, user_span())(*args)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """What graph mode makes of a call with these arguments: the fused groups, and why each boundary stayed."""
        args, kwargs = _as_tensors(args, kwargs)
        return self._jit().explain(*args, **kwargs)

    def _jit(self) -> Jit:
        from hybrid.tracing.jit.jit import Jit  # eager models never pay for loading it

        if not hasattr(self, "_graphs"):
            self._graphs = Jit(self._construct, partial(get_context, "enable_graph_kernel"))
        return cast(Jit, self._graphs)

    def _construct(self, *args: Any, **kwargs: Any) -> Any:
        """Looks the method up inside the trace, so that replacing it is noticed."""
        return self.construct(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """Giving a parameter's attribute a plain Tensor changes the parameter, so `self.w -= step` keeps it."""
        held = vars(self).get(name)
        if isinstance(held, Parameter) and isinstance(value, Tensor) and not isinstance(value, Parameter):
            held.set_data(value)
            return
        super().__setattr__(name, value)
        members = list(_members(value, name, 0, set()))
        if all(member is not self for _, _, member in members):  # or else the value is a cell around this one
            for path, depth, member in members:
                if isinstance(member, Parameter):
                    member.name_after(path, depth)

    def _named_values(self) -> dict[str, Any]:
        return vars(self)

    def cells_and_names(self) -> Iterator[tuple[str, Cell]]:
        """This cell and every one inside it, each once."""
        return ((path, member) for path, _, member in _members(self, "", -1, set()) if isinstance(member, Cell))

    def name_cells(self) -> dict[str, Cell]:
        """The cells directly inside this one."""
        found = _members(self, "", -1, set(), deepest=0)
        return {path: member for path, depth, member in found if isinstance(member, Cell) and depth == 0}

    def cells(self) -> list[Cell]:
        return list(self.name_cells().values())

    def parameters_and_names(self, expand: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, with its path from this cell. Without `expand`, those of inner cells are left out."""
        for path, depth, member in _members(self, "", -1, set(), deepest=math.inf if expand else 0):
            if isinstance(member, Parameter):
                member.name_after(path, depth)  # it may have joined a list since that became an attribute
                yield path, member

    def get_parameters(self, expand: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.parameters_and_names(expand))

    def trainable_params(self, recurse: bool = True) -> list[Parameter]:
        return [parameter for parameter in self.get_parameters(recurse) if parameter.requires_grad]

    def untrainable_params(self, recurse: bool = True) -> list[Parameter]:
        return [parameter for parameter in self.get_parameters(recurse) if not parameter.requires_grad]

    def parameters_dict(self, recurse: bool = True) -> dict[str, Parameter]:
        return dict(self.parameters_and_names(recurse))

    def to(self, device: Any) -> Self:
        """Moves every parameter, in place."""
        place = devices.named(device)
        for parameter in self.get_parameters():
            parameter.settle(place)
        return self

    def set_train(self, mode: bool = True) -> Self:
        """Sets `training` here and in every inner cell."""
        for _, cell in self.cells_and_names():
            cell.training = mode
        return self

    def set_grad(self, *hints: object, **named_hints: object) -> Self:
        """Advice for MindSpore's compiler, which changes no answer."""
        return self

    set_inputs = add_flags = set_jit_config = recompute = set_grad


def _as_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A trace sees NumPy arrays as Tensors, and so must an eager call, for both modes to agree."""
    return tuple(map(_as_tensor, args)), {name: _as_tensor(value) for name, value in kwargs.items()}


def _as_tensor(value: Any) -> Any:
    return Tensor(value) if type(value) is np.ndarray and value.dtype.kind in "biufV" else value


def _members(
    value: Any, path: str, depth: int, seen: set[int], deepest: float = math.inf
) -> Iterator[tuple[str, int, Cell | Parameter]]:
    """The cells and parameters in a value, each with its path and the number of cells that the path goes through."""
    if not isinstance(value, _SEARCHED) or id(value) in seen or depth > deepest:
        return
    seen.add(id(value))
    if isinstance(value, Cell | Parameter):
        yield path, depth, value
    if isinstance(value, Cell):
        value, depth = value._named_values(), depth + 1
    if not isinstance(value, Parameter):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            yield from _members(item, f"{path}.{key}" if path else str(key), depth, seen, deepest)


_SEARCHED = (Cell, Parameter, list, tuple, dict)
