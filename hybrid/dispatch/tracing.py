"""From a call's arguments to the program for them, for an ir_builder or tvm_compute function.

Python may look at any size or number while it is traced. So each new set of them is traced, and only builds are shared.
"""

import inspect
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch import arguments
from hybrid.dispatch.call import BoundCall
from hybrid.dispatch.dispatch import Dispatcher, Found
from hybrid.dispatch.placement import HostCopies
from hybrid.dispatch.shapes import Arguments
from hybrid.dispatch.variants import MOST_VARIANTS, Variants, remember
from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.signature import Result, Translation
from hybrid.frontends.sizes import agrees
from hybrid.frontends.traced.containers import tagged
from hybrid.frontends.traced.operands import with_run_time_operands
from hybrid.frontends.traced.translate import run, translate
from hybrid.ir.interpreter import interpret
from hybrid.runtime.cuda.array import first_device
from hybrid.runtime.external import FUNCTIONS
from hybrid.transforms.passes.barriers.split import split_at_barriers


class TracedVariants(Variants):
    def _fixed(self, leaves: Sequence[Any], nesting: Hashable) -> Collection[int]:
        return range(len(leaves))

    def translate_exactly(
        self, values: Sequence[Any], by_value: frozenset[int], leaves: Sequence[Any] | None = None
    ) -> Translation:
        return super().translate_exactly(values, frozenset(range(len(arguments.leaves_of(values)))), leaves)

    def _translate(self, described: Arguments) -> Translation:
        return translate(self._source, described, self._strict)

    def _bind(self, values: Sequence[Any], leaves: Sequence[Any], nesting: Hashable) -> BoundCall:
        described = self._describe(values, range(len(leaves)), leaves)
        translation = self._translate(described)
        general, sizes = self._history.generalise(described, among=self._describe(values, (), leaves))
        if sizes and not self._is_tuned(leaves) and (symbolic := self._symbolic(general, sizes, translation)):
            with suppress(CompileError, ShapeError):  # a back end may need an extent as a constant
                return self._bound(symbolic, sizes, leaves)
        return self._bound(translation, (), leaves)

    def _bound(self, translation: Translation, sizes: Sequence[int], leaves: Sequence[Any]) -> BoundCall:
        numbers = [leaf.item() if isinstance(leaf, np.generic) else leaf for leaf in leaves]
        translation = with_run_time_operands(translation, [n for n in numbers if type(n) in (int, float)])
        device = first_device(leaves)
        if (key := (device, translation.program)) not in self._compiled:
            remember(self._compiled, key, (translation, self._build(translation, device)), MOST_VARIANTS)
        executable = self._compiled[key][1]
        return BoundCall(translation, executable, executable.extents(sizes), leaves)

    def _symbolic(self, general: Arguments, sizes: Sequence[int], exact: Translation) -> Translation | None:
        try:
            symbolic = self._translate(general)
        except Exception:  # the function needs its sizes as Python numbers
            return None
        return symbolic if agrees(symbolic, sizes, exact) else None


class TracingDispatcher(Dispatcher):
    variants_type = TracedVariants

    def find(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Found:
        return self._find(self.values(owner, args, kwargs))

    def interpret(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return interpret_program(self, owner, args, kwargs)

    def declare(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return run(self.source, dict(self.bind(owner, args, kwargs).arguments))[0]

    def values(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        return [*map(tagged, super().values(owner, args, kwargs))]

    def bind(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        return super().bind(owner, *self.convention.arrange(args, kwargs))


def interpret_program(dispatcher: Dispatcher, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    translation, leaves = dispatcher.translate(owner, args, kwargs, lambda _: True)
    with HostCopies() as copies:
        arrays = list(map(copies, leaves))
        inputs = [arrays[position] for position in translation.input_positions]
        outputs = interpret(split_at_barriers(translation.program), inputs, {}, functions=FUNCTIONS)

    def value(result: Result) -> Any:
        array = (arrays if result.kind == "argument" else outputs)[result.index]
        return Tensor(copies.result(array)) if arguments.holds_tensor(leaves) else array

    returns = translation.returns
    return tuple(map(value, returns)) if isinstance(returns, tuple) else returns and value(returns)
