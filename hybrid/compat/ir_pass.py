"""TVM 0.6's functions of trees. Its `lower(simple_mode=True)` gave a statement, so a module counts as its body."""

from collections.abc import Callable
from typing import Any

from hybrid import tir
from hybrid.compat.analysis import simplified
from hybrid.compat.modules.ir_module import IRModule

__all__ = ["CanonicalSimplify", "Equal", "IRTransform", "PostOrderVisit", "Simplify", "Substitute"]


def _on_statements(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*(arg.body if isinstance(arg, IRModule) else arg for arg in args))


Simplify = CanonicalSimplify = _on_statements(simplified)
Equal, IRTransform = _on_statements(tir.structural_equal), _on_statements(tir.ir_transform)
PostOrderVisit, Substitute = _on_statements(tir.post_order_visit), _on_statements(tir.substitute)
