"""Makes the modules of the table when they are imported."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hybrid.compat.names import MODULES, SYNONYMS
from hybrid.errors import HybridError
from hybrid.frontends.supplied import Namespace, UnsupportedName

PACKAGES = sorted({name.partition(".")[0] for name in (*MODULES, *SYNONYMS)})
_REMEDY = "docs/tvm.md lists what works."


class UnsupportedModule(HybridError, ModuleNotFoundError):
    """It has no `name`, or `from tvm import relay` would put Python's own message in place of ours."""


class ShadowingError(HybridError, ImportError, RuntimeError):
    """A real package of the same name is in use."""


def _listed_as(name: str) -> str:
    for synonym, listed in SYNONYMS.items():
        if f"{name}.".startswith(f"{synonym}."):
            return _listed_as(listed + name.removeprefix(synonym))
    return name


class LegacyModule(Namespace):
    """Its submodules are attributes, whether or not they have been imported."""

    def __init__(self, name: str, made: dict[str, "LegacyModule"]) -> None:
        super().__init__(name, *MODULES[name].homes, **MODULES[name].aliases)
        self._made, made[name] = made, self

    def __getattr__(self, name: str) -> Any:
        if (path := _listed_as(f"{self.__name__}.{name}")) in MODULES:
            setattr(self, name, self._made.get(path) or LegacyModule(path, self._made))
            return getattr(self, name)
        if name == "__all__":
            return dir(self)
        try:
            return super().__getattr__(name)
        except UnsupportedName:
            raise UnsupportedName(f"`{self.__name__}.{name}` is not supported by hybrid", remedy=_REMEDY) from None

    def __dir__(self) -> list[str]:
        paths = (path.rpartition(".") for path in (*MODULES, *SYNONYMS))
        names = {child for parent, _, child in paths if parent == self.__name__}
        names.update(self._aliases, *(import_module(home).__all__ for home in self._homes))
        return sorted(name for name in names if not name.startswith("_"))


class Importer(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self._made: dict[str, LegacyModule] = {}  # so that every way to a module gives the same object

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] not in PACKAGES:
            return None
        if _listed_as(fullname) not in MODULES:
            raise UnsupportedModule(f"`{fullname}` is not supported by hybrid", remedy=_REMEDY)
        return ModuleSpec(fullname, self, origin="hybrid.compat", is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        name = _listed_as(spec.name)
        return self._made.get(name) or LegacyModule(name, self._made)

    def exec_module(self, module: ModuleType) -> None:
        """Names are looked up when they are used."""

    def install(self) -> None:
        for name in PACKAGES:
            module = sys.modules.get(name)
            if not (module is None or isinstance(module, LegacyModule)):
                origin = getattr(module, "__file__", None) or "elsewhere"
                problem = f"`{name}` is already imported from {origin}, and cannot be replaced"
                remedy = f"Call hybrid.compat.install() before anything imports {name}"
                raise ShadowingError(problem, remedy=f"{remedy}, or use `python -m hybrid.compat`.")
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def uninstall(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        for name in [name for name, module in sys.modules.copy().items() if isinstance(module, LegacyModule)]:
            del sys.modules[name]


IMPORTER = Importer()
