"""`hybrid.kernel`, and the object that it makes."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from hybrid.dispatch import keys, pickling, trees
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.binding import Binder
from hybrid.dispatch.call import INTERCEPTOR, Call, draw_key
from hybrid.dispatch.completion import completing, lowered, made
from hybrid.dispatch.complex_numbers import Splitter, is_complex
from hybrid.dispatch.operation import output_types, require_known_shapes
from hybrid.dispatch.placement import HostCopies, storage_of
from hybrid.dispatch.results import returned
from hybrid.dispatch.shortcuts import MISSED
from hybrid.driver import cache
from hybrid.driver.cache import AnyBuild
from hybrid.errors import CompileError, DeviceError
from hybrid.frontends.classify import Kind, checked_kind, kind_of
from hybrid.frontends.script.emulate import as_plain_python
from hybrid.frontends.script.source import Source, read_source, source_from_text
from hybrid.frontends.signature import RandomKey, Translation
from hybrid.ir.printer import show
from hybrid.planning.targets import NAMED_GPUS
from hybrid.runtime import LOADERS, host, native
from hybrid.runtime.arrays import Operand
from hybrid.runtime.builds import Build
from hybrid.runtime.cuda.array import first_device, on_host

if TYPE_CHECKING:
    from hybrid.explain.report import Report


@dataclass(frozen=True)
class Compiled:
    """A kernel compiled for some arguments, as text. The text is for reading, and its form may change."""

    ir: str  # the scheduled loops
    source: str  # what numba was given
    _build: AnyBuild = field(repr=False, compare=False)

    @property
    def ptx(self) -> str:
        """It needs the cuda extra, but no GPU."""
        if isinstance(self._build, Build):
            raise DeviceError("code for the CPU has no PTX", remedy='Compile with target="cuda".')
        return self._build.ptx


class Kernel:
    """A function that is compiled for the shapes and dtypes that it is called with.

    The attributes that start with `hybrid_` are how a frontend inlines a call of it. They are not public.
    """

    __module__ = "hybrid"  # the name that pickles store, which must not move
    _is_unpickled = _copies_overlaps = False

    def __init__(
        self, fn_or_source: Callable[..., Any] | str, *, strict: bool = False, func_type: str | None = None
    ) -> None:
        self.hybrid_owner: object = None
        if isinstance(fn_or_source, Kernel):
            self.hybrid_owner, source = fn_or_source.hybrid_owner, fn_or_source.hybrid_source
            func_type = func_type or fn_or_source._declared_kind
        elif inspect.ismethod(fn_or_source):
            self.hybrid_owner, source = fn_or_source.__self__, read_source(fn_or_source.__func__)
        else:
            source = source_from_text(fn_or_source) if isinstance(fn_or_source, str) else read_source(fn_or_source)
        self._start(source, strict, func_type)

    def _start(self, source: Source, strict: bool, func_type: str | None = None) -> None:
        self.hybrid_source, self.hybrid_strict = source, strict
        functools.update_wrapper(self, source.function, updated=())
        self._signature = inspect.signature(source.function, follow_wrapped=False)
        self._declared_kind: Kind | None = None if func_type is None else checked_kind(func_type)
        self._binders: dict[type, Binder] = {}  # by the owner's class, whose methods may decide the kind

    @property
    def func_type(self) -> Kind:
        """Which of the three kinds of function it is."""
        owner = () if self.hybrid_owner is None else (self.hybrid_owner,)
        return self._declared_kind or kind_of(self.hybrid_source, owner)

    @property
    def __globals__(self) -> dict[str, Any]:
        """TVM's decorator gives a function, and programs look at this."""
        return self.hybrid_source.function.__globals__

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is not None and "out" in self._signature.parameters:
            kwargs["out"], out = out, None
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return LOADERS["dynamo"]().call(self, args, kwargs if out is None else kwargs | {"out": out})
        binder = self._binders.get(type(self.hybrid_owner))
        if binder is not None and INTERCEPTOR.get() is None:
            # Nested arguments have no shortcut here, so a hit shows that these are the leaves.
            values = binder.values(self.hybrid_owner, args, kwargs) if kwargs or len(args) != binder.arity else args
            if out is not None:
                values += (out or (None,)) if type(out) is tuple else (out,)
            shortcuts = binder.flat.shortcuts
            shortcut = shortcuts.get(shortcuts.fingerprint(values))
            if shortcut is not None and (result := shortcut.run(values)) is not MISSED:
                return result
        binder = binder or self._binder()
        try:
            return self._call(binder, args, kwargs, out)
        except Exception:
            if self.func_type == binder.kind:
                raise
        self._binders.pop(type(self.hybrid_owner), None)  # a helper has been rewritten in another kind
        return self._call(self._binder(), args, kwargs, out)

    def _call(self, binder: Binder, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Any:
        call = binder.bind(self.hybrid_owner, args, kwargs, out)
        if not is_symbolic(call):
            return made(call)
        if out is not None:
            raise CompileError("`out=` cannot be used with te tensors", remedy="Use the tensor that is returned.")
        return binder.declare(call)

    def interpret(self, *args: Any, **kwargs: Any) -> Any:
        """Runs a hybrid function itself as plain Python, so that `print` and `pdb` work. Other kinds run as IR."""
        call = self._binder().bind(self.hybrid_owner, args, kwargs)
        if call.operation.is_traced:
            return call.interpret()
        implicit: dict[Any, RandomKey] = {}

        def key_of(generator: Any) -> RandomKey:
            return keys.key_for(generator, np.asarray(on_host(storage_of(draw_key(generator, call.leaves)))))

        def implicit_key_of(generator: Any) -> RandomKey:
            return implicit.get(generator) or implicit.setdefault(generator, key_of(generator))

        with HostCopies() as copies, np.errstate(all="ignore"):
            leaves = [key_of(leaf) if keys.is_generator(leaf) else copies(leaf) for leaf in call.leaves]
            values = trees.unflatten(call.operation.treedef, leaves, plain=True)
            bound = inspect.BoundArguments(self._signature, dict(zip(self._signature.parameters, values, strict=True)))
            result = as_plain_python(self.hybrid_source, implicit_key_of)(*bound.args, **bound.kwargs)
        if wrap := next((leaf.wrap for leaf in call.leaves if isinstance(leaf, Operand)), None):
            parts = (splitter := Splitter()).split(result, is_complex)
            return splitter.joined(
                trees.map_leaves(lambda x: x if x is None else wrap(copies.result(np.asarray(x))), parts)
            )
        return result

    def compile(self, *args: Any, target: str | None = None, **kwargs: Any) -> Compiled:
        """Compiles for these arguments, without running: for "cpu", for "cuda", or for where a call would run.

        A target such as "sm_75" names a generation of GPUs, whether or not this machine has one.
        """
        build = completing(bind(self, args, kwargs), functools.partial(build_of, target=target))[0]
        return Compiled(show(build.scheduled), build.module.source, build)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """Says what was done to each loop for these arguments, and why any stayed serial.

        It takes `target` as `compile` does, unless the function has a parameter of that name.
        """
        from hybrid.explain.account import explain  # it loads the analyses, which a warm start does without

        target = None if "target" in self._signature.parameters else kwargs.pop("target", None)
        with native.COMPILER_LOCK:
            call = bind(self, args, kwargs)
            return completing(call, lambda whole: explain(self.hybrid_source, *build_of(whole, target), whole.leaves))

    def __get__(self, instance: object, owner: type | None = None) -> Kernel:
        """In a class, a kernel whose first parameter is `self` is a method. Any other stays a plain function."""
        if instance is None or self.hybrid_owner is not None or next(iter(self._signature.parameters), "") != "self":
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), hybrid_owner=instance, hybrid_unbound=self)
        return bound

    def __getstate__(self) -> dict[str, Any]:
        settings = {"strict": self.hybrid_strict, "owner": self.hybrid_owner, "func_type": self._declared_kind}
        return pickling.to_data(self.hybrid_source) | settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(pickling.from_data(state), state["strict"], state.get("func_type"))
        self.hybrid_owner, self._is_unpickled = state["owner"], True

    def __repr__(self) -> str:
        return f"<hybrid kernel {self.hybrid_source.tree.name}{self._signature}>"

    def _binder(self) -> Binder:
        """The kind is settled on first use, when the helpers below the function have been defined."""
        if (binder := self._binders.get(owner := type(self.hybrid_owner))) is None:
            # An unpickled kernel may serve one task, and so never meet a second shape itself.
            options = self.hybrid_strict, self._copies_overlaps, self._is_unpickled
            binder = Binder(
                self.hybrid_source, self._signature, self.func_type, self.hybrid_owner is not None, *options
            )
            binder = self._binders.setdefault(owner, binder)
        return binder


