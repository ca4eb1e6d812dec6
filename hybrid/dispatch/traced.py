"""The operations of an ir_builder or tvm_compute function.

Python may look at any size or number while it is traced. So each new set of them is traced, and only builds are shared.
"""

from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from typing import Any

from hybrid.dispatch.arguments import as_number, leaf_key
from hybrid.dispatch.launcher import Launcher
from hybrid.dispatch.operation import Operation, Specialisation
from hybrid.dispatch.shapes import Described
from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.signature import Argument, Translation
from hybrid.frontends.sizes import agrees
from hybrid.frontends.traced.operands import with_run_time_operands
from hybrid.frontends.traced.translate import translate


class TracedOperation(Operation):
    is_traced = True

    def translate(self, leaves: Sequence[Any], by_value: Collection[int] = (), in_place: bool = False) -> Translation:
        return super().translate(leaves, range(len(leaves)), in_place)

    def _run_frontend(self, arguments: dict[str, Argument]) -> Translation:
        return translate(self.settings.source, arguments, self.settings.strict)

    def _key(self, leaves: Sequence[Any]) -> Hashable:
        return tuple([leaf_key(leaf, True) for leaf in leaves])

    def _new_launcher(self, leaves: Sequence[Any]) -> Launcher:
        described = self._describe(leaves, range(len(leaves)))
        exact = self._specialise(described)
        general, sizes = self._history.generalise(described, among=self._describe(leaves, ()))
        if sizes and not self._is_tuned(leaves) and (symbolic := self._symbolic(general, sizes, exact.translation)):
            with suppress(CompileError, ShapeError):  # a back end may need an extent as a constant
                return self._launcher_of(symbolic, sizes, leaves)
        return self._launcher_of(exact, (), leaves)

    def _launcher_of(self, specialisation: Specialisation, sizes: Sequence[int], leaves: Sequence[Any]) -> Launcher:
        numbers = [number for number in map(as_number, leaves) if type(number) in (int, float)]
        translation = with_run_time_operands(specialisation.translation, numbers)
        if not isinstance(shared := self._specialisations.get(translation.program), Specialisation):
            shared = self._specialisations[translation.program] = Specialisation(translation)
        return self._bound(translation, shared, sizes, leaves)

    def _symbolic(self, general: Described, sizes: Sequence[int], exact: Translation) -> Specialisation | None:
        try:
            symbolic = self._specialise(general)
        except Exception:  # the function needs its sizes as Python numbers
            return None
        return symbolic if agrees(symbolic.translation, sizes, exact) else None
