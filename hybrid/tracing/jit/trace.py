"""Records the calls that a function makes, as the nodes of a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import is_
from typing import Any

import numpy as np

from hybrid.array.tensor import READER, Tensor
from hybrid.dispatch import placement
from hybrid.dispatch.arguments import holds_tensor, unwrapped
from hybrid.dispatch.kernel import RECORDER, Kernel, ResultType, translation_for
from hybrid.dispatch.parts import pass_on_writes, prepare_writes
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.frontends.guards.guard_set import Contents
from hybrid.frontends.signature import Result
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType, is_supported
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import calls_out, loops_in, redirect, written
from hybrid.runtime.arrays import needs_copy, plain_copy
from hybrid.runtime.cuda.array import DeviceArray, Storage, device_of
from hybrid.runtime.cuda.device import Device
from hybrid.tracing.jit.nodes import KernelNode, Node, OpaqueNode, Operation, Value
from hybrid.tracing.jit.traced import Traced, value_of
from hybrid.tracing.jit.trees import flatten, leaves_of, map_leaves


@dataclass
class Captured:
    """An array or Tensor that a node uses, and that did not come from the arguments."""

    source: Storage | Tensor
    array: Storage
    value: Value
    contents: Contents | None  # kept once Python can change them


class Untraceable(BaseException):
    """The function has to run eagerly. It is no Exception, so that the function's own handlers let it pass."""


def is_tracing() -> bool:
    return RECORDER.get() is not None


def call_python(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    result_types: Sequence[ResultType],
    name: str,
    on_host: bool = True,
) -> list[Any]:
    """Calls `function(*inputs)` with arrays in place of Tensors. It gives one array for each of the result types.

    With `on_host` they are NumPy arrays, copied from any GPU and back.
    In a trace the call becomes a node that is never dropped, merged or reordered.
    """

    def checked(*arguments: Any) -> list[Storage]:
        with placement.HostCopies() as copies:
            results = function(*(map_leaves(copies, arguments) if on_host else arguments))
        arrays = [_as_storage(result) for result in results or ()]
        found = [(array.dtype, array.shape) for array in arrays]
        wanted = [(np.dtype(each.dtype), tuple(each.shape)) for each in result_types]
        if found != wanted:
            gave, declared = (" and ".join(f"{d} {s}" for d, s in kinds) or "nothing" for kinds in (found, wanted))
            raise ShapeError(f"{name} gave {gave}, but declares {declared}", remedy="Make the two agree.")
        return list(map(copies.result, arrays)) if on_host else arrays

    recorder: Any = RECORDER.get()  # a graph's or a gradient's
    if recorder is not None:
        return list(recorder.python(checked, inputs, result_types, name))
    arrays = checked(*map_leaves(unwrapped, tuple(inputs)))
    return list(map(Tensor, arrays)) if holds_tensor(inputs) else arrays


@contextmanager
def handlers(record: Callable[..., Any] | None, read: Callable[[Tensor], None] | None) -> Iterator[None]:
    recording, reading = RECORDER.set(record), READER.set(read)
    try:
        yield
    finally:
        READER.reset(reading)
        RECORDER.reset(recording)


