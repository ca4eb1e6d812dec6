"""The functions that declare variables, axes and tensors."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.frontends.te.intrinsic import IntrinsicCall, TensorComputeOp
from hybrid.frontends.te.tensor import Attrs, ComputeOp, ExternOp, Operation, PlaceholderOp, ScanOp, Tensor, tagged
from hybrid.frontends.tir.buffer import Buffer, as_shape
from hybrid.frontends.tir.datatypes import spelled
from hybrid.frontends.tir.expr import IntImm, IterVar, PrimExpr, Range, SizeVar, Var, as_expr, differ
from hybrid.frontends.tir.node import listed
from hybrid.frontends.tir.reducers import is_widened_by_literals
from hybrid.frontends.tir.stmt import as_stmt

__all__ = ["compute", "extern", "placeholder", "reduce_axis", "scan", "size_var", "thread_axis", "var"]


def var(name: str = "tindex", dtype: object = "int32", span: object = None) -> Var:
    return Var(name, dtype)


def size_var(name: str = "size", dtype: object = "int32", span: object = None) -> Var:
    return SizeVar(name, dtype)


def reduce_axis(dom: Any, name: str = "rv", thread_tag: str = "", span: object = None) -> IterVar:
    if dom is None:
        raise CompileError("a reduction axis needs a range", user_span(), "Give it as `(begin, end)`.")
    return IterVar(dom, name, IterVar.CommReduce, thread_tag)


def thread_axis(dom: Any = None, tag: str = "", name: str = "", span: object = None) -> IterVar:
    dom, tag = (None, dom) if isinstance(dom, str) else (dom, tag)
    if not tag:
        raise CompileError("a thread axis needs a tag", user_span(), 'Give one, such as "threadIdx.x".')
    return IterVar(dom, name or tag, IterVar.ThreadIndex, tag)


def _results(op: Operation, several: Callable[[Any], Any]) -> Any:
    return op.outputs[0] if op.num_outputs == 1 else several(op.outputs)


def placeholder(shape: object, dtype: object = None, name: str = "placeholder") -> Tensor:
    return PlaceholderOp(name, as_shape(shape, name), spelled(dtype or "float32")).outputs[0]


def compute(
    shape: object,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Attrs = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """The tensor whose element `[i, j]` is `fcompute(i, j)`. If that gives several values, a tuple of tensors."""
    extents = as_shape(shape, name)
    names = _index_names(fcompute, len(extents), varargs_names)
    unnamed = [f"ax{axis}" for axis in range(len(names), len(extents))]
    axes = [IterVar((0, n), each, IterVar.DataPar) for n, each in zip(extents, [*names, *unnamed], strict=False)]
    body = fcompute(*(axis.var for axis in axes[: len(names)])) if len(names) <= len(extents) else None
    if isinstance(body, IntrinsicCall):
        return _results(TensorComputeOp(name, tagged(tag), axes, len(names), body), tuple)
    if len(names) != len(extents):
        problem = f"`{name}` has rank {len(extents)}, but its function takes {len(names)} indices"
        raise CompileError(problem, user_span(), "Give it one parameter for each axis, or `*indices`.")
    values = [as_expr(value) for value in (body if isinstance(body, list | tuple) and body else [body])]
    return _results(ComputeOp(name, tagged(tag), attrs, axes, values), tuple)


def _index_names(function: Callable[..., Any], rank: int, more: Sequence[str] | None) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = [each.name for number, each in enumerate(positional) if number < rank or each.default is each.empty]
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        names += more or [f"i{number}" for number in range(rank - len(names))]
    return names


def _tensors(value: Any, role: str) -> list[Tensor]:
    for item in listed(value):
        if not isinstance(item, Tensor):
            raise CompileError(f"{role} holds a {type(item).__name__}", user_span(), "Give only `te` tensors.")
    return listed(value)


def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: Attrs = None,
) -> Any:
    """A recurrence along axis 0. `update` reads the earlier rows of the result through `state_placeholder`."""
    firsts, updates = _tensors(init, "`init`"), _tensors(update, "`update`")
    states = _tensors(state_placeholder, "`state_placeholder`")
    if not len(firsts) == len(updates) == len(states) > 0:
        problem = f"`{name}` has {len(firsts)} inits, {len(updates)} updates and {len(states)} states"
        raise CompileError(problem, user_span(), "Give one init and one update for each state.")
    for first, step, state in zip(firsts, updates, states, strict=True):
        if not isinstance(state.op, PlaceholderOp) or not state.ndim:
            problem = f"the state `{state.name}` is not a placeholder with a time axis"
            raise CompileError(problem, user_span(), "Declare it with `placeholder`, with time as axis 0.")
        rows = (firsts[0].shape[:1], states[0].shape[:1], states[0].shape[:1])
        for tensor, count in zip((first, step, state), rows, strict=True):
            wanted = (*count, *state.shape[1:])
            if not _can_fill(tensor, state) or tensor.ndim != state.ndim or any(map(differ, tensor.shape, wanted)):
                problem = f"`{tensor.name}` is {tensor.dtype} {tensor.shape!r}, not {state.dtype} {list(wanted)!r}"
                raise ShapeError(problem, user_span(), "Only the number of rows of `init` may differ from the state's.")
    axis = IterVar(Range(firsts[0].shape[0], states[0].shape[0]), f"{name}.idx", IterVar.Ordered)
    if isinstance(axis.dom.extent, IntImm) and axis.dom.extent.value < 0:
        raise ShapeError(f"`{firsts[0].name}` has more rows than the state", user_span(), "Give the state more rows.")
    return _results(ScanOp(name, tagged(tag), attrs, axis, firsts, updates, states, _tensors(inputs, "`inputs`")), list)


def _can_fill(rows: Tensor, state: Tensor) -> bool:
    return rows.dtype == state.dtype or is_widened_by_literals(rows(*[0] * rows.ndim), state.dtype)


def extern(
    shape: Any,
    inputs: Any,
    fcompute: Callable[[list[Buffer], list[Buffer]], Any],
    name: str = "extern",
    dtype: Any = None,
    in_buffers: Any = None,
    out_buffers: Any = None,
    tag: str = "",
    attrs: Attrs = None,
) -> Any:
    """Tensors that a statement fills. `fcompute(ins, outs)` is given buffers, and gives the statement or a call."""
    several = isinstance(shape, list | tuple) and any(isinstance(item, list | tuple) for item in shape)
    shapes, tensors = [as_shape(each, name) for each in (shape if several else [shape])], _tensors(inputs, "`inputs`")
    ins = [Buffer(t.shape, t.dtype, t.name) for t in tensors] if in_buffers is None else listed(in_buffers)
    if out_buffers is None:
        dtypes = listed(dtype) or list({tensor.dtype for tensor in tensors})
        if (dtype is None and len(dtypes) != 1) or len(dtypes) not in (1, len(shapes)):
            remedy = "Pass `dtype=`, with one dtype for all outputs or one for each."
            raise CompileError(f"the dtypes of the outputs of `{name}` are not known", user_span(), remedy)
        outs = [Buffer(each, kind, name) for each, kind in zip(shapes, dtypes * len(shapes), strict=False)]
    else:
        outs = listed(out_buffers)
    _check_buffers(name, ins, tensors, outs, shapes)
    body = as_stmt(fcompute(list(ins), list(outs)))
    return _results(ExternOp(name, tagged(tag), attrs, tensors, ins, outs, body), list)


def _check_buffers(
    name: str, ins: list[Any], tensors: list[Tensor], outs: list[Any], shapes: Sequence[Sequence[PrimExpr]]
) -> None:
    for role, buffers, count in (("inputs", ins, len(tensors)), ("outputs", outs, len(shapes))):
        if len(buffers) != count or not all(isinstance(buffer, Buffer) for buffer in buffers):
            problem = f"`{name}` has {count} {role}, but {sum(isinstance(b, Buffer) for b in buffers)} buffers for them"
            raise CompileError(problem, user_span(), "Give one buffer for each, from `decl_buffer`.")
    for buffer, shape in zip([*ins, *outs], [*(tensor.shape for tensor in tensors), *shapes], strict=True):
        if len(buffer.shape) != len(shape) or any(map(differ, buffer.shape, shape)):
            problem = f"`{buffer.name}` has the shape {buffer.shape!r}, but stands for a tensor of {shape!r}"
            raise ShapeError(problem, user_span(), "Declare it with that shape. `buffer_ptr` can give it another.")
    owners: dict[Var, object] = {}
    for buffer, owner in zip([*ins, *outs], [*tensors, *(object() for _ in outs)], strict=True):
        if owners.setdefault(buffer.data, owner) is not owner:
            problem = f"`{buffer.name}` shares its pointer with the buffer of another tensor of `{name}`"
            raise CompileError(problem, user_span(), "Give each tensor a buffer of its own.")
