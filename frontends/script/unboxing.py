"""Arrays of rank 0 that are held as numbers, as `np.where` of three numbers is.

A number is far cheaper to carry through a loop, and only a few uses can tell the two apart: an array can be changed in
place, and what it picks as an index is a copy. The number's type names the calls that it may come from. At such a use
the translation starts again, and those calls then give real tensors.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hybrid.frontends.script.promotion import Scalar, ScalarType
from hybrid.frontends.script.storage import Storage, Way
from hybrid.frontends.script.values import Complex, Numeric, real_part

MAKERS = np.where, np.select  # of numbers, NumPy's give such an array, and the library's a number


def is_boxed(storage: Storage, call: int) -> bool:
    return storage.ways.get(call) is Way.BOXED


def unboxed(number: Numeric, call: int) -> Numeric:
    real = real_part(number)
    real = replace(real, known=replace(real.type, arrays=frozenset([call])))
    return Complex(real, number.imag) if isinstance(number, Complex) else real


def calls_behind(*values: object) -> set[int]:
    numbers = (real_part(value) for value in values if isinstance(value, Scalar | Complex))
    return calls_among(each for number in numbers for each in number.types)


def calls_among(types: Iterable[ScalarType]) -> set[int]:
    return {call for each in types for call in each.arrays}


def box(storage: Storage, calls: Iterable[int]) -> None:
    for call in sorted(calls):
        storage.require(call, Way.BOXED)
