"""The way in: a function and a description of its arguments become a program."""

from collections.abc import Mapping

from hybrid.analysis.ranges import LARGEST_SIZE, SMALLEST_SIZE
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.frame import Function
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.statements import Statements
from hybrid.frontends.script.storage import Storage
from hybrid.frontends.script.values import Refusal, Static, Value, View, describe
from hybrid.frontends.signature import (
    Argument,
    ConstantArgument,
    Result,
    ScalarArgument,
    Size,
    TensorArgument,
    Translation,
)
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64


def translate(source: Source, arguments: Mapping[str, Argument], strict: bool = False) -> Translation:
    """Raises CompileError or ShapeError for a bad program, and NeedsValue to ask for a scalar argument's value."""
    storage = Storage()
    functions: dict[object, Function] = {}
    try:
        while True:
            translation = _Attempt(Context(strict, storage, functions), source).run(arguments, strict)
            if storage.settle():
                return translation
    except RecursionError:
        raise source.error(source.tree, "the kernel nests too deeply", "Split long expressions up.") from None


class _Attempt:
    def __init__(self, context: Context, source: Source) -> None:
        self._context, self._source = context, source
        self._inputs: dict[ir.Buffer, int] = {}
        self._sizes: dict[Size, ir.Var] = {}
        self._outputs: list[ir.Buffer] = []

    def run(self, arguments: Mapping[str, Argument], strict: bool) -> Translation:
        context, source = self._context, self._source
        function = context.function(source)
        try:
            values = {name: self._argument(name, argument) for name, argument in arguments.items()}
        except Refusal as refusal:
            raise source.error(source.tree, refusal.problem, refusal.remedy) from None
        returned = Statements(context).run(function, values)
        try:
            returns = self._returns(returned)
        except Refusal as refusal:
            raise source.error(function.code[1], refusal.problem, refusal.remedy) from None
        body = tuple(
            s for s in context.writer.finish() if not (isinstance(s, ir.Allocate) and s.buffer in self._outputs)
        )
        program = ir.Program(
            source.tree.name,
            tuple(self._inputs),
            tuple(self._outputs),
            body,
            tuple(context.scalar_arguments),
            tuple((var, size.typical) for size, var in sorted(self._sizes.items(), key=lambda item: item[0].number)),
            strict,
            span=source.span(source.tree),
        )
        positions = tuple(self._inputs.values()), tuple(context.scalar_arguments.values())
        return Translation(program, *positions, returns, context.captures.unchanged)

    def _argument(self, name: str, argument: Argument) -> Value:
        context, fresh = self._context, self._context.writer.names.fresh
        match argument:
            case TensorArgument(position, dtype, shape, strides):
                layout = None if strides is None else tuple(map(self._extent, strides))
                buffer = ir.Buffer(fresh(name), dtype, tuple(map(self._extent, shape)), layout)
                self._inputs[buffer] = position
                return View.whole(buffer)
            case ScalarArgument(position, dtype, weak):
                var = ir.Var(fresh(name), dtype)
                context.scalar_arguments[var] = position
                return context.arithmetic.value(build.cast(var, INT64) if weak and dtype.is_integer else var, weak)
            case ConstantArgument(value):
                return context.from_python(value)
        return tuple(self._argument(name, item) for item in argument)

    def _extent(self, extent: int | Size) -> ir.Expr:
        if isinstance(extent, int):
            return ir.Const(extent)
        if extent not in self._sizes:
            self._sizes[extent] = ir.Var(self._context.writer.names.fresh(f"size{extent.number}"))
            self._context.ranges.intervals[self._sizes[extent]] = SMALLEST_SIZE, LARGEST_SIZE
        return self._sizes[extent]

    def _returns(self, value: Value) -> Result | tuple[Result, ...] | None:
        if value == Static(None):
            return None
        return tuple(map(self._result, value)) if isinstance(value, tuple) else self._result(value)

    def _result(self, value: Value) -> Result:
        writer = self._context.writer
        if isinstance(value, Scalar):
            self._outputs.append(ir.Buffer(writer.names.fresh("result"), value.dtype))
            writer.emit(ir.Store(self._outputs[-1], (), value.to(value.dtype)))
            return Result("scalar", len(self._outputs) - 1)
        if not isinstance(value, View) or value != View.whole(value.buffer):
            what = "part of a tensor" if isinstance(value, View) else describe(value)
            raise Refusal(f"a kernel cannot return {what}", "Store the result in an `output_tensor`, and return that.")
        if value.buffer in self._inputs:
            return Result("argument", self._inputs[value.buffer])
        if value.buffer not in self._outputs:
            self._outputs.append(value.buffer)
        return Result("output", self._outputs.index(value.buffer))
