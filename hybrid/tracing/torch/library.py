"""The two `torch.library` operators that every kernel call comes down to, and their derivatives.

Each is told the shapes of its results, which is all that tracing needs. When it runs it checks them, so a graph that
no longer fits its kernel is refused.
"""

import itertools
import operator
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.call import Call
from hybrid.dispatch.launcher import listing
from hybrid.dispatch.operation import Derived, Operation
from hybrid.dispatch.placement import place
from hybrid.dispatch.shortcuts import MISSED
from hybrid.errors import CompileError, HybridError, ShapeError, user_span
from hybrid.frontends.signature import Size
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import walk
from hybrid.runtime.builds import typical_size
from hybrid.runtime.foreign import torch_library
from hybrid.tracing.bridge import Arrays, Pattern, PureCall
from hybrid.tracing.derivations import Backward, Batched, with_residuals
from hybrid.tracing.torch import replays, shortcuts

_TORCH_DTYPES = {dtype.numpy: getattr(torch, str(dtype)) for dtype in DType}
_DTYPES = {spelling: dtype for dtype, spelling in _TORCH_DTYPES.items()}
Shape = tuple[Any, ...]

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    "square": lambda size: size * size,
    "min": torch.sym_min,
    "max": torch.sym_max,
}
_WAITING = "_and_wait"  # ends the name of each operator's twin
_UNKNOWN_SIZE = 64  # stands for one that depends on data


def type_of(tensor: torch.Tensor) -> ArrayType:
    if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided or tensor.is_nested:
        problem = f"kernels do not support a tensor of dtype {tensor.dtype} and layout {tensor.layout}"
        raise ShapeError(problem, user_span(), f"Pass a dense one, of one of the dtypes {', '.join(map(str, DType))}.")
    return ArrayType(tuple(tensor.shape), _DTYPES[tensor.dtype])


@dataclass(frozen=True)
class _Entry:
    """The part of a call that an operator's schema cannot hold. A graph has its key instead."""

    operation: Operation
    pattern: Pattern
    is_integer: tuple[bool, ...]  # for each number
    results: tuple[tuple[int, np.dtype[Any]], ...]  # with their ranks
    written: tuple[int, ...]


_keys: dict[_Entry, str] = {}
_entries: dict[str, _Entry] = {}


def _encoded(call: PureCall, written: Sequence[int] = ()) -> tuple[list[Any], list[float], str, list[Any]]:
    is_integer = tuple(isinstance(number, int | torch.SymInt) for number in call.numbers)
    results = tuple((each.ndim, each.dtype) for each in call.results)
    entry = _Entry(call.operation, call.pattern, is_integer, results, (*written,))
    if (key := _keys.get(entry)) is None:
        key = f"{call!r} {uuid.uuid4().hex}"  # a graph that another process saved must not find a kernel of ours
        _entries[key], _keys[entry] = entry, key
    integers = [number for number, whole in zip(call.numbers, is_integer, strict=True) if whole]
    reals = [float(number) for number, whole in zip(call.numbers, is_integer, strict=True) if not whole]
    return integers, reals, key, [extent for result in call.results for extent in result.shape]


def _decoded(integers: Sequence[Any], reals: Sequence[float], key: str, extents: Sequence[Any]) -> PureCall:
    if (entry := _entries.get(key)) is None:
        raise HybridError(f"the operator `{key}` was traced in another process", remedy="Trace it again in this one.")
    kinds, remaining = {True: iter(integers), False: iter(reals)}, iter(extents)
    results = tuple(ArrayType(tuple(itertools.islice(remaining, rank)), dtype) for rank, dtype in entry.results)
    return PureCall(
        entry.operation, entry.pattern, tuple(next(kinds[whole]) for whole in entry.is_integer), results, lambda: True
    )


