"""Kernels as operators of PyTorch."""

import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from hybrid.array import views
from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Tracer
from hybrid.dispatch import keys
from hybrid.dispatch.arguments import ARRAYS, ArrayType
from hybrid.dispatch.call import Call, compiling_handler, eagerly
from hybrid.dispatch.kernel import Kernel
from hybrid.dispatch.operation import Derived, has_known_shapes
from hybrid.dispatch.placement import Wrap
from hybrid.dispatch.results import returned
from hybrid.dispatch.shortcuts import MISSED, Values
from hybrid.errors import CompileError, user_span
from hybrid.runtime import threads
from hybrid.runtime.arrays import require_writable
from hybrid.runtime.foreign import torch_library
from hybrid.tracing.bridge import ARRAY, NUMBER, Arrays, Bridge, PureCall, operator_of
from hybrid.tracing.torch import library as torch_ops
from hybrid.tracing.torch import shortcuts

_SPARE_PARAMETERS = 12
_SERIAL = itertools.count()

threads.share_threads_with(torch._C.__file__)


class _Torch(Bridge):
    def is_array(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor)

    def type_of(self, array: Any) -> ArrayType:
        return torch_ops.type_of(array)

    def constant(self, array: Any) -> Any:
        if isinstance(array, Tensor) and array.root.owns_memory and torch.compiler.is_compiling():
            problem = "torch would compile in the present value of a Parameter"
            raise CompileError(problem, user_span(), "Pass it as an argument, in a torch tensor.")
        return torch_ops.copy_of(array).to(array.device)

    def captured(self, array: Any) -> Any:
        return torch_ops.live(array) if torch.compiler.is_compiling() else self.constant(array)

    def key(self, generator: Any) -> Any:
        return draw_key(generator, [array for array, _ in self._arguments.values()])

    def require_shapes(self, translation: Derived, arrays: Arrays) -> None:
        if not has_known_shapes(translation) and not shortcuts.are_eager(arrays):
            super().require_shapes(translation, arrays)

    def trimmed(self, whole: Tracer, lengths: Sequence[Tracer | None]) -> Tracer:
        return type(whole)(
            self, _trimmed(whole.value, [None if each is None else each.value for each in lengths]), False
        )

    def is_number(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.SymInt | torch.SymFloat) or super().is_number(leaf)

    def example(self, number: Any) -> Any:
        return torch_ops.example(number)

    def as_operator(self, call: PureCall, types: Sequence[ArrayType], compiled_in: Sequence[Any]) -> PureCall:
        return torch_ops.with_symbols(call, types, compiled_in)

    def ghost_of(self, array: Any) -> views.Ghost:
        dense = super().ghost_of(array)
        return views.ghost(dense.dtype, dense.shape, tuple(int(step) * dense.itemsize for step in array.stride()))

    def assigned(self, argument: Any, new: Any) -> Any:
        return argument.copy_(new)

    def apply(self, call: PureCall, arrays: Arrays, written: Sequence[int]) -> Arrays:
        if not written:
            return torch_ops.apply(call, arrays)  # type: ignore[no-any-return]
        if not torch_ops.is_recorded(arrays):
            return torch_ops.update(call, arrays, written)
        _require_apart(arrays, written)
        # The backward pass needs the old values. To torch, a write also changes every other view of the same tensor.
        changed = {id(torch_library().base_of(arrays[n])) for n in written}
        kept = [each.clone() if id(torch_library().base_of(each)) in changed else each for each in arrays]
        results = torch_ops.apply(call, kept)
        count = len(results) - len(written)
        return [*results[:count], *(arrays[n].copy_(new) for n, new in zip(written, results[count:], strict=True))]

    def stopped(self, array: Any) -> Any:
        return array.detach().clone()

    def with_gradient(
        self, forward: Callable[[Arrays], Arrays], backward: Callable[[Arrays, Arrays, Arrays], Arrays], arrays: Arrays
    ) -> Arrays:
        results: Arrays = _GivenGradient.apply(forward, backward, *arrays)  # type: ignore[no-untyped-call]
        return results


def _trimmed(whole: torch.Tensor, lengths: Sequence[torch.Tensor | None]) -> torch.Tensor:
    part = whole[tuple(slice(None if length is None else int(length)) for length in lengths)]
    return part.clone(memory_format=torch.contiguous_format)


def draw_key(generator: Any, leaves: Sequence[Any]) -> torch.Tensor:
    """The global generator is torch's. A graph records that draw, but would hold any other as a constant.

    A CUDA graph replays only what runs on the GPU, so while one is captured the key is drawn there.
    """
    on_gpu = next((leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cuda), None)
    is_traced = torch.compiler.is_compiling() or torch_library().is_tracing()
    is_captured = on_gpu is not None and not is_traced and torch_library().is_captured(on_gpu.get_device())
    if not keys.is_global(generator):
        if is_traced or is_captured:
            problem = f"torch cannot record a kernel that draws random numbers from a {type(generator).__name__}"
            remedy = "Draw with `np.random.random()` and the like, which use torch's own."
            raise CompileError(problem, user_span(), remedy)
        key = torch.from_numpy(keys.drawn(generator))
    elif on_gpu is not None and is_captured:
        words = torch.randint(-(1 << 31), 1 << 31, keys.KEY_SHAPE, dtype=torch.int32, device=on_gpu.get_device())
        key = words.view(torch.uint32)
    else:
        key = torch.randint(1 << 32, keys.KEY_SHAPE, device="cpu").to(torch.uint32)
    # The driver takes its own copy of memory that is not pinned, so nothing has to wait.
    return key if on_gpu is None else key.to(on_gpu.device, non_blocking=True)


