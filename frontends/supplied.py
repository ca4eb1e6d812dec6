"""`tvm`, as a function sees it when it uses that name without importing it: the public API under TVM's spellings.

A namespace looks each name up on first use, so none of this is imported by a program that does not ask for it.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from hybrid.errors import CompileError


class UnsupportedName(CompileError, AttributeError):
    """A name that TVM may have, and we do not."""


class Namespace(ModuleType):
    """A module whose names are its `aliases`, and then the public names of the modules in `homes`.

    An alias is the path of a module, or `module:name`. Setting an attribute adds or replaces a name.
    """

    def __init__(self, name: str, *homes: str, **aliases: str) -> None:
        super().__init__(name)
        self._homes, self._aliases = homes, aliases

    def __getattr__(self, name: str) -> Any:
        if name in self._aliases:
            home, _, inner = self._aliases[name].partition(":")
            value = getattr(import_module(home), inner) if inner else import_module(home)
        else:
            homes = map(import_module, () if name.startswith("_") else self._homes)
            owner = next((home for home in homes if hasattr(home, name)), None)
            if owner is None:
                remedy = "Check the spelling, or write it with `compute`, the builder or a hybrid function."
                raise UnsupportedName(f"`{self.__name__}.{name}` is not supported", remedy=remedy)
            value = getattr(owner, name)
        setattr(self, name, value)
        return value


_tir = Namespace("tvm.tir", "hybrid.tir")
vars(_tir).update(dict.fromkeys(("expr", "generic", "op", "stmt"), _tir))
_nodes = Namespace("tvm.expr", "hybrid.frontends.tir.old_spellings", "hybrid.tir")

# TVM 0.6 had at its top level what 0.8 has in `te` and `tir`.
tvm = Namespace(
    "tvm",
    "hybrid.te",
    "hybrid.tir",
    **dict.fromkeys(("te", "schedule", "tensor"), "hybrid.te"),
    **{name: f"hybrid:{name}" for name in ("ir_builder", "nd", "build", "lower", "register_func")},
    hybrid="hybrid.te.hybrid",
    TVMError="hybrid:HybridError",
)
vars(tvm).update({dtype: dtype for dtype in ("int8", "int32", "float32", "handle")})
vars(tvm).update(tir=_tir, generic=_tir, expr=_nodes, stmt=_nodes, make=_nodes)
vars(tvm).update(runtime=Namespace("tvm.runtime", const="hybrid.tir:const", convert="hybrid.tir:convert"))

akg = Namespace("akg")
vars(akg).update(tvm=tvm)

SUPPLIED_MODULES = {
    "akg": akg,
    "te": Namespace("tvm.te", "hybrid.te"),
    "tir": _tir,
    "tvm": tvm,
}
