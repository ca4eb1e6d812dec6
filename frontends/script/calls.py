"""Translates calls: an intrinsic or a built-in function becomes what it stands for, and any other is inlined."""

import ast
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from types import FunctionType
from typing import Any

import numpy as np

from hybrid.errors import CompileError
from hybrid.frontends.arrays import lists as list_methods
from hybrid.frontends.arrays import primitives, ufuncs
from hybrid.frontends.element_types import ComplexType, ElementType
from hybrid.frontends.limits import DEEPEST_CALL
from hybrid.frontends.script import (
    bits,
    complexes,
    draws,
    empty_lists,
    foreign,
    generators,
    intrinsics,
    lists,
    tensors,
    unboxing,
)
from hybrid.frontends.script.callees import Callee, callee_of
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.frame import Closure, Function
from hybrid.frontends.script.operations import operate
from hybrid.frontends.script.primitives import Primitives
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.sequences import Sequences
from hybrid.frontends.script.source import package_of
from hybrid.frontends.script.values import (
    Complex,
    Counted,
    Elementwise,
    Growing,
    Items,
    Numeric,
    Refusal,
    Static,
    Value,
    View,
    as_element,
    describe,
    kind_of,
    nested,
)
from hybrid.ir import build
from hybrid.ir.dtypes import FLOAT64, INT64
from hybrid.ir.operators import OPERATORS
from hybrid.ir.traversal import may_fault

ANNOTATION = Static(nullcontext())  # what `with` accepts
_FLOAT32, _ZERO, _NONE = Static("float32"), Scalar.of(0), Static(None)
_LIST_METHODS = {function: name for name, function in list_methods.LIST_METHODS.items()}
_UPDATE = callee_of(ufuncs.update)


def _bound(name: str, signature: inspect.Signature, args: list[Value], named: dict[str, Value]) -> Mapping[str, Any]:
    try:
        return signature.bind(*args, **named).arguments
    except TypeError as error:
        parameters = ", ".join(signature.parameters)
        raise Refusal(f"wrong arguments for {name}: {error}", f"Call it as {name}({parameters}).") from None