def _require_apart(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> None:
    """The kernel writes copies, so it would not notice that the tensors themselves overlap."""
    library = torch_library()
    real = {n: plain for n, tensor in enumerate(tensors) if library.is_plain(plain := tensor.detach())}
    named = {n: (f"tensor {n}", library.borrow(tensor)) for n, tensor in real.items() if tensor.is_cpu}
    for index in named.keys() & written:
        require_writable(*named[index], [pair for n, pair in named.items() if n != index], user_span())


class _GivenGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(forward: Callable[[Arrays], Arrays], _: object, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(each.view_as(each) if any(each is t for t in tensors) else each for each in forward(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        _, ctx.pullback, *tensors = inputs
        ctx.save_for_backward(*tensors, *output)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(cotangents)
        return None, None, *ctx.pullback(saved[:-count], saved[-count:], cotangents)


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _bridge().run(function, args, kwargs)


def _bridge() -> _Torch:
    if torch_library().is_in_jit_trace():
        remedy = "Use `torch.compile` or `torch.export`."
        raise CompileError("`torch.jit.trace` cannot record a kernel", user_span(), remedy)
    return _Torch()


def run(bound: Call) -> Any:
    """A kernel runs on the tensors' own memory, unless torch has to know of the call."""
    tensors, library = [leaf for leaf in bound.given if isinstance(leaf, torch.Tensor)], torch_library()
    if all(map(library.is_plain, tensors)) and not library.is_watching():
        return bound.launch(partial(shortcuts.learn, bound))
    result = _bridge().run_call(bound)
    if (
        bound.out is None
        and shortcuts.are_eager(tensors)
        and not any(isinstance(leaf, ARRAYS) for leaf in bound.leaves)
    ):
        with eagerly():
            pure, translation, _ = _Torch().described(bound.operation, bound.leaves)
        positions = [at for at, kind in enumerate(pure.pattern) if kind is ARRAY]
        if pure.results and not translation.updated:
            varying = {*positions, *(at for at in translation.scalar_positions if pure.pattern[at] is NUMBER)}
            compiled_in = [at for at in range(len(bound.leaves)) if at not in varying]
            shortcuts.add(bound, positions, partial(_Taped, pure, translation, tensors), compiled_in)
    return result


class _Taped:
    """The shortcut for a call that autograd records."""

    def __init__(self, pure: PureCall, translation: Derived, tensors: Sequence[torch.Tensor]) -> None:
        self._pure, self._returns, self._apply = pure, translation.function_returns, torch_ops.taped(pure, tensors)
        self._arrays, self._numbers = (
            [at for at, x in enumerate(pure.pattern) if x is kind] for kind in (ARRAY, NUMBER)
        )

    def run(self, values: Values, given: Values = (), wrap: Wrap | None = None) -> Any:
        pure, leaf = self._pure, given.__getitem__
        if not pure.is_current():
            return MISSED
        if self._numbers:
            pure = replace(pure, numbers=(*map(leaf, self._numbers),))
        return returned(self._returns, given, self._apply(pure, *map(leaf, self._arrays)), trim=_trimmed)


class Operator(torch.library.CustomOpDef):  # type: ignore[name-defined, misc]
    """What `to_torch` gives. `overload` is the registered operator.

    A kernel has no one signature: which arguments are tensors, which are written and how many results there are can
    all differ between calls. So that operator takes anything, and decomposes into those of `torch_ops`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:  # the base class would register one fixed signature
        self.function = function = operator_of(function)
        self._is_kernel = isinstance(function, Kernel)
        self.__name__: str = getattr(function, "__name__", type(function).__name__)

    @cached_property
    def overload(self) -> Any:
        """It is registered when it is first asked for, because torch then keeps it for good."""
        function, defaults = self.function, _defaults(self.function)
        name = f"op{next(_SERIAL)}_" + re.sub(r"\W", "", self.__name__, flags=re.ASCII)

        def decomposed(*args: Any) -> Any:
            """An argument that was left out comes as None, or not at all."""
            pairs = zip(args, defaults.values(), strict=False)
            return call(function, [default if arg is None else arg for arg, default in pairs], {})

        torch.library.define(f"hybrid::{name}", f"({', '.join(f'Any? {each}=None' for each in defaults)}) -> Any")
        # No argument is declared a tensor, so the second key is what decomposes it before a tracer can see it.
        torch.library.impl(f"hybrid::{name}", ("CompositeImplicitAutograd", "ADInplaceOrView"), decomposed)
        return getattr(torch.ops.hybrid, name).default

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_kernel and args and type(args[0]) in shortcuts.PLAIN:
            return self.function(*args, **kwargs)  # which comes to `run`, or to one of its shortcuts
        return (compiling_handler() or call)(self.function, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Operator, (self.function,)

    def __repr__(self) -> str:
        return f"<torch operator of {self.function!r}>"


torch_library().open_to_opcheck(Operator, lambda operator: operator.overload)


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """The registered operator's parameters: a kernel's own, and then some more, since it may take a list unpacked."""
    own = list(inspect.signature(function).parameters.values()) if isinstance(function, Kernel) else []
    own = own[1:] if getattr(function, "hybrid_owner", None) is not None else own
    plain = itertools.takewhile(lambda each: each.kind <= each.POSITIONAL_OR_KEYWORD and each.name.isascii(), own)
    named = {each.name: None if each.default is each.empty else each.default for each in plain}
    return named | {f"_arg{number}": None for number in range(_SPARE_PARAMETERS)}
