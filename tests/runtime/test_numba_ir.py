"""Source that reaches numba without its bytecode still means what it does in Python."""

import ctypes
from itertools import product

from hybrid.codegen.function import Function
from hybrid.runtime import native

SOURCE = """
LIMIT = 40
def f(a, b, c, d, e):
    '''Every form of control, with variables that are assigned on only some paths.'''
    total = seen = last = 0
    for i in range(a, b, 3):
        if i % 5 == 0 or not -2 <= i < LIMIT // 4:
            continue
        for last in range(c):
            a, b = b, a + last
            if a > LIMIT and last > 1:
                break
            seen += 1
        else_ = a if a < b else -b
        total = total * 3 + else_
    while True:
        d -= 2
        if d < 0:
            break
        elif d & 4 != 0:
            return total + d
        kept: int = total
        total = kept + (1 << e)
    if 2**3 > LIMIT:
        total = 0
    return total * 100 + seen - last + a
    return -1
"""


def test_control_flow():
    exec(SOURCE, namespace := {})
    library = native.Library(native.object_code([Function("f", SOURCE, {})]), 1)
    compiled = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5)(library.addresses[0])
    for args in product((-7, 0, 9), (-9, 1, 14), (-1, 0, 1, 6), (0, 3, 5, 12), (0, 4)):
        assert compiled(*args) == namespace["f"](*args), args