class Recorder:
    def __init__(self, changing: Sequence[object]) -> None:
        """Integers that are among `changing` stay run-time values, as all floats do. Others are compiled in."""
        self.nodes: list[Node] = []
        self.captured: dict[int, Captured] = {}
        self.read: dict[int, Tensor] = {}  # the Tensors whose contents Python has seen
        self.written: set[Value] = set()  # what a kernel or Python may change
        self.assigned: set[Value] = set()  # those of them that a kernel writes
        self.still_current: dict[Callable[[], bool], None] = {}
        self.slots = 0
        self.device: Device | None = None  # the first that holds an argument or a captured array
        self._changing = changing

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given: list[Any] = []
        outline = flatten((args, kwargs), given)
        with handlers(self, self._note_reading):
            result = function(*args, **kwargs)
        left: list[Any] = []
        if flatten((args, kwargs), left) != outline or not all(map(is_, left, given)):
            remedy = "A graph works on a copy of it. Return the new items instead, or change a copy of your own."
            raise CompileError("the function changes a list or dict that it is given", user_span(), remedy)
        for leaf in leaves_of(result):
            if not isinstance(leaf, Tensor) and _holds_traced(leaf):
                remedy = "Return tensors in tuples, named tuples, lists and dicts."
                raise CompileError(f"a graph cannot return tensors inside a {type(leaf).__name__}", user_span(), remedy)
        for each in self.captured.values():
            if unwrapped(each.source) is not each.array or (each.contents and not each.contents.unchanged()):
                use = next(node for node in self.nodes if each.value in node.inputs)
                remedy = "The graph runs after the function has returned. Use a new array, or change it with a kernel."
                raise CompileError(f"Python changes an array after giving it to {use.name}", use.span, remedy)
        return result

    def given(self, array: Storage) -> Traced:
        self.slots, self.device = self.slots + 1, self.device or device_of(array)
        return Traced(_described(self.slots - 1, array), self)

    def __call__(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
        with handlers(None, None):
            return self._kernel(kernel, args, kwargs, out)

    def python(
        self, function: Callable[..., list[Storage]], inputs: Sequence[Any], types: Sequence[ResultType], name: str
    ) -> list[Traced]:
        with handlers(None, None):
            arguments = map_leaves(self._placeholder, tuple(inputs))
        outputs = tuple(self._new(tuple(each.shape), np.dtype(each.dtype)) for each in types)

        def call(*given: Any) -> list[Storage]:
            return [plain_copy(a) if needs_copy(a) or not a.flags.c_contiguous else a for a in function(*given)]

        self._opaque(name, "calls Python", call, arguments, _values_in(arguments), outputs)
        return [Traced(value, self) for value in outputs]

    def _kernel(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
        translation, leaves = translation_for(kernel, args, kwargs, self._is_constant)
        self.still_current[translation.is_current] = None
        program, returns = translation.program, translation.returns
        results = returns if isinstance(returns, tuple) else () if returns is None else (returns,)
        inputs = tuple(self._placeholder(leaves[position]) for position in translation.input_positions)
        outputs = tuple(self._new(tuple(evaluate(n, {}) for n in b.shape), b.dtype.numpy) for b in program.outputs)
        made = [Traced(value, self, Result("scalar", number) in results) for number, value in enumerate(outputs)]
        if out is not None:
            made, outputs = _targets(out, made, program.name), ()
        buffers = written(program.body)
        in_place = [
            leaves[at] for at, b in zip(translation.input_positions, program.inputs, strict=True) if b in buffers
        ]
        with handlers(self, self._note_reading):
            prepare_writes(program.name, leaves, in_place, leaves_of(out))
        changed = self._changed(program.name, (in_place, out))
        self.assigned.update(changed)
        if reason := "writes in place" if changed else _why_opaque(program):
            arguments = map_leaves(self._placeholder, (args, kwargs, out))
            self._opaque(program.name, reason, partial(_call_eagerly, kernel, results), arguments, changed, outputs)
        else:
            numbers = (np.asarray(leaves[position]).item() for position in translation.scalar_positions)
            operation = Operation.of(_with_strides(program, inputs))
            self.nodes.append(KernelNode(operation, inputs, (*numbers, *translation.constants), outputs, user_span()))
        with handlers(self, self._note_reading):
            pass_on_writes(in_place + leaves_of(out))
        values = tuple((leaves if result.kind == "argument" else made)[result.index] for result in results)
        return values if isinstance(returns, tuple) else values[0] if values else None

    def _changed(self, name: str, targets: Any) -> tuple[Value, ...]:
        changed = _values_in(map_leaves(self._placeholder, targets))
        # Nothing would show if NumPy went on to read it, before the graph has run.
        if changed and any(each.source is each.array and each.value in changed for each in self.captured.values()):
            raise Untraceable(f"{name} writes a NumPy array that is not an argument")
        return changed

    def _opaque(
        self,
        name: str,
        reason: str,
        call: Callable[..., list[Storage]],
        arguments: tuple[Any, ...],
        changed: tuple[Value, ...],
        outputs: tuple[Value, ...],
    ) -> None:
        inputs = _values_in(arguments)

        def run(arrays: list[Storage]) -> list[Storage]:
            given = iter(arrays)
            return call(*map_leaves(lambda leaf: next(given) if isinstance(leaf, Value) else leaf, arguments))

        self.written.update(changed)
        self.nodes.append(OpaqueNode(name, reason, run, inputs, changed, outputs, user_span()))

    def _is_constant(self, number: object) -> bool:
        return isinstance(number, int) and number not in self._changing

    def _new(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Value:
        self.slots += 1
        return Value(self.slots - 1, shape, dtype)

    def _placeholder(self, leaf: Any) -> Any:
        """The Value for a tensor of any kind. Anything else stands for itself."""
        if isinstance(leaf, Traced):
            return value_of(leaf, self)
        if not isinstance(leaf, Tensor | np.ndarray):
            return leaf
        if id(leaf) not in self.captured:
            placement.follow_target(leaf)
            array = unwrapped(leaf)
            is_shared = isinstance(array, np.ndarray) and not getattr(leaf, "owns_memory", False)
            contents = Contents(array) if is_shared or id(leaf) in self.read else None
            self.captured[id(leaf)] = Captured(leaf, array, value_of(self.given(array), self), contents)
        return self.captured[id(leaf)].value

    def _note_reading(self, tensor: Tensor) -> None:
        self.read[id(tensor)] = tensor
        if captured := self.captured.get(id(tensor)):
            if captured.value in self.written:
                Traced(captured.value, self).storage()  # refuses: the graph has yet to write it
            captured.contents = captured.contents or Contents(captured.array)


def _holds_traced(item: object) -> bool:
    slots = [getattr(item, name, None) for name in getattr(type(item), "__slots__", ())]
    return any(isinstance(leaf, Traced) for leaf in leaves_of((getattr(item, "__dict__", None), slots)))


def _described(slot: int, array: Storage) -> Value:
    if isinstance(array, np.ma.MaskedArray) or not is_supported(array.dtype.newbyteorder("=")):
        remedy = f"Give a plain array of one of {', '.join(map(str, DType))}."
        raise CompileError(f"a graph cannot take a {type(array).__name__} of dtype {array.dtype}", user_span(), remedy)
    may_move = placement.target() is not None and isinstance(array, np.ndarray)  # and so become dense
    is_copied = needs_copy(array) or (may_move and not array.flags.c_contiguous)
    value = Value(slot, array.shape, array.dtype.newbyteorder("="), needs_copy=is_copied)
    if array.flags.c_contiguous or value.needs_copy:
        return value
    return replace(value, strides=tuple(stride // array.itemsize for stride in array.strides))


def _call_eagerly(
    kernel: Kernel, results: Sequence[Result], args: Sequence[Any], kwargs: dict[str, Any], out: Any
) -> list[Storage]:
    """Gives the new arrays, in the order of the program's outputs."""
    if out is not None:
        kernel(*args, **kwargs, out=out)
        return []
    returned = zip(results, leaves_of(kernel(*args, **kwargs)), strict=False)
    made = {result.index: _as_storage(array) for result, array in returned if result.kind != "argument"}
    return [made[number] for number in sorted(made)]


def _as_storage(result: Any) -> Storage:
    return array if isinstance(array := placement.storage_of(result), DeviceArray) else np.asarray(array)


def _values_in(tree: Any) -> tuple[Value, ...]:
    return tuple(leaf for leaf in leaves_of(tree) if isinstance(leaf, Value))


def _with_strides(program: ir.Program, inputs: Sequence[Value]) -> ir.Program:
    for old, value in zip(program.inputs, inputs, strict=True):
        if value.strides:
            new = replace(old, strides=tuple(map(ir.Const, value.strides)))
            buffers = tuple(new if buffer is old else buffer for buffer in program.inputs)
            program = replace(program, inputs=buffers, body=redirect(program.body, old, new, tuple))
    return program


def _why_opaque(program: ir.Program) -> str:
    if calls_out(program.body):
        return "calls Python"
    return "has a schedule of its own" if any(loop.fixed or loop.thread for loop in loops_in(program.body)) else ""


def _targets(out: Any, made: Sequence[Traced], name: str) -> list[Any]:
    targets = leaves_of(out)
    if len(targets) != len(made):
        remedy = "Pass one array for each new tensor."
        raise ShapeError(f"`out` has {len(targets)} items, but {name} makes {len(made)}", user_span(), remedy)
    return targets
