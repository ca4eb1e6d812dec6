"""The explicit signatures of a function that Numba has decorated, written into its text as conversions.

@njit("float32(float64[:], int64)")      def f(x, n):
def f(x, n):                                 _result_type, (x, n) = _declared.arguments(SIGNATURES, (x, n))
    return x[n]                              return _declared.converted(x[n], _result_type)
"""

import ast
import sys
from typing import Any

from hybrid.frontends.script.trees import copied, parameters_of

_PROLOGUE = """
from hybrid.frontends.arrays import declared as _declared
_result_type, ({names}) = _declared.arguments({signatures!r}, ({names}))
"""


def signatures_of(function: Any) -> tuple[Any, ...]:
    """Each is the result's type and then the parameters', as `arrays/declared.py` takes them."""
    if not type(function).__module__.startswith("numba.") or getattr(function, "_can_compile", True):
        return ()
    return tuple(tuple(map(_plain, (each.return_type, *each.args))) for each in function.nopython_signatures)


def _plain(kind: Any) -> Any:
    types = sys.modules["numba"].types
    if isinstance(kind, types.Number | types.Boolean):
        return str(types.unliteral(kind))
    if isinstance(kind, types.Array):
        return ("array", str(kind.dtype), kind.ndim)
    if isinstance(kind, types.BaseAnonymousTuple):
        return ("tuple", *map(_plain, kind.types))
    return _plain(kind.type) if isinstance(kind, types.Optional) else None


def with_conversions(tree: ast.FunctionDef, signatures: tuple[Any, ...]) -> ast.FunctionDef:
    tree = copied(tree)
    names = "".join(f"{each.arg}, " for each in parameters_of(tree))
    pending: list[ast.AST] = [*tree.body]
    for node in pending:
        if isinstance(node, ast.Return) and node.value:
            call = _parsed("_declared.converted(None, _result_type)", node)[0].value
            call.args[0], node.value = node.value, call
        elif not isinstance(node, ast.FunctionDef):
            pending += ast.iter_child_nodes(node)
    tree.body[:0] = _parsed(_PROLOGUE.format(names=names, signatures=signatures), tree)
    return tree


def _parsed(text: str, place: ast.AST) -> list[Any]:
    module = ast.parse(text)
    for node in ast.walk(module):
        ast.copy_location(node, place)
    return module.body
