"""Arrays of rank 0 that are held as numbers, as `np.where` of three numbers is.

A number is far cheaper to carry through a loop, and only a few uses can tell the two apart: an array can be changed in
place, and what it picks as an index is a copy. The number's type names the calls that it may come from. At such a use
the translation starts again, and those calls then give real tensors.

`max`, `min`, `or` and their like give one of their operands, which may be such an array. We have only its value, so
changing either in place is refused once a variable has it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from hybrid.frontends.script.promotion import Scalar, ScalarType
from hybrid.frontends.script.storage import Storage, Way
from hybrid.frontends.script.values import Complex, Numeric, Refusal, View, real_part

MAKERS = np.where, np.select  # of numbers, NumPy's give such an array, and the library's a number
_COPIED = -1  # in place of a call


def is_boxed(storage: Storage, call: int) -> bool:
    return storage.ways.get(call) is Way.BOXED


def unboxed(number: Numeric, call: int) -> Numeric:
    real = real_part(number)
    real = replace(real, known=replace(real.type, arrays=frozenset([call])))
    return Complex(real, number.imag) if isinstance(number, Complex) else real


def one_of(operands: Sequence[object], number: Scalar) -> Scalar:
    """For the number that is picked from these."""
    arrays = [each.buffer for each in operands if isinstance(each, View)]
    arrays += [buffer for each in operands if isinstance(each, Scalar) for buffer in each.copy_of]
    if not (calls := calls_behind(*operands) | ({_COPIED} if arrays else set())):
        return number

    def marked(type_: ScalarType) -> ScalarType:
        return replace(type_, arrays=type_.arrays | calls)

    cases = tuple(replace(case, type=marked(case.type)) for case in number.cases)
    return replace(number, known=marked(number.type), cases=cases, copy_of=tuple(arrays))


def update_in_place(storage: Storage, types: Iterable[ScalarType]) -> None:
    box(storage, calls := calls_among(types))
    if _COPIED in calls:
        problem = "this may change an array of rank 0 in place, which another variable names"
        raise Refusal(problem, "Write `t = t + ...`, or take the array's number first, with `s[()]`.")


def calls_behind(*values: object) -> set[int]:
    numbers = (real_part(value) for value in values if isinstance(value, Scalar | Complex))
    return calls_among(each for number in numbers for each in number.types)


def calls_among(types: Iterable[ScalarType]) -> set[int]:
    return {call for each in types for call in each.arrays}


def box(storage: Storage, calls: Iterable[int]) -> None:
    for call in sorted(set(calls) - {_COPIED}):
        storage.require(call, Way.BOXED)