class LibraryKernel(Kernel):
    """One of our own. Profiles and reports call it by the name of the operator that it serves.

    As in NumPy, an operand that overlaps a written one is copied first.
    """

    _copies_overlaps = True

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(function)
        tree = copy.copy(self.hybrid_source.tree)
        tree.name = name
        self._start(replace(self.hybrid_source, tree=tree), strict=False, func_type="hybrid")


@overload
def kernel(fn_or_source: Callable[..., Any] | str, *, strict: bool = False, func_type: str | None = None) -> Kernel: ...
@overload
def kernel(*, strict: bool = False, func_type: str | None = None) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    fn_or_source: Callable[..., Any] | str | None = None, *, strict: bool = False, func_type: str | None = None
) -> Any:
    """Makes a Kernel from a function of any kind, or its source. With `strict=True` it rounds as plain Python does."""
    make = functools.partial(Kernel, strict=strict, func_type=func_type)
    return make if fn_or_source is None else make(fn_or_source)


script = kernel  # TVM's name


def bind(kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Call:
    """A call to look at, and not to make: its keys are blank. It does not have its implicit arguments yet."""
    return lowered(kernel._binder().bind(kernel.hybrid_owner, args, kwargs or {}))


def with_attributes(
    kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any], attributes: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """A call's arguments, with a primitive's attributes among them as the function's kind expects."""
    return kernel._binder().convention.with_attributes(args, kwargs, attributes) if attributes else (args, kwargs)


def forget_code(kernel: Kernel) -> None:
    """Makes the next calls look in the cache again."""
    kernel._binders.clear()


def is_symbolic(call: Call) -> bool:
    """Whether it is on te tensors, variables or constants. There are none until their module has been loaded."""
    node = getattr(sys.modules.get("hybrid.frontends.tir.node"), "Node", None)
    if node is None or not any(isinstance(leaf, node) for leaf in call.leaves):
        return False
    if any(isinstance(leaf, np.ndarray | Operand) for leaf in call.leaves):
        source = call.operation.settings.source
        remedy = "Pass only te values to declare a stage, or only arrays and numbers to run the kernel."
        raise source.error(source.tree, "the arguments mix te values with arrays", remedy)
    return True


def result_types(call: Call, compiled: bool = False) -> tuple[Any, Translation]:
    """What it would return, with a type for each array. If it is about to be made, `compiled` code answers sooner."""
    return completing(call, functools.partial(_result_types, compiled=compiled))


def _result_types(call: Call, compiled: bool) -> tuple[Any, Translation]:
    leaves = call.placed() if compiled else call.leaves
    if compiled:
        translation, types = (launcher := call.operation.launcher(leaves)).translation, launcher.output_types
    else:
        types = output_types(translation := call.operation.translate(leaves))
    require_known_shapes(translation, "an operator that infers its results' shapes")
    if any(result.kind == "list" for result in translation.results):
        raise CompileError("an operator cannot return a list", translation.program.span, "Return `np.array` of it.")
    given = [ArrayType.of(leaf) if hasattr(leaf, "shape") else leaf for leaf in leaves]
    results = Splitter().joined(returned(translation.returns, given, types))
    return () if results is None else results, translation


def taken_target(kwargs: dict[str, Any]) -> str | None:
    """Takes `explain`'s own argument out of a function's. Many a loss has a `target` too, but that is no string."""
    return checked_target(kwargs.pop("target") if isinstance(kwargs.get("target"), str) else None)


def checked_target(target: str | None) -> str | None:
    if target not in (None, "cpu", *NAMED_GPUS):
        raise DeviceError(f"there is no target {target!r}", remedy=f"Use one of cpu, {', '.join(NAMED_GPUS)}.")
    return target


def build_of(call: Call, target: str | None) -> tuple[AnyBuild, Translation, Sequence[int]]:
    """With the values of the sizes that it leaves to run time."""
    checked_target(target)
    if target in NAMED_GPUS and not first_device(arrays := list(map(storage_of, call.leaves))):
        translation = call.operation.translate(arrays, in_place=True)
        build: AnyBuild = cache.find_or_build_for_device(translation.program, NAMED_GPUS[target])
        return build, translation, translation.with_typical_capacities()
    launcher = call.operation.launcher(call.placed())
    build, translation = launcher.executable.build, launcher.translation
    if target == "cpu" and launcher.device:
        build = cache.find_or_build(translation.program, host.machine())
    elif target in NAMED_GPUS and target != "cuda":
        build = cache.find_or_build_for_device(translation.program, NAMED_GPUS[target])
    return build, translation, launcher.extents.sizes