class Calls:
    """Each handler has the signature that a kernel sees."""

    def __init__(self, context: Context, run: Callable[..., Value]) -> None:
        self._context, self._run, self._primitives = context, run, Primitives(context)
        self._sequences = Sequences(context)
        self._uses, context.inline = Counter[Hashable](), self._inline_ours
        self._handlers: dict[object, Callable[..., Value]] = {
            **self._primitives.handlers,
            **self._sequences.handlers,
            **bits.handlers(context),
            **draws.handlers(context),
            intrinsics.output_tensor: lambda shape, dtype=_FLOAT32: self._primitives.zeros(shape, dtype),
            intrinsics.allocate: lambda shape, dtype=_FLOAT32, scope=None: self._primitives.zeros(shape, dtype),
            intrinsics.attr: lambda key, value: ANNOTATION,
            intrinsics.block_realize: lambda tensor: ANNOTATION,
            intrinsics.likely: lambda condition: condition,
            intrinsics.if_then_else: self._if_then_else,
            intrinsics.max_num_threads: lambda allow_none=None: Scalar.of(intrinsics.max_num_threads()),
            intrinsics.inf: lambda dtype: context.from_python(intrinsics.inf(context.dtype(dtype))),
            intrinsics.ninf: lambda dtype: context.from_python(intrinsics.ninf(context.dtype(dtype))),
            round: self._round,
            complex: self._complex,
            **{each.numpy.type: partial(self._cast, each, False) for each in ComplexType},
            isinstance: self._isinstance,
            **{describer: partial(self._about_dtype, describer) for describer in (np.dtype, np.finfo, np.iinfo)},
        }

    def call(self, node: ast.expr, called: Value, args: list[Value], named: dict[str, Value]) -> Value:
        with self._context.inside(node):
            return self._call(node, called, args, named)

    def _call(self, node: ast.expr, called: Value, args: list[Value], named: dict[str, Value]) -> Value:
        context = self._context
        target = called.value if isinstance(called, Static) else None
        if isinstance(target, Closure):
            return self._call_closure(context.frame.number(node), target, args, named)
        if isinstance(target, FunctionType) and target in _LIST_METHODS:
            if (result := self._change_now(node, target, args)) is not None:
                return result
            args = [lists.require_growing(context, args[0]), *args[1:]]
        if isinstance(target, type) and issubclass(target, tuple) and "_fields" in vars(target):
            return self._named_tuple(target, args, named)
        if isinstance(target, np.ufunc) and len(args) == target.nin + 1 and target.nout == 1:
            args, named = args[:-1], named | {"out": args[-1]}
        if target is np.asarray and args and isinstance(args[0], Growing):
            target = np.array
        if _makes_arrays_of_lists(target):
            args = [lists.for_numpy(context, each) for each in args]
            named = {name: lists.for_numpy(context, each) for name, each in named.items()}
        if not callable(target):
            raise Refusal(f"{describe(called)} cannot be called", "Call an intrinsic or a Python function.")
        if isinstance(target, np.ufunc) and (out := named.pop("out", _NONE)) != _NONE:
            result = self._call(node, called, args, named)
            return self._inline(context.storage.number((context.frame.number(node), "out")), _UPDATE, [out, result], {})
        callee = callee_of(intrinsics.form_of(target, len(args) + len(named)))
        if isinstance(target, partial):
            context.watch("{0}.args, tuple({0}.keywords.items())", target)
        args = [*map(context.from_python, callee.args), *args]
        named = {name: context.from_python(value) for name, value in callee.keywords.items()} | named
        translate = partial(self._call_function, node, target, callee, args, named)
        is_users = callee.is_in_the_language and not callee.is_ours
        result = translate() if is_users else empty_lists.call(context, target, args, named, translate)
        if isinstance(result, Scalar | Complex) and target in unboxing.MAKERS and not context.frame.function.is_ours:
            call = context.frame.number(node)
            is_boxed = unboxing.is_boxed(context.storage, call)
            return tensors.from_items(context, result) if is_boxed else unboxing.unboxed(result, call)
        return result

    def _call_function(
        self, node: ast.expr, target: Any, callee: Callee, args: list[Value], named: dict[str, Value]
    ) -> Value:
        context = self._context
        if callee.function is primitives.elementwise and not named:
            return self._elementwise(context.frame.number(node), args[0], args[1:])
        if (value := self._intrinsic(callee.function, args, named)) is not None:
            return value
        if foreign.is_overloaded_stub(callee.function) or not (
            callee.is_in_the_language or (callee.is_ours and context.frame.function.is_ours)
        ):
            raise self._refusal(node, target)
        return self._inline(context.frame.number(node), callee, args, named)

    def _named_tuple(self, kind: type, args: list[Value], named: dict[str, Value]) -> Value:
        signature = inspect.signature(kind)
        given = _bound(kind.__name__, signature, args, named)
        fields = signature.parameters.items()
        items = (given[name] if name in given else self._context.from_python(each.default) for name, each in fields)
        return Items.of(kind, map(self._context.writer.freeze, items))

    def _refusal(self, node: ast.expr, target: Any) -> Refusal:
        """Inside another library's function, it is that function which cannot be called."""
        is_spelled = isinstance(node, ast.Call) and not self._context.frame.is_hidden
        name = (
            ast.unparse(node.func) if isinstance(node, ast.Call) and is_spelled else getattr(target, "__name__", "this")
        )
        return Refusal(f"`{name}` cannot be called in a compiled kernel", foreign.remedy_for(target, name))

    def _change_now(self, node: ast.expr, method: FunctionType, args: list[Value]) -> Value | None:
        """A list's method, applied while compiling. None if it has to wait until the kernel runs."""
        context, name, (items, *given) = self._context, _LIST_METHODS[method], args
        plain: list[Any] = [context.writer.freeze(each) for each in given]
        if name == "copy":
            return self._sequences.as_list(items)
        if isinstance(items, tuple) and name in ("index", "count"):
            return context.inline(method, args)
        if name in ("pop", "insert") and plain:
            plain[0] = context.scalar(plain[0]).constant
        if name == "extend" and plain:
            plain[0] = self._sequences.unrolled_if_short(plain[0])
        if name in ("append", "insert") and plain and isinstance(items, tuple):
            plain[-1] = lists.named(context, node, plain[-1])
        is_known = name != "remove" and None not in plain and (name != "extend" or isinstance(plain[0], tuple))
        return lists.changed_now(context, items, getattr(list, name), *plain) if is_known else None

    def _call_closure(self, call: int, closure: Closure, args: list[Value], named: dict[str, Value]) -> Value:
        context, tree = self._context, closure.definition.tree
        if closure.frame not in context.frames:
            raise Refusal(f"`{tree.name}` outlives the call that defined it", "Define it in the function that uses it.")
        function = closure.frame.function.inner(closure.definition)
        self._require_no_recursion(function)
        given = dict(_bound(tree.name, _signature_of(tree.args, closure.defaults), args, named))
        if tree.args.kwarg:
            raise Refusal("a `**` parameter cannot take values in a kernel", "Name each parameter.")
        arguments = {name: given.get(name, closure.defaults.get(name, ())) for name in function.parameters}
        value = self._run(function, arguments, call, context.span if function.is_ours else None, closure)
        return context.writer.freeze(value, () if function.is_ours else None)

    def _require_no_recursion(self, function: Function) -> None:
        context = self._context
        if not function.is_ours and any(frame.function is function for frame in context.frames):
            raise Refusal("calls are inlined, so they cannot recurse", "Use a loop, with a list for its stack.")
        if not function.is_ours and sum(not frame.is_hidden for frame in context.frames) > DEEPEST_CALL:
            raise Refusal(f"calls nest over {DEEPEST_CALL} deep", "Merge some of the functions.")
        context.count("statements and calls")

    def _elementwise(self, call: int, formula: Value, operands: list[Value]) -> Value:
        """The formula is inlined wherever an element is asked for, which may be after its caller has returned."""
        assert isinstance(formula, Static)
        context, function, span, uses = self._context, formula.value, self._context.span, itertools.count()

        def apply(*numbers: Numeric) -> Numeric:
            with context.back_at(span):
                number = context.storage.number((call, next(uses)))
                if isinstance(function, Closure):
                    return as_element(context.number(self._call_closure(number, function, [*numbers], {})))
                return as_element(context.number(self._inline(number, callee_of(function), [*numbers], {})))

        return tensors.apply(context, apply, operands)

    def _inline_ours(self, function: Callable[..., Any], args: list[Value]) -> Value:
        """For an operator that the library defines. Uses are numbered by their types, as those vary between rounds."""
        known = (each for each in nested(args) if isinstance(each, Scalar | Complex | View))
        key = function, *((type(each), each.dtype) for each in known)
        self._uses[key] += 1
        return self._inline(self._context.storage.number((key, self._uses[key])), callee_of(function), args, {})

    def _inline(self, call: int, callee: Callee, args: list[Value], named: dict[str, Value]) -> Value:
        context = self._context
        if callee.strict and not context.arithmetic.strict:
            raise Refusal("a strict kernel would lose its strictness here", "Make the caller `strict=True` too.")
        try:
            function = context.function(callee)
        except CompileError as error:
            raise Refusal(error.problem, error.remedy) from None
        self._require_no_recursion(function)
        arguments = self._arguments(function.source.function, args, named)
        value = self._run(function, arguments, call, context.span if callee.is_ours else None)
        return context.writer.freeze(value, () if callee.is_ours else None)

    def _arguments(self, function: FunctionType, args: list[Value], named: dict[str, Value]) -> dict[str, Value]:
        context = self._context
        watch = (lambda *_: None) if package_of(function) == "hybrid" else context.watch
        watch("{0}.__code__", function)  # reloading in a notebook replaces it
        signature = inspect.signature(function, follow_wrapped=False)
        given = _bound(function.__name__.lstrip("_"), signature, args, named)
        arguments: dict[str, Value] = {}
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                if given.get(name):
                    raise Refusal("a `**` parameter cannot take values in a kernel", "Name each parameter.")
                arguments[name] = Static({})
            elif name in given or parameter.kind is parameter.VAR_POSITIONAL:
                arguments[name] = given.get(name, ())
            else:
                watch("{0}.__defaults__, tuple(({0}.__kwdefaults__ or {{}}).items())", function)
                arguments[name] = context.from_python(parameter.default)
        return arguments

    def _intrinsic(self, function: Any, args: list[Value], named: dict[str, Value]) -> Value | None:
        """None if the function is not one of these."""
        handler: Callable[..., Value]
        if function in primitives.COMPILE_TIME:
            return self._primitives.run(function, args)
        if function in intrinsics.OPERATOR_OF:
            name = intrinsics.OPERATOR_OF[function]
            operator = partial(self._operator, name, function)
            by_arity = lambda x, /: operator(x), lambda x, y, /: operator(x, y)
            handler = partial(self._extremum, name) if function in (min, max) else by_arity[OPERATORS[name].arity - 1]
        elif casting := intrinsics.cast_of(function):
            handler = partial(self._cast, *casting)
        elif function in self._handlers:
            handler = self._handlers[function]
        else:
            return None
        if not self._context.frame.function.is_ours:  # reading a signature takes longer than most handlers
            _bound(function.__name__, inspect.signature(handler), args, named)
        return handler(*args, **named)

    def _operator(self, name: str, function: object, *operands: Value) -> Value:
        if function in intrinsics.ON_PYTHON_FLOATS:
            operands = tuple(
                self._each(lambda n: Scalar(self._context.scalar(n).to(FLOAT64), True), x) for x in operands
            )
        return operate(self._context, name, operands, ufunc=intrinsics.is_ufunc(function))

    def _each(self, function: Callable[[Numeric], Numeric], value: Value) -> Value:
        """A function of a number, or of each element of an array."""
        context = self._context
        return tensors.apply(context, function, [value if tensors.is_array(value) else context.number(value)])

    def _if_then_else(self, cond: Value, t: Value, f: Value) -> Value:
        context = self._context
        return context.arithmetic.choose(context.truth(cond), context.scalar(t), context.scalar(f))

    def _extremum(self, name: str, first: Value, /, *others: Value) -> Value:
        items = (first, *others) if others else first
        if isinstance(items, Growing | Counted) or (isinstance(items, View | Elementwise) and len(items.shape) == 1):
            return self._context.inline(list_methods.least if name == "min" else list_methods.greatest, [items])
        if not isinstance(items, tuple) or not items:
            raise Refusal(f"{name} needs two or more numbers", f"Reduce a tensor with `x.{name}()`.")
        return reduce(partial(self._either_extreme, name), items)

    def _either_extreme(self, name: str, *operands: Value) -> Value:
        context = self._context
        if any(map(tensors.is_array, operands)):
            return operate(context, name, operands)
        numbers = [context.scalar(operand) for operand in operands]
        if len({each.dtype.is_float for number in numbers for each in number.types}) > 1:
            # With its faults out of the way, an integer is known to be less than infinity.
            numbers = [context.kept(n) if may_fault(n.expr) and n.dtype.is_integer else n for n in numbers]
        number = context.writer.bounded(context.arithmetic.extremum(name, numbers[0], numbers[1], context.span))
        return number if context.frame.function.is_ours else unboxing.one_of(operands, number)

    def _cast(self, dtype: ElementType, weak: bool, value: Value, /) -> Value:
        context = self._context
        if isinstance(value, Static) and isinstance(value.value, str) and dtype.is_float:
            text = value.value
            try:
                value = Scalar.of(float(text))
            except ValueError:
                raise Refusal(f"{text!r} is not a number", "Use 'inf', '-inf' or 'nan'.") from None
        convert = partial(complexes.converted, context, dtype=dtype, weak=weak)
        value = tensors.from_items(context, value, dtype) if isinstance(value, tuple) and not weak else value
        return self._each(convert, context.number(value) if weak else value)

    def _complex(self, real: Value = _ZERO, imag: Value | None = None) -> Value:
        if imag is None:
            return self._cast(ComplexType.COMPLEX128, True, real)
        return Complex(*(Scalar(self._context.scalar(part).to(FLOAT64), weak=True) for part in (real, imag)))

    def _round(self, number: Value, /) -> Value:
        context = self._context
        whole = operate(context, "round", [number]) if tensors.dtype_of(context, number).is_float else number
        return whole if tensors.is_array(whole) else self._cast(INT64, True, whole)

    def _about_dtype(self, describer: Callable[[Any], Any], dtype: Value, /) -> Value:
        known = self._context.dtype(dtype)
        try:
            return Static(describer(known.numpy))
        except ValueError:
            raise Refusal(f"{describer.__name__} does not take {known}", "Use inf(dtype) or ninf(dtype).") from None

    def _isinstance(self, value: Value, kinds: Value, /) -> Value:
        classes: Any = tuple(each.value for each in nested([kinds]) if isinstance(each, Static))
        unboxing.box(self._context.storage, unboxing.calls_behind(value))
        if isinstance(value, Scalar) and value.cases:
            is_one = (when for when, each in value.members if issubclass(_class_of(each), classes))
            return Scalar(build.op("invert", build.all_of(build.op("invert", when) for when in is_one)), weak=True)
        return Scalar.of(issubclass(_class_of(value), classes))


