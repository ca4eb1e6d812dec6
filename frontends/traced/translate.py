"""The way in: a function is run on placeholders, and the tensors that it returns become a program."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import FunctionType
from typing import Any

import numpy as np

from hybrid.frontends import signature
from hybrid.frontends.guards.dependencies import run_guarded
from hybrid.frontends.guards.reach import Reach
from hybrid.frontends.guards.spelling import global_names
from hybrid.frontends.script.source import Source
from hybrid.frontends.signature import Argument, ConstantArgument, Result, Size, TensorArgument, Translation
from hybrid.frontends.supplied import SUPPLIED_MODULES
from hybrid.frontends.te.declarations import placeholder
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.frontends.te.schedule import Schedule, create_schedule
from hybrid.frontends.te.tensor import Tensor
from hybrid.frontends.tir.context import Lowered
from hybrid.frontends.tir.expr import SizeVar, const
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names
from hybrid.ir.traversal import find


def translate(source: Source, arguments: Mapping[str, Argument], strict: bool = False) -> Translation:
    """The arguments' numbers are all constants.

    With sizes among them the result is only a candidate: see `sizes.agrees`.
    """
    stand_ins = _StandIns()
    inputs, named = stand_ins.tensors, {name: stand_ins.make(name, each) for name, each in arguments.items()}
    (tensors, is_single, schedule), is_current = run(source, named, lambda value: _returned(value, inputs, source))
    outputs = [tensor for tensor in dict.fromkeys(tensors) if tensor not in inputs]
    lowered = lower_schedule(schedule, [*inputs, *outputs], source.tree.name, strict=strict)
    for var in lowered.variables.keys() - stand_ins.sizes.values():
        remedy = "Take sizes from the inputs' shapes, and pass numbers as arguments."
        raise source.error(source.tree, f"nothing gives the variable `{var.name}` a value", remedy)
    program = replace(stand_ins.laid_out(lowered), span=source.span(source.tree))
    results = tuple(
        Result("argument", inputs[tensor].position) if tensor in inputs else Result("output", outputs.index(tensor))
        for tensor in tensors
    )
    positions = tuple(argument.position for argument in inputs.values())
    returns = results[0] if is_single else results
    is_current = is_current or _Retrace((program, returns), lambda: translate(source, arguments, strict))
    return Translation(program, positions, (), returns, is_current)


class _Retrace:
    """The check where there are no guards: the function is traced again, and has to give the same program."""

    def __init__(self, expected: object, trace: Callable[[], Translation]) -> None:
        self._expected, self._trace = expected, trace
        self._check: Callable[[], bool] | None = None

    def __call__(self) -> bool:
        if self._check:
            return self._check()
        try:
            again = self._trace()
        except Exception:  # the call that follows will report it
            return False
        is_same = (again.program, again.returns) == self._expected
        if not (is_same and isinstance(again.is_current, _Retrace)):  # a first run may only have filled a cache
            self._check = again.is_current if is_same else lambda: False
        return is_same


class _StandIns:
    def __init__(self) -> None:
        self.tensors: dict[Tensor, TensorArgument] = {}
        self.sizes: dict[int, SizeVar] = {}
        self._names = Names()

    def make(self, name: str, argument: Argument) -> Any:
        match argument:
            case TensorArgument(_, dtype, shape):
                tensor = placeholder([*map(self._extent, shape)], str(dtype), self._names.fresh(name))
                self.tensors[tensor] = argument
                return tensor
            case ConstantArgument(value):
                return value
            case dict():
                return {key: self.make(name, item) for key, item in argument.items()}
        assert isinstance(argument, tuple | list), argument
        return getattr(argument, "_make", type(argument))([self.make(name, item) for item in argument])

    def _extent(self, extent: int | Size) -> object:
        if isinstance(extent, int):
            return extent
        return self.sizes.setdefault(extent.number, SizeVar(f"size{extent.number}")) + extent.offset

    def laid_out(self, lowered: Lowered) -> ir.Program:
        """The program with the arguments' strides, and its sizes in the order of their numbers."""
        program, names = lowered.program, Names(lowered.program)
        known = {number: lowered.variables[var] for number, var in self.sizes.items()}
        typical: dict[int, int] = {}
        for argument in self.tensors.values():
            for size in (each for each in (*argument.shape, *(argument.strides or ())) if isinstance(each, Size)):
                typical[size.number] = size.typical
                if size.number not in known:
                    known[size.number] = ir.Var(names.fresh(f"size{size.number}"))

        def stride(step: int | Size) -> ir.Expr:
            if isinstance(step, int):
                return ir.Const(step)
            return linear.mul(linear.add(known[step.number], step.offset), -1 if step.negated else 1)

        # An input whose address is taken stays dense. The call then copies it.
        addressed = {window.buffer for window in find(program.body, ir.Window) if window.passed_as == "address"}
        strided = {
            buffer: replace(buffer, strides=tuple(map(stride, argument.strides)))
            for buffer, argument in zip(program.inputs, self.tensors.values(), strict=True)
            if argument.strides and buffer not in addressed
        }
        sizes = tuple((known[number], typical[number]) for number in sorted(known))
        program = replace(program, sizes=sizes, smallest_size=ir.SMALLEST_SIZE)
        return signature.map_buffers(program, lambda buffer: strided.get(buffer, buffer)) if strided else program


