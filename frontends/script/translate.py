"""The way in: a function and a description of its arguments become a program."""

from collections.abc import Hashable, Mapping

from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.frontends import signature
from hybrid.frontends.arrays.primitives import Unsupported
from hybrid.frontends.limits import check_nesting
from hybrid.frontends.script import tensors
from hybrid.frontends.script.comprehensions import unrolled_if_short
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.frame import Function
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.results import Results
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.statements import Statements
from hybrid.frontends.script.storage import Restart, Storage, Way
from hybrid.frontends.script.values import Complex, Items, Refusal, Static, Value, View
from hybrid.frontends.signature import Argument, ScalarArgument, Size, TensorArgument, Translation
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64, INT64
from hybrid.runtime import native


@native.collector_paused()
def translate(
    source: Source,
    arguments: Mapping[str, Argument],
    strict: bool = False,
    smallest_size: int = ir.SMALLEST_SIZE,
    implicit: Mapping[Hashable, Argument] | None = None,
) -> Translation:
    """Raises CompileError or ShapeError for a bad program, and NeedsValue or NeedsImplicit to be told more."""
    storage, kernel = Storage(), Function(source)
    if arguments.keys() != kernel.parameters.keys():
        problem = "this decorator may change the kernel's arguments or its result"
        raise source.error(source.tree, problem, "Put `@hybrid.kernel` under the decorator, next to the `def`.")
    functions: dict[object, Function] = {source: kernel}
    try:
        while True:
            try:
                attempt = _Attempt(Context(strict, storage, functions), kernel, smallest_size)
                translation = attempt.run(arguments, implicit or {})
            except Restart:
                storage = Storage(storage)
                continue
            except CompileError:
                if not storage.has_rolled:
                    raise
                storage = Storage(storage)
                storage.ways[unrolled_if_short] = Way.UNROLLED
                continue
            if storage.settle():
                check_nesting(translation.program.body, translation.program.span)
                return translation
    except (CompileError, ShapeError) as error:
        if not kernel.is_ours:
            raise
        # Our own kernels compile, so their arguments are at fault. The line to show is the user's call.
        kind = Unsupported if type(error) is CompileError else type(error)
        raise kind(f"{source.tree.name}: {error.problem}", user_span(), error.remedy) from None
    except RecursionError:
        raise source.error(source.tree, "the kernel nests too deeply", "Compute it in smaller steps.") from None


class _Attempt:
    def __init__(self, context: Context, kernel: Function, smallest_size: int) -> None:
        self._context, self._kernel, self._smallest_size = context, kernel, smallest_size
        self._inputs: dict[ir.Buffer, int] = {}
        self._sizes: dict[int, tuple[ir.Var, int]] = {}
        self._scalars: dict[ir.Var, int] = {}

    def run(self, arguments: Mapping[str, Argument], implicit: Mapping[Hashable, Argument]) -> Translation:
        context, function, source = self._context, self._kernel, self._kernel.source
        try:
            values = {name: self._argument(name, argument) for name, argument in arguments.items()}
            context.implicit = {key: self._argument("captured", argument) for key, argument in implicit.items()}
        except Refusal as refusal:
            raise source.error(source.tree, refusal.problem, refusal.remedy) from None
        returned = Statements(context).run(function, values)
        context.sharing.check(context.storage)
        results = Results(context, self._inputs, source.span(source.tree))
        try:
            returns = results.of(returned)
        except Refusal as refusal:
            raise source.error(function.code[1], refusal.problem, refusal.remedy) from None
        body = tuple(
            s
            for s in context.writer.finish(results.outputs)
            if not (isinstance(s, ir.Allocate) and s.buffer in results.outputs)
        )
        program = ir.Program(
            source.tree.name,
            tuple(self._inputs),
            tuple(results.outputs),
            body,
            tuple(self._scalars),
            (*(self._sizes[number] for number in sorted(self._sizes)), *context.capacities),
            context.arithmetic.strict,
            self._smallest_size,
            span=source.span(source.tree),
        )
        positions = tuple(self._inputs.values()), tuple(self._scalars.values())
        return Translation(program, *positions, returns, context.guards.compiled(), capacities=len(context.capacities))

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
                self._scalars[var] = position
                context.writer.depends(var, frozenset([position]))
                widest = INT64 if dtype.is_integer else FLOAT64
                return context.arithmetic.value(build.cast(var, widest) if weak else var, weak)
            case Size():
                return Scalar(self._extent(argument), weak=True)
            case signature.ConstantArgument(value):
                return context.from_python(value)
            case signature.ComplexArray(pairs):
                return View.whole(tensors.as_view(context, self._argument(name, pairs)).buffer, is_complex=True)
            case signature.ComplexNumber(real, imag):
                return Complex(*(context.scalar(self._argument(name, part)) for part in (real, imag)))
            case signature.RandomKey(words):
                return Static(argument._replace(words=self._argument(name, words)))
            case dict():
                return Static({key: self._argument(name, item) for key, item in argument.items()})
        kind = type(argument) if hasattr(argument, "_fields") else tuple
        return Items.of(kind, (self._argument(name, item) for item in argument))

    def _extent(self, extent: int | Size) -> ir.Expr:
        if isinstance(extent, int):
            return ir.Const(extent)
        if extent.number not in self._sizes:
            var = ir.Var(self._context.writer.names.fresh(f"size{extent.number}"))
            self._sizes[extent.number] = var, extent.typical
            self._context.ranges.intervals[var] = self._smallest_size, LARGEST_SIZE
            self._context.integers.typical[var] = extent.typical
        return linear.mul(linear.add(self._sizes[extent.number][0], extent.offset), -1 if extent.negated else 1)