def _run(call: PureCall, tensors: Sequence[torch.Tensor], out: Sequence[torch.Tensor] | None = None) -> Any:
    tensors = [tensor.detach() for tensor in tensors]
    if any(isinstance(step, Batched) for step in call.operation.derivations):
        tensors = [tensor.contiguous() for tensor in tensors]
    leaves = call.on(tensors).leaves
    launcher = call.operation.launcher(arrays := place(leaves, call.operation.roaming)[0])
    if launcher.output_types != call.results:
        problem = f"{call!r} makes {listing(launcher.output_types)}, but was traced as making {listing(call.results)}"
        remedy = "It captures a value that has changed, or treats some sizes apart. Call `torch.compiler.reset()`."
        raise ShapeError(problem, launcher.translation.program.span, remedy)
    if launcher.device and launcher.device.is_captured():
        replays.depend_on(launcher.translation.is_current)
    library = torch_library()
    return [*map(library, launcher.run(arrays))] if out is None else Call(call.operation, leaves, out).launch()


def _call(tensors: list[torch.Tensor], *encoded: Any) -> Any:
    return _run(_decoded(*encoded), tensors)


def _new_results(call: PureCall, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    like = next((each for each in tensors if not each.is_cpu), tensors[0]) if tensors else torch.empty(())
    return [like.new_empty(each.shape, dtype=_TORCH_DTYPES[each.dtype]) for each in call.results]


def _on_one_device(call: PureCall, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Has torch copy what the call would take from the host, so that `torch.compile` keeps that out of a CUDA graph."""
    if (device := next((each.device for each in tensors if each.is_cuda), None)) is None:
        return list(tensors)
    leaves = call.on(tensors).leaves
    roaming = {id(leaves[at]) for at in call.operation.roaming}
    return [t.to(device) if t.is_cpu and (id(t) in roaming or not t.ndim) else t for t in tensors]


def _operator(name: str, call: PureCall, tensors: Sequence[torch.Tensor]) -> Any:
    """A call that may need more room waits for the GPU, so `torch.compile` is told to keep it out of CUDA graphs."""
    if torch.compiler.is_compiling() and any(each.is_cuda for each in tensors):
        types = [ArrayType(tuple(map(example, each.shape)), each.dtype) for each in map(type_of, tensors)]
        name += _WAITING if call.translate(types, list(map(example, call.numbers)))[0].capacities else ""
    return getattr(torch.ops.hybrid, name).default


def _update(read: list[torch.Tensor], changed: list[torch.Tensor], *encoded: Any) -> None:
    """`changed` has the arguments that are written, and then room for the results."""
    call, tensors = _decoded(*encoded), list(read)
    written = _entries[encoded[2]].written
    for index, tensor in zip(written, changed, strict=False):
        tensors.insert(index, tensor)
    _run(call, tensors, [tensor.detach() for tensor in changed[len(written) :]])
    torch.autograd.graph.increment_version(changed[: len(written)])


def update(call: PureCall, tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[torch.Tensor]:
    """Runs the kernel itself, in place of its pure form. Nothing is copied, and no gradient is recorded."""
    assert call.operation.origin is not None
    call = replace(call, operation=call.operation.origin[0], results=call.results[: -len(written)])
    results, targets = _new_results(call, tensors), [tensors[index] for index in written]
    read = [tensor for index, tensor in enumerate(_on_one_device(call, tensors)) if index not in written]
    _operator("update", call, tensors)(read, [*targets, *results], *_encoded(call, written))
    return [*results, *targets]


def is_recorded(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether autograd, in either mode, or a transformation of `torch.func` must be told of a call."""
    return torch_library().is_transforming() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


def apply(call: PureCall, tensors: Sequence[torch.Tensor]) -> Any:
    if (results := call.on(tensors).repeat()) is not MISSED:
        return results
    is_taped = bool(call.results) and is_recorded(tensors)
    if not shortcuts.are_eager(tensors) or any(isinstance(step, Batched) for step in call.operation.derivations):
        return (_Function.apply if is_taped else _Function.forward)(call, *tensors)
    return taped(call, tensors)(call, *tensors) if is_taped else call.on(tensors).run()


@dataclass(frozen=True, eq=False)
class _Taping:
    """What is the same for each recorded call on tensors of the same types."""

    reuse: bool
    backward: dict[tuple[Any, ...], tuple[PureCall, list[int]]]  # by which gradients are needed, and which are given
    keeping: Operation | None = None  # gives residuals after the results
    wanted: tuple[int, ...] = ()


def taped(call: PureCall, tensors: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """It takes this call, or one with other numbers, and then tensors like these."""
    return partial(_EagerFunction.apply, _with_residuals(call, tensors) or _taping(call, tensors))


def _with_residuals(call: PureCall, tensors: Sequence[torch.Tensor]) -> _Taping | None:
    wanted = tuple(index for index, tensor in enumerate(tensors) if tensor.requires_grad)
    if not (wanted and call.float_results) or call.operation.is_traced:
        return None
    leaves = call.on([tensor.detach() for tensor in tensors]).placed()
    translation = call.operation.translation_for(leaves)
    assert isinstance(translation, Derived)
    # Later calls may have other numbers, wherever a new kernel would leave them to run time.
    serves_them = not call.numbers or translation.scalar_positions == call.operation.translate(leaves).scalar_positions
    if not (serves_them and (keeping := with_residuals(call.operation, translation, wanted))):
        return None
    read = keeping.then(Backward, wanted, call.float_results, True).translation_for(leaves).input_positions
    return _Taping(any(0 <= at - len(leaves) < len(call.results) for at in read), {}, keeping, wanted)


class _EagerFunction(torch.autograd.Function):
    """Where only autograd is watching. With no operator and no `setup_context`, it costs a fraction as much."""

    @staticmethod
    def forward(ctx: Any, taping: _Taping, call: PureCall, *tensors: torch.Tensor) -> Any:
        made = (Call(taping.keeping, call.on(tensors).leaves) if taping.keeping else call.on(tensors)).run()
        _save(ctx, taping, call, tensors, results := made[: len(call.results)], made[len(results) :])
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *_gradients(ctx, ctx.needs_input_grad[2:], cotangents)


class _Function(torch.autograd.Function):
    """An operator's own formula serves only `backward`. This serves `torch.func` and forward mode as well."""

    @staticmethod
    def forward(call: PureCall, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_operator("call", call, tensors)(_on_one_device(call, tensors), *_encoded(call)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        call, *tensors = inputs
        _save(ctx, _taping(call, tensors), call, tensors, output)
        ctx.device = output[0].device
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[torch.Tensor | None, ...]:
        call, tensors = ctx.recorded[1], ctx.saved_tensors
        varying = [n for n, tangent in enumerate(tangents) if tangent is not None and tensors[n].is_floating_point()]
        floats = [call.results[n] for n in call.float_results]
        zeros = [torch.zeros(each.shape, dtype=_TORCH_DTYPES[each.dtype], device=ctx.device) for each in floats]
        if varying and floats:
            tangent = call.tangent(list(map(type_of, tensors)), varying, reuse=False)
            zeros = list(apply(tangent, [*tensors, *zeros, *(tangents[n] for n in varying)]))
        changes = dict(zip(call.float_results, zeros, strict=True))
        return tuple(changes.get(n) for n in range(len(call.results)))

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], call: PureCall, *tensors: torch.Tensor) -> Any:
        pairs = list(zip(tensors, axes[1:], strict=True))
        moved = [tensor if axis is None else tensor.movedim(axis, 0) for tensor, axis in pairs]
        results = apply(call.batched(int(info.batch_size), [axis is not None for _, axis in pairs]), moved)
        return tuple(results), (0,) * len(results)


def _taping(call: PureCall, tensors: Sequence[torch.Tensor]) -> _Taping:
    wanted = tuple(index for index, tensor in enumerate(tensors) if tensor.requires_grad)
    return _Taping(_reuses_results(call, tensors, wanted), {})


def _save(ctx: Any, taping: _Taping, call: PureCall, tensors: Arrays, results: Arrays, residuals: Arrays = ()) -> None:
    """A result is kept only if that saves work, since its owner may then not change it."""
    ctx.recorded = taping, call
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *(results if taping.reuse else ()), *residuals)


_reuse: dict[tuple[Operation, tuple[int, ...]], bool] = {}


def _reuses_results(call: PureCall, tensors: Sequence[torch.Tensor], wanted: tuple[int, ...]) -> bool:
    """Either answer gives the right gradients, so the one for the first shapes serves all."""
    if not wanted or not call.float_results:
        return False
    if (key := (call.operation, wanted)) not in _reuse:
        types = list(map(type_of, tensors))
        backward = call.backward(types, wanted, call.float_results, reuse=True)
        given = [*types, *call.results, *(call.results[index] for index in call.float_results)]
        examples = [ArrayType(tuple(map(example, each.shape)), each.dtype) for each in given]
        try:
            read = backward.translate(examples, list(map(example, call.numbers)))[1]
        except CompileError:  # it has no gradient, which matters only if one is asked for
            read = []
        _reuse[key] = any(0 <= index - len(types) < len(call.results) for index in read)
    return _reuse[key]


def _gradients(ctx: Any, needed: Sequence[bool], cotangents: Sequence[Any]) -> list[torch.Tensor | None]:
    (taping, call), saved = ctx.recorded, ctx.saved_tensors
    call.require_current("Run the backward pass before changing it, or pass the value as an argument.")
    gradients: list[torch.Tensor | None] = [None] * len(needed)
    seeded = tuple([n for n, each in enumerate(cotangents) if each is not None and call.results[n].is_float])
    if not seeded:
        return gradients
    given = [*map(cotangents.__getitem__, seeded)]
    # Residuals have no gradients, so a call that may be differentiated or transformed in its turn does without them.
    if taping.keeping and not torch.is_grad_enabled() and shortcuts.are_eager([*saved, *given]):
        wanted, unsaved = [*taping.wanted], [None] * (0 if taping.reuse else len(call.results))
        leaves = [*call.on(saved[: len(needed)]).leaves, *unsaved, *saved[len(needed) :], *given]
        made = Call(taping.keeping.then(Backward, taping.wanted, seeded, True), leaves).run()
    else:
        saved = saved[: len(needed) + taping.reuse * len(call.results)]
        if (known := taping.backward.get(key := (seeded, *needed))) is None:
            wanted = [index for index, is_needed in enumerate(needed) if is_needed]
            known = taping.backward[key] = call.backward([*map(type_of, saved)], wanted, seeded, taping.reuse), wanted
        backward, wanted = known
        made = apply(replace(backward, numbers=call.numbers) if call.numbers else backward, (*saved, *given))
    for index, each in zip(wanted, made, strict=True):
        gradients[index] = each if each.is_cpu else each.to(saved[index].device)
    return gradients


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    if output:
        call, tensors = _decoded(*inputs[1:]), inputs[0]
        _save(ctx, _taping(call, tensors), call, tensors, output)


def _backward_of_operator(ctx: Any, cotangents: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    """For a graph that has only the operator, such as one that `torch.export` made."""
    others: Iterable[Any] = ([] if isinstance(each, list) else None for each in ctx.needs_input_grad[1:])
    return _gradients(ctx, ctx.needs_input_grad[0], cotangents), *others


def copy_of(array: Any) -> torch.Tensor:
    """Of a NumPy array or a Tensor, on the CPU."""
    host = np.array(array, array.dtype.newbyteorder("="), order="C")
    bits = torch.from_numpy(host.view(f"i{host.itemsize}"))  # torch does not know NumPy's bfloat16
    return bits.view(_TORCH_DTYPES[host.dtype])


_captured: dict[str, tuple[Any, ArrayType]] = {}


def live(array: Any) -> torch.Tensor:
    """For a graph, which reads the NumPy array each time that it runs. It would compile in a constant's values."""
    _captured[key := uuid.uuid4().hex] = array, ArrayType.of(array)
    return torch.ops.hybrid.captured(key)  # type: ignore[no-any-return]


def _read_captured(key: str) -> torch.Tensor:
    array, kind = _captured.get(key, (None, None))
    if array is None or ArrayType.of(array) != kind:
        raise HybridError(
            "a captured array is not as it was when it was traced", remedy="Call `torch.compiler.reset()`."
        )
    return copy_of(array)


def _like_captured(key: str) -> torch.Tensor:
    kind = _captured[key][1]
    return torch.empty(kind.shape, dtype=_TORCH_DTYPES[kind.dtype], device="cpu")


torch.library.define("hybrid::captured", "(str key) -> Tensor", tags=torch.Tag.nondeterministic_bitwise)
torch.library.impl("hybrid::captured", "default", _read_captured)
torch.library.register_fake("hybrid::captured", _like_captured)

_ENCODED = "SymInt[] integers, float[] reals, str key, SymInt[] extents"
for _ending, _tags in (("", ()), (_WAITING, torch.Tag.cudagraph_unsafe)):
    _pure, _writing = f"hybrid::call{_ending}", f"hybrid::update{_ending}"
    torch.library.define(_pure, f"(Tensor[] tensors, {_ENCODED}) -> Tensor[]", tags=_tags)
    torch.library.define(_writing, f"(Tensor[] read, Tensor(a!)[] changed, {_ENCODED}) -> ()", tags=_tags)
    torch.library.impl(_pure, "default", _call)
    torch.library.impl(_writing, "default", _update)
    torch.library.register_fake(_pure, lambda tensors, *encoded: _new_results(_decoded(*encoded), tensors))
    torch.library.register_fake(_writing, lambda *_: None)
    torch.library.register_autograd(_pure, _backward_of_operator, setup_context=_save_for_operator)


def example(number: Any) -> Any:
    if isinstance(number, torch.SymInt):
        from torch.fx.experimental.symbolic_shapes import optimization_hint  # slow to import, but by now it has been

        return optimization_hint(number, fallback=_UNKNOWN_SIZE)
    return float(number) if isinstance(number, torch.SymFloat) else number


def with_symbols(call: PureCall, types: Sequence[ArrayType], compiled_in: Sequence[Any]) -> PureCall:
    """A symbol that the kernel needs as a constant is made an int, so torch guards on it and traces again."""
    for number in compiled_in:
        if isinstance(number, torch.SymInt):
            int(number)
    symbols = {str(n): n for kind in types for n in kind.shape if isinstance(n, torch.SymInt)}
    if not symbols:
        return call
    shapes = _shapes_with(symbols, call, types)
    free: dict[str, Any] = {}
    for name, symbol in symbols.items() if shapes is None else ():
        if (general := _shapes_with(free | {name: symbol}, call, types)) is None:
            int(symbol)
        else:
            free[name], shapes = symbol, general
    dtypes = (result.dtype for result in call.results)
    return call if shapes is None else replace(call, results=tuple(map(ArrayType, shapes, dtypes)))


def _shapes_with(symbols: Mapping[str, Any], call: PureCall, types: Sequence[ArrayType]) -> list[Shape] | None:
    """None if the kernel cannot leave them all to run time."""
    examples = list(map(example, symbols.values()))
    if min(examples) < ir.SMALLEST_SIZE:
        return None
    sizes = {name: Size(number, typical_size(examples[number])) for number, name in enumerate(symbols)}
    general = [ArrayType(tuple(sizes.get(str(n)) or example(n) for n in t.shape), t.dtype) for t in types]
    try:
        translation = call.translate(general, list(map(example, call.numbers)))[0]
    except Exception:  # a traced function may raise anything when it is given a symbol
        return None
    program = translation.program
    known = {var: symbol for (var, _), symbol in zip(program.sizes, symbols.values(), strict=False)}
    values = {var.name: value for var, value in zip(known, examples, strict=True)}
    if not all(_is_arithmetic(node) for output in program.outputs for node in walk(output.shape)):
        return None
    exact = [
        ArrayType(tuple(evaluate(n, values) for n in output.shape), output.dtype.numpy) for output in program.outputs
    ]
    if tuple(exact) != call.results:
        return None
    return [tuple(_value(extent, known) for extent in output.shape) for output in program.outputs]


def _is_arithmetic(node: ir.Expr | ir.Stmt) -> bool:
    return isinstance(node, ir.Const | ir.Var) or (isinstance(node, ir.Op) and node.name in _OPERATORS)


def _value(expr: ir.Expr, known: Mapping[ir.Var, Any]) -> Any:
    if isinstance(expr, ir.Op):
        return _OPERATORS[expr.name](*(_value(arg, known) for arg in expr.args))
    return known[expr] if isinstance(expr, ir.Var) else evaluate(expr, {})