def _returned(value: object, inputs: Collection[Tensor], source: Source) -> tuple[list[Tensor], bool, Schedule]:
    """The tensors, whether the call gives one of them and not a tuple, and their schedule.

    A function returns tensors, with perhaps a dict of attributes, a schedule, or a function of one.
    """
    items = list(value) if isinstance(value, list | tuple) else [value]
    payload = [item for item in items if not isinstance(item, Mapping | Schedule | FunctionType)]
    if len(payload) == 1 < len(items):
        value = payload[0]
    tensors: list[Any] = [each for item in payload for each in (item if isinstance(item, list | tuple) else [item])]
    for wrong in (each for each in tensors or [value] if not isinstance(each, Tensor)):
        what = "nothing" if wrong is None else f"a {type(wrong).__name__}"
        remedy = "Return the tensors that `compute`, `scan` or `extern` gives."
        raise source.error(source.tree, f"{source.tree.name} returns {what} in place of a tensor", remedy)
    made = [tensor for tensor in tensors if tensor not in inputs]
    for schedule in (item for item in items if isinstance(item, Schedule)):
        return made, len(made) == 1, schedule  # it comes with its arguments, inputs and all
    schedule = create_schedule([tensor.op for tensor in made or tensors])
    for apply in (item for item in items if isinstance(item, FunctionType)):
        apply(schedule)
    return tensors, isinstance(value, Tensor), schedule


def run(
    source: Source, arguments: dict[str, Any], finish: Callable[[Any], Any] = lambda value: value
) -> tuple[Any, Callable[[], bool] | None]:
    """What `finish` makes of the result, given a value for each parameter, and its guards if it can have any."""
    roots = [source.function, *(leaf for leaf in _leaves(arguments) if not isinstance(leaf, Tensor))]
    reach = Reach(roots, into_kernels=True)

    def prepared(value: Any) -> Any:
        if type(value) is dict:
            return {key: prepared(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(prepared, value))
        return as_attribute(value, reach.attributes)

    bound = inspect.BoundArguments(inspect.signature(source.function, follow_wrapped=False), prepared(arguments))

    def call() -> Any:
        with supplied_names(reach.functions):
            return finish(source.function(*bound.args, **bound.kwargs))

    return run_guarded(roots, call)[:2]


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


_LOCK = threading.Lock()
_BORROWERS: Counter[tuple[int, str]] = Counter()  # for each module's globals and name; traces nest, and run on threads


@contextmanager
def supplied_names(functions: Iterable[FunctionType]) -> Iterator[None]:
    """Lends the missing names to the modules of the functions that are reached. Copies would not serve for methods."""
    wanted = {
        (id(function.__globals__), name): function.__globals__
        for function in functions
        for name in global_names(function.__code__) & SUPPLIED_MODULES.keys()
    }
    with _LOCK:
        lent = {key: namespace for key, namespace in wanted.items() if key[1] not in namespace or _BORROWERS[key]}
        _BORROWERS.update(lent.keys())
        for (_, name), namespace in lent.items():
            namespace.setdefault(name, SUPPLIED_MODULES[name])
    try:
        yield
    finally:
        with _LOCK:
            _BORROWERS.subtract(lent.keys())
            for (owner, name), namespace in lent.items():
                if not _BORROWERS[owner, name]:
                    del _BORROWERS[owner, name]
                    if namespace.get(name) is SUPPLIED_MODULES[name]:
                        del namespace[name]


class _Constant:
    value: Any

    @property
    def dtype(self) -> str:
        return const(self.value).dtype

    def astype(self, dtype: str) -> Any:
        return const(self.value, dtype)


class _Int(_Constant, int):
    value = property(int.__int__)


class _Bool(_Constant, int):
    value = property(bool)


class _Float(_Constant, float):
    value = property(float.__float__)


class _Text(str):
    value = property(str.__str__)


def as_attribute(value: object, attributes_read: Collection[str]) -> object:
    """`attributes_read` are the names that the function puts after a dot. Without need, a value stays what it is."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is bool:  # which has no subclasses, so its stand-in fails `is True`
        return _Bool(value) if "value" in attributes_read else value
    if type(value) is str:
        return _Text(value) if "value" in attributes_read else value
    kind = {int: _Int, float: _Float}.get(type(value))
    return kind(value) if kind else value
