"""`lower` and `build`, with TVM's signatures."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybrid.compat.modules.function import Signature
from hybrid.compat.modules.module import MissingFunctionError, Module
from hybrid.compat.modules.ndarray import is_gpu
from hybrid.errors import CompileError, user_span
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.frontends.te.schedule import Schedule, create_schedule
from hybrid.frontends.te.tensor import Operation, Tensor
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.context import Lowered
from hybrid.frontends.tir.node import Stmt
from hybrid.frontends.tir.stmt import PrimFunc
from hybrid.frontends.tir.translate import translate
from hybrid.frontends.tir.view import view
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import substitute


class IRModule:
    """What `lower` gives: functions by name, as TVM's nodes.

    A lowered function is shown through a view, which is made when it is first asked for. Building needs none.
    """

    def __init__(self, functions: Mapping[str, PrimFunc | Lowered] | None = None) -> None:
        self._entries: dict[str, PrimFunc | Lowered] = {}
        self._views: dict[Lowered, PrimFunc] = {}
        for name, function in (functions or {}).items():
            self[name] = function

    @staticmethod
    def from_expr(expr: PrimFunc) -> IRModule:
        attrs = expr.attrs if isinstance(expr, PrimFunc) else None
        return IRModule({(attrs or {}).get("global_symbol", "main"): expr})

    @property
    def functions(self) -> dict[str, PrimFunc]:
        return {name: self[name] for name in self._entries}

    @property
    def name(self) -> str:
        """That of the first function. In TVM 0.6, `lower` gives the function itself."""
        return next(iter(self._entries))

    @property
    def body(self) -> Stmt:
        return self[self.name].body

    def __getitem__(self, name: str) -> PrimFunc:
        if name not in self._entries:
            remedy = f"It has {', '.join(self._entries) or 'none'}."
            raise MissingFunctionError(f"the module has no function `{name}`", remedy=remedy)
        entry = self._entries[name]
        if isinstance(entry, PrimFunc):
            return entry
        if entry not in self._views:
            self._views[entry] = view(entry)
        return self._views[entry]

    def __setitem__(self, name: str, function: PrimFunc | Lowered) -> None:
        if not isinstance(function, PrimFunc | Lowered):
            raise CompileError(f"a module holds PrimFuncs, and `{name}` is a {type(function).__name__}")
        self._entries[name] = function

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def update(self, other: IRModule | Mapping[str, PrimFunc]) -> None:
        for name, function in (other._entries if isinstance(other, IRModule) else other).items():
            self[name] = function

    def get_global_vars(self) -> list[str]:
        return list(self._entries)

    def lowered(self) -> dict[str, Lowered]:
        return {
            name: entry if isinstance(entry, Lowered) else translate(name, entry.arguments, entry.body)
            for name, entry in self._entries.items()
        }

    def astext(self, *_: Any, **__: Any) -> str:
        return "\n\n".join(f"@{name} = {function}" for name, function in self.functions.items())

    __repr__ = script = astext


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
    # An array is passed by the address of its first element, so an offset that is left open is 0.
    offsets = [param.elem_offset for param in lowered.params if isinstance(param, Buffer)]
    zeros = {
        scalar: ir.Const(0, scalar.dtype)
        for var, scalar in lowered.variables.items()
        if scalar in lowered.program.scalars and scalar not in parameters and any(var is each for each in offsets)
    }
    scalars = tuple(scalar for scalar in lowered.program.scalars if scalar not in zeros)
    program = replace(lowered.program, body=substitute(lowered.program.body, zeros), scalars=scalars)
    return Signature(name, program, parameters, on_gpu)
