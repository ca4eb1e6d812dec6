"""`lower` and `build`, with TVM's signatures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybrid.compat.modules.devices import is_gpu
from hybrid.compat.modules.ir_module import IRModule
from hybrid.compat.modules.module import Module
from hybrid.compat.modules.signature import Signature
from hybrid.errors import CompileError, user_span
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.frontends.te.operations import Operation
from hybrid.frontends.te.schedule import Schedule, create_schedule
from hybrid.frontends.te.tensor import Tensor
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.lowered import Lowered
from hybrid.frontends.tir.stmt import PrimFunc
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import substitute


def lower(
    inp: Any,
    args: Sequence[Any] | None = None,
    name: str = "main",
    binds: Mapping[Any, Buffer] | None = None,
    simple_mode: bool = False,
) -> IRModule:
    """The loops of a schedule, for `args`: its tensors, buffers and scalars, in the order that a call gives them.

    Tensors or operations in place of a schedule are left to the planner. Inputs that `args` leaves out come after it.
    `simple_mode` changes nothing.
    """
    if isinstance(inp, Schedule) and args is not None:
        given = {*args, *(binds or {})}
        args = [*args, *(tensor for tensor in inp.inputs() if tensor not in given)]
    return _lower(inp, args, name, binds)


def _lower(inp: Any, args: Sequence[Any] | None, name: str, binds: Mapping[Any, Buffer] | None) -> IRModule:
    if isinstance(inp, IRModule):
        return inp
    if isinstance(inp, PrimFunc):
        return IRModule({name: inp})
    if not isinstance(inp, Schedule):
        outputs = inp if isinstance(inp, list | tuple) else [inp]
        if not (outputs and all(isinstance(output, Tensor | Operation) for output in outputs)):
            remedy = "Give a schedule, a PrimFunc or an IRModule."
            raise CompileError(f"cannot lower a {type(inp).__name__}", user_span(), remedy)
        inp = create_schedule([output.op if isinstance(output, Tensor) else output for output in outputs])
    if args is None:
        remedy = "List the input and output tensors, in the order that a call gives them."
        raise CompileError("a schedule needs the arguments of its function", user_span(), remedy)
    return IRModule({name: lower_schedule(inp, args, name, binds)})


def build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    name: str = "default_function",
    binds: Mapping[Any, Buffer] | None = None,
) -> Module:
    """Compiles what `lower` takes or gives, a list of its modules, or a dictionary from targets to those."""
    if is_gpu(target_host):
        raise CompileError(f"{target_host} cannot be the host's target", user_span(), 'Use "llvm".')
    on_gpu = is_gpu(args if isinstance(args, str) else target)
    signatures: dict[str, Signature] = {}
    for module, is_for_gpu in _modules(inputs, args, name, binds, on_gpu):
        for function, lowered in module.lowered().items():
            if function in signatures:
                remedy = "Give each its own `name` when you lower it."
                raise CompileError(f"two functions are called `{function}`", user_span(), remedy)
            signatures[function] = _signature(function, lowered, is_for_gpu)
    if not signatures:
        raise CompileError("there is no function to build", user_span())
    return Module(list(signatures.values()))


def _modules(
    inputs: Any, args: Any, name: str, binds: Mapping[Any, Buffer] | None, on_gpu: bool
) -> Iterator[tuple[IRModule, bool]]:
    if isinstance(inputs, Mapping):
        for target, group in inputs.items():
            yield from _modules(group, args, name, binds, is_gpu(target))
    elif isinstance(inputs, list | tuple) and all(isinstance(each, IRModule | PrimFunc) for each in inputs):
        for each in inputs:
            yield from _modules(each, args, name, binds, on_gpu)
    else:
        yield _lower(inputs, args, name, binds), on_gpu


def _signature(name: str, lowered: Lowered, on_gpu: bool) -> Signature:
    parameters = [lowered.buffers[p] if isinstance(p, Buffer) else lowered.variables[p] for p in lowered.params]
    # An array is passed by the address of its first cell, so an offset that is left open is 0.
    offsets = [param.elem_offset for param in lowered.params if isinstance(param, Buffer)]
    zeros = {
        scalar: ir.Const(0, scalar.dtype)
        for var, scalar in lowered.variables.items()
        if scalar in lowered.program.scalars and scalar not in parameters and any(var is each for each in offsets)
    }
    scalars = tuple(scalar for scalar in lowered.program.scalars if scalar not in zeros)
    program = replace(lowered.program, body=substitute(lowered.program.body, zeros), scalars=scalars)
    return Signature(name, program, parameters, on_gpu)