def _makes_arrays_of_lists(target: Any) -> bool:
    if isinstance(stream := getattr(generators.method_for(target) or target, "__self__", None), generators.Stream):
        return not stream.is_pythons and stream.method != "shuffle"
    return str(getattr(target, "__module__", "")).startswith("numpy") and target is not np.ndindex


def _class_of(value: Value) -> type:
    match value:
        case Scalar() | Complex():
            return type(value.dtype.numpy.type(0).item()) if value.weak else value.dtype.numpy.type
        case View() | Elementwise():
            return np.ndarray
        case Static(inner):
            return FunctionType if isinstance(inner, Closure) else type(inner)
        case tuple():
            return kind_of(value)
    return list if isinstance(value, Growing) else range


def _signature_of(args: ast.arguments, defaults: Mapping[str, Value]) -> inspect.Signature:
    new = inspect.Parameter
    groups: list[Sequence[ast.arg | None]] = [args.posonlyargs, args.args, [args.vararg], args.kwonlyargs, [args.kwarg]]
    kinds = new.POSITIONAL_ONLY, new.POSITIONAL_OR_KEYWORD, new.VAR_POSITIONAL, new.KEYWORD_ONLY, new.VAR_KEYWORD
    named = ((each.arg, kind) for group, kind in zip(groups, kinds, strict=True) for each in group if each)
    return inspect.Signature([new(name, kind, default=defaults.get(name, new.empty)) for name, kind in named])
