"""What models are built from: cells, the cells that hold a sequence of others, and parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.call import INTERCEPTOR, handler_for
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.model.settings import GRAPH_MODE, get_context
from hybrid.runtime.cuda import device as devices
from hybrid.runtime.cuda.array import device_of, moved
from hybrid.tracing.rules import GradientRule

if TYPE_CHECKING:
    from hybrid.explain.report import Report
    from hybrid.tracing.jit.jit import Jit
_Layer = Callable[..., Any]  # a cell, or else an operator or kernel


class Parameter(Tensor):
    """Owns a copy of its values. A graph reads them on each call, so it sees every change."""

    __module__ = "hybrid"  # the name that pickles store, which must not move
    owns_memory = True

    def __init__(self, default_input: Any, name: str | None = None, requires_grad: bool = True) -> None:
        super().__init__(Tensor(default_input).storage().copy())
        self.name, self.requires_grad = name, requires_grad
        self._name_depth = -1 if name is None else 0

    @property
    def data(self) -> Self:
        return self

    def value(self) -> Self:
        return self

    def set_data(self, data: Any, slice_shape: bool = False) -> Self:
        """Takes a copy, in the parameter's own dtype. A number fills it. Only `slice_shape` lets the shape change."""
        new = data if isinstance(data, Tensor) else Tensor(data, self.dtype)
        shape = self.shape if isinstance(data, int | float) else new.shape
        is_traced = INTERCEPTOR.get() is not None
        if shape != self.shape and (is_traced or not slice_shape):
            problem = f"the parameter {self.name} has the shape {self.shape}, but is given {shape}"
            raise ShapeError(problem, remedy="Give the same shape, or pass slice_shape=True outside any graph.")
        if is_traced:
            self[...] = new  # a node of the graph, so that it happens on every call
        elif new.device == "cpu":
            values = np.array(np.broadcast_to(new.asnumpy(), shape), self.dtype, order="C")
            self._array = moved(values, device_of(self._array))
        else:  # it follows a value that is on a GPU, which a training step has just made
            self._array = Tensor(new, self.dtype).storage().copy()
        return self

    def clone(self) -> Self:
        return type(self)(self, self.name, self.requires_grad)

    def name_after(self, path: str, depth: int) -> None:
        """Takes its name from the outermost cell that holds it, `depth` cells up. A name given at depth 0 stays."""
        if depth > self._name_depth:
            self.name, self._name_depth = path, depth

    def __repr__(self) -> str:
        details = f"shape={self.shape}, dtype={self.dtype}, requires_grad={self.requires_grad}"
        return f"Parameter(name={self.name!r}, {details})"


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


class CellList(Cell):
    """A list of cells. Each is named by its position, or by its key if they were given as a dict."""

    def __init__(self, *cells: Any, auto_prefix: bool = True) -> None:
        given = cells[0] if len(cells) == 1 and not callable(cells[0]) and isinstance(cells[0], Iterable) else cells
        self._entries: list[tuple[str | None, _Layer]] = []
        for key, cell in given.items() if isinstance(given, dict) else ((None, cell) for cell in given):
            self._entries.append((key, self._checked(cell)))

    def _checked(self, cell: _Layer) -> _Layer:
        if not callable(cell) or isinstance(cell, type):
            remedy = "Give instances of Cell, such as `nn.ReLU()`."
            raise CompileError(f"a {type(self).__name__} cannot hold {cell!r}", remedy=remedy)
        return cell

    def _named_values(self) -> dict[str, Any]:
        held = {key or str(place): cell for place, (key, cell) in enumerate(self._entries)}
        return held | {name: value for name, value in vars(self).items() if name != "_entries"}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[_Layer]:
        return (cell for _, cell in self._entries)

    def __getitem__(self, place: int | slice) -> Any:
        return type(self)(list(self)[place]) if isinstance(place, slice) else self._entries[place][1]

    def __setitem__(self, place: int, cell: _Layer) -> None:
        self._entries[place] = self._entries[place][0], self._checked(cell)

    def __delitem__(self, place: int | slice) -> None:
        del self._entries[place]

    def insert(self, place: int, cell: _Layer) -> None:
        self._entries.insert(place, (None, self._checked(cell)))

    def append(self, cell: _Layer) -> Self:
        self.insert(len(self), cell)
        return self

    def extend(self, cells: Iterable[_Layer]) -> Self:
        for cell in list(cells):
            self.append(cell)
        return self

    __iadd__ = extend


class SequentialCell(CellList):
    """Gives each cell's result to the next."""

    def construct(self, x: Any) -> Any:
        for cell in self:
            x = cell(x)
        return x
